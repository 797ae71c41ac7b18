//! Where settings come from, and which source wins.

use std::collections::BTreeMap;
use std::fmt;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyccl_planner::document;

use super::file::File;
use super::read_small_file;
use super::table::Declared;
use crate::{Error, Result};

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
    home: Option<PathBuf>,
}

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
        // Later sources overwrite earlier ones.
        for path in std::iter::once("/etc/nccl.conf".into()).chain(personal) {
            sources.read_conf(&path)?;
        }
        for (name, value) in environment {
            sources.insert(name, Given::new(value, name.clone(), None));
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
        let bytes = match read_small_file(path) {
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
        for (number, line) in (1..).zip(document::decode(&bytes).lines()) {
            let line = line.trim();
            let line = line.strip_prefix("export ").unwrap_or(line);
            if let Some((name, value)) = line.split_once('=') {
                let (name, value) = (name.trim(), value.trim());
                let unquoted = |quote| value.strip_prefix(quote)?.strip_suffix(quote);
                let value = unquoted('"').or(unquoted('\'')).unwrap_or(value);
                let origin = format!("{name} in {shown}, line {number}");
                self.insert(name, Given::new(value, origin, Some(path)));
            }
        }
        Ok(())
    }

    fn insert(&mut self, name: &str, given: Option<Given>) {
        let ours = name.starts_with("ANYCCL_") || name.starts_with("NCCL_");
        // A line that lacks its first `=` would have part of a value, maybe a secret, as its name.
        if ours && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
            let entry = given.map(|given| (name.to_owned(), given));
            self.variables.extend(entry);
        }
    }
}

pub(super) fn variable_prefix(plugin: &str) -> String {
    format!("ANYCCL_{}_", plugin.to_uppercase().replace('-', "_"))
}
