//! How fast a GPU is likely to be.

use anyccl_plugin_api::abi::{DEVICE_IS_TIME_SLICED, DeviceProperties};

/// The bytes that one block writes in a cycle, as seen on an H100 for copies and sums of two.
const LANE_BYTES_A_CYCLE: u64 = 20;
/// An H100 moves this much each way at once, well short of what PCIe 5 could carry.
const BEST_HOST_SPEED: u64 = 29_000_000_000;
/// A bus this wide means stacked memory, and so most likely NVLink or xGMI.
const STACKED_BUS_BITS: u64 = 2048;

/// What a runtime says about a GPU.
#[derive(Clone, Debug)]
pub struct Hardware {
    /// The model.
    pub name: String,
    /// The same in every process, and different for the host's other GPUs.
    pub id: String,
    /// In upper or lower case.
    pub pci_address: String,
    /// Whether processes take turns on it.
    pub time_sliced: bool,
    /// The processors' clock.
    pub clock_khz: u64,
    /// The memory's clock.
    pub memory_khz: u64,
    /// The width of the memory's bus.
    pub bus_bits: u64,
    /// With stacked memory, how many times faster that is than the path to one peer.
    pub peer_slowdown: u64,
}

impl Hardware {
    pub(crate) fn properties(&self, blocks: u32) -> DeviceProperties {
        let pci_address = self.pci_address.to_lowercase();
        let folder = format!("/sys/bus/pci/devices/{pci_address}");
        let read = |file| std::fs::read_to_string(format!("{folder}/{file}")).unwrap_or_default();
        // The current speed drops while the GPU is idle.
        let host_speed = host_speed(&read("max_link_speed"), &read("current_link_width"));
        let host_speed = host_speed.unwrap_or(BEST_HOST_SPEED);

        let memory_speed = 2 * 1000 * self.memory_khz * self.bus_bits / 8;
        let has_fabric = self.bus_bits >= STACKED_BUS_BITS;
        let fabric_speed = u64::from(has_fabric) * memory_speed / self.peer_slowdown;
        DeviceProperties {
            name: self.name.as_str().into(),
            id: self.id.as_str().into(),
            pci_address: pci_address.as_str().into(),
            flags: u32::from(self.time_sliced) * DEVICE_IS_TIME_SLICED,
            lanes: blocks,
            lane_speed: 1000 * self.clock_khz * LANE_BYTES_A_CYCLE,
            host_speed,
            peer_speed: fabric_speed.max(host_speed),
        }
    }
}

/// Estimates from sysfs's description of the link. Headers and read requests take about 30%.
fn host_speed(speed: &str, width: &str) -> Option<u64> {
    let transfers: f64 = speed.split_whitespace().next()?.parse().ok()?;
    let width: f64 = width.trim().parse().ok()?;
    let bytes = (transfers * 1e9 * width / 8.0) as u64 / 10 * 7;
    (bytes > 0).then_some(bytes.min(BEST_HOST_SPEED))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn host_speed_follows_the_link_up_to_the_best_seen() {
        assert_eq!(host_speed("8.0 GT/s PCIe\n", "16\n"), Some(11_200_000_000));
        assert_eq!(host_speed("16.0 GT/s PCIe\n", "4\n"), Some(5_600_000_000));
        assert_eq!(
            host_speed("32.0 GT/s PCIe\n", "16\n"),
            Some(BEST_HOST_SPEED)
        );
    }

    #[test]
    fn a_virtual_link_gives_no_estimate() {
        assert_eq!(host_speed("Unknown\n", "16\n"), None);
        assert_eq!(host_speed("16.0 GT/s PCIe\n", "0\n"), None);
    }
}
