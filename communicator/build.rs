//! Hashes the code that all ranks must share: the planner, the messages and the link protocol.
//! Start-up compares the hash, so nobody has to remember to change a version number.

use std::path::{Path, PathBuf};
use std::{fs, io};

fn main() -> io::Result<()> {
    let mut files = Vec::new();
    let mut folders = vec![PathBuf::from("src")];
    for crates in ["../core", "."] {
        for entry in Path::new(crates).read_dir()? {
            folders.push(entry?.path().join("src"));
        }
    }
    for folder in folders.iter().filter(|folder| folder.is_dir()) {
        println!("cargo::rerun-if-changed={}", folder.display());
        list_sources(folder, &mut files)?;
    }
    files.sort();
    // FNV-1a, which unlike the standard library's hashers is the same for every compiler.
    let mut hash = 0xcbf2_9ce4_8422_2325_u64;
    for file in files {
        let text = fs::read_to_string(file)?;
        let lines = text.lines().map(str::trim);
        let code = lines.filter(|line| !line.starts_with("//"));
        for byte in code.flat_map(str::bytes) {
            hash = (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        }
    }
    println!("cargo::rustc-env=SOURCE_HASH={hash:016x}");
    Ok(())
}

fn list_sources(folder: &Path, files: &mut Vec<PathBuf>) -> io::Result<()> {
    for entry in folder.read_dir()? {
        let path = entry?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if path.is_dir() {
            list_sources(&path, files)?;
        } else if name.ends_with(".rs") && !name.starts_with('.') {
            files.push(path);
        }
    }
    Ok(())
}
