//! `anyccl run`: becomes another program, with anyccl in the place of NCCL and RCCL.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

/// A preloaded library satisfies every later request for its soname, even from a program that
/// finds NCCL by RPATH, as PyTorch does.
const LIBRARIES: [&str; 3] = ["libnccl.so.2", "librccl.so.1", "libanyccl_redirect.so"];
/// The same files, by names that the loader can search for without finding the real NCCL first.
const ALIASES: [&str; 3] = ["libanyccl_nccl.so", "libanyccl_rccl.so", LIBRARIES[2]];

#[derive(clap::Args)]
pub struct Arguments {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Returns only on failure.
pub fn main(arguments: &Arguments) -> Result<()> {
    let folder = library_folder()?;
    let text = folder.to_string_lossy();
    ensure!(
        !text.contains([':', ';']),
        "the loader has no way to quote the `:` or `;` in {text}; move the installation"
    );
    // LD_PRELOAD is split at spaces too, but LD_LIBRARY_PATH is not.
    let preloads = match text.contains(' ') {
        true => aliases(&folder)?,
        false => LIBRARIES.map(|name| folder.join(name).into_os_string()),
    };
    let (program, rest) = (arguments.command.split_first()).context("name a program to run")?;
    let mut command = Command::new(program);
    prepend(&mut command, "LD_PRELOAD", &preloads.join(OsStr::new(":")));
    prepend(&mut command, "LD_LIBRARY_PATH", folder.as_os_str());
    Err(command.args(rest).exec()).with_context(|| format!("cannot run {}", program.display()))
}

fn library_folder() -> Result<PathBuf> {
    let program = env::current_exe().context("cannot find the anyccl program's own file")?;
    let prefix = program.ancestors().nth(2).unwrap_or("/".as_ref());
    let folder = prefix.join("lib");
    for name in LIBRARIES {
        let path = folder.join(name);
        ensure!(
            path.is_file(),
            "{} is missing; `make install PREFIX=DIR`, then use DIR/bin/anyccl",
            path.display()
        );
    }
    Ok(folder)
}

/// Makes those that are missing, since a wheel cannot hold links.
fn aliases(folder: &Path) -> Result<[OsString; 3]> {
    for (library, alias) in LIBRARIES.into_iter().zip(ALIASES) {
        let link = folder.join(alias);
        match symlink(library, &link) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => bail!(
                "an installation with a space in its path needs {} as a link to {library}, which \
                 cannot be made: {error}",
                link.display()
            ),
            _ => {}
        }
    }
    Ok(ALIASES.map(OsString::from))
}

fn prepend(command: &mut Command, variable: &str, first: &OsStr) {
    // An empty entry would mean the current folder.
    match env::var_os(variable).filter(|rest| !rest.is_empty()) {
        Some(rest) => command.env(variable, [first, &rest].join(OsStr::new(":"))),
        None => command.env(variable, first),
    };
}
