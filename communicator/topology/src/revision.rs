//! Plans on a network that has been measured, without letting noise change a result's bits.
//!
//! The *outline* of the network has what measuring found of its structure, and no measured speed.
//! It decides the order in which floats are added. The speeds decide all that leaves the bits alone.

use anyccl_planner::{Choice, Selection, Shape};

use crate::model::Model;
use crate::{Error, Graph};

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
    outline: Model,
    pub measured: Model,
}

impl Revision {
    /// Its links have the slots of `base`, since old and new plans share them.
    pub fn new(base: &Model, findings: &Findings) -> Result<Self, Error> {
        let outline = base.on(findings.outline.clone(), None)?;
        let measured = base.on(findings.measured.clone(), Some(outline.cluster()))?;
        Ok(Self { outline, measured })
    }

    pub fn choose(&self, shape: &Shape, selection: Selection) -> Result<Choice<'_>, Error> {
        let is_exact = shape.operation.reducer().is_none() || !shape.has_floats();
        if is_exact || self.outline.policy.reproducible {
            return self.measured.choose(shape, selection);
        }
        let mut adaptable = self.outline.cost.usable(shape, selection);
        let Some(fastest) = Choice::fastest(adaptable.clone()) else {
            // It fails, with the reasons.
            return self.outline.choose(shape, selection);
        };
        adaptable.retain(|choice| choice.gives_same_bits(choice));
        let pattern = Choice::fastest(adaptable)
            .filter(|choice| choice.seconds() <= fastest.seconds() * WORTH_OF_ADAPTING)
            .unwrap_or(fastest);
        let mut alike = self.measured.cost.usable(shape, selection);
        alike.retain(|choice| choice.gives_same_bits(&pattern));
        Ok(Choice::fastest(alike).unwrap_or(pattern))
    }
}
