//! Choices on sysfs trees in the shapes of real machines. The bus numbers are made up.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyccl_plugin_api::abi::{PORT_IS_DIRECT, PortProperties};

use super::Anchor::{Cpus, Pci};
use super::Distance::*;
use super::Sysfs;

/// Two sockets of four nodes. Each of four switch trees has two GPUs, which sit behind the GPU
/// board's own switches, and two NICs. The second GPU is fewer switches from the first NIC.
#[test]
fn on_a_dgx_a100_each_gpu_gets_a_nic_of_its_own() {
    let tree = Tree::new("dgx");
    for node in 0..8 {
        let distance = |to| match (to == node, to / 4 == node / 4) {
            (true, _) => "10",
            (_, true) => "12",
            _ => "32",
        };
        let distances: Vec<_> = (0..8).map(distance).collect();
        let cpus = format!("{}-{}", node * 16, node * 16 + 15);
        tree.node(node, &cpus, &distances.join(" "));
    }
    let mut ports = vec![(tree.device(3, "00:03.1 1f:00.0"), gigabits(1))];
    let mut gpus = Vec::new();
    for (bus, node) in [("0", 3), ("4", 1), ("8", 7), ("b", 5)] {
        let device = |below: &str| {
            let chain = format!("x0:01.1 x1:00.0 {below}");
            tree.device(node, &chain.replace('x', bus))
        };
        gpus.push(device("x2:00.0 x3:00.0 x4:00.0 x5:00.0 x6:00.0 x7:00.0"));
        gpus.push(device("x2:04.0 x8:00.0 x9:10.0 xb:00.0 xc:00.0 xd:00.0"));
        ports.push((device("x2:04.0 x8:00.0 x9:00.0 xa:00.0"), gigabits(200)));
        ports.push((device("x2:08.0 xe:00.0 xf:00.0 xf:01.0"), gigabits(200)));
    }
    let sysfs = tree.sysfs();
    for (ordinal, gpu) in gpus.iter().enumerate() {
        let choice = sysfs.nearest(Pci(gpu), &ports, ordinal);
        assert_eq!(choice, Some((1 + ordinal, AcrossSwitches)));
    }
    let distances = [1, 0, 3, 5].map(|port| sysfs.distance(Pci(&gpus[0]), &ports[port].0));
    let expected = [
        AcrossSwitches,
        SameHostBridge,
        AcrossNumaNodes(12),
        AcrossNumaNodes(32),
    ];
    assert_eq!(distances, expected);
    assert!(distances.is_sorted());

    // Node 4 has no NIC, so its ranks share the four of their socket.
    let choices = [0, 1, 2, 3].map(|rank| sysfs.nearest(Cpus(&[64, 79]), &ports, rank));
    assert_eq!(
        choices,
        [5, 6, 7, 8].map(|port| Some((port, AcrossNumaNodes(12))))
    );
}

/// Eight host bridges, each with a switch for one NIC and one GPU, which has a bridge inside it.
#[test]
fn on_an_mi300x_node_the_tree_decides_and_not_the_order() {
    let tree = Tree::two_sockets("mi300x");
    let mut gpus = Vec::new();
    let mut ports = Vec::new();
    for index in 0..8 {
        let device = |below: &str| {
            let chain =
                format!("x0:01.1 x1:00.0 {below}").replace('x', &format!("{:x}", index * 2));
            tree.device(index / 4, &chain)
        };
        gpus.push(device("x2:00.0 x3:00.0 x4:00.0 x5:00.0"));
        ports.insert(0, (device("x2:01.0 x6:00.0"), gigabits(400)));
    }
    let sysfs = tree.sysfs();
    for (ordinal, gpu) in gpus.iter().enumerate() {
        let choice = sysfs.nearest(Pci(gpu), &ports, ordinal);
        assert_eq!(choice, Some((7 - ordinal, AcrossSwitches)));
    }
    assert_eq!(sysfs.distance(Pci(&gpus[0]), &ports[6].0), SameNumaNode);
    assert_eq!(
        sysfs.distance(Pci(&gpus[0]), &ports[0].0),
        AcrossNumaNodes(21)
    );
}

/// A switch has two GPUs and a NIC, and a socket has two switches.
#[test]
fn gpus_on_one_switch_share_its_nic() {
    let tree = Tree::two_sockets("switch");
    let ports = [
        (
            tree.device(0, "17:00.0 18:00.0 19:08.0 1c:00.0"),
            gigabits(100),
        ),
        (
            tree.device(0, "3a:00.0 3b:00.0 3c:08.0 3f:00.0"),
            gigabits(100),
        ),
    ];
    tree.device(0, "3a:00.0 3b:00.0 3c:00.0 3d:00.0");
    tree.device(0, "3a:00.0 3b:00.0 3c:04.0 3e:00.0");
    // As the driver and the management library spell addresses.
    for (ordinal, gpu) in ["0000:3D:00.0", "00000000:3E:00.0"].into_iter().enumerate() {
        assert_eq!(
            tree.sysfs().nearest(Pci(gpu), &ports, ordinal),
            Some((1, SameSwitch))
        );
    }
}

#[test]
fn a_far_fast_nic_beats_a_near_management_port() {
    let tree = Tree::two_sockets("one-nic");
    let gpu = tree.device(0, "3a:00.0 3b:00.0");
    let ports = [
        (tree.device(0, "00:1c.0 02:00.0"), gigabits(1)),
        (tree.device(1, "d7:00.0 d8:00.0"), gigabits(200)),
    ];
    let sysfs = tree.sysfs();
    let choice = |anchor| sysfs.nearest(anchor, &ports, 0);
    assert_eq!(choice(Pci(&gpu)), Some((1, AcrossNumaNodes(21))));
    assert_eq!(choice(Cpus(&[0, 32])), Some((1, AcrossNumaNodes(21))));
    assert_eq!(choice(Cpus(&[16, 63])), Some((1, SameNumaNode)));
}

#[test]
fn among_fast_ports_distance_counts_first_and_then_speed() {
    let tree = Tree::two_sockets("speeds");
    let ports = [
        (tree.device(0, "3a:00.0 3b:00.0"), gigabits(100)),
        (tree.device(1, "ae:00.0 af:00.0"), gigabits(100)),
        (tree.device(1, "d7:00.0 d8:00.0"), gigabits(200)),
    ];
    for rank in 0..3 {
        let choice = |cpus| tree.sysfs().nearest(Cpus(cpus), &ports, rank).unwrap().0;
        assert_eq!([choice(&[0]), choice(&[16]), choice(&[0, 16])], [0, 2, 2]);
    }
}

#[test]
fn a_flat_virtual_machine_spreads_ranks_over_its_nics() {
    let tree = Tree::new("flat");
    tree.node(0, "0-7", "10");
    let gpu = tree.device(-1, "00:1e.0");
    let ports = ["00:05.0", "00:06.0"].map(|chain| (tree.device(-1, chain), gigabits(10)));
    for (rank, port) in [0, 1, 0].into_iter().enumerate() {
        let choice = |anchor| tree.sysfs().nearest(anchor, &ports, rank);
        assert_eq!(choice(Pci(&gpu)), Some((port, SameHostBridge)));
        assert_eq!(choice(Cpus(&[3])), Some((port, Unknown)));
    }
}

#[test]
fn nodes_tell_apart_the_devices_of_one_virtual_host_bridge() {
    let tree = Tree::two_sockets("virtual-nodes");
    let gpu = tree.device(1, "00:1e.0");
    let ports = [0, 1].map(|node| (tree.device(node, &format!("00:0{node}.0")), gigabits(100)));
    assert_eq!(
        tree.sysfs().nearest(Pci(&gpu), &ports, 0),
        Some((1, SameHostBridge))
    );
}

/// As on POWER9, where the second socket is node 8 and GPU memory makes nodes without CPUs.
#[test]
fn node_numbers_may_have_gaps() {
    let tree = Tree::new("gaps");
    tree.node(0, "0-87", "10 40 80");
    tree.node(8, "88,89-175", "40 10 80");
    tree.node(252, "", "80 80 10");
    let nic = tree.device(8, "30:00.0 31:00.0");
    let distance = |cpus| tree.sysfs().distance(Cpus(cpus), &nic);
    assert_eq!(
        distance(&[0]).to_string(),
        "across NUMA nodes (distance 40)"
    );
    assert_eq!([distance(&[88]), distance(&[999])], [SameNumaNode, Unknown]);
}

#[test]
fn a_port_without_a_pci_address_wins_only_if_first_and_no_fast_port_is_placed() {
    let tree = Tree::two_sockets("bridge");
    let placed = (tree.device(0, "00:1c.0 02:00.0"), gigabits(1));
    let unplaced = (tree.device(-1, "00:05.0"), gigabits(10));
    let veth = (String::new(), gigabits(10));
    let bond = (String::new(), gigabits(200));
    let choice = |ports: [&(String, u64); 2]| {
        let choice = tree
            .sysfs()
            .nearest(Cpus(&[0]), &ports.map(Clone::clone), 1);
        choice.unwrap().0
    };
    assert_eq!(choice([&veth, &placed]), 1);
    assert_eq!(choice([&veth, &unplaced]), 0);
    assert_eq!(choice([&unplaced, &veth]), 0);
    assert_eq!(choice([&veth, &veth]), 0);
    assert_eq!(choice([&bond, &placed]), 0);
}

#[test]
fn without_sysfs_speed_alone_decides() {
    let sysfs = Sysfs::at(Path::new("/nonexistent"));
    let ports = [
        ("0000:02:00.0".into(), gigabits(1)),
        ("junk".into(), gigabits(25)),
    ];
    for anchor in [Pci("0000:3b:00.0"), Pci(""), Cpus(&[])] {
        assert_eq!(sysfs.nearest(anchor, &ports, 0), Some((1, Unknown)));
        assert_eq!(sysfs.nearest(anchor, &[], 0), None);
    }
}

/// Each socket has two NICs on host bridges of their own. The first also has a GPU on its switch.
#[test]
fn a_rank_stripes_over_the_nics_that_are_equally_near_and_no_others() {
    let tree = Tree::two_sockets("bundles");
    let nics = [
        tree.device(0, "17:00.0 18:00.0 19:08.0 1c:00.0"),
        tree.device(0, "3a:00.0 3b:00.0"),
        tree.device(1, "ae:00.0 af:00.0"),
        tree.device(1, "d7:00.0 d8:00.0"),
    ];
    let beside = tree.device(0, "17:00.0 18:00.0 19:00.0 1b:00.0");
    let between = tree.device(1, "85:00.0 86:00.0");
    let port = |address: &str, speed, flags| PortProperties {
        pci_address: address.into(),
        speed: gigabits(speed),
        flags,
        ..Default::default()
    };
    let mut ports = vec![
        port("", 400, 0),
        port(&nics[0], 200, 0),
        port(&nics[2], 200, 0),
    ];
    ports.extend(nics.iter().map(|nic| port(nic, 100, PORT_IS_DIRECT)));
    ports.push(port(&tree.device(1, "80:1c.0 81:00.0"), 10, PORT_IS_DIRECT));
    let choice = |anchor, may_bundle| tree.sysfs().choose(anchor, &ports, 1, may_bundle).unwrap();

    assert_eq!(choice(Pci(&beside), true), (3, SameSwitch));
    assert_eq!(choice(Pci(&between), true), (2, SameNumaNode));
    assert_eq!(choice(Pci(&between), false), (6, SameNumaNode));
    assert_eq!(choice(Cpus(&[0]), true), (1, SameNumaNode));
    assert_eq!(choice(Cpus(&[0, 16]), true), (0, AcrossNumaNodes(21)));
}

fn gigabits(count: u64) -> u64 {
    count * 125_000_000
}

struct Tree(PathBuf);

impl Tree {
    fn new(name: &str) -> Self {
        let name = format!("anyccl-sysfs-{}-{name}", std::process::id());
        let tree = Self(std::env::temp_dir().join(name));
        fs::create_dir_all(tree.0.join("bus/pci/devices")).unwrap();
        tree
    }

    fn two_sockets(name: &str) -> Self {
        let tree = Self::new(name);
        tree.node(0, "0-15,32-47", "10 21");
        tree.node(1, "16-31,48-63", "21 10");
        tree
    }

    fn node(&self, number: usize, cpus: &str, distances: &str) {
        let folder = self.0.join(format!("devices/system/node/node{number}"));
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("cpulist"), format!("{cpus}\n")).unwrap();
        fs::write(folder.join("distance"), format!("{distances}\n")).unwrap();
    }

    /// Adds the last device of a chain that starts at a root bus, and returns its address.
    fn device(&self, node: i32, chain: &str) -> String {
        let mut path = PathBuf::from(format!("devices/pci0000:{}", &chain[..2]));
        path.extend(chain.split(' ').map(|function| format!("0000:{function}")));
        fs::create_dir_all(self.0.join(&path)).unwrap();
        fs::write(self.0.join(&path).join("numa_node"), format!("{node}\n")).unwrap();
        let address = path.file_name().unwrap().to_str().unwrap();
        let link = self.0.join("bus/pci/devices").join(address);
        symlink(Path::new("../../..").join(&path), link).unwrap();
        address.to_owned()
    }

    fn sysfs(&self) -> Sysfs {
        Sysfs::at(&self.0)
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}
