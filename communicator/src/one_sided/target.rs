//! A rank's windows and its counters of signals.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use anyccl_control::Members;
use anyccl_planner::Rank;

use super::backlog::{Backlog, Piece};
use super::pipe::Header;
use super::{Counter, Mover, WindowId};
use crate::{Error, Result};

/// What puts and signals arrive at.
pub(super) struct Target {
    pub members: Arc<Members>,
    /// How many windows there have been.
    registered: u64,
    pub windows: BTreeMap<WindowId, Range<u64>>,
    pub backlog: Backlog,
    /// The signals that no wait has taken.
    signals: BTreeMap<(Rank, Counter), u64>,
    /// The ranks whose data was dropped with its window.
    lost: BTreeSet<Rank>,
}

impl Target {
    pub fn new(members: Arc<Members>) -> Self {
        Self {
            members,
            registered: 0,
            windows: BTreeMap::new(),
            backlog: Backlog::default(),
            signals: BTreeMap::new(),
            lost: BTreeSet::new(),
        }
    }

    pub fn open(&mut self, memory: Range<u64>) -> WindowId {
        let window = WindowId(self.registered);
        self.registered += 1;
        self.windows.insert(window, memory);
        window
    }

    pub fn close(&mut self, window: WindowId) {
        self.windows.remove(&window);
        self.lost.extend(self.backlog.discard(window));
    }

    /// `None` if the window is yet to be registered, and `Some(None)` if it is gone.
    pub fn size(&self, window: WindowId) -> Option<Option<u64>> {
        let size = self.windows.get(&window).map(|all| all.end - all.start);
        (window.0 < self.registered).then_some(size)
    }

    /// Takes a frame. With a `mover`, a wait is running.
    pub fn take(
        &mut self,
        origin: Rank,
        header: Header,
        data: &[u8],
        mover: Option<&mut Mover>,
    ) -> Result<()> {
        let window = WindowId(header.window);
        match self.windows.get(&window) {
            _ if data.is_empty() => {}
            None => drop(self.lost.insert(origin)),
            Some(all) if header.offset.saturating_add(data.len() as u64) > all.end - all.start => {
                let origin = self.members.describe(origin);
                return Err(Error::usage(format_args!(
                    "{origin} has put data outside a window"
                )));
            }
            Some(all) => match (mover, all.start + header.offset) {
                // SAFETY: the range lies in a window, and a wait is running.
                (Some(mover), address) => unsafe { mover.write(address, data) },
                (None, address) => {
                    let data = data.to_vec();
                    self.backlog.insert(
                        address,
                        Piece {
                            origin,
                            window,
                            data,
                        },
                    );
                }
            },
        }
        if header.signals > 0 {
            let Header { context, index, .. } = header;
            *(self.signals.entry((origin, Counter { context, index }))).or_default() += 1;
        }
        Ok(())
    }

    /// The ranks that have yet to send some of these signals.
    pub fn missing(&self, wanted: &[(Rank, Counter, u32)]) -> Vec<Rank> {
        let mut sums = BTreeMap::<_, u64>::new();
        for &(peer, counter, count) in wanted {
            *sums.entry((peer, counter)).or_default() += u64::from(count);
        }
        sums.retain(|key, sum| self.signals.get(key).unwrap_or(&0) < sum);
        sums.into_keys().map(|key| key.0).collect()
    }

    /// Takes these signals if all have come and their data is on its way into the windows.
    pub fn complete(&mut self, wanted: &[(Rank, Counter, u32)]) -> Result<bool> {
        if let Some((peer, ..)) = wanted.iter().find(|each| self.lost.contains(&each.0)) {
            return Err(Error::usage(format_args!(
                "{} has put data into a window that was deregistered before a wait took that; wait \
                 for every put before you deregister",
                self.members.describe(*peer)
            )));
        }
        if !self.backlog.is_empty() || !self.missing(wanted).is_empty() {
            return Ok(false);
        }
        for &(peer, counter, count) in wanted {
            (self.signals.entry((peer, counter))).and_modify(|all| *all -= u64::from(count));
        }
        Ok(true)
    }
}
