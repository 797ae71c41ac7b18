//! Start-up: from an id, or a welcome, to a communicator.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use anyccl_control::{Control, Joiner, Members, Names, Welcome};
use anyccl_planner::{Member, Rank, RouteKind};
use anyccl_plugin_api::abi::{Address, FEATURE_WEIGHTS};
use anyccl_proxy::Progress;
use anyccl_scheduler::{Queue, QueueOptions};
use anyccl_socket::Key;
use anyccl_topology::{Graph, Topology};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::fallback::{self, RdmaStatus};
use super::identity::{Identity, Inheritance};
use super::monitor::monitor;
use super::offer::Offer;
use super::service::Service;
use super::status::Listing;
use super::{
    Communicator, Condition, Handle, Inner, Wait, exit, float8, inspection, member, misconfigured,
    peers, proximity, vendor,
};
use crate::device::{HostReducer, without_weights};
use crate::link::{LinkSetup, Port, direct_ports};
use crate::one_sided::{Peers, Transport};
use crate::registration::Registry;
use crate::runtime::Cores;
use crate::survey::{Ability, Surveyor};
use crate::{BUILD, Cancel, Device, Error, ErrorKind, Result, Runtime, UniqueId};

const MOST_RANKS: u32 = 1 << 17;

pub(super) type Offers = Vec<Option<Offer>>;

/// What follows from all ranks' identities.
struct Agreed {
    topology: Arc<Topology>,
    link_setup: LinkSetup,
    surveyor: Option<Arc<Surveyor>>,
    knows_places: bool,
    float8: Result<()>,
    one_sided: Peers,
    one_sided_support: Result<()>,
    offers: Offers,
    inheritance: Inheritance,
}

/// What is known of the ranks before they have told each other anything.
struct Known {
    is_local: bool,
    /// `None` means that the communicator has no parent.
    inheritance: Option<Inheritance>,
}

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
        Self::join_scalable(runtime, device, &[*id], rank, size, cancel)
    }

    /// Like [`join_cancellable`](Self::join_cancellable), but spreads the ranks over the rendezvous
    /// of several `ids`, which any processes may have made. All ranks must pass the same.
    pub fn join_scalable(
        runtime: &Runtime,
        device: &Device,
        ids: &[UniqueId],
        rank: Rank,
        size: u32,
        cancel: &Cancel,
    ) -> Result<Self> {
        let place = (rank, size, Names::default());
        Self::join_unless(runtime, device, ids, place, cancel, &|| Ok(()))
    }

    /// Like [`join_cancellable`](Self::join_cancellable), for some of a job's ranks. `numbers` has
    /// one entry for each, as in [`name_ranks`](Self::name_ranks).
    pub fn join_named(
        runtime: &Runtime,
        device: &Device,
        id: &UniqueId,
        rank: Rank,
        numbers: &[u32],
        cancel: &Cancel,
    ) -> Result<Self> {
        let size = numbers.len() as u32;
        let place = (rank, size, Names::new(numbers, size)?);
        Self::join_unless(runtime, device, &[*id], place, cancel, &|| Ok(()))
    }

    /// Also gives up when `keep_waiting` fails, until all ranks have come to the one id.
    pub(super) fn join_unless(
        runtime: &Runtime,
        device: &Device,
        ids: &[UniqueId],
        (rank, size, names): (Rank, u32, Names),
        cancel: &Cancel,
        keep_waiting: &dyn Fn() -> Result<()>,
    ) -> Result<Self> {
        if rank.0 >= size {
            return Err(Error::argument(format_args!(
                "there is no {rank} among {size} ranks"
            )));
        }
        if size > MOST_RANKS {
            return Err(Error::argument(format_args!(
                "a communicator has at most {MOST_RANKS} ranks, not {size}"
            )));
        }
        let settings = runtime.settings();
        // Not later, when the other ranks would take a long wait for silence.
        device.arena().collect();
        let members = Arc::new(Members::new(rank, size, names, settings));
        let _listing = Listing::joining(&members);
        let thread = runtime.control_thread();
        let joined = match &UniqueId::distinct(ids, size)[..] {
            [] => Err(Error::argument("there is no unique id")),
            [id] => Joiner::join(id, &members, BUILD, thread, cancel, keep_waiting),
            ids => Joiner::join_in_blocks(ids, &members, BUILD, thread, cancel),
        };
        let (joiner, welcome) = joined.map_err(|error| {
            error.within(format_args!("{} cannot join", members.describe(rank)))
        })?;
        let (comm, offers) = assemble(runtime, device, joiner, members, welcome, None, cancel)?;
        vendor::start(comm, &offers, cancel)
    }
}

/// The ranks of a split or a shrink do not gather or prove again what is in their `inheritance`.
pub(super) fn assemble(
    runtime: &Runtime,
    device: &Device,
    joiner: Joiner,
    members: Arc<Members>,
    welcome: Welcome,
    inheritance: Option<Inheritance>,
    cancel: &Cancel,
) -> Result<(Communicator, Offers)> {
    let rank = members.rank;
    let secret = joiner.communicator_key(&welcome);
    let known = Known {
        is_local: welcome.is_local,
        inheritance,
    };
    let order = *secret
        .derive("order", &[])
        .0
        .first_chunk()
        .expect("a secret is longer");
    let name = format!("{:08x}", u64::from_le_bytes(order) as u32);
    let condition = Condition::new(members, name, joiner.waker(), device)?;
    let monitor = monitor(condition.clone());
    let members = condition.members.clone();
    let watched = condition.clone();
    let is_idle = move || inspection::is_idle(&watched);
    let thread = runtime.control_thread();
    let control = Control::start(thread, joiner, welcome, members, monitor, is_idle)?;
    let agreed = agree(
        runtime,
        device,
        &control,
        &condition,
        secret.clone(),
        known,
        cancel,
    );
    let fail = |error| condition.fail(error);
    let agreed = agreed.map_err(fail)?;
    let _ = condition.gauges.topology.set(agreed.topology.clone());
    let options = QueueOptions {
        order: (order, rank),
        name: condition.recorder.name.clone(),
        knows_places: agreed.knows_places,
        rewrite: match device.context().has_feature(FEATURE_WEIGHTS) {
            true => |plan, _, _| plan,
            false => without_weights,
        },
    };
    let links = condition.links.clone();
    let planner = agreed.topology.clone();
    let queue = Queue::new(device.core().clone(), planner, links, options).map_err(fail)?;
    device.arena().add_queue(&queue);
    let (arena, pumps) = (device.arena().clone(), condition.pumps.clone());
    let threads = agreed.link_setup.progress_threads(&queue);
    let registry = Registry::new(&queue, arena, pumps, condition.registrations.clone());
    let _ = condition.gauges.crowding.set(queue.crowding);
    let host_reducer = (device.context().limits.lacking_types != 0)
        .then(|| HostReducer::new(device, &runtime.host_device()?));
    let inner = Inner {
        host_reducer: host_reducer.transpose().map_err(fail)?,
        registry: Arc::new(registry),
        queue,
        topology: agreed.topology,
        suspended_ends: Default::default(),
        relocation: Default::default(),
        pool: Default::default(),
        progress: Progress::new(condition.pumps.clone(), threads),
        one_sided: Service::new(&condition, agreed.one_sided),
        one_sided_support: agreed.one_sided_support,
        compression: agreed.link_setup.compression.clone(),
        link_setup: Mutex::new(agreed.link_setup),
        surveyor: agreed.surveyor,
        control: Mutex::new(control),
        library: Default::default(),
        counters: Default::default(),
        bounce: Default::default(),
        growth_id: Default::default(),
        float8: agreed.float8,
        inheritance: agreed.inheritance,
        runtime: runtime.clone(),
        device: device.clone(),
        condition,
        secret,
    };
    log_routes(&inner);
    let _ = (inner.condition.hold.fence).set(Arc::downgrade(&inner.queue.fence));
    let comm = Communicator(Arc::new(Handle(ManuallyDrop::new(inner))));
    exit::register(&comm);
    Ok((comm, agreed.offers))
}

/// Has the ranks tell each other what they are.
fn agree(
    runtime: &Runtime,
    device: &Device,
    control: &Control,
    condition: &Arc<Condition>,
    secret: Key,
    known: Known,
    cancel: &Cancel,
) -> Result<Agreed> {
    let settings = runtime.settings();
    let rank = condition.rank;
    let timeout = Some(settings.start_up_timeout());
    let has_parent = known.inheritance.is_some();
    let mut inheritance = match known.inheritance {
        Some(inheritance) => inheritance,
        None => Inheritance::gather(runtime, device, control, condition, cancel)?,
    };
    let all = &inheritance.identities;
    let knows_places = all.iter().all(|other| other.knows_places);
    let one_sided_support = match all.iter().position(|other| !other.has_one_sided) {
        None => Ok(()),
        Some(odd) => Err(Error::new(
            ErrorKind::Unsupported,
            format_args!(
                "one-sided calls need the extension `one_sided`, which the {} plugin of {} lacks",
                all[odd].plugin,
                condition.members.name_of(Rank(odd as u32)),
            ),
        )),
    };
    let own = &all[rank.index()];
    let is_near = |other: &&Arc<Identity>| other.host == own.host;
    let place = all[..rank.index()].iter().filter(is_near).count();
    let on_host = all.iter().filter(is_near).map(|other| other.cores);
    let sharers = all.iter().map(|other| (other.cores, is_near(&other)));
    let core_share = runtime.core_share().of(own.cores, sharers);
    let cores = (Cores::together(on_host), core_share.of_host.max(1.0) as u32);
    let formats: Vec<_> = all.iter().map(|r| (r.plugin.clone(), r.float8)).collect();
    let offers = all.iter().map(|other| other.offer.clone()).collect();
    let sharers = Vec::from_iter(all.iter().map(|other| other.sharer.clone()));
    let exchange = |round: &_| condition.all_gather(control, round, timeout, cancel);
    let reaches = peers::reached(settings, device, rank, &sharers, exchange)?;

    let described = runtime
        .transports(known.is_local)
        .and_then(|(nets, misconfigured)| {
            let (member, ports) =
                member::describe(runtime, device, nets, reaches, place, cores, &secret)?;
            let (ports, addresses): (Vec<_>, Vec<_>) =
                ports.into_iter().map(|(p, a)| (p, a.bytes)).unzip();
            let direct = direct_ports(settings, rank, device, &ports);
            let rdma = RdmaStatus::of(runtime, &member.ports);
            let ability = Ability::of(settings, &ports).filter(|_| !known.is_local);
            let addresses = addresses.concat();
            let part = (member, addresses, direct, rdma, misconfigured, ability);
            Ok((part, ports))
        });
    let (all, mut ports) = if has_parent {
        meet(control, condition, described, cancel)?
    } else {
        let (part, ports) = described?;
        (
            condition.all_gather(control, &part, timeout, cancel)?,
            ports,
        )
    };
    let (mut members, addresses, direct, rdma, misconfigured, abilities): (
        Vec<Member>,
        Vec<Vec<u8>>,
        _,
        Vec<_>,
        Vec<_>,
        Vec<_>,
    ) = all.into_iter().collect();
    let addresses = addresses.iter().map(|bytes| {
        let each = bytes.as_chunks().0.iter();
        each.map(|&bytes| Address { bytes }).collect()
    });
    let addresses: Vec<Vec<_>> = addresses.collect();
    let exchange = |probes: &_| condition.all_gather(control, probes, timeout, cancel);
    inheritance.are_hosts_proved = inheritance.are_hosts_proved
        || proximity::separate(&mut members, &addresses, (rank, &mut ports), exchange)?;

    let graph = Graph {
        multihomed: Ability::multihomed(&abilities, &members),
        networks: Vec::new(),
    };
    let topology = Topology::on(
        members,
        graph,
        settings.policy(),
        anyccl_plan_simulator::seconds,
    );
    let topology = topology.map_err(|error| name_ranks_in(error, &condition.members));
    let topology = misconfigured::check(topology, &misconfigured, condition)?;
    let share = |found: &_| condition.all_gather(control, found, timeout, cancel);
    fallback::check_rdma(runtime, &topology, condition, &rdma, share)?;
    let exchange = |passed: &_| condition.all_gather(control, passed, timeout, cancel);
    let own = (rank, &mut ports[..]);
    let topology = Arc::new(fallback::avoid_dead_rdma(
        topology, &rdma, own, &addresses, exchange,
    )?);
    let process = |rank| (&topology.member(rank).host, topology.member(rank).process);
    let is_alone = topology
        .ranks()
        .all(|other| other == rank || process(other) != process(rank));
    let _ = condition.recorder.is_alone_in_process.set(is_alone);
    let float8 = float8::compare(condition, &formats);
    fallback::check_encryption(settings, &topology, condition, &ports);
    let surveyed = Ability::common(&abilities);
    let port = (ports.iter_mut()).find(|port| Some(&*port.net.plugin.name) == surveyed);
    let surveyor = port.and_then(|port| condition.survey(&topology, control, port, &secret));
    let members = condition.members.clone();
    let transports = ports.iter().map(Transport::of).collect();
    Ok(Agreed {
        one_sided: Peers::new(members.clone(), topology.clone(), &secret, transports),
        one_sided_support,
        link_setup: LinkSetup::new(
            members,
            condition.pumps.clone(),
            secret,
            ports,
            addresses,
            direct,
            core_share.of_machine,
        ),
        topology,
        surveyor,
        knows_places,
        float8,
        offers,
        inheritance,
    })
}

/// Gathers every rank's part together with its contact, as the first exchange of a split or shrink.
///
/// A rank that has no part joins in before it fails. Its neighbours might otherwise come too late to
/// hear why, and take it for dead.
fn meet<T: Serialize + DeserializeOwned>(
    control: &Control,
    condition: &Condition,
    described: Result<(T, Vec<Port>)>,
    cancel: &Cancel,
) -> Result<(Vec<T>, Vec<Port>)> {
    let timeout = Some(condition.members.settings.start_up_timeout());
    let mut own = (control.contact.clone(), None);
    let ports = described.map(|(part, ports)| {
        own.1 = Some(part);
        ports
    });
    let all = condition.all_gather(control, &own, timeout, cancel);
    let ports = ports?;
    let (contacts, parts): (_, Vec<_>) = all?.into_iter().unzip();
    control.meet(contacts);
    let Some(failed) = parts.iter().position(Option::is_none) else {
        return Ok((parts.into_iter().flatten().collect(), ports));
    };
    let mut wait = Wait::with_timeout(condition, timeout);
    loop {
        cancel.check()?;
        wait.check([Rank(failed as u32)], "to say why it cannot start")?;
        std::thread::sleep(Duration::from_millis(1));
    }
}

impl Condition {
    /// Makes the surveyor, and lets the control thread wake it.
    fn survey(
        self: &Arc<Self>,
        topology: &Arc<Topology>,
        control: &Control,
        port: &mut Port,
        secret: &Key,
    ) -> Option<Arc<Surveyor>> {
        let parts = (
            self.members.clone(),
            self.links.clone(),
            self.pumps.clone(),
            self.state.clone(),
        );
        let this = self.clone();
        let fail = Box::new(move |error| this.fail(error));
        let surveyor = Surveyor::new(topology, parts, control.aside(), port, secret, fail)?;
        let _ = self.surveyor.set(Arc::downgrade(&surveyor));
        Some(surveyor)
    }
}

/// The planner knows only the numbers within the communicator.
fn name_ranks_in(mut error: anyccl_topology::Error, members: &Members) -> Error {
    if let anyccl_topology::Error::NoTransport { first, second, .. } = &mut error {
        *first = members.name_of(*first);
        *second = members.name_of(*second);
    }
    error.into()
}

/// Says which device and transport each pair got, with a line for each run of alike peers.
fn log_routes(inner: &Inner) {
    if !tracing::enabled!(target: "INIT", tracing::Level::INFO) {
        return;
    }
    let topology = &inner.topology;
    let rank = inner.condition.rank;
    let device = &inner.device;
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
