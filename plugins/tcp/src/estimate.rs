//! How many streams and threads a port deserves, and what it then carries.

use std::num::NonZeroU32;
use std::thread::available_parallelism;

use anyccl_plugin_api::abi::{PORT_ENCRYPTS, PortProperties};
use anyccl_plugin_api::{Error, Host, Result};

use crate::interface::Interface;

const MAX_STREAMS: u32 = 32;
/// Bytes a second that one stream carries with a core at each end.
const STREAM_SPEED: u64 = 2_500_000_000;
/// 10 Gb/s, for a driver that reports no speed.
const USUAL_LINK_SPEED: u64 = 1_250_000_000;

/// On loopback one host runs both ends of both directions, so a stream keeps four cores busy.
const LOOPBACK_CORES_PER_STREAM: u32 = 4;
/// Past this many, loopback streams only compete for memory bandwidth.
const LOOPBACK_STREAMS: u32 = 8;
/// Bytes a second in each direction for each core, with both directions busy.
const LOOPBACK_CORE_SPEED: u64 = 750_000_000;

/// The cores at hand, and the user's overrides.
#[derive(Debug)]
pub(crate) struct Resources {
    cores: u32,
    streams: Option<u32>,
    threads: Option<u32>,
}

impl Resources {
    pub(crate) fn of(host: &Host) -> Result<Self> {
        let streams = host.setting("streams")?.map(NonZeroU32::get);
        if let Some(streams) = streams.filter(|&streams| streams > MAX_STREAMS) {
            return Err(Error::invalid(format!(
                "option streams is {streams}: the most is {MAX_STREAMS}"
            )));
        }
        Ok(Self {
            cores: available_parallelism().map_or(1, |cores| cores.get() as u32),
            streams,
            threads: host.setting("threads")?.map(NonZeroU32::get),
        })
    }

    pub(crate) fn port(&self, interface: &Interface) -> PortProperties {
        let estimate = if interface.is_loopback {
            self.loopback()
        } else {
            self.link(interface.speed.unwrap_or(USUAL_LINK_SPEED))
        };
        PortProperties {
            name: interface.name.as_str().into(),
            pci_address: interface.pci_address.as_deref().unwrap_or_default().into(),
            // A caller tries every address of a listener, whichever port that belongs to.
            domain: "ip".into(),
            flags: PORT_ENCRYPTS,
            ..estimate
        }
    }

    fn loopback(&self) -> PortProperties {
        let affordable = (self.cores / LOOPBACK_CORES_PER_STREAM).clamp(1, LOOPBACK_STREAMS);
        let streams = self.streams.unwrap_or(affordable);
        let by_cores = u64::from(self.cores) * LOOPBACK_CORE_SPEED;
        PortProperties {
            streams,
            threads: self.threads_for(streams * LOOPBACK_CORES_PER_STREAM),
            latency_ns: 10_000,
            speed: by_cores.min(u64::from(streams) * STREAM_SPEED),
            ..PortProperties::default()
        }
    }

    /// A stream keeps two cores busy: one for each direction.
    fn link(&self, link_speed: u64) -> PortProperties {
        let affordable = (self.cores / 2).clamp(1, MAX_STREAMS);
        let needed = link_speed.div_ceil(STREAM_SPEED).min(affordable.into()) as u32;
        let streams = self.streams.unwrap_or(needed);
        PortProperties {
            streams,
            threads: self.threads_for(streams * 2),
            latency_ns: 25_000,
            speed: link_speed.min(u64::from(streams.min(affordable)) * STREAM_SPEED),
            ..PortProperties::default()
        }
    }

    /// An eighth of the cores is left to the callers, which spin while they wait for their GPUs.
    fn threads_for(&self, busy_cores: u32) -> u32 {
        let spare = self.cores - self.cores / 8;
        self.threads.unwrap_or(busy_cores.min(spare))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIGABIT: u64 = 125_000_000;

    fn cores(cores: u32) -> Resources {
        Resources {
            cores,
            streams: None,
            threads: None,
        }
    }

    fn sizes(port: PortProperties) -> (u32, u32, u64) {
        (port.streams, port.threads, port.speed)
    }

    #[test]
    fn loopback_is_bound_by_cores() {
        assert_eq!(sizes(cores(1).loopback()), (1, 1, 750_000_000));
        assert_eq!(sizes(cores(2).loopback()), (1, 2, 1_500_000_000));
        assert_eq!(sizes(cores(16).loopback()), (4, 14, 10_000_000_000));
        assert_eq!(sizes(cores(224).loopback()), (8, 32, 20_000_000_000));
    }

    #[test]
    fn a_link_gets_the_streams_that_fill_it_if_cores_allow() {
        assert_eq!(sizes(cores(64).link(GIGABIT)), (1, 2, GIGABIT));
        assert_eq!(sizes(cores(64).link(100 * GIGABIT)), (5, 10, 100 * GIGABIT));
        assert_eq!(sizes(cores(4).link(100 * GIGABIT)), (2, 4, 40 * GIGABIT));
        assert_eq!(sizes(cores(1).link(100 * GIGABIT)), (1, 1, 20 * GIGABIT));
    }
}
