//! The options that plugins get.

use std::collections::BTreeMap;
use std::time::Duration;

use anyccl_host::{Declaration, DeclaredOption};

use crate::nccl;
use crate::setting::{Given, Kind};
use crate::spelling::alike;
use crate::table::{self, Settings};

impl Settings {
    /// The options that the user has given a plugin.
    pub fn options(&self, plugin: &Declaration) -> BTreeMap<String, String> {
        let options = self.given_options(plugin).into_iter();
        options.map(|(name, (value, _))| (name, value)).collect()
    }

    /// The options that every net plugin gets, but for `interfaces`.
    pub fn network_options(&self) -> impl Iterator<Item = (String, String)> {
        let ports = self.port_range.as_ref();
        let ports = ports.map(|ports| ("port_range", format!("{}-{}", ports.start(), ports.end())));
        let seconds = |limit: Option<Duration>| limit.map_or(1e9, |time| time.as_secs_f64());
        let options = ports.into_iter().chain([
            ("patience", seconds(self.silence_timeout).to_string()),
            ("stop_patience", seconds(self.stopped_timeout).to_string()),
        ]);
        options.map(|(name, value)| (name.to_owned(), value))
    }

    /// Each option's value and where it came from. Its own wins over that of NCCL's variable.
    pub(crate) fn given_options(&self, plugin: &Declaration) -> BTreeMap<String, (String, &Given)> {
        let declared = plugin.options.as_deref().unwrap_or_default();
        let mut options = BTreeMap::new();
        for option in declared {
            if let Some(found) = self.variable_of(option) {
                options.insert(option.name.clone(), found);
            }
        }
        for (name, given) in self.sources.options(&plugin.name) {
            match declared.iter().find(|option| alike(&option.name, &name)) {
                Some(option) => {
                    options.insert(option.name.clone(), (self.resolve(given, option), given))
                }
                None => options.insert(name, (given.value.clone(), given)),
            };
        }
        options
    }

    /// The value of the variable of NCCL's that an option names. If that is one of our settings, it
    /// may also come from its `ANYCCL_*` variable or from the file.
    fn variable_of(&self, option: &DeclaredOption) -> Option<(String, &Given)> {
        let name = option.variable.strip_prefix("NCCL_")?;
        if let Some(setting) = table::ALL.iter().find(|s| s.nccl && s.name == name) {
            let given = self.sources.get(setting)?;
            return Some((self.resolve(given, option), given));
        }
        let given = self.sources.variables.get(&option.variable)?;
        match Kind::of_option(option.kind) {
            Kind::Integer => Some((nccl::integer(&given.value, 0)?.to_string(), given)),
            _ => Some((self.resolve(given, option), given)),
        }
    }

    fn resolve(&self, given: &Given, option: &DeclaredOption) -> String {
        let kind = Kind::of_option(option.kind);
        self.sources.resolve(given, kind, &option.choices)
    }
}
