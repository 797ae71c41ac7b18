//! Decides whose device memory a rank uses: that of the peers which are near enough, and which it has
//! attached once. A runtime may offer to share memory and then refuse, as under WSL or between containers.

use std::collections::{BTreeSet, HashSet};

use anyccl_loader::locality::{Anchor, Sysfs};
use anyccl_planner::Rank;
use anyccl_plugin_api::abi::{IpcHandle, PEER_LINK_FABRIC, PEER_LINK_PCI};
use anyccl_process::PerProcess;
use serde::{Deserialize, Serialize};

use crate::{Device, Error, Result, Settings};

/// The pairs of sharers that have attached each other's memory, this process's first.
static PROVED: PerProcess<HashSet<[Sharer; 2]>> = PerProcess::new();
/// The failures that have been logged.
static WARNED: PerProcess<HashSet<[Sharer; 2]>> = PerProcess::new();

/// A device that can share its memory, as one process has it.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Sharer {
    /// The host and the plugin.
    group: [String; 2],
    id: String,
    pci_address: String,
    process: u64,
}

/// What the ranks tell each other, in this order.
#[derive(Serialize, Deserialize)]
pub(super) enum Round {
    /// Memory to attach, if the rank has a peer to prove.
    Offer(Option<Result<Vec<u8>>>),
    /// The ranks whose memory it has failed to attach.
    Failures(Vec<usize>),
}

impl Sharer {
    pub fn of(settings: &Settings, device: &Device, process: u64) -> Option<Self> {
        (device.context().has_ipc() && !settings.p2p_disable).then(|| Self {
            group: [settings.host.clone(), device.plugin().into()],
            id: device.properties().id.to_string(),
            pci_address: device.properties().pci_address.to_string(),
            process,
        })
    }

    fn is_near(&self, other: &Self, settings: &Settings, device: &Device) -> bool {
        let distance = || {
            let sysfs = Sysfs::at("/sys".as_ref());
            sysfs.distance(Anchor::Pci(&self.pci_address), &other.pci_address)
        };
        match (device.context().peer_link(&other.id), settings.p2p_level) {
            (PEER_LINK_FABRIC, level) => level.is_some() || self.id == other.id,
            (PEER_LINK_PCI, Some(level)) => distance().level().0 <= level,
            _ => false,
        }
    }
}

/// The ids of the devices whose memory `rank` uses. `all` has an entry for each rank, and `exchange`
/// gives every rank's value.
pub(super) fn reached(
    settings: &Settings,
    device: &Device,
    rank: Rank,
    all: &[Option<Sharer>],
    exchange: impl Fn(&Round) -> Result<Vec<Round>>,
) -> Result<Vec<String>> {
    let own = all[rank.index()].as_ref();
    let sharers = || {
        (0..)
            .zip(all)
            .filter_map(|(rank, each)| Some((rank, each.as_ref()?)))
    };
    let mut near = Vec::from_iter(sharers().filter(|(_, other)| {
        own.is_some_and(|own| own.group == other.group && own.is_near(other, settings, device))
    }));
    let mut groups = HashSet::new();
    if !sharers().all(|(_, each)| groups.insert(&each.group)) {
        let peers = near.iter().filter(|peer| peer.0 != rank.index());
        let pairs = peers.filter_map(|&(rank, peer)| Some((rank, [own?.clone(), peer.clone()])));
        let doubtful = Vec::from_iter(pairs.filter(|(_, pair)| !PROVED.lock().contains(pair)));
        let failed = attach(device, rank, &doubtful, exchange)?;
        let failed = BTreeSet::from_iter(
            sharers()
                .filter(|each| failed.contains(&each.0))
                .map(|each| &each.1.id),
        );
        near.retain(|(_, peer)| !failed.contains(&peer.id));
    }
    let ids = BTreeSet::from_iter(near.into_iter().map(|(_, peer)| peer.id.clone()));
    Ok(ids.into_iter().collect())
}

/// Tries those peers, and gives the ranks with which either direction has failed.
fn attach(
    device: &Device,
    rank: Rank,
    peers: &[(usize, [Sharer; 2])],
    exchange: impl Fn(&Round) -> Result<Vec<Round>>,
) -> Result<Vec<usize>> {
    let arena = device.arena();
    let shared = (!peers.is_empty()).then(|| arena.share(1));
    let handle = |shared: &Result<(_, IpcHandle)>| {
        Ok(shared.as_ref().map_err(Error::clone)?.1.bytes.to_vec())
    };
    let offers = exchange(&Round::Offer(shared.as_ref().map(handle)))?;
    if offers
        .iter()
        .all(|offer| matches!(offer, Round::Offer(None)))
    {
        return Ok(Vec::new());
    }
    let mut failed = Vec::new();
    for (peer, pair) in peers {
        let Round::Offer(Some(offer)) = &offers[*peer] else {
            continue;
        };
        let attached = offer.clone().and_then(|bytes| {
            let bytes = bytes
                .try_into()
                .map_err(|_| Error::remote("its handle is cut"))?;
            arena.attach(&IpcHandle { bytes })
        });
        if let Err(error) = attached {
            failed.push(*peer);
            if WARNED.lock().insert(pair.clone()) {
                let peer = &pair[1].id;
                tracing::warn!(
                    "{rank} ({device}) reaches the GPU {peer} through host memory: {error}"
                );
            }
        }
    }
    // The peers' memory is closed before they free it.
    arena.collect();
    for (peer, round) in exchange(&Round::Failures(failed.clone()))?
        .iter()
        .enumerate()
    {
        if matches!(round, Round::Failures(ranks) if ranks.contains(&rank.index())) {
            failed.push(peer);
        }
    }
    drop(shared);
    arena.collect();
    let is_proved = |peer| !failed.contains(peer) && matches!(offers[*peer], Round::Offer(Some(_)));
    let proved = peers.iter().filter(|(peer, _)| is_proved(peer));
    PROVED.lock().extend(proved.map(|(_, pair)| pair.clone()));
    Ok(failed)
}
