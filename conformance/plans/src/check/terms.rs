//! Symbolic values. Equal terms have equal numbers, and so stand for equal bits.

use std::collections::HashMap;

use anyccl_planner::Rank;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Term(usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Node {
    /// An element of the input of one call of a rank.
    Input(Rank, usize),
    /// Times the scalar of a rank.
    Scaled(Term, Rank),
    Combined(Term, Term),
    /// What one step makes of a combination of weighted sources, and of the source without weight.
    Weighted(Term, Option<Term>),
    Divided(Term),
    /// Rounded to a narrow float.
    Narrowed(Term),
}

/// A run of elements that have one term, each over its own position in the inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    pub term: Term,
    /// The position of its first element.
    pub position: u64,
    pub count: u64,
}

#[derive(Default)]
pub struct Terms {
    nodes: Vec<Node>,
    numbers: HashMap<Node, Term>,
}

impl Terms {
    pub fn make(&mut self, node: Node) -> Term {
        let node = match node {
            // Every operator is commutative to the bit.
            Node::Combined(a, b) => Node::Combined(a.min(b), a.max(b)),
            Node::Narrowed(term)
                if matches!(self.node(term), Node::Input(..) | Node::Narrowed(_)) =>
            {
                return term;
            }
            node => node,
        };
        *self.numbers.entry(node).or_insert_with(|| {
            self.nodes.push(node);
            Term(self.nodes.len() - 1)
        })
    }

    pub fn node(&self, term: Term) -> Node {
        self.nodes[term.0]
    }

    /// Combines neighbours in pairs, level by level, with an odd last one carried up.
    /// With `weighted`, each pair is a weighted step.
    pub fn tree(&mut self, mut level: Vec<Term>, weighted: bool) -> Term {
        while level.len() > 1 {
            let join = |pair: &[Term]| match *pair {
                [a, b] if weighted => {
                    let sum = self.make(Node::Combined(a, b));
                    self.make(Node::Weighted(sum, None))
                }
                [a, b] => self.make(Node::Combined(a, b)),
                _ => pair[0],
            };
            level = level.chunks(2).map(join).collect();
        }
        level[0]
    }

    /// What `term` combines, in any order and with any rounding.
    pub fn operands(&self, term: Term, found: &mut Vec<Term>) {
        match self.node(term) {
            Node::Combined(a, b) => {
                self.operands(a, found);
                self.operands(b, found);
            }
            Node::Narrowed(inner) | Node::Weighted(inner, _) => self.operands(inner, found),
            _ => found.push(term),
        }
    }

    pub fn describe(&self, term: Term) -> String {
        match self.node(term) {
            Node::Input(rank, _) => format!("x{}", rank.0),
            Node::Scaled(inner, rank) => format!("s{}*{}", rank.0, self.describe(inner)),
            Node::Combined(a, b) => {
                let [a, b] = [a, b].map(|each| self.describe(each));
                format!("({} {})", (&a).min(&b), (&a).max(&b))
            }
            Node::Weighted(inner, _) => format!("weighted{}", self.describe(inner)),
            Node::Divided(inner) => format!("{}/n", self.describe(inner)),
            Node::Narrowed(inner) => format!("round[{}]", self.describe(inner)),
        }
    }
}

/// Adds a piece to a list, as part of the last one if it continues that.
pub fn append(pieces: &mut Vec<Piece>, piece: Piece) {
    match pieces.last_mut() {
        Some(last) if last.term == piece.term && last.position + last.count == piece.position => {
            last.count += piece.count;
        }
        _ => pieces.push(piece),
    }
}
