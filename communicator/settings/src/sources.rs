//! Where settings come from, and which source wins.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyccl_host::{Error, Result};

use crate::file::File;
use crate::setting::{Given, Kind, Setting};
use crate::spelling::alike;
use crate::syntax::list;
use crate::text_file::{decode, read_at_most, read_small_file};
use crate::{json, nccl};

/// The environment, `nccl.conf` and the JSON file.
#[derive(Clone, Debug, Default)]
pub(crate) struct Sources {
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

impl Sources {
    pub fn read(environment: &BTreeMap<String, String>, settings: &[Setting]) -> Result<Self> {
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
        nccl::translate_fixed_order(&mut sources.variables);

        if let Some(given) = sources.variables.get("ANYCCL_CONFIG") {
            let path = sources.path(given, &given.value);
            let bytes = read_small_file(&path).map_err(Error::argument);
            let file = bytes.and_then(|bytes| {
                json::read(&bytes, |top| File::read(top, &path, settings)).map_err(Error::argument)
            });
            let origin = &given.origin;
            let path = path.display();
            sources.file = file.map_err(|e| e.within(format_args!("{origin} names {path}")))?;
        }
        Ok(sources)
    }

    pub fn get(&self, setting: &Setting) -> Option<&Given> {
        let variable = |prefix| self.variables.get(&format!("{prefix}_{}", setting.name));
        variable("ANYCCL")
            .or_else(|| variable("NCCL").filter(|_| setting.nccl))
            .or_else(|| self.file.settings.get(setting.name))
    }

    /// Parses the value of a setting, if the user gave one. An error names its origin.
    pub fn parse<T>(&self, setting: &Setting, parse: fn(&str) -> Result<T>) -> Result<Option<T>> {
        let parsed = self.get(setting).map(|Given { value, origin, .. }| {
            parse(value).map_err(|error| error.within(format_args!("{origin} is {value:?}")))
        });
        parsed.transpose()
    }

    /// A value with its paths made absolute, and a choice spelt as it is declared.
    pub fn resolve(&self, given: &Given, kind: Kind, choices: &[impl AsRef<str>]) -> String {
        let value = given.value.as_str();
        let path = |text| self.path(given, text).display().to_string();
        let mut choices = choices.iter().map(AsRef::as_ref);
        let choice = choices.find(|choice| choice.eq_ignore_ascii_case(value));
        match (kind, given.integer) {
            (Kind::Integer, Some(integer)) => integer.to_string(),
            (Kind::Path, _) => path(value),
            (Kind::Library, _) if given.file.is_some() && value.contains('/') => path(value),
            (Kind::Folders, _) => Vec::from_iter(list(value, ':').map(path)).join(":"),
            _ => choice.unwrap_or(value).to_owned(),
        }
    }

    /// The file's `plugins.PLUGIN.OPTION`, and then the variables `ANYCCL_PLUGIN_OPTION`.
    pub fn options(&self, plugin: &str) -> Vec<(String, &Given)> {
        let sections = self.file.plugins.iter();
        let sections = sections.filter(|section| alike(&section.plugin.value, plugin));
        let in_file = sections.flat_map(|section| &section.options);
        let in_file = in_file.map(|(option, given)| (option.clone(), given));
        let prefix = variable_prefix(plugin);
        let in_variables = (self.variables.iter())
            .filter_map(|(name, given)| Some((name.strip_prefix(&prefix)?.to_lowercase(), given)));
        in_file.chain(in_variables).collect()
    }

    /// A path within `given`, made absolute. In a file, a relative one starts from the file's
    /// folder.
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
        let is_unfit = |kind| matches!(kind, ErrorKind::FileTooLarge | ErrorKind::InvalidInput);
        let bytes = match read_at_most(path, LARGEST_CONF_MIB) {
            Ok(bytes) => bytes,
            Err(error) if is_unfit(error.kind()) && path != Path::new("/dev/null") => {
                return Err(Error::argument(format_args!("cannot use {shown}: {error}")));
            }
            // As in NCCL, a file that is not there is no error.
            Err(_) => return Ok(()),
        };
        let text = decode(&bytes);
        if text.contains('\0') {
            return Err(Error::argument(format_args!(
                "cannot use {shown}: it has bytes that are not text; save the file as UTF-8"
            )));
        }
        for (number, name, value) in nccl::assignments(&text) {
            let origin = format!("{name} in {shown}, line {number}");
            self.insert(name, value, origin, Some(path));
        }
        Ok(())
    }

    /// Takes a variable, unless it has a value already.
    fn insert(&mut self, name: &str, text: &str, origin: String, file: Option<&Path>) {
        let text = text.trim();
        let of_nccl = name.strip_prefix("NCCL_");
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

pub(crate) fn variable_prefix(plugin: &str) -> String {
    format!("ANYCCL_{}_", plugin.to_uppercase().replace('-', "_"))
}
