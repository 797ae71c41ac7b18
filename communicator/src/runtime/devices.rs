//! Chooses and opens devices.

use anyccl_host::Plugin;
use anyccl_plugin_api::abi::{DEVICE_IS_HOST, ROLE_DEFAULT_DEVICE};

use super::Runtime;
use crate::{Device, Error, Result};

impl Runtime {
    /// The name of this rank's device plugin: `ANYCCL_DEVICE`, else the GPU runtime that the
    /// program uses, else the one that it has loaded, else the default device, which is the CPU.
    /// A runtime without a device does not count, and a tie is an error.
    pub fn device_plugin(&self) -> Result<String> {
        let catalogue = &self.0.catalogue;
        if let Some(name) = &self.settings().device {
            return Ok(catalogue.get(name)?.name);
        }
        let in_use = |plugin: &Plugin| plugin.current_device().is_some();
        for applies in [in_use, Plugin::runtime_is_idle] {
            // Counting starts a runtime, so it comes last.
            let found = (catalogue.loaded()).filter(|p| applies(p) && p.device_count().is_ok());
            let mut names: Vec<_> = found.map(|plugin| plugin.name).collect();
            if names.len() > 1 {
                return Err(Error::usage(format_args!(
                    "this program has the runtimes of both {}; set ANYCCL_DEVICE to this rank's",
                    names.join(" and ")
                )));
            }
            if let Some(name) = names.pop() {
                return Ok(name);
            }
        }
        Ok(self.default_plugin()?.name)
    }

    /// How many devices a plugin has here, or why it has none.
    pub fn device_count(&self, plugin: &str) -> Result<u32> {
        self.0.catalogue.get(plugin)?.device_count()
    }

    /// Opens a device, or gives the one that is open.
    pub fn device(&self, plugin: &str, ordinal: u32) -> Result<Device> {
        let mut devices = self.0.devices.lock();
        let key = (plugin.to_owned(), ordinal);
        if let Some(device) = devices.get(&key) {
            return Ok(device.clone());
        }
        let count = self.device_count(plugin)?;
        if ordinal >= count {
            return Err(Error::argument(format_args!(
                "there is no device {plugin}:{ordinal}; host {} has {count}",
                self.settings().host
            )));
        }
        let plugin = self.0.catalogue.get(plugin)?;
        let context = plugin.open_device(ordinal, &self.options(&plugin))?;
        let device = Device::new(context, ordinal, self.settings())?;
        Ok(devices.entry(key).or_insert(device).clone())
    }

    /// The calling thread's current device of [`device_plugin`](Self::device_plugin), or its first.
    pub fn default_device(&self) -> Result<Device> {
        let plugin = self.0.catalogue.get(&self.device_plugin()?)?;
        self.device(&plugin.name, plugin.current_device().unwrap_or(0))
    }

    /// The plugin that declares itself the default device. A plugin without declarations cannot, so
    /// failing that it is the first of those whose device is the host.
    fn default_plugin(&self) -> Result<Plugin> {
        let plugins = || self.0.catalogue.loaded().filter(|p| p.device().is_some());
        let is_host = |plugin: &Plugin| {
            let context = plugin.open_device(0, &self.options(plugin));
            let properties = context.and_then(|context| context.properties());
            properties.is_ok_and(|properties| properties.flags & DEVICE_IS_HOST != 0)
        };
        let undeclared = || plugins().filter(|plugin| plugin.declaration().options.is_none());
        let declared = plugins().find(|plugin| plugin.has_role(ROLE_DEFAULT_DEVICE));
        let found = declared.or_else(|| undeclared().find(is_host));
        found.ok_or_else(|| {
            Error::argument(format_args!(
                "this program uses no GPU runtime, and no plugin for the CPU can be loaded: {}",
                self.0.catalogue.describe()
            ))
        })
    }
}
