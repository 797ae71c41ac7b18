//! Notices data that does not arrive.
//!
//! The kernel would retry for a quarter of an hour, ever more slowly, on one address and with
//! packets of one size. So a socket that gets no answer is raced by a new one, and is kept if it
//! moves first. The receiver answers a new one with how much it has, which also shows what a
//! proxy has acknowledged and then lost.

use std::time::Duration;

use anyccl_socket::{Instant, unacknowledged_bytes};

use super::dialer::copy_after;
use super::{Reason, Sample, Sender};
use crate::fault::Path;
use crate::frame::STRIDE;

/// How often a socket that has data on its way is sampled.
pub(super) const SAMPLE_INTERVAL: Duration = Duration::from_millis(500);
/// However long the patience, the receiver is asked about data after this long.
const LONGEST_DOUBT: Duration = Duration::from_secs(20);
/// The pause of a sender that finds no permit.
pub(super) const ASK_AGAIN_AFTER: Duration = Duration::from_millis(100);

/// Whether bytes are queued, and the other host has confirmed none between two states of a
/// [`Sample`].
fn is_stuck((sent_before, queued_before): (u64, u64), (sent, queued): (u64, u64)) -> bool {
    queued > 0 && sent + queued_before <= sent_before + queued
}

impl Sender {
    /// Whether the receiver holds all completed messages, and has found them intact. If only it can
    /// say, this asks it.
    pub(super) fn confirm_completed(&mut self) -> bool {
        if self.backlog.are_completed_confirmed() {
            return true;
        }
        let Some(socket) = self.data.as_ref().filter(|_| !self.is_resuming) else {
            return false;
        };
        let queued = unacknowledged_bytes(&socket.stream);
        if self.cannot_ask {
            // A socket that was reset has no peer, and its count means nothing.
            return socket.stream.peer_addr().is_ok() && !self.backlog.owes(queued);
        }
        // Each new socket also makes a late receiver empty its socket, which makes room for more.
        let is_full = queued > 0 && !socket.has_packets_in_flight() && self.has_gained;
        if is_full || queued == 0 && !self.backlog.owes(0) {
            self.ask(Reason::Doubt);
        }
        false
    }

    /// Asks about data that left this host long ago, and was never acknowledged.
    pub(super) fn ask_if_due(&mut self) {
        let is_due = self.ask_at.take_if(|at| *at <= Instant::now()).is_some();
        if is_due && !self.is_watched && self.is_in_doubt() && !self.ask(Reason::Doubt) {
            self.ask_at = Some(Instant::now() + ASK_AGAIN_AFTER);
        }
    }

    /// Redials the receiver, and returns whether there was a permit for that.
    pub(super) fn ask(&mut self, reason: Reason) -> bool {
        let Some(permit) = self.dialer.target.paths.dials.take() else {
            return false;
        };
        self.redial(reason);
        self.dialer.for_data.start().permit = Some(permit);
        true
    }

    pub(super) fn check_for_stall(&mut self) {
        let now = Instant::now();
        let is_due = self
            .sample
            .is_none_or(|last| now >= last.at + SAMPLE_INTERVAL);
        let Some(socket) = self.data.as_ref().filter(|_| self.is_watched && is_due) else {
            return;
        };
        self.dialer.copy_after = copy_after(self.dialer.is_local, socket.round_trip());
        let state @ (sent, queued) = (self.backlog.sent(), unacknowledged_bytes(&socket.stream));
        let stuck = self.sample.filter(|last| is_stuck(last.state, state));
        let sample = Sample {
            at: now,
            state,
            moved_at: stuck.map_or(now, |last| last.moved_at),
            is_unanswered: socket.is_unanswered(),
        };
        let Some(last) = self.sample.replace(sample) else {
            return;
        };
        let carried = sent.saturating_sub(self.resumed_at + queued);
        if carried > STRIDE as u64 || carried > 0 && queued == 0 {
            self.follows_loss = false;
        }
        let is_unanswered = stuck.is_some() && sample.is_unanswered;
        // A late receiver's full window is probed up to two minutes apart. It would not wait that
        // long after a reset that only it saw.
        let is_overdue = now > sample.moved_at + self.longest_doubt();
        if is_unanswered && last.is_unanswered || is_overdue {
            if std::mem::take(&mut self.follows_loss) {
                // The small packets of this socket's handshake passed where the last socket's data
                // did not, and now its own data does not.
                let from = socket.own_address();
                let to = socket.peer.ip();
                let paths = &self.dialer.target.paths;
                paths.lower_mtu(&self.dialer.host, Path { from, to }, socket.mtu());
            }
            self.redial(Reason::Stall);
        } else if self.reason == Reason::Stall && !is_unanswered && !self.dialer.has_given_up() {
            self.dialer.for_data.current = None;
        }
        if state == (last.state.0, 0) {
            (self.is_watched, self.sample) = (false, None);
            self.ask_later();
            self.idleness.begin();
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
        let shortest = 2 * SAMPLE_INTERVAL;
        match self.dialer.for_data.backoff.are_recent() {
            true => shortest,
            false => self.dialer.patience().clamp(shortest, LONGEST_DOUBT),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::is_stuck;

    #[test]
    fn a_socket_is_stuck_only_if_nothing_is_confirmed() {
        assert!(is_stuck((500, 100), (500, 100)));
        assert!(is_stuck((500, 100), (550, 150)));
        assert!(!is_stuck((500, 100), (900, 110)));
        assert!(!is_stuck((500, 0), (500, 0)));
    }
}
