//! What has been put into a rank's windows, and waits in host memory for its next wait.

use std::collections::BTreeMap;

use anyccl_planner::Rank;

use super::WindowId;

/// Pieces by their device address. Later data replaces earlier, so they never outgrow the windows.
#[derive(Default)]
pub(super) struct Backlog(BTreeMap<u64, Piece>);

pub(super) struct Piece {
    pub origin: Rank,
    pub window: WindowId,
    pub data: Vec<u8>,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn insert(&mut self, start: u64, piece: Piece) {
        let end = start + piece.data.len() as u64;
        self.cut_at(start);
        self.cut_at(end);
        self.0.extract_if(start..end, |_, _| true).for_each(drop);
        self.0.insert(start, piece);
    }

    pub fn pop(&mut self) -> Option<(u64, Vec<u8>)> {
        let (address, piece) = self.0.pop_first()?;
        Some((address, piece.data))
    }

    /// Drops what a window was yet to get, and returns the ranks that had put it.
    pub fn discard(&mut self, window: WindowId) -> Vec<Rank> {
        let dropped = self.0.extract_if(.., |_, piece| piece.window == window);
        dropped.map(|(_, piece)| piece.origin).collect()
    }

    fn cut_at(&mut self, address: u64) {
        if let Some((start, piece)) = self.0.range_mut(..address).next_back()
            && let kept = (address - start) as usize
            && kept < piece.data.len()
        {
            let data = piece.data.split_off(kept);
            piece.data.shrink_to_fit();
            let rest = Piece { data, ..*piece };
            self.0.insert(address, rest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_holds_the_last_value_of_each_byte_and_no_more() {
        let mut random = fastrand::Rng::with_seed(0);
        for _ in 0..200 {
            let (mut backlog, mut expected) = (Backlog::default(), BTreeMap::new());
            for value in 0..random.u8(1..20) {
                let (start, bytes) = (random.u64(..100), random.u8(1..40));
                let data = Vec::from_iter((0..bytes).map(|index| value * 7 + index));
                expected.extend((start..).zip(data.clone()));
                let (origin, window) = (Rank(0), WindowId(0));
                backlog.insert(
                    start,
                    Piece {
                        origin,
                        window,
                        data,
                    },
                );
            }
            let pieces = std::iter::from_fn(|| backlog.pop());
            let bytes = pieces.flat_map(|(start, data)| (start..).zip(data));
            assert_eq!(Vec::from_iter(bytes), Vec::from_iter(expected));
        }
    }
}
