//! What a setting is, and a value that the user gave it.

use std::fmt;
use std::path::{Path, PathBuf};

/// One setting. Its variable is `ANYCCL_` and the name, and its key in the file is the name in
/// lower case.
#[derive(Debug)]
pub(crate) struct Setting {
    pub name: &'static str,
    /// Whether `NCCL_` and the name sets it too.
    pub nccl: bool,
    pub kind: Kind,
    pub choices: &'static [&'static str],
    pub default: &'static str,
    pub meaning: &'static str,
}

/// The shape of a value, in the file and in its schema.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Text,
    Switch,
    Integer,
    Seconds,
    Bytes,
    Choice,
    Names,
    Path,
    /// A path if it has a `/`, and otherwise a name that a plugin looks up.
    Library,
    Folders,
    Speeds,
    Rules,
}

/// A value as the user wrote it, and where.
#[derive(Clone)]
pub(crate) struct Given {
    pub value: String,
    /// The value again, if it is a JSON number that is whole.
    pub integer: Option<i64>,
    pub origin: String,
    /// The file that has it, unless it is from the environment.
    pub file: Option<PathBuf>,
}

impl Setting {
    /// Its key in the file. The setting that names the file has none.
    pub fn key(&self) -> Option<String> {
        (self.name != "CONFIG").then(|| self.name.to_lowercase())
    }
}

impl Kind {
    /// The kind of a plugin's option.
    pub fn of_option(kind: u32) -> Self {
        use anyccl_plugin_api::abi::*;
        match kind {
            OPTION_INTEGER => Self::Integer,
            OPTION_CHOICE => Self::Choice,
            OPTION_LIST => Self::Names,
            OPTION_PATH => Self::Path,
            OPTION_LIBRARY => Self::Library,
            _ => Self::Text,
        }
    }
}

impl Given {
    /// An empty value counts as unset, as job scripts expect.
    pub fn new(value: &str, origin: String, file: Option<&Path>) -> Option<Self> {
        let value = value.trim();
        (!value.is_empty()).then(|| Self {
            value: value.to_owned(),
            integer: None,
            origin,
            file: file.map(Path::to_owned),
        })
    }
}

impl fmt::Debug for Given {
    /// Leaves out the value, which may be a secret.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.origin)
    }
}
