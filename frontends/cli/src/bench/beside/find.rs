//! Finds and loads the library file to compare with.

use std::ffi::c_int;
use std::path::{Path, PathBuf};

use anyccl_plugin_api::abi::VendorId;
use anyccl_vendor::{Api, Handle};
use anyhow::{Context, Result, anyhow, ensure};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::bench::arguments::Beside;

/// `ncclCommInitRank`.
pub type InitRank = unsafe extern "C" fn(*mut Handle, c_int, VendorId, c_int) -> c_int;

/// A library that loads, and has NCCL's calls.
pub struct File {
    pub path: PathBuf,
    /// Whether it is known to be the real NCCL, and not just a file that the user named.
    pub is_real: bool,
}

impl File {
    /// What its rows are called.
    pub fn label(&self) -> String {
        match self.is_real {
            true => "nccl".to_owned(),
            false => self.path.display().to_string(),
        }
    }
}

pub fn find(beside: &Beside) -> Result<File> {
    // SAFETY: the symbol is not used.
    let preloaded = unsafe { Library::this().get::<*const ()>(b"ncclAllReduce\0") };
    ensure!(
        preloaded.is_err(),
        "an NCCL is preloaded, and would take over the calls of the one to compare with; \
         run without LD_PRELOAD or `anyccl run`"
    );
    let path = match beside {
        Beside::File(path) => {
            (path.canonicalize()).with_context(|| format!("cannot find {}", path.display()))?
        }
        Beside::Installed => (anyccl_vendor::NCCL.find())
            .map_err(|error| anyhow!("{error}; name the file with --beside nccl=PATH"))?,
    };
    load(&path)?;
    let is_real = matches!(beside, Beside::Installed);
    Ok(File { path, is_real })
}

/// Keeps the library's symbols to itself, so that several copies can be loaded.
pub fn load(path: &Path) -> Result<(Api, InitRank)> {
    // SAFETY: NCCL's initialisers have no preconditions.
    let library = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) }?;
    let library = &*Box::leak(Box::new(library));
    let too_old = || format!("{} is not NCCL 2.13 or later", path.display());
    let api = Api::new("the library beside anyccl", library).with_context(too_old)?;
    // SAFETY: that is the type that nccl.h declares, and the library is never closed.
    let init_rank = unsafe { library.get(b"ncclCommInitRank\0") }.with_context(too_old)?;
    Ok((api, *init_rank))
}
