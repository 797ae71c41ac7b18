//! Plans every call of a communicator.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use anyccl_planner::hardware::duration;
use anyccl_planner::message::{self, Stripes};
use anyccl_planner::{
    Candidate, Choice, Cluster, LinkClass, LinkKey, Member, Operation, Plan, Planner, Rank,
    Selection, Shape, Simulator, VendorGroups,
};

use crate::algorithm_lists::parse_list;
use crate::model::Model;
use crate::revision::Revision;
use crate::vendor::VendorPlanner;
use crate::{Error, Findings, Graph, Policy, Rule};

/// A [`Cluster`] with its cost model, which together plan every call.
#[derive(Debug)]
pub struct Topology {
    model: Model,
    vendor: OnceLock<VendorPlanner>,
    revisions: Mutex<Vec<(u32, Arc<Revised>)>>,
}

/// The cost models that follow from some findings.
#[derive(Debug)]
struct Revised {
    findings: Findings,
    whole: Revision,
    /// Those of the cross groups that have been planned for, by their numbers.
    crosses: Mutex<BTreeMap<usize, Arc<Revision>>>,
}

impl Deref for Topology {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        self.model.cluster()
    }
}

impl Planner for Topology {
    fn plan_call(&self, shape: &Shape, rank: Rank, among: Selection) -> anyccl_host::Result<Plan> {
        Ok(self.plan_among(shape, rank, among)?)
    }

    fn slot_bytes(&self, a: Rank, b: Rank, class: LinkClass) -> u64 {
        Self::slot_bytes(self, a, b, class)
    }

    fn vendor_groups(&self) -> Option<&VendorGroups> {
        Self::vendor_groups(self)
    }
}

impl Topology {
    /// Checks that every pair of ranks has a transport, and that the policy makes sense.
    pub fn new(members: Vec<Member>, policy: Policy) -> Result<Self, Error> {
        Self::of(members, Graph::default(), policy, None)
    }

    /// Like [`new`](Self::new), with a graph of the network. On that and on its revisions,
    /// `simulator` corrects the cost model for short calls.
    pub fn on(
        members: Vec<Member>,
        graph: Graph,
        policy: Policy,
        simulator: Simulator,
    ) -> Result<Self, Error> {
        Self::of(members, graph, policy, Some(simulator))
    }

    fn of(
        members: Vec<Member>,
        graph: Graph,
        policy: Policy,
        simulator: Option<Simulator>,
    ) -> Result<Self, Error> {
        if members.is_empty() {
            return Err(Error::NoRanks);
        }
        Ok(Self {
            model: Model::new(members, graph, policy, simulator)?,
            vendor: OnceLock::new(),
            revisions: Mutex::default(),
        })
    }

    /// The settings that shape plans.
    pub fn policy(&self) -> &Policy {
        &self.model.policy
    }

    /// What joins the hosts.
    pub fn graph(&self) -> &Graph {
        self.model.graph()
    }

    /// The rule of the policy that two ranks follow, if one matches their hosts.
    pub fn rule_between(&self, a: Rank, b: Rank) -> Option<&Rule> {
        self.model.router.rule_between(self, a, b)
    }

    /// Takes in what measuring has found, and gives the number for [`Selection::on`]. All ranks
    /// must do this alike. The findings must leave every pair its transport.
    pub fn revise(&self, findings: Findings) -> Result<u32, Error> {
        let revised = Revised {
            whole: Revision::new(&self.model, &findings)?,
            crosses: Mutex::default(),
            findings,
        };
        let mut revisions = lock(&self.revisions);
        // A group of calls can span one change, and no more.
        let number = revisions.last().map_or(1, |last| last.0 + 1);
        revisions.retain(|old| old.0 + 1 == number);
        revisions.push((number, Arc::new(revised)));
        Ok(number)
    }

    /// The last findings, if there are any.
    pub fn findings(&self) -> Option<Findings> {
        Some(lock(&self.revisions).last()?.1.findings.clone())
    }

    /// The port of the peer at which a link of `rank` should arrive, by the last findings.
    pub fn peer_port(&self, rank: Rank, link: LinkKey) -> Option<String> {
        let revised = lock(&self.revisions).last()?.1.clone();
        let model = &revised.whole.measured;
        let path = model.router.path(
            model.cluster(),
            rank,
            link.peer,
            link.channel.into(),
            link.class == message::CLASS,
        );
        Some(path?.end?.1.to_owned())
    }

    /// Gives the libraries of the `served` vendor groups a part in the plans. With `always`, the
    /// cost model keeps no call from them. All ranks must do this alike, once, before they plan.
    pub fn use_libraries(&self, served: &[Vec<Rank>], always: bool) -> &VendorGroups {
        let planner = || VendorPlanner::new(VendorGroups::new(self.size(), served), always);
        &self.vendor.get_or_init(planner).groups
    }

    /// The vendor groups, if a library serves any rank.
    pub fn vendor_groups(&self) -> Option<&VendorGroups> {
        self.vendor.get().map(|planner| &planner.groups)
    }

    /// The size of each slot of the links of `class` between two ranks, in either direction.
    pub fn slot_bytes(&self, a: Rank, b: Rank, class: LinkClass) -> u64 {
        if class == message::CLASS {
            return Stripes::between(self, a, b).slot_bytes;
        }
        let vendor = self.vendor.get();
        let cross = vendor.and_then(|vendor| vendor.slot_bytes(&self.model, a, class));
        cross.unwrap_or_else(|| self.model.cost.slot_bytes(class))
    }

    /// The part that `rank` plays in a call.
    pub fn plan(&self, shape: &Shape, rank: Rank) -> Result<Plan, Error> {
        self.plan_among(shape, rank, Selection::default())
    }

    /// Reads a list of algorithms, as in [`Policy::algorithms`], of which one must be able to serve
    /// a collective.
    pub fn select(&self, shape: &Shape, list: &str) -> Result<Selection, Error> {
        self.check_shape(shape, None)?;
        let selection = Selection::of(parse_list(list).map_err(Error::Policy)?);
        self.model.choose(shape, selection).map(|_| selection)
    }

    /// Like [`plan`](Self::plan), with fewer algorithms to choose from.
    pub fn plan_among(
        &self,
        shape: &Shape,
        rank: Rank,
        selection: Selection,
    ) -> Result<Plan, Error> {
        self.check_shape(shape, Some(rank))?;
        let revisions = lock(&self.revisions).clone();
        let revised = revisions.iter().find(|each| each.0 == selection.revision);
        let revised = revised.map(|each| &*each.1);
        if revised.is_none() && selection.revision != 0 {
            return Err(Error::Shape("its revision of the network is gone".into()));
        }
        let own_seconds = || self.estimate(shape, Rank(0)).as_secs_f64();
        let across = |number, model: &Model, shape: &Shape, index| match revised {
            None => Ok(model.choose(shape, Selection::default())?.plan(index)),
            Some(revised) => {
                let cross = revised.cross(number, model)?;
                Ok(cross.choose(shape, Selection::default())?.plan(index))
            }
        };
        if selection.bits() == 0
            && let Some(vendor) = self.vendor.get()
            && let Some(plan) = vendor.plan(&self.model, shape, rank, own_seconds, &across)?
        {
            return Ok(plan);
        }
        if shape.operation.peer().is_some() {
            return Ok(message::plan(self, shape, rank));
        }
        Ok(match revised {
            Some(revised) => revised.whole.choose(shape, selection)?.plan(rank),
            None => self.model.choose(shape, selection)?.plan(rank),
        })
    }

    /// The algorithm, channels and chunk size that all ranks use for a collective.
    pub fn choose(&self, shape: &Shape) -> Result<Choice<'_>, Error> {
        self.check_shape(shape, None)?;
        self.model.choose(shape, Selection::default())
    }

    /// Weighs every algorithm for a collective, as [`plan`](Self::plan) does.
    pub fn candidates(&self, shape: &Shape) -> Result<Vec<Candidate<'_>>, Error> {
        self.check_shape(shape, None)?;
        Ok(self.model.cost.candidates(shape, Selection::default()))
    }

    /// How long the cost model expects a call to take, or zero if it has no plan.
    pub fn estimate(&self, shape: &Shape, rank: Rank) -> Duration {
        if self.check_shape(shape, Some(rank)).is_err() {
            return Duration::ZERO;
        }
        duration(match shape.operation {
            Operation::Send(peer) => message::seconds(self, shape, rank, peer),
            Operation::Receive(peer) => message::seconds(self, shape, peer, rank),
            _ => self.choose(shape).map_or(0.0, |choice| choice.seconds()),
        })
    }

    /// Checks a call that `rank` makes, or with `None`, one that all ranks make together.
    fn check_shape(&self, shape: &Shape, rank: Option<Rank>) -> Result<(), Error> {
        let operation = shape.operation;
        let size = self.size();
        let fail = |why: &str| Err(Error::Shape(format!("{}: {why}", operation.name())));
        let named = [rank, operation.root(), operation.peer()];
        if let Some(rank) = named.into_iter().flatten().find(|rank| rank.0 >= size) {
            return fail(&format!("there is no {rank} among {size} ranks"));
        }
        match operation.peer() {
            Some(_) if rank.is_none() => return fail("it is not a call that all ranks make"),
            Some(peer) if rank == Some(peer) => return fail("the peer must be another rank"),
            _ => {}
        }
        let (inputs, outputs) = operation.blocks(size);
        let per_element = shape.data_type.bytes() * inputs.max(outputs);
        if shape.count == 0 || shape.count > i64::MAX as u64 / per_element {
            return fail(&format!("no buffer has {} elements", shape.count));
        }
        Ok(())
    }
}

impl Revised {
    fn cross(&self, number: usize, base: &Model) -> Result<Arc<Revision>, Error> {
        let mut known = lock(&self.crosses);
        if let Some(revision) = known.get(&number) {
            return Ok(revision.clone());
        }
        let revision = Arc::new(Revision::new(base, &self.findings)?);
        known.insert(number, revision.clone());
        Ok(revision)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
