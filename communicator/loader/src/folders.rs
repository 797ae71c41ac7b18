//! Where installed plugins lie. Nothing here depends on the working directory.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use procfs_core::FromBufRead;
use procfs_core::process::{MMapPath, MemoryMaps};

/// Where a vendor's deb or rpm puts its plugin. Those of anyccl's own packages lie in their tree.
const SYSTEM: &str = "/usr/lib/anyccl";
/// The Python package lists here the folders that other wheels' entry points name. It is apart from
/// `ANYCCL_PLUGIN_PATH`, which would hide the folders of a settings file.
const WHEELS: &str = "_ANYCCL_WHEEL_PLUGINS";

/// The folders of this tree, of other wheels, and of the system.
pub fn installed() -> Vec<PathBuf> {
    let wheels = std::env::var_os(WHEELS).unwrap_or_default();
    let mut folders = of_own_tree();
    folders.extend(std::env::split_paths(&wheels).filter(|folder| folder.is_absolute()));
    folders.push(SYSTEM.into());
    folders
}

/// `anyccl` beside the library that holds this code, and `lib/anyccl` of its prefix. A program has
/// a prefix only if it is in `bin`: one in `/tmp/x` must not load from `/tmp/lib`.
fn of_own_tree() -> Vec<PathBuf> {
    let (file, is_program) = own_file().unwrap_or_default();
    let Some(folder) = file.parent() else {
        return Vec::new();
    };
    let beside = (!is_program).then(|| folder.join("anyccl"));
    let in_tree = ["bin", "lib", "lib64"]
        .iter()
        .any(|name| folder.ends_with(name));
    let prefix = folder.parent().filter(|_| in_tree);
    let of_prefix = prefix.map(|prefix| prefix.join("lib/anyccl"));
    beside.into_iter().chain(of_prefix).collect()
}

/// The file that this code is in, and whether that is the program.
fn own_file() -> Option<(PathBuf, bool)> {
    let object_at = |address: *const libc::c_void| {
        // SAFETY: all zeros is a valid `Dl_info`, and `dladdr` takes any address.
        unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            (libc::dladdr(address, &mut info) != 0).then_some(info)
        }
    };
    let own = object_at(own_file as *const _)?;
    // SAFETY: `getauxval` has no preconditions.
    let program = object_at(unsafe { libc::getauxval(libc::AT_PHDR) } as *const _);
    // For the program itself, `dladdr` gives whatever was typed to start it.
    if program.is_some_and(|program| program.dli_fbase == own.dli_fbase) {
        return Some((std::env::current_exe().ok()?, true));
    }
    // SAFETY: the name of a loaded library is terminated text.
    let name = unsafe { CStr::from_ptr(own.dli_fname) };
    let name = Path::new(OsStr::from_bytes(name.to_bytes()));
    // A relative name starts from a working directory that the program may have left.
    let file = match name.is_absolute() {
        true => name.canonicalize().ok()?,
        false => mapped_at(own.dli_fbase as u64)?,
    };
    Some((file, false))
}

fn mapped_at(start: u64) -> Option<PathBuf> {
    // The parser refuses the whole list if any file's name is not UTF-8.
    let maps = std::fs::read("/proc/self/maps").ok()?;
    let maps = MemoryMaps::from_buf_read(String::from_utf8_lossy(&maps).as_bytes()).ok()?;
    let map = maps.into_iter().find(|map| map.address.0 == start)?;
    match map.pathname {
        MMapPath::Path(path) => Some(path),
        _ => None,
    }
}
