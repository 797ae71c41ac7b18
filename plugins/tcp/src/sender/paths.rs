//! What a process's senders share: what they have learned about paths, and limits on their dials
//! and on their idle sockets.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use anyccl_plugin_api::Host;
use parking_lot::Mutex;

use crate::fault::Path;

/// Ethernet's, IPv6's least, which passes tunnels, and IPv4's least.
const USUAL_MTUS: [u32; 3] = [1500, 1280, 576];

/// Processes that spent their last descriptors on dials could not answer each other's.
const MOST_DIALS: usize = 8;

#[derive(Debug)]
pub(crate) struct Paths {
    /// By the receiver's address.
    learned: Mutex<HashMap<IpAddr, Learned>>,
    /// For the dials that only ask whether data has arrived.
    pub(super) dials: Permits,
    /// For the connections that keep their sockets while they are idle.
    pub(super) idle: Permits,
}

/// Limits how many senders do one thing at a time.
#[derive(Debug)]
pub(super) struct Permits {
    /// Each of its clones is a permit.
    given: Permit,
    most: usize,
}

/// Dropping it gives it back.
pub(super) type Permit = Arc<()>;

#[derive(Debug, Default)]
struct Learned {
    mtu: Option<u32>,
    has_damaged: bool,
}

impl Permits {
    fn new(most: usize) -> Self {
        let given = Permit::default();
        Self { given, most }
    }

    pub(super) fn take(&self) -> Option<Permit> {
        (Arc::strong_count(&self.given) <= self.most).then(|| self.given.clone())
    }
}

impl Paths {
    pub(crate) fn new(most_idle: usize) -> Self {
        Self {
            learned: Mutex::default(),
            dials: Permits::new(MOST_DIALS),
            idle: Permits::new(most_idle),
        }
    }

    /// The MTU to keep to towards a host with these addresses, if it is not the route's.
    pub(super) fn mtu(&self, addresses: &[IpAddr]) -> Option<u32> {
        let paths = self.learned.lock();
        let each = addresses.iter().filter_map(|to| paths.get(to)?.mtu);
        each.min()
    }

    /// Makes new sockets use smaller packets than `too_large`, if there is a usual size left.
    pub(super) fn lower_mtu(&self, host: &Host, path: Path, too_large: u32) {
        let Some(mtu) = USUAL_MTUS.into_iter().find(|&mtu| mtu < too_large) else {
            return;
        };
        let is_lower = {
            let mut paths = self.learned.lock();
            let known = &mut paths.entry(path.to).or_default().mtu;
            let lowest = known.map_or(mtu, |known| known.min(mtu));
            known.replace(lowest) != Some(lowest)
        };
        if is_lower {
            host.warn(format_args!(
                "{path} passes small packets and drops large ones, so tcp goes on with an MTU of \
                 {mtu}; give the hosts and every switch and tunnel between them the same MTU"
            ));
        }
    }

    /// Warns the first time, since other programs' data is damaged too.
    pub(super) fn report_damage(&self, host: &Host, path: Path) {
        let was_known = {
            let mut paths = self.learned.lock();
            std::mem::replace(&mut paths.entry(path.to).or_default().has_damaged, true)
        };
        if !was_known {
            host.warn(format_args!(
                "{path} has damaged data, which tcp sends again; check its network cards, cables, \
                 switches and firewalls"
            ));
        }
    }
}
