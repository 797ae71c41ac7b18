//! When to survey, and how all ranks come to change their plans at the same collective.
//!
//! A rank that starts or joins a survey stops admitting collectives. The ranks then tell each other
//! their counts, and those that are behind catch up. Once all stand at one count, whatever the
//! survey finds holds for every later call.
//!
//! The first change of plans may change the order of additions, so a late rank must not move it to
//! another call. It goes ahead without that rank's calls, which keep the first plans until they have
//! reached the count.

use anyccl_process::Instant;
use anyccl_scheduler::Part;

/// The bytes of calls that are worth a survey.
pub(super) const WORTH_BYTES: u64 = 8 << 20;

pub(super) struct Gate {
    /// The collectives that have passed, and those of them that have been submitted.
    pub admitted: u64,
    pub submitted: u64,
    /// The bytes of those collectives. At one count it is the same on all ranks.
    pub bytes: u64,
    /// The bytes of this rank's sends, until there has been a survey.
    pub sent: Option<u64>,
    /// A collective starts the next survey if it passes both of these.
    pub due_bytes: u64,
    pub due_time: Option<Instant>,
    /// Whether a collective waits for that survey.
    pub is_wanted: bool,
    /// While a survey runs: the count at which collectives stop.
    pub barrier: Option<u64>,
    /// Nobody counts a graph's replays, so after a capture the plans must stay.
    pub has_captured: bool,
    pub is_off: bool,
    /// That of the collectives from the count `first_revised` on.
    pub revision: u32,
    pub first_revised: u64,
    /// That of the last findings.
    pub found: u32,
}

/// Calls that have passed the gate, and are yet to be submitted.
#[derive(Clone, Copy, Default)]
#[must_use]
pub(crate) struct Ticket {
    pub(super) collectives: u64,
    pub(super) bytes: u64,
    pub(super) sent: u64,
}

impl Default for Gate {
    fn default() -> Self {
        Self {
            admitted: 0,
            submitted: 0,
            bytes: 0,
            sent: Some(0),
            due_bytes: WORTH_BYTES,
            due_time: None,
            is_wanted: false,
            barrier: None,
            has_captured: false,
            is_off: false,
            revision: 0,
            first_revised: 0,
            found: 0,
        }
    }
}

impl Gate {
    pub fn is_due(&self, ticket: Ticket) -> bool {
        ticket.collectives > 0
            && self.bytes + ticket.bytes >= self.due_bytes
            && !(self.is_off || self.has_captured)
            && self.due_time.is_none_or(|time| Instant::now() >= time)
    }

    pub fn pass(&mut self, ticket: Ticket, parts: &mut [Part]) -> Ticket {
        self.stamp(parts);
        self.admitted += ticket.collectives;
        self.bytes += ticket.bytes;
        self.sent = self.sent.map(|sent| sent + ticket.sent);
        ticket
    }

    pub fn holds(&self, ticket: Ticket) -> bool {
        match self.barrier {
            Some(barrier) => ticket.collectives > 0 && self.admitted >= barrier,
            None => self.is_due(ticket),
        }
    }

    /// That of the collective that follows so many others.
    pub fn revision_after(&self, count: u64) -> u32 {
        self.revision * u32::from(count >= self.first_revised)
    }

    /// Tells the next collectives which plans they follow.
    pub fn stamp(&self, parts: &mut [Part]) {
        let mut count = self.admitted;
        for part in parts {
            if let Part::Transfer(transfer) = part
                && !transfer.is_message()
            {
                transfer.selection = transfer.selection.on(self.revision_after(count));
                count += 1;
            }
        }
    }
}
