//! Notices data that does not arrive.
//!
//! The kernel would retry for a quarter of an hour, ever more slowly, on one address and with
//! packets of one size. So a line that gets no answer is raced by a new call, and is kept if it
//! moves first. The receiver answers a new call with how much it has, which also shows what a
//! proxy has acknowledged and then lost.

use std::time::Duration;

use anyccl_socket::Instant;

use super::caller::copy_after;
use super::{Look, Reason, Sender};
use crate::fault::Path;
use crate::frame::STRIDE;

/// How often a line that has data on its way is looked at.
pub(super) const LOOK_INTERVAL: Duration = Duration::from_millis(500);
/// However long the patience, the receiver is asked about data after this long.
const LONGEST_DOUBT: Duration = Duration::from_secs(20);
/// The pause of a sender that finds no permit.
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(100);

/// Whether bytes are queued, and the other host has confirmed none between two states of a [`Look`].
fn is_stuck((sent_before, queued_before): (u64, u64), (sent, queued): (u64, u64)) -> bool {
    queued > 0 && sent + queued_before <= sent_before + queued
}

impl Sender {
    /// Whether the receiver holds all completed messages, and has found them sound. If only it can
    /// say, this asks it.
    pub(super) fn confirm_completed(&mut self) -> bool {
        if self.backlog.are_completed_confirmed() {
            return true;
        }
        let Some(line) = self.data.as_ref().filter(|_| !self.is_resuming) else {
            return false;
        };
        let queued = line.queued();
        if self.cannot_ask {
            // A socket that was reset has no peer, and its count means nothing.
            return line.socket().peer_addr().is_ok() && !self.backlog.owes(queued);
        }
        // Each call also has a late receiver empty its socket, which makes room for more.
        let is_full = queued > 0 && !line.has_packets_in_flight() && self.has_gained;
        if is_full || queued == 0 && !self.backlog.owes(0) {
            self.ask();
        }
        false
    }

    /// Asks about data that left this host long ago, and was never acknowledged.
    pub(super) fn settle_doubt(&mut self) {
        let is_due = self.ask_at.take_if(|at| *at <= Instant::now()).is_some();
        if is_due && !self.is_watched && self.is_in_doubt() && !self.ask() {
            self.ask_at = Some(Instant::now() + ASK_AGAIN_AFTER);
        }
    }

    /// Calls the receiver, and says whether there was a permit for that.
    fn ask(&mut self) -> bool {
        let Some(permit) = self.caller.target.paths.permit() else {
            return false;
        };
        self.call_again(Reason::Doubt);
        self.caller.for_data.start().permit = Some(permit);
        true
    }

    pub(super) fn look_for_cut(&mut self) {
        let now = Instant::now();
        let is_due = self.look.is_none_or(|last| now >= last.at + LOOK_INTERVAL);
        let Some(line) = self.data.as_ref().filter(|_| self.is_watched && is_due) else {
            return;
        };
        self.caller.copy_after = copy_after(self.caller.is_local, line.round_trip());
        let state @ (sent, queued) = (self.backlog.sent(), line.queued());
        let stuck = self.look.filter(|last| is_stuck(last.state, state));
        let look = Look {
            at: now,
            state,
            moved_at: stuck.map_or(now, |last| last.moved_at),
            is_unanswered: line.is_unanswered(),
        };
        let Some(last) = self.look.replace(look) else {
            return;
        };
        let carried = sent.saturating_sub(self.resumed_at + queued);
        if carried > STRIDE as u64 || carried > 0 && queued == 0 {
            self.follows_loss = false;
        }
        let is_unanswered = stuck.is_some() && look.is_unanswered;
        // A late receiver's full window is probed up to two minutes apart. It would not wait that
        // long after a reset that only it saw.
        let is_overdue = now > look.moved_at + self.longest_doubt();
        if is_unanswered && last.is_unanswered || is_overdue {
            if std::mem::take(&mut self.follows_loss) {
                // The small packets of this line's handshake passed where the last line's data did
                // not, and now its own data does not.
                let (from, to) = (line.own_address(), line.peer.ip());
                let paths = &self.caller.target.paths;
                paths.lower_mtu(&self.caller.host, Path { from, to }, line.mtu());
            }
            self.call_again(Reason::Stall);
        } else if self.reason == Reason::Stall && !is_unanswered && !self.caller.has_given_up() {
            self.caller.for_data.current = None;
        }
        if state == (last.state.0, 0) {
            (self.is_watched, self.look) = (false, None);
            self.ask_later();
        }
    }

    pub(super) fn ask_later(&mut self) {
        self.ask_at = self
            .is_in_doubt()
            .then(|| Instant::now() + self.longest_doubt());
    }

    fn is_in_doubt(&self) -> bool {
        self.is_resuming || self.backlog.is_in_doubt()
    }

    fn longest_doubt(&self) -> Duration {
        let shortest = 2 * LOOK_INTERVAL;
        match self.caller.for_data.setbacks.are_recent() {
            true => shortest,
            false => self.caller.patience().clamp(shortest, LONGEST_DOUBT),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::is_stuck;

    #[test]
    fn a_line_is_stuck_only_if_nothing_is_confirmed() {
        assert!(is_stuck((500, 100), (500, 100)));
        assert!(is_stuck((500, 100), (550, 150)));
        assert!(!is_stuck((500, 100), (900, 110)));
        assert!(!is_stuck((500, 0), (500, 0)));
    }
}
