use crate::{Cluster, Executor, PortModel, Rank, WirePath};

/// How two ranks exchange chunks. It is the same in both directions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route<'a> {
    /// The name of the net plugin.
    pub transport: &'a str,
    /// Where the links lie.
    pub kind: RouteKind,
}

/// Where the links between two ranks lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum RouteKind {
    /// Both ends map the counters in host memory, and the payload in the sender's device memory.
    Device,
    /// Both ends map the whole link in host memory.
    Mapped,
    /// Each end has its own ring, and progress threads move the slots.
    Pumped,
}

impl Cluster {
    /// How two different ranks exchange chunks.
    pub fn route(&self, a: Rank, b: Rank) -> Route<'_> {
        let (mine, theirs) = self.routes.ports(self, a, b);
        let port = &self.member(a).ports[mine];
        let kind = if !port.mapped || !self.member(b).ports[theirs].mapped {
            RouteKind::Pumped
        } else if self.devices_reach(a, b) {
            RouteKind::Device
        } else {
            RouteKind::Mapped
        };
        Route {
            transport: &port.transport,
            kind,
        }
    }

    /// Whether the links between two ranks have slots in device memory too: two kernels share
    /// device memory.
    pub fn has_annex(&self, a: Rank, b: Rank) -> bool {
        let is_fused = |rank| self.executor(rank) == Executor::Fused;
        is_fused(a) && is_fused(b) && self.route(a, b).kind == RouteKind::Device
    }

    /// The port by which `rank` reaches `peer`, and its number among the ports of all ranks.
    pub fn port_to(&self, rank: Rank, peer: Rank) -> (&PortModel, usize) {
        let index = self.routes.ports(self, rank, peer).0;
        let number = self.placement(rank).ports[index];
        (&self.member(rank).ports[index], number)
    }

    /// See [`Routes::wires`].
    pub(crate) fn wires(&self, from: Rank, to: Rank, channel: u16) -> Option<WirePath> {
        self.routes.wires(self, from, to, channel)
    }

    fn devices_reach(&self, a: Rank, b: Rank) -> bool {
        let first = &self.member(a).device;
        let second = &self.member(b).device;
        self.placement(a).host == self.placement(b).host
            && first.plugin == second.plugin
            && first.reaches.contains(&second.id)
            && second.reaches.contains(&first.id)
    }
}
