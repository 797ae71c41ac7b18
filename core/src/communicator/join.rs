//! Start-up: from an id, or from a communicator that splits, to a communicator.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyccl_planner::{Member, Offer, Policy, Rank, RouteKind, Topology};
use anyccl_plugin_api::abi::Address;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::fallback::{self, Standing};
use super::{Communicator, Condition, Inner, member};
use crate::control::{self, Mesh, Seat, Secret};
use crate::link::{Links, direct_ports};
use crate::schedule::Station;
use crate::{Device, Error, ErrorKind, Result, Runtime, UniqueId, vendor};

/// Lets another thread end a join or a split that is waiting for other ranks. Clones are the same.
#[derive(Clone, Debug, Default)]
pub struct Cancel(Arc<AtomicBool>);

impl Cancel {
    /// Makes the join or split return [`ErrorKind::Aborted`].
    pub fn cancel(&self) {
        self.0.store(true, Relaxed);
    }

    pub(crate) fn check(&self) -> Result<()> {
        match self.0.load(Relaxed) {
            true => Err(Error::new(ErrorKind::Aborted, "start-up was cancelled")),
            false => Ok(()),
        }
    }
}

/// What a rank needs of the others before it can describe itself.
#[derive(Serialize, Deserialize)]
struct Identity {
    host: String,
    plugin: String,
    device: String,
    policy: Policy,
    offer: Option<Offer>,
}

type Offers = Vec<Option<Offer>>;

impl Communicator {
    /// Joins the communicator that `id` names, and waits until all `size` ranks have.
    pub fn join(
        runtime: &Runtime,
        device: &Device,
        id: &UniqueId,
        rank: Rank,
        size: u32,
    ) -> Result<Self> {
        Self::join_cancellable(runtime, device, id, rank, size, &Cancel::default())
    }

    /// Like [`join`](Self::join), but another thread can end the wait.
    pub fn join_cancellable(
        runtime: &Runtime,
        device: &Device,
        id: &UniqueId,
        rank: Rank,
        size: u32,
        cancel: &Cancel,
    ) -> Result<Self> {
        if rank.0 >= size {
            return Err(Error::argument(format_args!(
                "there is no {rank} among {size} ranks"
            )));
        }
        let settings = runtime.settings();
        let seat = Seat::new(rank, size, settings)?;
        let (secret, neighbours) = control::meet(id, &seat, settings, cancel)
            .map_err(|e| e.within(format_args!("{rank} on host {} cannot join", settings.host)))?;
        let (comm, offers) = assemble(runtime, device, seat, &neighbours, secret, cancel)?;
        vendor::start(comm, &offers, cancel)
    }

    /// Makes a communicator of the ranks that give the same `color`, in the order of their keys and
    /// then of their ranks here. Every rank must call it; one without a color gets nothing.
    pub fn split(&self, color: Option<u32>, key: i32, cancel: &Cancel) -> Result<Option<Self>> {
        let made = self.split_plain(color, key, cancel)?;
        made.map(|(comm, offers)| vendor::start(comm, &offers, cancel))
            .transpose()
    }

    /// A split that starts no vendor's library.
    pub(crate) fn split_plain(
        &self,
        color: Option<u32>,
        key: i32,
        cancel: &Cancel,
    ) -> Result<Option<(Self, Offers)>> {
        let (inner, settings) = (&self.0, self.0.runtime.settings());
        inner.condition.status()?;
        // A rank that dropped out of the exchange would leave the others waiting.
        let fail = |error| inner.condition.fail(error);
        let mut seat = Seat::new(self.rank(), self.size(), settings).map_err(fail)?;
        let own = (
            color,
            key,
            seat.address,
            control::random::<16>().map_err(fail)?,
        );
        let all = inner
            .mesh
            .lock()
            .exchange(&own, settings.timeout, cancel)
            .map_err(fail)?;
        if color.is_none() {
            return Ok(None);
        }
        let mut members: Vec<_> = all
            .iter()
            .enumerate()
            .filter(|(_, m)| m.0 == color)
            .collect();
        members.sort_by_key(|&(rank, member)| (member.1, rank));
        let place = members.partition_point(|&(r, m)| (m.1, r) < (key, self.rank().index()));
        (seat.rank, seat.size) = (Rank(place as u32), members.len() as u32);
        let neighbours: Vec<_> = seat.neighbours().map(|r| members[r.index()].1.2).collect();
        let secret = inner.secret.derive("split", &[&members[0].1.3]);
        assemble(
            &inner.runtime,
            &inner.device,
            seat,
            &neighbours,
            secret,
            cancel,
        )
        .map(Some)
    }
}

fn assemble(
    runtime: &Runtime,
    device: &Device,
    seat: Seat,
    neighbours: &[SocketAddr],
    secret: Secret,
    cancel: &Cancel,
) -> Result<(Communicator, Offers)> {
    device.arena().collect();
    let condition = Condition::new(seat.rank, device, runtime.settings())?;
    let mesh = Mesh::start(seat, neighbours, secret, condition.clone())?;
    let agreed = agree(runtime, device, &mesh, &condition, secret, cancel);
    let (topology, station, offers) = agreed.map_err(|error| condition.fail(error))?;
    let order = secret.derive("order", &[]).0;
    let inner = Inner {
        order: (
            *order.first_chunk().expect("a secret is longer"),
            condition.rank,
        ),
        fence: station.fence.clone(),
        station: Mutex::new(station),
        mesh: Mutex::new(mesh),
        island: Default::default(),
        traffic: Default::default(),
        sharers: sharers(&topology, condition.rank),
        has_own_core: has_own_core(&topology, condition.rank),
        runtime: runtime.clone(),
        device: device.clone(),
        topology,
        condition,
        secret,
    };
    log_routes(&inner);
    Ok((Communicator::new(inner), offers))
}

/// Has the ranks tell each other what they are.
fn agree(
    runtime: &Runtime,
    device: &Device,
    mesh: &Mesh,
    condition: &Arc<Condition>,
    secret: Secret,
    cancel: &Cancel,
) -> Result<(Arc<Topology>, Station, Offers)> {
    let (settings, rank) = (runtime.settings(), condition.rank);
    let timeout = Some(settings.start_up_timeout());
    let own = Identity {
        host: settings.host.clone(),
        plugin: device.plugin().to_owned(),
        device: device.properties().id.to_string(),
        policy: settings.policy(),
        offer: device.context().vendor_alias().map(|alias| Offer {
            willingness: settings.vendor,
            alias,
        }),
    };
    let all = mesh.exchange(&own, timeout, cancel)?;
    if let Some(odd) = all.iter().position(|other| other.policy != all[0].policy) {
        return Err(Error::usage(format_args!(
            "ranks must agree on ANYCCL_REPRODUCIBLE, _ALGO, _LANES and _CHUNK_BYTES, but rank 0 \
             has {:?} and rank {odd} on host {} has {:?}",
            all[0].policy, all[odd].host, all[odd].policy,
        )));
    }
    let place = all[..rank.index()]
        .iter()
        .filter(|other| other.host == own.host)
        .count();
    let nearby = all
        .iter()
        .filter(|other| (&other.host, &other.plugin) == (&own.host, &own.plugin));
    let mut nearby: Vec<_> = nearby.map(|other| other.device.clone()).collect();
    nearby.sort();
    nearby.dedup();
    let offers = all.into_iter().map(|other| other.offer).collect();

    let (member, ports) = member::describe(runtime, device, &nearby, place, &secret)?;
    let (ports, addresses): (Vec<_>, Vec<_>) = ports.into_iter().map(|(p, a)| (p, a.bytes)).unzip();
    let direct = direct_ports(settings, rank, device, &ports);
    let rdma = Standing::of(runtime, &member.ports);
    let all = mesh.exchange(&(member, addresses.concat(), direct, rdma), timeout, cancel)?;
    let (members, addresses, direct, rdma): (Vec<Member>, Vec<Vec<u8>>, _, Vec<_>) =
        all.into_iter().collect();
    let addresses = addresses.iter().map(|bytes| {
        let each = bytes.as_chunks().0.iter();
        each.map(|&bytes| Address { bytes }).collect()
    });

    let topology = Arc::new(Topology::new(members, own.policy)?);
    let _ = condition.topology.set(topology.clone());
    let share = |found: &_| mesh.exchange(found, timeout, cancel);
    fallback::check_rdma(&topology, rank, &rdma, share)?;
    fallback::check_encryption(settings, &topology, rank, &ports);
    let (device, addresses) = (device.clone(), addresses.collect());
    let links = Links::new(
        device.clone(),
        topology.clone(),
        condition.clone(),
        secret,
        ports,
        addresses,
        direct,
    );
    Ok((topology, Station::new(&device, links)?, offers))
}

/// A launcher may bind each rank to one core, so the host's cores count, and not the rank's.
fn has_own_core(topology: &Topology, rank: Rank) -> bool {
    // SAFETY: `sysconf` has no preconditions.
    let cores = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) };
    let own = i64::from(topology.member(rank).cores);
    i64::from(member::on_host(topology, rank)) <= if own == 1 { cores } else { own }
}

fn sharers(topology: &Topology, rank: Rank) -> u32 {
    let place = |rank| {
        let member = topology.member(rank);
        (&member.host, member.process, &member.device.id)
    };
    (0..topology.size())
        .filter(|&other| place(Rank(other)) == place(rank))
        .count() as u32
}

/// Says which device and transport each pair got, with a line for each run of alike peers.
fn log_routes(inner: &Inner) {
    if !tracing::enabled!(target: "INIT", tracing::Level::INFO) {
        return;
    }
    let (topology, rank, device) = (&inner.topology, inner.condition.rank, &inner.device);
    tracing::info!(
        target: "INIT",
        "communicator {inner}: {} of {} on {device} ({}), {:?} executor",
        inner.condition.describe(rank), topology.size(), device.properties().name,
        topology.executor(rank),
    );
    let peers = (0..topology.size())
        .map(Rank)
        .filter(|&peer| peer != rank)
        .map(|peer| {
            let route = topology.route(rank, peer);
            let payload = match route.kind {
                RouteKind::Device => " and device memory",
                _ => "",
            };
            let plugin = &topology.member(peer).device.plugin;
            (
                peer.0,
                format!("({plugin}) via {}{payload}", route.transport),
            )
        });
    let peers: Vec<_> = peers.collect();
    for run in peers.chunk_by(|a, b| a.0 + 1 == b.0 && a.1 == b.1) {
        let ((first, how), (last, _)) = (&run[0], &run[run.len() - 1]);
        let peers = match run.len() {
            1 => format!("rank {first}"),
            _ => format!("ranks {first} to {last}"),
        };
        tracing::info!(target: "INIT", "{rank} ({}) <-> {peers} {how}", device.plugin());
    }
}
