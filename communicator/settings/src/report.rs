//! What took effect, and what did not, for people.

use std::collections::BTreeMap;

use crate::document::{alike, nearest};

use super::sources::{Given, variable_prefix};
use super::{HIDDEN, Settings, table};

/// One setting, for people.
#[derive(Clone, Debug, PartialEq, Eq)]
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
#[derive(Clone, Debug, PartialEq, Eq)]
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
            let value = given.map(|given| self.resolved(given, setting.kind));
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

    /// The options that the user gave a plugin.
    pub fn option_report(&self, plugin: &str) -> Vec<OptionReport> {
        let options = self.given_options(plugin).into_iter();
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
            let (given, winner) = (
                self.sources.variables.get(&alias)?,
                self.sources.get(setting)?,
            );
            (given.origin != winner.origin).then_some((alias, winner.origin.as_str()))
        });
        losers.collect()
    }

    /// The variables that are set, but that neither anyccl nor one of `plugins` knows.
    pub fn without_effect(&self, plugins: &[&str]) -> Vec<&str> {
        let prefixes: Vec<_> = plugins.iter().map(|p| variable_prefix(p)).collect();
        let overridden = self.overridden();
        let unread = self.sources.variables.iter().filter(|(name, given)| {
            *name != "NCCL_CONF_FILE"
                && !self.is_setting(given)
                && !overridden.contains_key(*name)
                && !prefixes.iter().any(|prefix| name.starts_with(prefix))
        });
        unread.map(|(name, _)| name.as_str()).collect()
    }

    /// What looks like a slip, given the plugins that are here. None is an error, since one file may
    /// serve hosts with different plugins, and a plugin may be newer than the core.
    pub fn slips(&self, plugins: &[&str]) -> Vec<String> {
        let shipped = table::OPTIONS.iter().flat_map(|option| option.plugins);
        let mut known: Vec<_> = plugins.iter().chain(shipped).copied().collect();
        known.sort();
        known.dedup();
        let unknown = |name: &str, origin: &str| {
            let nearest = nearest(name, known.iter().copied()).unwrap_or_default();
            format!("{origin}: there is no plugin {name:?} here; the nearest name is {nearest:?}")
        };

        let mut slips = self.unknown_variables(&known);
        slips.extend_from_slice(&self.sources.surprises);
        for Given { value, origin, .. } in self.sources.file.plugins.iter().map(|s| &s.plugin) {
            if !known.iter().any(|name| alike(name, value)) {
                slips.push(unknown(value, origin));
            }
        }
        if let Some(given) = self.sources.get(&table::RULES) {
            let named = self.policy.rules.iter().flat_map(|rule| rule.transports());
            let named = named.filter(|name| !known.contains(&name.as_str()));
            slips.extend(named.map(|name| unknown(name, &given.origin)));
        }
        slips.extend(known.iter().flat_map(|name| self.unknown_options(name)));
        for folder in &self.plugin_path {
            if let Err(error) = folder.read_dir() {
                let folder = folder.display();
                slips.push(format!("cannot read the plugin folder {folder}: {error}"));
            }
        }
        slips
    }

    fn unknown_variables(&self, plugins: &[&str]) -> Vec<String> {
        let unread = self.without_effect(plugins).into_iter();
        // Job scripts set many of NCCL's; one of our own is more likely a slip.
        let ours = unread.filter_map(|name| name.strip_prefix("ANYCCL_"));
        let slips = ours.map(|name| {
            let nearest = nearest(name, table::ALL.iter().map(|s| s.name)).unwrap_or_default();
            format!("ANYCCL_{name} is set, but is not a setting; the nearest is ANYCCL_{nearest}")
        });
        slips.collect()
    }

    /// Only the options of the shipped plugins are known.
    fn unknown_options(&self, plugin: &str) -> Vec<String> {
        let known: Vec<_> = table::options_of(plugin).map(|o| o.name).collect();
        let options = self.sources.options(plugin).into_iter();
        let options = options.filter(|(name, _)| !known.contains(&name.as_str()));
        let options = options.filter(|(_, given)| !self.is_setting(given));
        let slips = options.filter_map(|(name, Given { origin, .. })| {
            let nearest = nearest(&name, known.iter().copied())?;
            Some(format!(
                "{origin}: {plugin} has no option {name:?}; the nearest is {nearest:?}"
            ))
        });
        slips.collect()
    }

    fn is_setting(&self, given: &Given) -> bool {
        let mut read = table::ALL.iter().filter_map(|s| self.sources.get(s));
        read.any(|read| read.origin == given.origin)
    }
}

fn shown(name: &str, value: String) -> String {
    let name = name.to_lowercase();
    let secrets = ["secret", "password", "token"];
    match secrets.iter().any(|word| name.contains(word)) {
        true => HIDDEN.into(),
        false => value,
    }
}
