//! Endless inputs and expected outputs, made at the speed of `memcpy`.
//!
//! A short tile is computed once. Each block of a buffer is a window into the tile, at a place that
//! hashes the block's number, so the buffer has no period and a misplaced chunk shows.

use anyccl::Rank;
use anyhow::Result;

use super::values::hash;
use crate::bench::case::Case;
use crate::bench::data::{Data, Made, Source};

/// The elements in a block: a prime, so that blocks line up with no chunk size.
const BLOCK: u64 = 2039;
/// The places in a tile where a window can start.
const WINDOWS: u64 = 1 << 13;

/// One rank's tiles for a type and operator.
pub struct Pattern {
    case: Case,
    rank: Rank,
    /// It takes the place of all tiles but those that check a reduction.
    file: Option<Source>,
    timed: Vec<u8>,
    input: Vec<u8>,
    expected: Vec<u8>,
    poison: Vec<u8>,
}

/// Which tile to read.
#[derive(Clone, Copy)]
pub enum Tile {
    /// The input of the timed calls. That of a checked reduction differs, since it must be exact.
    Timed,
    Input,
    Expected,
    /// Differs from `Expected` in every bit.
    Poison,
}

impl Pattern {
    pub fn new(case: &Case, rank: Rank, data: &Data) -> Self {
        let tile = |bits: &dyn Fn(u64) -> u64| {
            let mut tile = Vec::new();
            for position in 0..WINDOWS + BLOCK {
                tile.extend(&bits(position).to_le_bytes()[..case.data_type.bytes() as usize]);
            }
            tile
        };
        let (made, file) = match data {
            Data::Made(made) => (*made, None),
            Data::File(source) => (Made::Noise, Some(source.clone())),
        };
        let own = case.kind.reduces().then_some(rank);
        let timed = tile(&|position| made.element(case.data_type, position, own));
        let (input, expected) = match case.kind.reduces() {
            true => (
                tile(&|position| case.input(position, rank)),
                tile(&|position| case.result(position)),
            ),
            false => (timed.clone(), timed.clone()),
        };
        Self {
            case: *case,
            rank,
            file,
            poison: expected.iter().map(|byte| !byte).collect(),
            timed,
            input,
            expected,
        }
    }

    /// Whether `new` would make the same tiles for `case`.
    pub fn suits(&self, case: &Case) -> bool {
        (self.case.data_type, self.case.reducer) == (case.data_type, case.reducer)
    }

    /// Fills `out` with the sequence that `key` names, from element `position` on. The low half of the
    /// key is the rank that it is copied from.
    pub fn fill(&self, tile: Tile, key: u64, mut position: u64, mut out: &mut [u8]) -> Result<()> {
        let (width, reduces) = (self.case.data_type.bytes(), self.case.kind.reduces());
        if let Some(file) = &self.file
            && (!reduces || matches!(tile, Tile::Timed))
        {
            let rank = if reduces { self.rank } else { Rank(key as u32) };
            file.read((rank, self.case.ranks), position * width, out)?;
            if matches!(tile, Tile::Poison) {
                out.iter_mut().for_each(|byte| *byte = !*byte);
            }
            return Ok(());
        }
        let tile = match tile {
            Tile::Timed => &self.timed,
            Tile::Input => &self.input,
            Tile::Expected => &self.expected,
            Tile::Poison => &self.poison,
        };
        while !out.is_empty() {
            let block = position / BLOCK;
            let within = position % BLOCK;
            // Bytes that stand for bf16 must stay in pairs.
            let window = (hash(hash(key) ^ block) % WINDOWS) & !1 | block & 1;
            let start = ((window + within) * width) as usize;
            let length = out.len().min(((BLOCK - within) * width) as usize);
            let (head, rest) = out.split_at_mut(length);
            head.copy_from_slice(&tile[start..start + length]);
            position += BLOCK - within;
            out = rest;
        }
        Ok(())
    }
}
