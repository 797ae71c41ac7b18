//! What took effect, and what did not, for people.

use std::collections::{BTreeMap, BTreeSet};

use anyccl_host::Declaration;
use anyccl_topology::Policy;
use serde::Serialize;

use crate::setting::Given;
use crate::sources::variable_prefix;
use crate::spelling::{alike, nearest};
use crate::syntax::Hidden;
use crate::table::{self, Settings};

/// One setting, for people.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct SettingReport {
    /// Its variable.
    pub name: String,
    /// Its value. Empty if it is unset and has no default. A secret's is `(hidden)`.
    pub value: String,
    /// Where the value came from, or `default`.
    pub origin: String,
    /// What it does.
    pub meaning: String,
    /// The variable of NCCL's that also sets it.
    pub alias: Option<String>,
}

/// One option that the user gave a plugin, for people.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct OptionReport {
    /// Its name.
    pub name: String,
    /// Its value. A secret's is `(hidden)`.
    pub value: String,
    /// Where the value came from.
    pub origin: String,
}

impl Settings {
    /// Every setting, with its value and origin.
    pub fn report(&self) -> Vec<SettingReport> {
        let report = table::ALL.iter().map(|setting| {
            let given = self.sources.get(setting);
            let value =
                given.map(|given| self.sources.resolve(given, setting.kind, setting.choices));
            SettingReport {
                name: format!("ANYCCL_{}", setting.name),
                value: value.map_or(setting.default.into(), |value| shown(setting.name, value)),
                origin: given.map_or("default", |given| &given.origin).into(),
                meaning: setting.meaning.into(),
                alias: setting.nccl.then(|| format!("NCCL_{}", setting.name)),
            }
        });
        report.collect()
    }

    /// The value of one setting, as [`report`](Self::report) shows it.
    pub fn value_of(&self, variable: &str) -> String {
        let found = self.report().into_iter().find(|each| each.name == variable);
        found.map(|each| each.value).unwrap_or_default()
    }

    /// The options that the user gave a plugin. Given only its name, it knows of no declarations.
    pub fn option_report(&self, plugin: impl Into<Declaration>) -> Vec<OptionReport> {
        let options = self.given_options(&plugin.into()).into_iter();
        let report = options.map(|(name, (value, given))| OptionReport {
            value: shown(&name, value),
            origin: given.origin.clone(),
            name,
        });
        report.collect()
    }

    /// NCCL's variables that are set but lose to ours, each with the origin of the value that won.
    pub fn overridden(&self) -> BTreeMap<String, &str> {
        let aliased = table::ALL.iter().filter(|setting| setting.nccl);
        let losers = aliased.filter_map(|setting| {
            let alias = format!("NCCL_{}", setting.name);
            let given = self.sources.variables.get(&alias)?;
            let winner = self.sources.get(setting)?;
            (given.origin != winner.origin).then_some((alias, winner.origin.as_str()))
        });
        losers.collect()
    }

    /// The variables that are set, but that neither anyccl nor one of `plugins` knows.
    pub fn without_effect(&self, plugins: &[&str]) -> Vec<&str> {
        let prefixes: Vec<_> = plugins.iter().map(|p| variable_prefix(p)).collect();
        let overridden = self.overridden();
        let unread = self.sources.variables.iter().filter(|(name, given)| {
            // These two say how the others are read.
            !matches!(name.as_str(), "NCCL_CONF_FILE" | "NCCL_NO_CACHE")
                && !self.is_setting(given)
                && !overridden.contains_key(*name)
                && !prefixes.iter().any(|prefix| name.starts_with(prefix))
        });
        unread.map(|(name, _)| name.as_str()).collect()
    }

    /// What looks like a mistake, given the names of the plugins that are here. None is an error,
    /// since one file may serve hosts with different plugins, or with other releases of them.
    ///
    /// `declare` is called only for a plugin that has been given options, since it may load it.
    pub fn warnings(&self, plugins: &[&str], declare: impl Fn(&str) -> Declaration) -> Vec<String> {
        let unknown = |name: &str, origin: &str| {
            let nearest = nearest(name, plugins.iter().copied()).unwrap_or_default();
            format!("{origin}: there is no plugin {name:?} here; the nearest name is {nearest:?}")
        };
        let mut warnings = self.unknown_variables(plugins);
        warnings.extend_from_slice(&self.sources.surprises);
        warnings.extend(self.check_algorithms().err().map(|error| error.to_string()));
        for Given { value, origin, .. } in self.sources.file.plugins.iter().map(|s| &s.plugin) {
            if !plugins.iter().any(|name| alike(name, value)) {
                warnings.push(unknown(value, origin));
            }
        }
        if let Some(given) = self.sources.get(&table::RULES) {
            let named = self.rules.iter().flat_map(|rule| &rule.transports);
            let named = BTreeSet::from_iter(named.filter(|name| !plugins.contains(&name.as_str())));
            warnings.extend(named.into_iter().map(|name| unknown(name, &given.origin)));
        }
        for plugin in plugins {
            warnings.extend(self.unknown_options(plugin, &declare));
        }
        for folder in &self.plugin_path {
            if let Err(error) = folder.read_dir() {
                let folder = folder.display();
                warnings.push(format!("cannot read the plugin folder {folder}: {error}"));
            }
        }
        warnings
    }

    fn unknown_variables(&self, plugins: &[&str]) -> Vec<String> {
        let unread = self.without_effect(plugins).into_iter();
        // Job scripts set many of NCCL's; one of our own is more likely a typo.
        let ours = unread.filter_map(|name| name.strip_prefix("ANYCCL_"));
        let warnings = ours.map(|name| {
            let nearest = nearest(name, table::ALL.iter().map(|s| s.name)).unwrap_or_default();
            format!("ANYCCL_{name} is set, but is not a setting; the nearest is ANYCCL_{nearest}")
        });
        warnings.collect()
    }

    fn unknown_options(&self, plugin: &str, declare: impl Fn(&str) -> Declaration) -> Vec<String> {
        let mut given = self.sources.options(plugin);
        given.retain(|(_, given)| !self.is_setting(given));
        let declared = (!given.is_empty()).then(|| declare(plugin).options);
        let Some(declared) = declared.flatten() else {
            return Vec::new();
        };
        let known = || declared.iter().map(|option| option.name.as_str());
        given.retain(|(name, _)| !known().any(|known| alike(known, name)));
        let warnings = given.into_iter().map(|(name, Given { origin, .. })| {
            let hint = nearest(&name, known()).map(|name| format!("; the nearest is {name:?}"));
            let hint = hint.unwrap_or_default();
            format!("{origin}: {plugin} has no option {name:?}{hint}")
        });
        warnings.collect()
    }

    fn is_setting(&self, given: &Given) -> bool {
        let mut read = table::ALL.iter().filter_map(|s| self.sources.get(s));
        read.any(|read| read.origin == given.origin)
    }
}

/// The settings that all ranks must share, each as its variable and its value in `policy`.
pub fn shared_settings(policy: &Policy) -> [(&'static str, String); 5] {
    let Policy {
        reproducible,
        algorithms,
        lanes,
        chunk_bytes,
        rules,
    } = policy;
    let number = |number: Option<u64>| number.map(|n| n.to_string()).unwrap_or_default();
    let rules: Vec<_> = rules.iter().map(ToString::to_string).collect();
    [
        ("ANYCCL_REPRODUCIBLE", u8::from(*reproducible).to_string()),
        ("ANYCCL_ALGO", algorithms.clone()),
        ("ANYCCL_LANES", number(lanes.map(u64::from))),
        ("ANYCCL_CHUNK_BYTES", number(*chunk_bytes)),
        ("ANYCCL_RULES", rules.join(";")),
    ]
}

fn shown(name: &str, value: String) -> String {
    let name = name.to_lowercase();
    let secrets = ["secret", "password", "token"];
    match secrets.iter().any(|word| name.contains(word)) {
        true => format!("{:?}", Hidden(value)),
        false => value,
    }
}
