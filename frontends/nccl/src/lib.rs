//! NCCL's and RCCL's C interface on top of `anyccl`. This one source is built twice, as
//! `libnccl.so.2` and as `librccl.so.1`; `docs/training/nccl.md` lists what each call does.
//!
//! `exports` names every symbol. The other modules turn C arguments into the core's types, and
//! add the two things that only this interface has: groups that belong to a thread (`group`), and
//! communicators that exist before they are ready (`comm`, `batch`).

mod argument;
mod batch;
mod collective;
mod comm;
mod config;
mod exports;
mod group;
mod life;
mod memory;
mod operator;
mod query;
mod regroup;
mod runtime;
mod status;

use runtime::runtime;
