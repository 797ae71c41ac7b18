//! Compiled kernels, kept in a folder of the user's.
//!
//! A file appears by a rename and starts with its checksum, so nobody loads a torn one. A lock only
//! saves work: of many ranks that start at once, one compiles. Whatever goes wrong with the folder,
//! a rank can still compile for itself.

use std::collections::BTreeMap;
use std::env::var_os;
use std::fs::{DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyccl_plugin_api::{Host, Result};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

/// How long a rank waits for another that is compiling, and may have been stopped.
const PATIENCE: Duration = Duration::from_secs(120);

/// The code of that name, from the cache or else from `compile`.
pub fn get(host: &Host, name: &str, compile: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    let warn = |error: io::Error| {
        host.warn(format_args!(
            "cannot cache the HIP kernels, so every start compiles them: {error}; \
             set ANYCCL_HIP_CACHE to a folder of your own"
        ));
    };
    let folder = match open_folder(host.setting("cache")?) {
        Ok(folder) => folder,
        Err(error) => {
            warn(error);
            return compile();
        }
    };
    let file = folder.join(name);
    if let Some(code) = read(&file) {
        return Ok(code);
    }
    let _lock = lock(&file.with_extension("lock"));
    if let Some(code) = read(&file) {
        return Ok(code);
    }
    let code = compile()?;
    write(&folder, &file, &code).unwrap_or_else(warn);
    Ok(code)
}

/// Keeps one copy of the code of that name until the process ends.
pub fn keep(name: String, code: Vec<u8>) -> &'static [u8] {
    static KEPT: Mutex<BTreeMap<String, &[u8]>> = Mutex::new(BTreeMap::new());
    KEPT.lock().entry(name).or_insert_with(|| code.leak())
}

fn open_folder(chosen: Option<PathBuf>) -> io::Result<PathBuf> {
    let variable = |name| Some(PathBuf::from(var_os(name)?)).filter(|path| path.is_absolute());
    let caches = variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    let folder = chosen.or(caches.map(|caches| caches.join("anyccl")));
    let folder = folder.ok_or_else(|| io::Error::other("HOME is not set"))?;
    let named = |error| io::Error::other(format!("{}: {error}", folder.display()));
    let made = DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&folder);
    let metadata = made.and_then(|()| folder.metadata()).map_err(named)?;
    // What is in it will run on the GPU.
    if metadata.uid() != rustix::process::geteuid().as_raw() || metadata.mode() & 0o022 != 0 {
        return Err(named(io::Error::other("other users can write to it")));
    }
    Ok(folder)
}

fn read(file: &Path) -> Option<Vec<u8>> {
    let contents = std::fs::read(file).ok()?;
    let (checksum, code) = contents.split_at_checked(Sha256::output_size())?;
    (Sha256::digest(code)[..] == *checksum).then(|| code.to_vec())
}

fn write(folder: &Path, file: &Path, code: &[u8]) -> io::Result<()> {
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    draft.write_all(&Sha256::digest(code))?;
    draft.write_all(code)?;
    draft.persist(file)?;
    Ok(())
}

fn lock(path: &Path) -> Option<File> {
    let file = File::create(path).ok()?;
    let start = Instant::now();
    while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) && start.elapsed() < PATIENCE {
        std::thread::sleep(Duration::from_millis(20));
    }
    Some(file)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;
    use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

    use super::*;

    /// Gets the code, and counts a compilation.
    fn fetch(folder: &Path, compilations: &AtomicU32) {
        let host = Host::default().with("cache", folder.to_str().unwrap());
        let code = get(&host, "code", || {
            compilations.fetch_add(1, SeqCst);
            std::thread::sleep(Duration::from_millis(50));
            Ok(vec![7; 1000])
        });
        assert_eq!(code, Ok(vec![7; 1000]));
    }

    #[test]
    fn one_of_many_ranks_compiles_and_a_damaged_file_is_replaced() {
        let root = tempfile::tempdir().unwrap();
        let compilations = AtomicU32::new(0);
        let folder = root.path().join("new/cache");
        for expected in [1, 2] {
            std::thread::scope(|scope| {
                for _ in 0..16 {
                    scope.spawn(|| fetch(&folder, &compilations));
                }
            });
            assert_eq!(compilations.load(SeqCst), expected);
            let file = File::options().write(true).open(folder.join("code"));
            file.unwrap().set_len(500).unwrap();
        }
    }

    #[test]
    fn a_folder_that_is_shared_or_cannot_be_made_is_done_without() {
        let root = tempfile::tempdir().unwrap();
        let compilations = AtomicU32::new(0);
        fetch(&root.path().join("own"), &compilations);
        std::fs::set_permissions(root.path().join("own"), PermissionsExt::from_mode(0o777))
            .unwrap();
        fetch(&root.path().join("own"), &compilations);
        fetch(&root.path().join("own/code/below-a-file"), &compilations);
        assert_eq!(compilations.load(SeqCst), 3);
    }
}
