//! Reads the small text files that people write.

use std::fs::OpenOptions;
use std::io::{Error, ErrorKind, Read, Result};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// The most bytes in a settings or topology file.
pub const MOST_BYTES: usize = 1 << 20;

/// Reads a settings or topology file. One that is over 1 MiB, or that may never end, is refused at
/// once.
pub fn read_small_file(path: &Path) -> Result<Vec<u8>> {
    read_at_most(path, MOST_BYTES >> 20)
}

pub(crate) fn read_at_most(path: &Path, mib: usize) -> Result<Vec<u8>> {
    let kind = path.metadata()?.file_type();
    if kind.is_dir() {
        return Err(ErrorKind::IsADirectory.into());
    }
    if !kind.is_file() {
        let cause = "it is a pipe or a device, and not a regular file";
        return Err(Error::new(ErrorKind::InvalidInput, cause));
    }
    // Without the flag, `open` would wait if a pipe has taken the file's place since the check.
    let mut options = OpenOptions::new();
    options.read(true).custom_flags(libc::O_NONBLOCK);
    let file = options.open(path)?;
    let mut bytes = Vec::new();
    file.take((mib << 20) as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > mib << 20 {
        let cause = format!("it is larger than {mib} MiB");
        return Err(Error::new(ErrorKind::FileTooLarge, cause));
    }
    Ok(bytes)
}

/// Text from UTF-8, or from UTF-16 with a byte order mark. Every kind of line end becomes `\n`, and
/// bytes that are not text become U+FFFD.
pub fn decode(bytes: &[u8]) -> String {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    text.replace("\r\n", "\n").replace('\r', "\n")
}
