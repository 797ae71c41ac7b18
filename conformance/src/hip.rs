//! ROCm for tests on a host without an AMD GPU: the real parts that `.ci/install-hip` fetches, and
//! the stand-in in `hip/cpu`.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::program::skip;

const HERE: &str = env!("CARGO_MANIFEST_DIR");

/// A part of what `.ci/install-hip` fetches. Without it a test must skip, and this says why.
pub fn installed(part: &str) -> Option<PathBuf> {
    let path = cache().join(part);
    if path.exists() {
        return Some(path);
    }
    skip(&format!(
        "{} is missing: run .ci/install-hip",
        path.display()
    ));
    None
}

/// The environment in which the `hip` plugin loads the stand-in, which is built if need be.
/// Without it a test must skip, as for [`installed`].
pub fn stand_in() -> Option<[(&'static str, PathBuf); 2]> {
    let headers = installed("include-7")?;
    let sources = Path::new(HERE).join("hip");
    let emulator = Path::new(HERE).join("../plugins/kernel/tests/emulated");
    let mut version = DefaultHasher::new();
    hash_files(&sources, &mut version);
    hash_files(&emulator, &mut version);
    let folder = cache().join(format!("stand-in-{:x}", version.finish()));
    let lock = File::create(cache().join("stand-in.lock")).unwrap();
    lock.lock().unwrap();
    // The script makes this last.
    if !folder.join("lib/libhiprtc.so.7").exists() {
        let mut build = Command::new(sources.join("build"));
        build.arg("cpu").arg(headers).arg(&folder);
        assert!(build.status().unwrap().success());
    }
    Some([("ROCM_PATH", folder.clone()), ("XDG_CACHE_HOME", folder)])
}

fn cache() -> PathBuf {
    let target = std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into());
    Path::new(HERE).with_file_name("").join(target).join("hip")
}

fn hash_files(path: &Path, hasher: &mut DefaultHasher) {
    let Ok(entries) = path.read_dir() else {
        return (path, std::fs::read(path).unwrap()).hash(hasher);
    };
    let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths.iter().for_each(|path| hash_files(path, hasher));
}
