use std::fmt;

/// What lies between a rank and a NIC, nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Distance {
    /// One PCIe switch.
    SameSwitch,
    /// Several switches, which are not counted: they all run at full rate, and a count would send two GPUs of one
    /// tree to the same NIC while its neighbour sat idle.
    AcrossSwitches,
    /// A host bridge.
    SameHostBridge,
    /// Two host bridges of one NUMA node.
    SameNumaNode,
    /// With the firmware's distance, in which a node is 10 from itself.
    AcrossNumaNodes(u32),
    /// Sysfs does not say.
    Unknown,
}

impl fmt::Display for Distance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SameSwitch => f.write_str("same PCIe switch"),
            Self::AcrossSwitches => f.write_str("across PCIe switches"),
            Self::SameHostBridge => f.write_str("same host bridge"),
            Self::SameNumaNode => f.write_str("same NUMA node"),
            Self::AcrossNumaNodes(distance) => write!(f, "across NUMA nodes (distance {distance})"),
            Self::Unknown => f.write_str("unknown distance"),
        }
    }
}

impl Distance {
    /// The least of NCCL's levels that allows it, and that level's name.
    pub fn level(self) -> (u8, &'static str) {
        match self {
            Self::SameSwitch => (1, "PIX"),
            Self::AcrossSwitches => (2, "PXB"),
            Self::SameHostBridge | Self::SameNumaNode => (3, "PHB"),
            Self::AcrossNumaNodes(_) | Self::Unknown => (4, "SYS"),
        }
    }
}
