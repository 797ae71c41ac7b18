//! Keeps what was lately used of each plan.

use rustc_hash::FxHashMap;

use crate::part::PlanKey;

/// A generation with so many entries is full.
const GENERATION: usize = 2048;

/// Messages and collectives are kept apart, so that messages of ever new sizes push out only their
/// like. Each kind has a recent and an old generation.
pub(crate) struct Cache<V>([[FxHashMap<PlanKey, V>; 2]; 2]);

impl<V> Default for Cache<V> {
    fn default() -> Self {
        Self(Default::default())
    }
}

impl<V: Clone> Cache<V> {
    #[inline]
    pub fn get(&mut self, key: &PlanKey) -> Option<V> {
        let [recent, old] = &mut self.0[kind(key)];
        if let Some(value) = recent.get(key) {
            return Some(value.clone());
        }
        let value = old.remove(key)?;
        recent.insert(*key, value.clone());
        Some(value)
    }

    pub fn contains(&self, key: &PlanKey) -> bool {
        self.0[kind(key)].iter().any(|each| each.contains_key(key))
    }

    pub fn insert(&mut self, key: PlanKey, value: V) {
        self.0[kind(&key)][0].insert(key, value);
    }

    /// Once a generation is full, drops what has not been used since the last one was.
    pub fn evict(&mut self) {
        for [recent, old] in self.0.iter_mut().filter(|both| both[0].len() >= GENERATION) {
            *old = std::mem::take(recent);
        }
    }
}

#[inline]
fn kind(key: &PlanKey) -> usize {
    key.0.operation.peer().is_some().into()
}

#[cfg(test)]
mod tests {
    use anyccl_planner::{DataType, Operation, Rank, Selection, Shape};

    use super::*;

    #[test]
    fn messages_of_ever_new_sizes_evict_neither_a_collective_nor_a_message_in_use() {
        let key = |operation, count| {
            let data_type = DataType::U8;
            (
                Shape {
                    operation,
                    data_type,
                    count,
                },
                Selection::default(),
            )
        };
        let message = |count| key(Operation::Send(Rank(1)), count);
        let mut cache = Cache::default();
        cache.insert(key(Operation::AllGather, 1), 1);
        cache.insert(message(0), 2);
        for count in 1..20_000 {
            cache.evict();
            cache.insert(message(count), 3);
            assert!(count % 1000 > 0 || cache.get(&message(0)) == Some(2));
        }
        assert_eq!(cache.get(&key(Operation::AllGather, 1)), Some(1));
        let kept = (1..20_000).filter(|&count| cache.contains(&message(count)));
        assert!((GENERATION..=2 * GENERATION).contains(&kept.count()));
    }
}
