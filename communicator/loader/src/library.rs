//! Checks a file before the dynamic loader sees it. That would wait on a pipe, die of SIGBUS on a
//! file that is cut short, and run the constructors of a library that is no plugin.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use elf::endian::AnyEndian;
use elf::{ElfStream, abi};

const DAMAGED: &str = "it is cut short or damaged; copy it again";

/// Why the file is not a whole shared library for this machine that defines `entry`.
pub fn check(path: &Path, entry: &str) -> Result<(), String> {
    let unreadable = |error| format!("cannot read it: {error}");
    let metadata = path.metadata().map_err(unreadable)?;
    if !metadata.is_file() {
        return Err("it is not a regular file".into());
    }
    let mut file = File::open(path).map_err(unreadable)?;
    let mut magic = [0; 4];
    if file.read_exact(&mut magic).is_err() || magic != abi::ELFMAGIC {
        return Err("it is not a shared library".into());
    }
    let mut library = ElfStream::<AnyEndian, _>::open_stream(file).map_err(|_| DAMAGED)?;
    let machine = match std::env::consts::ARCH {
        "x86_64" => abi::EM_X86_64,
        "aarch64" => abi::EM_AARCH64,
        _ => library.ehdr.e_machine,
    };
    if library.ehdr.e_machine != machine {
        return Err(format!("it is not built for {}", std::env::consts::ARCH));
    }
    let mut segments = library.segments().iter();
    if segments.any(|each| each.p_offset.saturating_add(each.p_filesz) > metadata.len()) {
        return Err(DAMAGED.into());
    }
    // A library may lack section headers, and then only the dynamic loader finds its symbols.
    if library.section_headers().is_empty() {
        return Ok(());
    }
    let table = library.dynamic_symbol_table().ok().flatten();
    let (symbols, names) = table.ok_or(DAMAGED)?;
    let defined = symbols.iter().filter(|symbol| !symbol.is_undefined());
    let mut defined = defined.flat_map(|symbol| names.get(symbol.st_name as usize));
    match defined.any(|name| name == entry) {
        true => Ok(()),
        false => Err(format!("it does not export {entry}")),
    }
}
