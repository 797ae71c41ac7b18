//! What a rank finds out about itself, and tells the others at start-up.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use anyccl_host::NetContext;
use anyccl_loader::locality::{Anchor, Sysfs};
use anyccl_planner::{DeviceModel, Member, PortModel};
use anyccl_plugin_api::abi::{self, Address, Credentials};
use anyccl_settings::Preference;

use crate::link::{Port, is_near};
use crate::{Device, Result, Runtime, Settings};
use anyccl_socket::Key;

/// This rank as the planner sees it, and its listening ports in the same order.
///
/// `reaches` are the ids of the devices whose memory it uses, and
/// `place` is this rank's position among the ranks of its host. They have `cores` between
/// them, of which `threads` are its share.
pub(super) fn describe(
    runtime: &Runtime,
    device: &Device,
    nets: Vec<Arc<NetContext>>,
    reaches: Vec<String>,
    place: usize,
    (cores, threads): (u32, u32),
    secret: &Key,
) -> Result<(Member, Vec<(Port, Address)>)> {
    let settings = runtime.settings();
    let mut model = device_model(settings, device, reaches);
    if model.is_host {
        let threads = settings.host_threads.unwrap_or(threads);
        model.lanes = threads.min(model.lanes).max(1);
    }
    let mut models = Vec::new();
    let mut ports = Vec::new();
    let can_map = device.is_host() || device.context().limits.maps_host();
    for net in nets.into_iter().filter(|net| can_map || !net.maps()) {
        let index = nearest_port(settings, &net, device, place);
        let mut port = port_model(settings, &net, index);
        if port.mapped && settings.shm_disable {
            // Only devices that reach each other's memory still use this port, for their counters.
            if model.reaches.is_empty() {
                continue;
            }
            port.domain += &format!("/{}/{}", model.plugin, model.reaches.join(","));
        }
        let encrypts = settings.encrypt && net.ports[index].flags & abi::PORT_ENCRYPTS != 0;
        let credentials = Credentials {
            key: secret.derive("transport", &[net.plugin.name.as_bytes()]).0,
            flags: u32::from(encrypts) * abi::CREDENTIALS_ENCRYPT,
        };
        let index = index as u32;
        let (listener, address) = net.listen(index, &credentials)?;
        models.push(port);
        ports.push((
            Port {
                net,
                index,
                credentials,
                listener,
            },
            address,
        ));
    }
    let member = Member {
        host: settings.host.clone(),
        cores,
        process: process(),
        device: model,
        ports: models,
    };
    Ok((member, ports))
}

/// Tells this process from the others of its host.
pub(super) fn process() -> u64 {
    let namespace = Path::new("/proc/self/ns/pid").metadata();
    namespace.map_or(0, |m| m.ino()) << 32 | u64::from(std::process::id())
}

fn device_model(settings: &Settings, device: &Device, reaches: Vec<String>) -> DeviceModel {
    let properties = device.properties();
    let context = device.context();
    DeviceModel {
        plugin: device.plugin().to_owned(),
        id: properties.id.to_string(),
        is_host: device.is_host(),
        fused: context.has_fused() && settings.executor != Preference::Basic,
        time_sliced: properties.flags & abi::DEVICE_IS_TIME_SLICED != 0
            && settings.executor != Preference::Fused,
        reaches,
        lanes: properties.lanes,
        lane_speed: properties.lane_speed,
        host_speed: properties.host_speed,
        peer_speed: properties.peer_speed,
        costs: device.costs().into(),
    }
}

fn port_model(settings: &Settings, net: &NetContext, index: usize) -> PortModel {
    let port = &net.ports[index];
    let transport = &net.plugin.name;
    let speed = settings.link_speed(transport).unwrap_or(port.speed);
    // Each stream keeps the speed that the plugin reported, so their number follows the port's.
    let streams = u128::from(port.streams) * u128::from(speed);
    let streams = streams.div_ceil(port.speed.max(1).into()).clamp(1, 64) as u32;
    PortModel {
        transport: transport.clone(),
        name: port.name.to_string(),
        domain: port.domain.to_string(),
        local: port.flags & abi::PORT_IS_LOCAL != 0,
        mapped: net.maps(),
        streams,
        latency_ns: port.latency_ns,
        speed,
    }
}

fn nearest_port(settings: &Settings, net: &NetContext, device: &Device, place: usize) -> usize {
    if net.ports.len() == 1 {
        return 0;
    }
    let address = device.properties().pci_address.to_string();
    let allowed = rustix::thread::sched_getaffinity(None).unwrap_or_default();
    let cores = (0..rustix::thread::CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
    let cores: Vec<_> = cores.collect();
    let anchor = match address.as_str() {
        "" => Anchor::Cpus(&cores),
        address => Anchor::Pci(address),
    };
    let sysfs = Sysfs::at(Path::new("/sys"));
    // A bundle does not reach device memory.
    let single = sysfs.choose(anchor, &net.ports, place, false);
    let direct = single.filter(|&(index, _)| is_near(settings, device, net, index as u32));
    let nearest = direct.or_else(|| sysfs.choose(anchor, &net.ports, place, true));
    nearest.map_or(0, |(index, distance)| {
        let transport = &net.plugin.name;
        let name = net.ports[index].name;
        tracing::info!(target: "INIT", "{device} takes {transport} port {name} ({distance})");
        index
    })
}
