//! GPUDirect, and falling back from RDMA, on a NIC and a GPU that exist only in this program.
//!
//! `TEST_DEVICES=cuda` runs the tests of `rings` on that device instead;
//! `ANYCCL_PLUGIN_PATH` must then lead to its plugin.

#[allow(dead_code, reason = "shared with the tests of `ranks`")]
#[path = "../ranks/case.rs"]
mod case;
#[allow(dead_code, reason = "shared with the tests of `ranks`")]
#[path = "../ranks/cluster.rs"]
mod cluster;
mod fallback;
mod loss;
mod nic;
mod rings;
mod walled;

use {anyccl_cpu as _, anyccl_shm as _, anyccl_tcp as _};
