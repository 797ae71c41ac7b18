//! Chooses and opens transports.

use std::sync::Arc;

use anyccl_control::{interfaces, relay};
use anyccl_host::{NetContext, Plugin};
use anyccl_plugin_api::abi::{ROLE_LAST_RESORT, ROLE_NCCL_ADAPTER, ROLE_RDMA};
use serde::{Deserialize, Serialize};

use super::Runtime;
use crate::{Error, ErrorKind, Result};

/// The networks that are built into NCCL. Any other name may be that of one of its plugins.
const NCCL_NETWORKS: [&str; 2] = ["socket", "ib"];

/// A transport that rejects its options.
#[derive(Serialize, Deserialize)]
pub(crate) struct Misconfigured {
    pub transport: String,
    pub error: Error,
    /// The rank's transports, best first, as far as that is known without opening this one.
    pub order: Vec<String>,
}

impl Runtime {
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

    /// Why this rank does not use a transport, or `None` if it may.
    pub fn why_unused(&self, transport: &str) -> Option<String> {
        let lacks = |list: &Option<Vec<String>>| {
            (list.as_ref()).is_some_and(|names| !names.iter().any(|name| name == transport))
        };
        let plugin = self.0.catalogue.get(transport);
        if plugin.as_ref().is_ok_and(|plugin| self.is_disabled(plugin)) {
            return Some("NCCL_IB_DISABLE rules it out".into());
        }
        if lacks(&self.settings().transports) {
            return Some("ANYCCL_TRANSPORTS does not list it".into());
        }
        match plugin.and_then(|plugin| self.net(&plugin)) {
            Err(error) => Some(error.to_string()),
            Ok(net) if !net.maps() && lacks(&self.selected_by_net()) => {
                Some("NCCL_NET names another transport".into())
            }
            Ok(_) => None,
        }
    }

    /// The transports that this rank may use, best first, and those that reject their options. If
    /// all ranks `are_local`, they listen only on loopback.
    pub(crate) fn transports(
        &self,
        are_local: bool,
    ) -> Result<(Vec<Arc<NetContext>>, Vec<Misconfigured>)> {
        let settings = self.settings();
        let interfaces = match are_local {
            true => interfaces::describe(&[interfaces::loopback(settings)]),
            false => self.interfaces()?,
        };
        let mut nets = Vec::new();
        let mut misconfigured = Vec::new();
        for plugin in self.allowed_plugins()? {
            match self.net_on(&plugin, &interfaces, !are_local) {
                Ok(net) => nets.push(net),
                Err(error) if plugin.net().is_none() => return Err(error),
                Err(error) if error.kind() == ErrorKind::InvalidArgument => {
                    let last_resort = || self.plugins_with(ROLE_LAST_RESORT);
                    let usual = || [vec![plugin.name.clone()], last_resort()].concat();
                    misconfigured.push(Misconfigured {
                        order: settings.transports.clone().unwrap_or_else(usual),
                        transport: plugin.name,
                        error,
                    });
                }
                Err(error) => tracing::info!(target: "INIT", "skipping a transport: {error}"),
            }
        }
        if settings.transports.is_none() {
            nets.sort_by_key(|net| std::cmp::Reverse((net.maps(), net.ports[0].speed)));
        }
        if let Some((selected, name)) = self.selected_by_net().zip(settings.net.as_ref()) {
            nets.retain(|net| net.maps() || selected.contains(&net.plugin.name));
            misconfigured.retain(|each| selected.contains(&each.transport));
            let has_one = nets.iter().any(|net| selected.contains(&net.plugin.name));
            if !has_one && misconfigured.is_empty() {
                return Err(Error::argument(format_args!(
                    "NCCL_NET asks for {name}, which is not among this rank's transports; \
                     `anyccl info` lists them"
                )));
            }
        }
        Ok((nets, misconfigured))
    }

    /// The plugins that `NCCL_NET` selects, by their names or aliases, if it is set.
    pub(crate) fn selected_by_net(&self) -> Option<Vec<String>> {
        let wanted = self.settings().net.as_ref()?.to_lowercase();
        let wanted = Vec::from_iter(wanted.split(',').map(str::trim));
        let catalogue = &self.0.catalogue;
        let is_wanted = |name: &&str| {
            let mut aliases = catalogue.declaration(name).aliases.into_iter();
            wanted.contains(name) || aliases.any(|alias| wanted.contains(&&*alias.to_lowercase()))
        };
        let selected = Vec::from_iter(catalogue.names().filter(is_wanted).map(str::to_owned));
        match wanted[..] {
            [name] if selected.is_empty() && !NCCL_NETWORKS.contains(&name) => {
                Some(self.plugins_with(ROLE_NCCL_ADAPTER))
            }
            _ => Some(selected),
        }
    }

    /// The names of the plugins that declare a role.
    pub(crate) fn plugins_with(&self, role: u32) -> Vec<String> {
        let plugins = self.0.catalogue.loaded().filter(|p| p.has_role(role));
        plugins.map(|plugin| plugin.name).collect()
    }

    /// Whether a transport declares a role, or `None` if it cannot be loaded here.
    pub(crate) fn has_role(&self, transport: &str, role: u32) -> Option<bool> {
        Some(self.0.catalogue.get(transport).ok()?.has_role(role))
    }

    /// Why this rank has no RDMA transport. A plugin that does not load cannot say whether it is
    /// one, and a missing libibverbs has just that effect, so such plugins are listed too.
    pub(crate) fn why_no_rdma(&self) -> String {
        let names = self.0.catalogue.names();
        let names = names.filter(|name| self.has_role(name, ROLE_RDMA) != Some(false));
        let why = |name| Some(format!("{name}: {}", self.why_unused(name)?));
        match Vec::from_iter(names.filter_map(why)) {
            reasons if reasons.is_empty() => "no RDMA plugin is installed".into(),
            reasons => reasons.join("; "),
        }
    }

    /// The net plugins that the settings allow, in the user's order if there is one.
    fn allowed_plugins(&self) -> Result<Vec<Plugin>> {
        let mut plugins = Vec::new();
        match &self.settings().transports {
            None => plugins.extend(self.0.catalogue.loaded().filter(|p| p.net().is_some())),
            Some(names) => {
                for name in names {
                    match self.0.catalogue.get(name) {
                        Ok(plugin) => plugins.push(plugin),
                        // A file that cannot load is skipped, but a name without a file is wrong.
                        Err(error) if error.kind() == ErrorKind::Unsupported => {}
                        Err(error) => return Err(error.within("ANYCCL_TRANSPORTS")),
                    }
                }
            }
        }
        plugins.retain(|plugin| !self.is_disabled(plugin));
        Ok(plugins)
    }

    fn is_disabled(&self, plugin: &Plugin) -> bool {
        self.settings().ib_disable && plugin.has_role(ROLE_RDMA)
    }

    pub(super) fn net(&self, plugin: &Plugin) -> Result<Arc<NetContext>> {
        self.net_on(plugin, &self.interfaces()?, true)
    }

    fn net_on(&self, plugin: &Plugin, interfaces: &str, relays: bool) -> Result<Arc<NetContext>> {
        let mut nets = self.0.nets.lock();
        let key = (plugin.name.clone(), interfaces.to_owned());
        if let Some(net) = nets.get(&key) {
            return Ok(net.clone());
        }
        let mut options = self.options(plugin);
        options.insert("interfaces".into(), interfaces.to_owned());
        options.extend(self.settings().network_options());
        // A host without loopback has no entrance, and can do without.
        let entrance = relays.then(|| relay::entrance_option(self.settings()).ok());
        options.extend(entrance.flatten().map(|text| ("relay".into(), text)));
        let net = Arc::new(plugin.open_net(&options)?);
        Ok(nets.entry(key).or_insert(net).clone())
    }
}
