use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyccl_host::{NetContext, Plugin};
use anyccl_plugin_api::abi::{DeviceProperties, PortProperties};
use anyccl_process::PerProcess;

use crate::communicator::{CoreShare, Misconfigured};
use crate::{Device, Error, Launch, Result, Settings, UniqueId, control, interfaces};
use anyccl_loader::Catalogue;

/// Settings, plugins and open devices: what a process's communicators share. Clones are the same.
///
/// Making one installs a `tracing` subscriber that obeys `NCCL_DEBUG`, unless the program has
/// installed its own before.
#[derive(Clone)]
pub struct Runtime(Arc<Parts>);

struct Parts {
    settings: Settings,
    catalogue: Arc<Catalogue>,
    devices: Arc<PerProcess<BTreeMap<(String, u32), Device>>>,
    nets: Arc<PerProcess<Nets>>,
    core_share: Arc<CoreShare>,
}

/// By the plugin's name and the interfaces that it was given.
type Nets = BTreeMap<(String, String), Arc<NetContext>>;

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

/// The device plugin of a rank that uses no GPU runtime.
const HOST_PLUGIN: &str = "cpu";
/// The net plugin that loads those of NCCL.
const ADAPTER: &str = "nccl-net";

impl Runtime {
    /// A runtime with the settings of [`Settings::load`].
    pub fn from_env() -> Result<Self> {
        Self::new(Settings::load()?)
    }

    /// Finds the plugins. None is loaded until it is wanted.
    pub fn new(settings: Settings) -> Result<Self> {
        let catalogue = Catalogue::search(&settings.plugin_path);
        static IS_PREPARED: PerProcess<bool> = PerProcess::new();
        let mut is_prepared = IS_PREPARED.lock();
        if !std::mem::replace(&mut *is_prepared, true) {
            crate::logging::Log::new(&settings).install();
            log_settings(&settings, &catalogue);
            allow_all_descriptors();
        }
        Ok(Self(Arc::new(Parts {
            settings,
            catalogue: Arc::new(catalogue),
            devices: Arc::default(),
            nets: Arc::default(),
            core_share: Arc::default(),
        })))
    }

    /// A runtime with other settings, which shares this one's plugins, devices and nets. Each of
    /// those keeps the options that it was first opened with.
    pub fn with_settings(&self, settings: Settings) -> Self {
        Self(Arc::new(Parts {
            settings,
            catalogue: self.0.catalogue.clone(),
            devices: self.0.devices.clone(),
            nets: self.0.nets.clone(),
            core_share: self.0.core_share.clone(),
        }))
    }

    /// Its settings.
    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    pub(crate) fn loaded_plugins(&self) -> impl Iterator<Item = Plugin> {
        self.0.catalogue.loaded()
    }

    pub(crate) fn core_share(&self) -> &CoreShare {
        &self.0.core_share
    }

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

    /// Loads every plugin, and gives each library in the plugin folders that is passed over, with
    /// the reason.
    pub fn skipped_files(&self) -> Vec<(PathBuf, String)> {
        self.0.catalogue.skipped_files()
    }

    /// What looks like a slip in the settings, such as options for a plugin that does not exist.
    pub fn slips(&self) -> Vec<String> {
        let plugins: Vec<_> = self.0.catalogue.names().collect();
        self.settings().slips(&plugins)
    }

    /// The IP interfaces that this rank may use, best first, as `NAME=ADDRESS,NAME=ADDRESS`.
    pub fn interfaces(&self) -> Result<String> {
        Ok(interfaces::describe(&interfaces::usable(self.settings())?))
    }

    /// The names of the transports that this rank may use, best first. It fails if one of them
    /// rejects its options.
    pub fn transport_names(&self) -> Result<Vec<String>> {
        let (nets, mut misconfigured) = self.transports(false)?;
        match misconfigured.pop() {
            Some(each) => Err(each.error),
            None => Ok(nets.iter().map(|net| net.plugin.name.clone()).collect()),
        }
    }

    /// The name of this rank's device plugin: `ANYCCL_DEVICE`, else the GPU runtime that the
    /// program uses, else the one that it has loaded, else `cpu`. A runtime without a device does
    /// not count, and a tie is an error.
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
        Ok(catalogue.get(HOST_PLUGIN)?.name)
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
        let options = self.settings().options(plugin);
        let context = self
            .0
            .catalogue
            .get(plugin)?
            .open_device(ordinal, &options)?;
        let device = Device::new(context, ordinal, self.settings())?;
        Ok(devices.entry(key).or_insert(device).clone())
    }

    /// The calling thread's current device of [`device_plugin`](Self::device_plugin), or its first.
    pub fn default_device(&self) -> Result<Device> {
        let plugin = self.0.catalogue.get(&self.device_plugin()?)?;
        self.device(&plugin.name, plugin.current_device().unwrap_or(0))
    }

    /// Makes the id of a new communicator, whose ranks meet on a thread of this process.
    pub fn unique_id(&self) -> Result<UniqueId> {
        UniqueId::configured(self.settings(), Default::default())
            .unwrap_or_else(|| control::host_meeting(self.settings()))
    }

    /// Like [`unique_id`](Self::unique_id), for ranks that are all on this host. They meet on
    /// loopback, whatever `ANYCCL_COMM_ID` says.
    pub fn local_id(&self) -> Result<UniqueId> {
        control::host_local_meeting(self.settings())
    }

    /// The id of the job that a launcher has started. Each rank makes it for itself.
    pub fn id_for(&self, launch: &Launch) -> Result<UniqueId> {
        match launch.size {
            1 => self.local_id(),
            _ => UniqueId::launched(self.settings(), launch),
        }
    }

    /// The transports that this rank may use, best first, and those that reject their options. If
    /// all ranks `are_local`, they listen only on loopback.
    pub(crate) fn transports(
        &self,
        are_local: bool,
    ) -> Result<(Vec<Arc<NetContext>>, Vec<Misconfigured>)> {
        let (settings, catalogue) = (self.settings(), &self.0.catalogue);
        let interfaces = match are_local {
            true => interfaces::describe(&[interfaces::loopback(settings)]),
            false => self.interfaces()?,
        };
        let mut plugins: Vec<_> = match &settings.transports {
            Some(names) => (names.iter().map(|name| catalogue.get(name)))
                // A file that cannot load is skipped, but a name without a file is a mistake.
                .filter(
                    |found| !matches!(found, Err(e) if e.kind() == crate::ErrorKind::Unsupported),
                )
                .collect::<Result<_>>()
                .map_err(|error| error.within("ANYCCL_TRANSPORTS"))?,
            None => catalogue.loaded().filter(|p| p.net().is_some()).collect(),
        };
        plugins.retain(|plugin| !settings.excluded_transports.contains(&plugin.name.as_str()));

        let (mut nets, mut misconfigured) = (Vec::new(), Vec::new());
        for plugin in plugins {
            match self.net_on(&plugin, &interfaces) {
                Ok(net) => nets.push(net),
                Err(error) if plugin.net().is_none() => return Err(error),
                Err(error) if error.kind() == crate::ErrorKind::InvalidArgument => {
                    misconfigured.push(Misconfigured::new(plugin.name, error, settings));
                }
                Err(error) => tracing::info!(target: "INIT", "skipping a transport: {error}"),
            }
        }
        if settings.transports.is_none() {
            nets.sort_by_key(|net| std::cmp::Reverse((net.maps(), net.ports[0].speed)));
        }
        if let Some(networks) = &self.networks() {
            nets.retain(|net| net.maps() || networks.contains(&net.plugin.name));
            misconfigured.retain(|each| networks.contains(&each.transport));
            let has_one = nets.iter().any(|net| networks.contains(&net.plugin.name));
            if !has_one && misconfigured.is_empty() {
                return Err(Error::argument(format_args!(
                    "NCCL_NET asks for {}, which is not among this rank's transports; \
                     `anyccl info` lists them",
                    networks.join(" or ")
                )));
            }
        }
        Ok((nets, misconfigured))
    }

    /// Why this rank does not use a transport, or nothing if it may.
    pub fn why_unused(&self, transport: &str) -> Option<String> {
        let settings = self.settings();
        let lacks = |list: &Option<Vec<String>>| {
            (list.as_ref()).is_some_and(|names| !names.iter().any(|name| name == transport))
        };
        if settings.excluded_transports.contains(&transport) {
            return Some("NCCL_IB_DISABLE rules it out".into());
        }
        if lacks(&settings.transports) {
            return Some("ANYCCL_TRANSPORTS does not list it".into());
        }
        match (self.0.catalogue.get(transport)).and_then(|plugin| self.net(&plugin)) {
            Err(error) => Some(error.to_string()),
            Ok(net) if !net.maps() && lacks(&self.networks()) => {
                Some("NCCL_NET names another transport".into())
            }
            Ok(_) => None,
        }
    }

    /// What `NCCL_NET` allows. A name that is no plugin's may be that of one of NCCL's own.
    fn networks(&self) -> Option<Vec<String>> {
        let mut names = self.settings().networks.clone()?;
        if matches!(&names[..], [name] if self.0.catalogue.names().all(|known| known != name)) {
            names.push(ADAPTER.into());
        }
        Some(names)
    }

    fn net(&self, plugin: &Plugin) -> Result<Arc<NetContext>> {
        self.net_on(plugin, &self.interfaces()?)
    }

    fn net_on(&self, plugin: &Plugin, interfaces: &str) -> Result<Arc<NetContext>> {
        let mut nets = self.0.nets.lock();
        let key = (plugin.name.clone(), interfaces.to_owned());
        if let Some(net) = nets.get(&key) {
            return Ok(net.clone());
        }
        let mut options = self.settings().options(&plugin.name);
        options.insert("interfaces".into(), interfaces.to_owned());
        options.extend(self.settings().network_options());
        let net = Arc::new(plugin.open_net(&options)?);
        Ok(nets.entry(key).or_insert(net).clone())
    }

    fn contents(&self, plugin: &Plugin) -> Result<Contents> {
        if plugin.net().is_some() {
            let net = self.net(plugin)?;
            return Ok(Contents::Ports {
                capabilities: net.capabilities(),
                ports: net.ports.clone(),
            });
        }
        let (mut capabilities, mut devices) = (Vec::new(), Vec::new());
        for ordinal in 0..plugin.device_count()? {
            let context = plugin.open_device(ordinal, &self.settings().options(&plugin.name))?;
            capabilities = context.capabilities();
            devices.push(context.properties()?);
        }
        Ok(Contents::Devices {
            capabilities,
            devices,
        })
    }
}

fn log_settings(settings: &Settings, catalogue: &Catalogue) {
    for setting in settings.report().iter().filter(|s| s.origin != "default") {
        let (name, value, origin) = (&setting.name, &setting.value, &setting.origin);
        tracing::info!(target: "ENV", "{name} is {value}, from {origin}");
    }
    for (name, winner) in settings.overridden() {
        tracing::info!(target: "ENV", "{name} is set, but is overridden by {winner}");
    }
    let plugins: Vec<_> = catalogue.names().collect();
    for name in settings.without_effect(&plugins) {
        if name.starts_with("NCCL_") {
            tracing::info!(target: "ENV", "{name} is set, but has no effect on anyccl");
        }
    }
    for slip in settings.slips(&plugins) {
        tracing::warn!("{slip}");
    }
}

/// A link may hold a descriptor, and the usual soft limit of 1,024 is soon reached.
fn allow_all_descriptors() {
    use rustix::process::{Resource, getrlimit, setrlimit};
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    if let Err(error) = setrlimit(Resource::Nofile, limit) {
        tracing::info!(target: "INIT", "cannot raise the limit on open files: {error}");
    }
}
