//! Derives from what ranks report all that the planner needs to know.

use std::collections::HashMap;
use std::sync::Arc;

use anyccl_planner::{Candidate, Choice, Cluster, CostModel, Member, Selection, Shape, Simulator};

use crate::placement::placements;
use crate::router::Router;
use crate::{Error, Graph, Policy, grouping, layout};

/// Some ranks on one graph, with their routes and their cost model.
#[derive(Debug)]
pub(crate) struct Model {
    pub cost: CostModel,
    pub router: Arc<Router>,
    pub policy: Policy,
    simulator: Option<Simulator>,
}

/// What a model keeps of those before it.
#[derive(Default)]
struct Kept<'a> {
    /// The model whose slots it has.
    slots: Option<&'a CostModel>,
    /// The cluster whose islands it has.
    islands: Option<&'a Cluster>,
}

impl Model {
    /// Checks that the policy makes sense, and that every pair of ranks has a transport.
    pub fn new(
        members: Vec<Member>,
        graph: Graph,
        policy: Policy,
        simulator: Option<Simulator>,
    ) -> Result<Self, Error> {
        Self::derive(members, graph, policy, simulator, Kept::default())
    }

    /// The model of other members, with the same graph and policy.
    pub fn with_members(&self, members: Vec<Member>) -> Result<Self, Error> {
        let graph = self.graph().clone();
        Self::new(members, graph, self.policy.clone(), self.simulator)
    }

    /// The same ranks and slots on another graph, with the islands of a `pattern` if there is one.
    pub fn on(&self, graph: Graph, pattern: Option<&Cluster>) -> Result<Self, Error> {
        let cluster = self.cluster();
        let members = cluster.ranks().map(|rank| cluster.member(rank).clone());
        let kept = Kept {
            slots: Some(&self.cost),
            islands: pattern,
        };
        Self::derive(
            members.collect(),
            graph,
            self.policy.clone(),
            self.simulator,
            kept,
        )
    }

    pub fn cluster(&self) -> &Cluster {
        self.cost.cluster()
    }

    pub fn graph(&self) -> &Graph {
        &self.router.wiring.graph
    }

    /// The fastest way to run a collective.
    pub fn choose(&self, shape: &Shape, selection: Selection) -> Result<Choice<'_>, Error> {
        let candidates = self.cost.candidates(shape, selection);
        let usable = candidates.iter().filter_map(|(_, choice)| choice.ok());
        Choice::fastest(usable.collect()).ok_or_else(|| {
            let reason = |(name, choice): &Candidate| Some(format!("{name}: {}", choice.err()?));
            Error::NoAlgorithm {
                operation: shape.operation.name(),
                reasons: Vec::from_iter(candidates.iter().filter_map(reason)).join("; "),
            }
        })
    }

    fn derive(
        members: Vec<Member>,
        graph: Graph,
        policy: Policy,
        simulator: Option<Simulator>,
        kept: Kept,
    ) -> Result<Self, Error> {
        let constraints = policy.constraints()?;
        let networks = graph.networks.len();
        let mut hosts = HashMap::new();
        let placements = placements(&members, &graph, &mut hosts);
        let router = Arc::new(Router::new(graph, &policy.rules, &hosts));
        // A survey that has found nothing unusual leaves the choices as they were.
        let is_usual = kept.slots.is_some() && router.wiring.is_plain(hosts.len());

        let mut cluster = Cluster::new(members, placements, constraints, router.clone());
        router.check_routes(&cluster)?;
        cluster.has_several_networks = networks > 1;
        cluster.simulator = simulator.filter(|_| networks > 0 && !is_usual);
        cluster.rails = layout::rails(&cluster, &router);
        cluster.islands = match kept.islands {
            Some(pattern) => pattern.islands.clone(),
            None => grouping::find_islands(&cluster, &router),
        };
        Ok(Self {
            cost: CostModel::new(cluster, kept.slots),
            router,
            policy,
            simulator,
        })
    }
}
