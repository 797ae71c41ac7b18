//! Plans on a network that has been measured, without letting noise change a result's bits.
//!
//! The *outline* of the network has what measuring found of its structure, and no measured speed.
//! It decides the order in which floats are added. The speeds decide all that leaves the bits alone.

use super::choice::{Choice, CostModel};
use super::tuning::first_near_fastest;
use crate::algorithm::Order;
use crate::instance::Instance;
use crate::{Error, Graph, Reducer, Selection, Shape};

/// An algorithm that can follow the speeds wins, unless the outline finds it this much slower.
const WORTH_OF_ADAPTING: f64 = 1.05;

/// What measuring has found.
#[derive(Clone, Debug, PartialEq)]
pub struct Findings {
    /// The networks and sites, with the speeds that the ports report.
    pub outline: Graph,
    /// The same, with the measured speeds.
    pub measured: Graph,
}

/// The cost models of a cluster after its network was measured.
#[derive(Debug)]
pub(crate) struct Revision {
    outline: CostModel,
    pub measured: CostModel,
}

impl Revision {
    /// Its links have the slots of `base`, since old and new plans share them.
    pub fn new(base: &CostModel, findings: &Findings) -> Result<Self, Error> {
        let outline = base.on(findings.outline.clone(), None)?;
        let measured = base.on(findings.measured.clone(), Some(&outline.cluster))?;
        Ok(Self { outline, measured })
    }

    pub fn choose(&self, shape: &Shape, selection: Selection) -> Result<Choice<'_>, Error> {
        let is_exact = shape.operation.reducer().is_none() || !shape.has_floats();
        if is_exact || self.outline.cluster.policy().reproducible {
            return self.measured.choose(shape, selection);
        }
        let mut adaptable = self.outline.usable(shape, selection);
        let Some(fastest) = first_near_fastest(adaptable.clone(), Choice::seconds) else {
            // It fails, with the reasons.
            return self.outline.choose(shape, selection);
        };
        adaptable.retain(|choice| gives_same_bits(&choice.instance, &choice.instance));
        let pattern = first_near_fastest(adaptable, Choice::seconds)
            .filter(|choice| choice.seconds() <= fastest.seconds() * WORTH_OF_ADAPTING)
            .unwrap_or(fastest);
        let mut alike = self.measured.usable(shape, selection);
        alike.retain(|choice| gives_same_bits(&choice.instance, &pattern.instance));
        Ok(first_near_fastest(alike, Choice::seconds).unwrap_or(pattern))
    }
}

/// Whether two algorithms give the same bits, with any shards, channels and chunks.
fn gives_same_bits(one: &Instance, other: &Instance) -> bool {
    let shape = one.shape;
    let rounds_once = !shape.data_type.is_narrow() || one.cluster.size() == 2;
    match [one, other].map(|each| each.order()) {
        [Order::Any, _] | [_, Order::Any] => false,
        _ if one.index == other.index => true,
        [Order::ByIslands, _] | [_, Order::ByIslands] => false,
        [Order::AtOnce, Order::AtOnce] => true,
        _ => rounds_once && shape.operation.reducer() == Some(Reducer::Sum),
    }
}
