//! The allowed interfaces, and what sysfs says about them.

use std::fs;
use std::path::Path;

use anyccl_socket::Network;

#[derive(Debug)]
pub(crate) struct Interface {
    pub(crate) name: String,
    pub(crate) is_loopback: bool,
    /// Bytes a second, if the driver knows.
    pub(crate) speed: Option<u64>,
    pub(crate) pci_address: Option<String>,
}

impl Interface {
    /// One for each name, best first. `class` is sysfs's folder of interfaces.
    pub(crate) fn list(network: &Network, class: &Path) -> Vec<Self> {
        let mut list = Vec::<Self>::new();
        for anyccl_socket::Interface { name, address } in &network.interfaces {
            if list.iter().any(|known| known.name == *name) {
                continue;
            }
            // An alias such as eth0:1 has no folder of its own.
            let folder = class.join(name.split(':').next().unwrap_or(name));
            // A speed that the driver does not know reads as an error, 0 or -1.
            let megabits = read_number(&folder.join("speed")).filter(|&speed| speed > 0);
            list.push(Self {
                name: name.clone(),
                is_loopback: address.is_loopback(),
                speed: megabits.map(|megabits| u64::from(megabits) * 125_000),
                pci_address: pci_address(&folder),
            });
        }
        list
    }
}

fn read_number(path: &Path) -> Option<u32> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// The nearest PCI function above the device, which for virtio or USB is not the device itself.
fn pci_address(folder: &Path) -> Option<String> {
    let device = fs::canonicalize(folder.join("device")).ok()?;
    let function = device.ancestors().find(|folder| {
        fs::read_link(folder.join("subsystem")).is_ok_and(|bus| bus.ends_with("bus/pci"))
    })?;
    Some(function.file_name()?.to_str()?.to_owned())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn speed_and_pci_address_come_from_sysfs() {
        let root = tempfile::tempdir().unwrap();
        let class = root.path().join("class/net");
        let mellanox = "pci0000:3a/0000:3a:00.0/0000:3b:00.1";
        let virtio = "pci0000:00/0000:00:04.0";
        for (name, speed, function, below, bus) in [
            ("ib0", "200000\n", mellanox, "", "../bus/pci"),
            ("eth0", "-1\n", virtio, "virtio1", "../bus/pci"),
            (
                "eth1",
                "0\n",
                "platform/mmio.0",
                "virtio2",
                "../bus/platform",
            ),
        ] {
            let function = root.path().join("devices").join(function);
            fs::create_dir_all(function.join(below)).unwrap();
            symlink(bus, function.join("subsystem")).unwrap();
            fs::create_dir_all(class.join(name)).unwrap();
            fs::write(class.join(name).join("speed"), speed).unwrap();
            symlink(function.join(below), class.join(name).join("device")).unwrap();
        }
        let list = "ib0=10.0.0.1, eth0:1=10.0.1.1,eth1=fd00::1,ib0=fd01::1,absent=10.0.2.1";
        let network = Network::parse(list, None, Default::default()).unwrap();
        let interfaces = Interface::list(&network, &class);
        let found = interfaces
            .iter()
            .map(|each| (each.speed, each.pci_address.as_deref()));
        let expected = [
            (Some(25_000_000_000), Some("0000:3b:00.1")),
            (None, Some("0000:00:04.0")),
            (None, None),
            (None, None),
        ];
        assert_eq!(found.collect::<Vec<_>>(), expected);
    }
}
