//! Finds the library file to compare with.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use libloading::os::unix::Library;

use super::api::Api;
use crate::bench::arguments::Beside;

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
    Api::load(&path)?;
    let is_real = matches!(beside, Beside::Installed);
    Ok(File { path, is_real })
}
