//! An NCCL plugin's device as a port.

use std::path::Path;

use anyccl_plugin_api::abi::{PORT_IS_DIRECT, PortProperties};

use crate::library::{Library, Nic};
use crate::tables::{PTR_CUDA, PTR_DMABUF};

/// An estimate of the bytes a second that one connection carries.
const STREAM_SPEED: u64 = 12_500_000_000;

/// A NIC, and the plugin that has it.
#[derive(Clone, Copy)]
pub struct Port {
    pub library: &'static Library,
    pub nic: &'static Nic,
}

impl Port {
    pub fn properties(&self) -> PortProperties {
        let Self { library, nic } = self;
        let path = Path::new(&nic.pci_path).canonicalize().unwrap_or_default();
        let mut parts = path.iter().rev().filter_map(|part| part.to_str());
        let pci_address = parts.find(|part| part.matches(':').count() == 2 && part.contains('.'));
        // A plugin that does not know says zero.
        let megabits = Some(nic.megabits).filter(|&n| n > 0).unwrap_or(10_000);
        let latency_us = Some(nic.latency_us).filter(|&n| n > 0.0).unwrap_or(10.0);
        let speed = megabits as u64 * 125_000;
        let name = match nic.name.as_str() {
            "" => &format!("device {}", nic.index),
            name => name,
        };
        PortProperties {
            name: name.into(),
            pci_address: pci_address.unwrap_or_default().into(),
            domain: library.name.as_str().into(),
            flags: u32::from(nic.memory_kinds & (PTR_CUDA | PTR_DMABUF) != 0) * PORT_IS_DIRECT,
            streams: speed.div_ceil(STREAM_SPEED) as u32,
            threads: 1,
            latency_ns: (latency_us * 1e3) as u32,
            speed,
        }
    }
}
