//! Where settings come from, and which source wins.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::document;

use super::file::File;
use super::table::Declared;
use super::{disk, nccl, read_small_file};
use anyccl_host::{Error, Result};

/// A value as the user wrote it, and where.
#[derive(Clone)]
pub(super) struct Given {
    pub value: String,
    pub origin: String,
    /// The file that has it, unless it is from the environment.
    pub file: Option<PathBuf>,
}

/// The environment, `nccl.conf` and the JSON file.
#[derive(Clone, Debug, Default)]
pub(super) struct Sources {
    /// `ANYCCL_*` and `NCCL_*`, from the environment or else from `nccl.conf`.
    pub variables: BTreeMap<String, Given>,
    pub file: File,
    pub home: Option<PathBuf>,
    /// Values of NCCL's that do not mean what they seem to.
    pub surprises: Vec<String>,
    /// NCCL's variables that are set to nothing, which hides their later values.
    blank: BTreeSet<String>,
}

/// NCCL has no limit, but a file that is larger than this was named by mistake.
const LARGEST_CONF_MIB: usize = 16;

impl Given {
    /// An empty value counts as unset, as job scripts expect.
    pub fn new(value: &str, origin: String, file: Option<&Path>) -> Option<Self> {
        let (value, file) = (value.trim().to_owned(), file.map(Path::to_owned));
        (!value.is_empty()).then_some(Self {
            value,
            origin,
            file,
        })
    }
}

impl fmt::Debug for Given {
    /// Leaves out the value, which may be a secret.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.origin)
    }
}

impl Sources {
    pub fn read(environment: &BTreeMap<String, String>) -> Result<Self> {
        let path = |name| environment.get(name).filter(|path| !path.is_empty());
        let mut sources = Self {
            home: path("HOME").map(PathBuf::from).filter(|h| h.is_absolute()),
            ..Self::default()
        };
        let personal = path("NCCL_CONF_FILE").map(PathBuf::from);
        let personal = personal.or_else(|| Some(sources.home.as_ref()?.join(".nccl.conf")));
        // As in NCCL, the first value of a name wins.
        for (name, value) in environment {
            sources.insert(name, value, name.clone(), None);
        }
        for path in personal.into_iter().chain(["/etc/nccl.conf".into()]) {
            sources.read_conf(&path)?;
        }

        if let Some(given) = sources.variables.get("ANYCCL_CONFIG") {
            let path = sources.path(given, &given.value);
            let bytes = read_small_file(&path).map_err(Error::argument);
            let file = bytes.and_then(|bytes| File::parse(&bytes, &path).map_err(Error::argument));
            let (origin, path) = (&given.origin, path.display());
            sources.file = file.map_err(|e| e.within(format_args!("{origin} names {path}")))?;
        }
        Ok(sources)
    }

    pub fn get(&self, setting: &Declared) -> Option<&Given> {
        let variable = |prefix| self.variables.get(&format!("{prefix}_{}", setting.name));
        variable("ANYCCL")
            .or_else(|| variable("NCCL").filter(|_| setting.nccl))
            .or_else(|| self.file.settings.get(setting.name))
    }

    /// `ANYCCL_PLUGIN_OPTION` variables, over the file's `plugins.PLUGIN.OPTION`.
    pub fn options(&self, plugin: &str) -> BTreeMap<String, &Given> {
        let sections = self.file.plugins.iter();
        let sections = sections.filter(|section| document::alike(&section.plugin.value, plugin));
        let in_file = sections.flat_map(|section| &section.options);
        let in_file = in_file.map(|(option, given)| (option.clone(), given));
        let prefix = variable_prefix(plugin);
        let in_variables = (self.variables.iter())
            .filter_map(|(name, given)| Some((name.strip_prefix(&prefix)?.to_lowercase(), given)));
        in_file.chain(in_variables).collect()
    }

    /// A path within `given`, made absolute. In a file, a relative one starts from the file's folder.
    pub fn path(&self, given: &Given, text: &str) -> PathBuf {
        let folder = given.file.as_deref().and_then(Path::parent);
        let path = match (text.strip_prefix("~/"), &self.home) {
            (Some(rest), Some(home)) => home.join(rest),
            _ => folder.unwrap_or(Path::new("")).join(text),
        };
        std::path::absolute(&path).unwrap_or(path)
    }

    fn read_conf(&mut self, path: &Path) -> Result<()> {
        let shown = path.display();
        let bytes = match disk::read_at_most(path, LARGEST_CONF_MIB) {
            Ok(bytes) => bytes,
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::FileTooLarge | ErrorKind::InvalidInput
                ) && path != Path::new("/dev/null") =>
            {
                return Err(Error::argument(format_args!("cannot use {shown}: {error}")));
            }
            // As in NCCL, a file that is not there is no error.
            Err(_) => return Ok(()),
        };
        for (number, name, value) in nccl::assignments(&document::decode(&bytes)) {
            let origin = format!("{name} in {shown}, line {number}");
            self.insert(name, value, origin, Some(path));
        }
        Ok(())
    }

    /// Takes a variable, unless it has a value already.
    fn insert(&mut self, name: &str, text: &str, origin: String, file: Option<&Path>) {
        let (text, of_nccl) = (text.trim(), name.strip_prefix("NCCL_"));
        // A line that lacks its first `=` would have part of a value, maybe a secret, as its name.
        let is_ours = (of_nccl.is_some() || name.starts_with("ANYCCL_"))
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        if !is_ours || self.variables.contains_key(name) || self.blank.contains(name) {
            return;
        }
        let reading = of_nccl.filter(|_| !text.is_empty());
        let reading = reading.and_then(|name| nccl::read(name, text));
        let value = reading.as_ref().map_or(text, |reading| &reading.value);
        if reading.as_ref().is_some_and(|read| read.is_surprising) {
            let meaning = if value.is_empty() { "unset" } else { value };
            let surprise = format!("{origin} is {text:?}, which counts as {meaning}, as in NCCL");
            self.surprises.push(surprise);
        }
        match Given::new(value, origin, file) {
            Some(given) => drop(self.variables.insert(name.to_owned(), given)),
            None => self.blank.extend(of_nccl.map(|_| name.to_owned())),
        }
    }
}

pub(super) fn variable_prefix(plugin: &str) -> String {
    format!("ANYCCL_{}_", plugin.to_uppercase().replace('-', "_"))
}
