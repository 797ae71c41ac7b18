//! Chooses and loads an NCCL network plugin, as NCCL and RCCL do.

use std::collections::BTreeMap;

use anyccl_plugin_api::{Error, Host, Result};
use libloading::os::unix::{Library as File, RTLD_LOCAL, RTLD_NOW};
use parking_lot::Mutex;

use crate::library::Library;
use crate::log;
use crate::tables::Pointer;

/// Every plugin that has been started, by the address of its table. Most cannot start twice.
static STARTED: Mutex<BTreeMap<usize, Result<&'static Library>>> = Mutex::new(BTreeMap::new());

/// The first plugin of the option `library` that loads and has a device.
pub fn find(host: &Host) -> Result<&'static Library> {
    let list = host.setting::<String>("library")?.filter(|l| !l.is_empty());
    let list = list.as_deref().unwrap_or("libnccl-net.so,librccl-net.so");
    if list.eq_ignore_ascii_case("none") {
        return Err(Error::unavailable("NCCL_NET_PLUGIN is none"));
    }
    log::HOST.get_or_init(|| host.clone());
    let (mut causes, mut absent) = (Vec::new(), Vec::new());
    let names = list.split(',').map(str::trim).filter(|n| !n.is_empty());
    for file in names.flat_map(files) {
        match load(&file) {
            Ok(library) => {
                let name = &library.name;
                let version = library.version;
                host.info(format_args!(
                    "nccl-net: using {name} of {file}, version {version}"
                ));
                return Ok(library);
            }
            Err(error) if error.message.starts_with(&format!("{file}: cannot open")) => {
                absent.push(error.message);
            }
            Err(error) => causes.push(error.message),
        }
    }
    // A name stands for several files, most of which never exist.
    let reasons = if causes.is_empty() { absent } else { causes };
    Err(Error::unavailable(format_args!(
        "no NCCL network plugin can be used: {}; NCCL_NET_PLUGIN names one",
        reasons.join("; ")
    )))
}

/// The files that a name may stand for.
fn files(name: &str) -> impl Iterator<Item = String> {
    let is_file = name.contains('/') || name.starts_with("lib") && name.ends_with(".so");
    let suffixed = ["nccl", "rccl"].map(|library| format!("lib{library}-net-{name}.so"));
    [name.to_owned()]
        .into_iter()
        .chain(suffixed.into_iter().filter(move |_| !is_file))
}

fn load(name: &str) -> Result<&'static Library> {
    let path = Some(name).filter(|name| !name.eq_ignore_ascii_case("STATIC_PLUGIN"));
    // SAFETY: loading runs the file's code, which whoever installed or named it trusts.
    let file = unsafe { File::open(path, RTLD_NOW | RTLD_LOCAL) }.map_err(Error::unavailable)?;
    // Never unloaded: it may have threads and exit handlers.
    let file = std::mem::ManuallyDrop::new(file);
    let table = |version: u32| {
        // SAFETY: only the symbol's address is taken.
        let symbol = unsafe { file.get::<Pointer>(format!("ncclNetPlugin_v{version}").as_bytes()) };
        Some((version, *symbol.ok()?))
    };
    let Some((version, table)) = (6..=12).rev().find_map(table) else {
        let message = format!("{name} exports none of ncclNetPlugin_v6 to ncclNetPlugin_v12");
        return Err(Error::unavailable(message));
    };
    // SAFETY: NCCL fixes the type that goes with the symbol, and the lock sees to the "once".
    let start = || unsafe { Library::start(version, table) }.map(|l| &*Box::leak(Box::new(l)));
    let started = STARTED
        .lock()
        .entry(table.addr())
        .or_insert_with(start)
        .clone();
    started.map_err(|error| Error::unavailable(format_args!("{name}: {error}")))
}
