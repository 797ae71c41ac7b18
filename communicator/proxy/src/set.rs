//! All the pumps of a rank.

use std::sync::Arc;

use anyccl_host::Result;
use anyccl_scheduler::{End, EndKey, State};
use parking_lot::RwLock;
use rustc_hash::FxHashMap;

use crate::flow::Wire;
use crate::pump::Pump;

/// A rank's pumps. Any thread may look at them. Only a suspension removes any.
pub struct Pumps {
    pub(crate) state: Arc<State>,
    is_host: bool,
    table: RwLock<Table>,
}

#[derive(Default)]
struct Table {
    in_order: Vec<Arc<Pump>>,
    by_end: FxHashMap<EndKey, Arc<Pump>>,
}

impl Pumps {
    /// An empty set, of the rank with this `state`, on a device that is the host or not.
    pub fn new(state: Arc<State>, is_host: bool) -> Arc<Self> {
        Arc::new(Self {
            state,
            is_host,
            table: RwLock::default(),
        })
    }

    /// Makes the pump of a new end.
    pub fn add(&self, end: Arc<End>, wire: Wire) -> Result<Arc<Pump>> {
        let key = (end.key, end.direction);
        let pump = Arc::new(Pump::new(end, wire, self.state.clone(), self.is_host)?);
        let mut table = self.table.write();
        table.in_order.push(pump.clone());
        table.by_end.insert(key, pump.clone());
        Ok(pump)
    }

    /// Those that there are now, in the order in which they were made.
    pub fn all(&self) -> Vec<Arc<Pump>> {
        self.table.read().in_order.clone()
    }

    /// The pump of this very end, and not of one that has replaced it.
    pub fn of(&self, end: &End) -> Option<Arc<Pump>> {
        let table = self.table.read();
        let pump = table.by_end.get(&(end.key, end.direction))?;
        std::ptr::eq(&*pump.end, end).then(|| pump.clone())
    }

    /// Takes all out. Each stays connected for as long as anyone else holds it.
    pub(crate) fn clear(&self) {
        // Dropping a pump calls its plugin, so not with the lock held.
        let table = std::mem::take(&mut *self.table.write());
        drop(table);
    }
}
