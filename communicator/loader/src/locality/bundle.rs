//! Ports that stripe over several NICs.
//!
//! A direct port's address is true of all its NICs. A transport that has such ports may also offer
//! *bundles* of them, which are not direct: one with the address of a direct port holds the NICs of
//! that NUMA node, and one without an address holds all.

use anyccl_plugin_api::abi::{PORT_IS_DIRECT, PortProperties};

use super::{Anchor, Distance, Sysfs, pci};

impl Sysfs {
    /// Picks the [nearest](Self::nearest) port that is no bundle. If `may_bundle`, it then takes
    /// the fastest bundle that adds only NICs which are as near.
    pub fn choose(
        &self,
        anchor: Anchor<'_>,
        ports: &[PortProperties],
        spread: usize,
        may_bundle: bool,
    ) -> Option<(usize, Distance)> {
        let address = |index: usize| ports[index].pci_address.to_string();
        let is_direct = |index: &usize| ports[*index].flags & PORT_IS_DIRECT != 0;
        let (bundles, single): (Vec<_>, Vec<_>) = (0..ports.len()).partition(|index| {
            let own = address(*index);
            let mut direct = (0..ports.len()).filter(is_direct);
            !is_direct(index) && direct.any(|other| own.is_empty() || own == address(other))
        });
        let candidates = single.iter().map(|&i| (address(i), ports[i].speed));
        let (place, distance) = self.nearest(anchor, &candidates.collect::<Vec<_>>(), spread)?;
        let nearest = single[place];

        let node = |index| pci::Device::find(&self.root, &address(index)).map(|nic| nic.node);
        let is_as_near = |&bundle: &usize| {
            let holds = |&index: &usize| address(bundle).is_empty() || node(index) == node(bundle);
            // A far slower port carries too little to matter.
            let matters = |&index: &usize| 4 * ports[index].speed >= ports[nearest].speed;
            let mut held = single.iter().copied().filter(holds).filter(matters);
            holds(&nearest) && held.all(|index| self.distance(anchor, &address(index)) == distance)
        };
        let wider = bundles
            .into_iter()
            .filter(|_| may_bundle)
            .filter(is_as_near);
        // Of equals the last wins.
        let fastest = wider.chain([nearest]).max_by_key(|&i| ports[i].speed);
        Some((fastest?, distance))
    }
}
