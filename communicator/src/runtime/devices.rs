//! Chooses and opens devices.

use std::ffi::c_void;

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
        if let Some((name, _)) = self.settings().chosen_device() {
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
        // SAFETY: there is no context to vouch for.
        unsafe { self.open_device(plugin, ordinal, None) }
    }

    /// Like [`device`](Self::device), within the application's own context, such as a `cl_context`
    /// or a pointer to a `sycl::context`. The plugin must have the extension `context`.
    ///
    /// # Safety
    ///
    /// `context` must be a live context of the plugin's runtime. The device stays open for as long
    /// as this runtime, and no other context may be given with the same address meanwhile.
    pub unsafe fn device_in(
        &self,
        plugin: &str,
        ordinal: u32,
        context: *mut c_void,
    ) -> Result<Device> {
        // SAFETY: the context is live.
        unsafe { self.open_device(plugin, ordinal, Some(context)) }
    }

    /// The device that `ANYCCL_DEVICE` numbers, else the calling thread's current device of
    /// [`device_plugin`](Self::device_plugin), else its first.
    pub fn default_device(&self) -> Result<Device> {
        let (plugin, ordinal) = self.default_choice()?;
        self.device(&plugin, ordinal)
    }

    /// The plugin and ordinal of [`default_device`](Self::default_device), which it does not open.
    pub fn default_choice(&self) -> Result<(String, u32)> {
        let plugin = self.0.catalogue.get(&self.device_plugin()?)?;
        let chosen = self.settings().chosen_device().and_then(|chosen| chosen.1);
        let (name, current) = (&plugin.name, plugin.current_device());
        if let Some((chosen, current)) = chosen.zip(current).filter(|(a, b)| a != b) {
            return Err(Error::argument(format_args!(
                "ANYCCL_DEVICE is {name}:{chosen}, but this thread uses {name}:{current}, where its \
                 buffers would be; make them agree, or set ANYCCL_DEVICE={name}"
            )));
        }
        Ok((plugin.name, chosen.or(current).unwrap_or(0)))
    }

    /// The processor.
    pub(crate) fn host_device(&self) -> Result<Device> {
        self.device(&self.default_plugin()?.name, 0)
    }

    /// # Safety
    ///
    /// `native` must be a live context of the plugin's runtime, if there is one.
    unsafe fn open_device(
        &self,
        plugin: &str,
        ordinal: u32,
        native: Option<*mut c_void>,
    ) -> Result<Device> {
        let mut devices = self.0.devices.lock();
        let key = (plugin.to_owned(), ordinal, native.map(<*mut _>::addr));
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
        let options = self.options(&plugin);
        let context = match native {
            // SAFETY: the context is live.
            Some(native) => unsafe { plugin.open_device_in(ordinal, native, &options) }?,
            None => plugin.open_device(ordinal, &options)?,
        };
        let device = Device::new(context, ordinal, self.settings())?;
        Ok(devices.entry(key).or_insert(device).clone())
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
