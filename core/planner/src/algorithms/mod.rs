//! The algorithms, one to a file.

mod binomial;
mod butterfly;
mod halving_doubling;
mod hierarchical;
mod local;
mod one_shot;
mod quartering;
mod ring;
mod team;
mod tree;
mod two_shot;

pub(crate) use local::Local;

use crate::algorithm::Algorithm;
use crate::window::ROLES;

/// Every algorithm for two or more ranks. Of two that are equally fast, the earlier is
/// chosen.
pub(crate) const ALGORITHMS: &[&dyn Algorithm] = &[
    &two_shot::TwoShot,
    &one_shot::OneShot,
    &ring::Ring,
    &halving_doubling::HalvingDoubling,
    &tree::Tree,
    &hierarchical::Hierarchical,
    &butterfly::Butterfly,
];

// The last link class belongs to messages.
const _: () = assert!(ALGORITHMS.len() * ROLES * ROLES <= u8::MAX as usize);

/// The most ranks for an algorithm that links every pair.
pub(crate) const MOST_DIRECT_RANKS: u32 = 64;

/// The names of the algorithms.
pub fn algorithm_names() -> Vec<&'static str> {
    ALGORITHMS.iter().map(|each| each.name()).collect()
}
