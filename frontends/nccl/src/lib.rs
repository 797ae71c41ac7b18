//! NCCL's and RCCL's C interface on top of `anyccl`. This one source is built twice, as
//! `libnccl.so.2` and as `librccl.so.1`; `docs/training/nccl.md` lists what each call does.
//!
//! `exports` names every symbol. The other modules turn C arguments into the types of `anyccl`, and
//! keep what only this interface has: handles (`handle`), and a group for each thread (`group`).

mod argument;
mod collective;
mod config;
mod device;
mod exports;
mod group;
mod handle;
mod life;
mod memory;
mod one_sided;
mod operator;
mod parameter;
mod query;
mod regroup;
mod runtime;
mod status;

use runtime::runtime;
