//! Keeps the control thread's looks at the links cheap for a rank that has hundreds, and frees the
//! rings of a communicator that is idle among many.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyccl_control::FEW_COMMUNICATORS;
use anyccl_diagnosis::LinkState;
use anyccl_process::Instant;
use anyccl_scheduler::Chunks;

use super::Condition;
use super::watch::{check_expected_tags, link_states};

/// With more links, a message is no reason to look at them all again before `WITH_MANY` has passed.
const FEW_LINKS: usize = 64;
const WITH_MANY: Duration = Duration::from_millis(90);
/// Between calls only a connection can fail, which no one is waiting to hear.
const WHILE_IDLE: Duration = Duration::from_secs(2);

/// The last look.
#[derive(Default)]
pub(super) struct Inspection {
    at: Option<Instant>,
    links: usize,
    chunks: Chunks,
    /// The number of groups that had started, if all had ended and no link needed watching.
    idle_after: Option<u64>,
    /// Whether the process has been seen to have many communicators.
    is_among_many: bool,
}

/// Whether the last look found nothing to watch, and the caller has done nothing since.
pub(super) fn is_idle(condition: &Condition) -> bool {
    let recorder = &condition.recorder;
    condition.gauges.idle_after.load(Relaxed) == recorder.calls.groups() + 1
        && recorder.calls.is_exact()
        && !recorder.is_caller_waiting()
}

impl Inspection {
    pub fn is_due(&self, now: Instant) -> bool {
        self.links <= FEW_LINKS || self.at.is_none_or(|at| now - at >= WITH_MANY)
    }

    /// Fails the communicator if a stream waits for a wrong tag. Links that are idle may be left out.
    pub fn look(&mut self, condition: &Condition, now: Instant) -> (Vec<LinkState>, Chunks) {
        let calls = &condition.recorder.calls;
        let is_running = condition.is_running();
        // Read first, so that a call which starts during the look is seen by the next.
        let groups = Some(calls.groups());
        let groups = groups.filter(|_| is_running && calls.is_exact() && !calls.is_open());
        let is_recent = self.at.is_some_and(|at| now - at < WHILE_IDLE);
        if groups.is_some() && groups == self.idle_after && is_recent {
            return (Vec::new(), self.chunks);
        }
        if is_running && let Err(error) = check_expected_tags(condition) {
            condition.fail(error);
        }
        let (links, chunks) = (link_states(condition), condition.links.chunks());
        let is_busy =
            |link: &LinkState| link.needs_peer || link.broken.is_some() || link.loss.is_some();
        let is_idle = chunks.moved >= chunks.demanded && !links.iter().any(is_busy);
        let idle_after = groups.filter(|_| is_idle);
        if idle_after.is_some() && idle_after == self.idle_after {
            self.is_among_many = self.is_among_many || Condition::all().len() > FEW_COMMUNICATORS;
            if self.is_among_many {
                condition.pumps.all().iter().for_each(|pump| pump.trim());
            }
        }
        *self = Self {
            at: Some(now),
            links: links.len(),
            chunks,
            idle_after,
            ..*self
        };
        let idle_after = self.idle_after.map_or(0, |groups| groups + 1);
        condition.gauges.idle_after.store(idle_after, Relaxed);
        (links, chunks)
    }
}
