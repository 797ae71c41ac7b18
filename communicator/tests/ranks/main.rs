//! Real ranks, as threads on loopback, through the public API.
//!
//! `TEST_DEVICES=cuda,cpu` deals those devices out to the ranks of every test that can use
//! them; `ANYCCL_PLUGIN_PATH` must then lead to the plugins.

mod addresses;
mod arguments;
mod averages;
mod case;
mod cluster;
mod collectives;
mod compression;
mod diagnosis;
mod failures;
mod float8;
mod graphs;
mod groups;
mod holding;
mod limits;
mod memory;
mod names;
mod notes;
mod numbers;
mod one_sided;
mod overlap;
mod peers;
mod program;
mod recovery;
mod registration;
mod scale;
mod sequence;
mod stand_in;
mod start_up;
mod status;
mod suspension;
mod threads;
mod vendor;

use {anyccl_cpu as _, anyccl_shm as _, anyccl_tcp as _};
