//! What each output must hold, from the definitions of the operations.

use super::terms::{Node, Piece, Term, Terms};
use super::{Fault, FaultKind, Group};
use anyccl_planner::{Operation, Rank, Reducer, Shape};
use anyccl_topology::Topology;

/// `results` holds the output of each call of each rank.
pub fn check(
    topology: &Topology,
    group: &Group,
    results: &[Vec<Vec<Piece>>],
    terms: &mut Terms,
) -> Result<(), Fault> {
    for rank in topology.ranks() {
        for (call, (shape, plan)) in group.0[rank.index()].iter().enumerate() {
            let output = Output {
                topology,
                group,
                rank,
                call,
                shape,
            };
            output.check(results, terms).map_err(|why| {
                let name = shape.operation.name();
                let algorithm = plan.algorithm;
                FaultKind::WrongData.on(rank, format!("call {call}, {name} by {algorithm}: {why}"))
            })?;
        }
    }
    Ok(())
}

struct Output<'a> {
    topology: &'a Topology,
    group: &'a Group,
    rank: Rank,
    call: usize,
    shape: &'a Shape,
}

impl Output<'_> {
    fn check(&self, results: &[Vec<Vec<Piece>>], terms: &mut Terms) -> Result<(), String> {
        let pieces = &results[self.rank.index()][self.call];
        let count = self.shape.count;
        let origins: Vec<Rank> = match self.shape.operation {
            Operation::Send(_) => Vec::new(),
            Operation::Receive(origin) | Operation::Broadcast(origin) => vec![origin],
            Operation::AllGather => self.topology.ranks().collect(),
            Operation::Reduce(..) => return self.check_reduced(pieces, 0, terms),
            Operation::ReduceScatter(_) => {
                return self.check_reduced(pieces, u64::from(self.rank.0) * count, terms);
            }
            Operation::AllReduce(_) => {
                self.check_reduced(pieces, 0, terms)?;
                let same = *pieces == results[0][self.counterpart(Rank(0))?];
                return same
                    .then_some(())
                    .ok_or("its bits may differ from those of rank 0".into());
            }
        };
        for (index, origin) in origins.into_iter().enumerate() {
            let term = terms.make(Node::Input(origin, self.counterpart(origin)?));
            let found = pieces.get(index).map(|p| (p.term, p.position, p.count));
            if found != Some((term, 0, count)) {
                return Err(format!("block {index} is not the input of {origin}"));
            }
        }
        Ok(())
    }

    fn check_reduced(
        &self,
        pieces: &[Piece],
        mut position: u64,
        terms: &mut Terms,
    ) -> Result<(), String> {
        let reducer = self.shape.operation.reducer();
        let divides = reducer == Some(Reducer::Average);
        let scaled = reducer == Some(Reducer::PreMulSum);
        let reproducible = self.topology.policy().reproducible;
        let mut inputs = Vec::new();
        for rank in self.topology.ranks() {
            let mut input = terms.make(Node::Input(rank, self.counterpart(rank)?));
            if scaled {
                input = terms.make(Node::Scaled(input, rank));
            }
            inputs.push(input);
        }
        let mut exact = terms.tree(inputs.clone(), self.shape.averages_floats());
        if divides {
            exact = terms.make(Node::Divided(exact));
        }
        if self.shape.data_type.is_narrow() {
            exact = terms.make(Node::Narrowed(exact));
        }
        inputs.sort();

        for piece in pieces {
            if piece.position != position {
                return Err(format!(
                    "element {position} comes from element {}",
                    piece.position
                ));
            }
            let right = match reproducible {
                true => piece.term == exact,
                false => operands(terms, piece.term, divides) == inputs,
            };
            if !right {
                let found = terms.describe(piece.term);
                let wanted = terms.describe(exact);
                return Err(format!("element {position} is {found}, not {wanted}"));
            }
            position += piece.count;
        }
        Ok(())
    }

    /// The call of `other` that goes with this one: collectives pair up in order, and so do the
    /// sends and receives between two ranks.
    fn counterpart(&self, other: Rank) -> Result<usize, String> {
        let message = self.shape.operation.peer().is_some();
        let calls = |rank: Rank, wanted: Operation| {
            let all = self.group.0[rank.index()].iter().enumerate();
            let matching = all.filter(move |(_, (shape, _))| match message {
                true => shape.operation == wanted,
                false => shape.operation.peer().is_none(),
            });
            matching.map(|(index, _)| index)
        };
        let earlier = calls(self.rank, self.shape.operation).take_while(|&index| index < self.call);
        let found = calls(other, Operation::Send(self.rank)).nth(earlier.count());
        found.ok_or_else(|| format!("{other} makes no such call"))
    }
}

/// What `term` combines, in order of their numbers, below the division if there is to be one.
fn operands(terms: &Terms, term: Term, divides: bool) -> Vec<Term> {
    let mut found = Vec::new();
    terms.operands(term, &mut found);
    if divides {
        let outer = std::mem::take(&mut found);
        if let ([_], Node::Divided(sum)) = (outer.as_slice(), terms.node(outer[0])) {
            terms.operands(sum, &mut found);
        }
    }
    found.sort();
    found
}
