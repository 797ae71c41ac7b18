//! The user's part of what ranks prove to each other: `ANYCCL_SECRET`, or else a key file.

use std::fs::DirBuilder;
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyccl_settings::{Settings, decode, read_small_file};
use rustix::process::geteuid;

use crate::{Error, Result};

/// The secret for an id that has none of its own.
pub(super) struct UserSecret {
    /// Empty if the user has opted out.
    pub text: String,
    file: Option<PathBuf>,
}

const IN_HOME: &str = ".anyccl/key";
const GROUP_AND_OTHERS: u32 = 0o077;

impl UserSecret {
    /// Makes the key file, if it is needed and there is none.
    pub fn of(settings: &Settings) -> Result<Self> {
        let (text, file) = match &settings.secret {
            Some(secret) => (secret.0.clone(), None),
            None if settings.wants_no_secret && settings.encrypt => {
                return Err(Error::argument(
                    "ANYCCL_ENCRYPT needs a key, and an id from an address has none; set \
                     ANYCCL_SECRET to something other than `none`, or unset it",
                ));
            }
            None if settings.wants_no_secret => (String::new(), None),
            None => {
                let path = find_or_make(settings)?;
                (read(&path)?, Some(path))
            }
        };
        Ok(Self { text, file })
    }

    /// What to do when another host has another secret.
    pub fn advice(&self) -> String {
        let copy = self.file.as_ref().map(|path| {
            let path = path.display();
            format!("copy rank 0's key to every host (`scp -p {path} HOST:{path}`), or ")
        });
        let copy = copy.unwrap_or_default();
        format!(
            "{copy}give all ranks the same ANYCCL_SECRET; ANYCCL_ENCRYPT and the release of \
             anyccl must agree too"
        )
    }
}

/// Containers often run as a user who has no home, or cannot write to it.
fn find_or_make(settings: &Settings) -> Result<PathBuf> {
    let in_home = settings.home().map(|home| (home, IN_HOME.to_owned()));
    let in_tmp = ("/tmp".into(), format!("anyccl-{}.key", geteuid().as_raw()));
    let mut problems = Vec::new();
    for (folder, name) in in_home.into_iter().chain([in_tmp]) {
        let path = folder.join(name);
        match provide(&folder, &path) {
            Ok(()) => return Ok(path),
            Err(error) => problems.push(format!("{}: {error}", path.display())),
        }
    }
    let cause = format!("{}; set ANYCCL_SECRET", problems.join("; "));
    Err(Error::system("make a key file", cause))
}

/// Sees to it that `path` is there, and belongs to this user or to the owner of `folder`.
fn provide(folder: &Path, path: &Path) -> io::Result<()> {
    let owners = [geteuid().as_raw(), folder.metadata()?.uid()];
    if !path.try_exists()? {
        make(path)?;
    }
    let entries = [path.symlink_metadata()?, path.metadata()?];
    match entries.iter().all(|entry| owners.contains(&entry.uid())) {
        true => Ok(()),
        false => Err(io::Error::other("it belongs to another user")),
    }
}

/// Ranks that start together all get the key of the first, and none sees half a file.
fn make(path: &Path) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    let mut builder = DirBuilder::new();
    builder.recursive(true).mode(0o700).create(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    if file.as_file().metadata()?.mode() & GROUP_AND_OTHERS != 0 {
        return Err(io::Error::other("its file system keeps no file private"));
    }
    let key: [u8; 32] = anyccl_socket::random().map_err(io::Error::other)?;
    let text = key.map(|byte| format!("{byte:02x}")).concat();
    writeln!(file, "{text}")?;
    file.as_file().sync_all()?;
    match file.persist_noclobber(path) {
        Err(failure) if failure.error.kind() != io::ErrorKind::AlreadyExists => Err(failure.error),
        _ => Ok(()),
    }
}

fn read(path: &Path) -> Result<String> {
    let shown = path.display();
    let unusable = |why: String| Error::argument(format!("cannot use the key file {shown}: {why}"));
    let contents = read_small_file(path).and_then(|bytes| Ok((bytes, path.metadata()?.mode())));
    let (bytes, mode) = contents.map_err(|error| unusable(error.to_string()))?;
    if mode & GROUP_AND_OTHERS != 0 {
        let why = format!("other users can read or change it; run `chmod 600 {shown}`");
        return Err(unusable(why));
    }
    match decode(&bytes).trim() {
        "" => Err(unusable("it is empty; remove it to get a new one".into())),
        text => Ok(text.to_owned()),
    }
}
