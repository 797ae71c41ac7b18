//! Endless inputs and expected outputs, made at the speed of `memcpy`.
//!
//! A short tile is computed once. Each block of a buffer is a window into the tile, at a place that
//! hashes the block's number, so the buffer has no period and a misplaced chunk shows.

use anyccl::planner::Reducer;
use anyccl::{DataType, Rank};

use super::values::hash;
use crate::bench::case::Case;

/// The elements in a block: a prime, so that blocks line up with no chunk size.
const BLOCK: u64 = 2039;
/// The places in a tile where a window can start.
const WINDOWS: u64 = 1 << 13;

/// One rank's tiles for a type and operator.
pub struct Pattern {
    data_type: DataType,
    reducer: Option<Reducer>,
    input: Vec<u8>,
    expected: Vec<u8>,
    poison: Vec<u8>,
}

/// Which tile to read.
#[derive(Clone, Copy)]
pub enum Tile {
    Input,
    Expected,
    /// Differs from `Expected` in every bit.
    Poison,
}

impl Pattern {
    pub fn new(case: &Case, rank: Rank) -> Self {
        let tile = |bits: &dyn Fn(u64) -> u64| {
            let mut tile = Vec::new();
            for position in 0..WINDOWS + BLOCK {
                tile.extend(&bits(position).to_le_bytes()[..case.data_type.bytes() as usize]);
            }
            tile
        };
        let (input, expected) = match case.kind.reduces() {
            true => (
                tile(&|position| case.input(position, rank)),
                tile(&|position| case.result(position)),
            ),
            false => (tile(&hash), tile(&hash)),
        };
        Self {
            data_type: case.data_type,
            reducer: case.kind.reduces().then_some(case.reducer),
            poison: expected.iter().map(|byte| !byte).collect(),
            input,
            expected,
        }
    }

    /// Whether `new` would make the same tiles for `case`.
    pub fn suits(&self, case: &Case) -> bool {
        self.data_type == case.data_type && self.reducer.is_none_or(|own| own == case.reducer)
    }

    /// Fills `out` with the sequence that `key` names, from element `position` on.
    pub fn fill(&self, tile: Tile, key: u64, mut position: u64, mut out: &mut [u8]) {
        let tile = match tile {
            Tile::Input => &self.input,
            Tile::Expected => &self.expected,
            Tile::Poison => &self.poison,
        };
        let width = self.data_type.bytes();
        while !out.is_empty() {
            let block = position / BLOCK;
            let within = position % BLOCK;
            let start = ((hash(hash(key) ^ block) % WINDOWS + within) * width) as usize;
            let length = out.len().min(((BLOCK - within) * width) as usize);
            let (head, rest) = out.split_at_mut(length);
            head.copy_from_slice(&tile[start..start + length]);
            position += BLOCK - within;
            out = rest;
        }
    }
}
