//! What the communicators of a process share.

mod addresses;
mod cores;
mod devices;
mod logging;
mod process;
mod report;
mod transports;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use addresses::HostAddresses;
use anyccl_control::{ControlThread, configured_id, interfaces, launched_id, open_rendezvous};
use anyccl_host::{NetContext, Plugin};
use anyccl_loader::Catalogue;
use anyccl_process::PerProcess;
use anyccl_socket::Key;
use cores::CoreShare;
pub(crate) use cores::Cores;
pub use report::{Contents, PluginReport};
pub(crate) use transports::Misconfigured;

use crate::{BUILD, Device, Launch, Result, Settings, UniqueId};

/// Settings, plugins and open devices: what a process's communicators share. Clones are the same.
///
/// Making one installs a `tracing` subscriber that obeys `NCCL_DEBUG`, unless the program has
/// installed its own before. It also raises the process's soft limit on open files to the hard one.
#[derive(Clone)]
pub struct Runtime(Arc<Parts>);

struct Parts {
    settings: Settings,
    catalogue: Arc<Catalogue>,
    devices: Arc<PerProcess<Devices>>,
    nets: Arc<PerProcess<Nets>>,
    core_share: Arc<CoreShare>,
    control_thread: Arc<ControlThread>,
}

/// By the plugin's name, the ordinal, and the address of the application's context.
type Devices = BTreeMap<(String, u32, Option<usize>), Device>;

/// By the plugin's name and the interfaces that it was given.
type Nets = BTreeMap<(String, String), Arc<NetContext>>;

impl Runtime {
    /// A runtime with the settings of [`Settings::load`].
    pub fn from_env() -> Result<Self> {
        Self::new(Settings::load()?)
    }

    /// Finds the plugins. None is loaded until it is wanted.
    pub fn new(settings: Settings) -> Result<Self> {
        let catalogue = Catalogue::search(&settings.plugin_path);
        process::prepare(&settings, &catalogue);
        Ok(Self(Arc::new(Parts {
            settings,
            catalogue: Arc::new(catalogue),
            devices: Arc::default(),
            nets: Arc::default(),
            core_share: Arc::default(),
            control_thread: Arc::default(),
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
            control_thread: self.0.control_thread.clone(),
        }))
    }

    pub(crate) fn control_thread(&self) -> &ControlThread {
        &self.0.control_thread
    }

    /// Its settings.
    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    pub(crate) fn core_share(&self) -> &CoreShare {
        &self.0.core_share
    }

    /// The options that the user has given a plugin.
    fn options(&self, plugin: &Plugin) -> BTreeMap<String, String> {
        self.settings().options(&plugin.declaration())
    }

    /// Makes the id of a new communicator, whose ranks meet on a thread of this process.
    pub fn unique_id(&self) -> Result<UniqueId> {
        let settings = self.settings();
        configured_id(settings).unwrap_or_else(|| {
            open_rendezvous(
                interfaces::usable(settings)?,
                settings,
                BUILD,
                Key::random()?,
            )
        })
    }

    /// Like [`unique_id`](Self::unique_id), for ranks that are all on this host. They meet on
    /// loopback, whatever `ANYCCL_COMM_ID` says.
    pub fn local_id(&self) -> Result<UniqueId> {
        let loopback = vec![interfaces::loopback(self.settings())];
        open_rendezvous(loopback, self.settings(), BUILD, Key::random()?)
    }

    /// The id of the job that a launcher has started. Each rank makes it for itself.
    pub fn id_for(&self, launch: &Launch) -> Result<UniqueId> {
        match launch.size {
            1 => self.local_id(),
            _ => launched_id(self.settings(), launch),
        }
    }
}
