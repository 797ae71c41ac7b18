//! What the plugins offer and what the settings did, for people.

use std::path::PathBuf;

use anyccl_host::Plugin;
use anyccl_plugin_api::abi::{DeviceProperties, PortProperties};

use super::{Runtime, process};
use crate::{OptionReport, Result, Settings};

/// One plugin, for people.
#[derive(Clone, Debug)]
pub struct PluginReport {
    /// Its name.
    pub name: String,
    /// Its file, or `built in`.
    pub origin: String,
    /// Its own version. Empty if it did not load.
    pub version: String,
    /// What it offers here, or why it is skipped.
    pub contents: Result<Contents>,
}

/// What a plugin offers on this host.
#[derive(Clone, Debug)]
pub enum Contents {
    /// It is a device plugin.
    Devices {
        /// The optional tables that it has.
        capabilities: Vec<&'static str>,
        /// Its devices, by ordinal.
        devices: Vec<DeviceProperties>,
    },
    /// It is a net plugin.
    Ports {
        /// The optional tables that it has.
        capabilities: Vec<&'static str>,
        /// Its ports, best first.
        ports: Vec<PortProperties>,
    },
}

impl Runtime {
    /// Loads and opens every plugin, and says what each offers or why it cannot run.
    pub fn plugins(&self) -> Vec<PluginReport> {
        let catalogue = &self.0.catalogue;
        let reports = catalogue.names().map(|name| {
            let plugin = catalogue.get(name);
            PluginReport {
                name: name.to_owned(),
                origin: catalogue.origin(name),
                version: plugin.as_ref().map(Plugin::version).unwrap_or_default(),
                contents: plugin.and_then(|plugin| self.contents(&plugin)),
            }
        });
        reports.collect()
    }

    /// Loads every plugin, and gives each library in the plugin folders that is skipped, with
    /// the reason.
    pub fn skipped_files(&self) -> Vec<(PathBuf, String)> {
        self.0.catalogue.skipped_files()
    }

    /// What looks like a mistake in the settings, such as options for a plugin that does not exist.
    pub fn slips(&self) -> Vec<String> {
        process::warnings(self.settings(), &self.0.catalogue)
    }

    /// The options that a plugin gets from the user, those from NCCL's variables included.
    pub fn option_report(&self, plugin: &str) -> Vec<OptionReport> {
        self.settings()
            .option_report(self.0.catalogue.declaration(plugin))
    }

    /// Loads every plugin, and gives the JSON Schema of the settings file with their options.
    pub fn schema(&self) -> String {
        let declarations = self.0.catalogue.loaded().map(|plugin| plugin.declaration());
        Settings::schema_with(&Vec::from_iter(declarations))
    }

    fn contents(&self, plugin: &Plugin) -> Result<Contents> {
        if plugin.net().is_some() {
            let net = self.net(plugin)?;
            return Ok(Contents::Ports {
                capabilities: net.capabilities(),
                ports: net.ports.clone(),
            });
        }
        let mut capabilities = Vec::new();
        let mut devices = Vec::new();
        for ordinal in 0..plugin.device_count()? {
            let context = plugin.open_device(ordinal, &self.options(plugin))?;
            capabilities = context.capabilities();
            devices.push(context.properties()?);
        }
        Ok(Contents::Devices {
            capabilities,
            devices,
        })
    }
}
