//! When to survey, and how all ranks come to change their plans at the same collective.
//!
//! A rank that starts or joins a survey stops admitting collectives. The ranks then tell each other
//! their counts, and those that are behind catch up. Once all stand at one count, whatever the
//! survey finds holds for every later call.

use std::sync::Arc;

use anyccl_process::Instant;
use anyccl_scheduler::{Part, Transfer};

use super::Surveyor;
use crate::Result;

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
    /// That of the calls that are admitted now.
    pub revision: u32,
    /// That of the last findings.
    pub found: u32,
}

/// Calls that have passed the gate, and are yet to be submitted.
#[derive(Clone, Copy, Default)]
#[must_use]
pub(crate) struct Ticket {
    collectives: u64,
    bytes: u64,
    sent: u64,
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
            found: 0,
        }
    }
}

impl Gate {
    fn is_due(&self, ticket: Ticket) -> bool {
        ticket.collectives > 0
            && self.bytes + ticket.bytes >= self.due_bytes
            && !(self.is_off || self.has_captured)
            && self.due_time.is_none_or(|time| Instant::now() >= time)
    }

    fn pass(&mut self, ticket: Ticket, parts: &mut [Part]) -> Ticket {
        self.admitted += ticket.collectives;
        self.bytes += ticket.bytes;
        self.sent = self.sent.map(|sent| sent + ticket.sent);
        stamp(parts, self.revision);
        ticket
    }

    fn holds(&self, ticket: Ticket) -> bool {
        match self.barrier {
            Some(barrier) => ticket.collectives > 0 && self.admitted >= barrier,
            None => self.is_due(ticket),
        }
    }
}

impl Surveyor {
    /// Waits for a survey if one is due, and tells the collectives which plans they follow.
    /// [`settle`](Self::settle) must follow.
    pub fn admit(self: &Arc<Self>, parts: &mut [Part]) -> Result<Ticket> {
        let ticket = self.ticket(parts);
        let mut gate = self.gate.lock();
        if self.sends_are_due(&gate, ticket) {
            gate.sent = None;
            self.start(&mut gate);
            while gate.barrier.is_some() {
                self.wait(&mut gate)?;
            }
        }
        while gate.holds(ticket) {
            gate.is_wanted = gate.is_due(ticket);
            self.start(&mut gate);
            self.wait(&mut gate)?;
        }
        gate.is_wanted = false;
        Ok(gate.pass(ticket, parts))
    }

    /// Like [`admit`](Self::admit), but gives `None` instead of waiting.
    pub fn try_admit(&self, parts: &mut [Part]) -> Option<Ticket> {
        let ticket = self.ticket(parts);
        self.state.check_process().ok()?;
        let mut gate = self.gate.lock();
        (!gate.holds(ticket) && !self.sends_are_due(&gate, ticket))
            .then(|| gate.pass(ticket, parts))
    }

    /// Ends what `admit` began. Calls that were refused do not count.
    pub fn settle(&self, ticket: Ticket, were_submitted: bool) {
        let mut gate = self.gate.lock();
        gate.has_captured |= self.state.has_graphs();
        if were_submitted {
            gate.submitted += ticket.collectives;
        } else {
            gate.admitted -= ticket.collectives;
            gate.bytes -= ticket.bytes;
            gate.sent = gate.sent.map(|sent| sent - ticket.sent);
        }
    }

    /// Like [`admit`](Self::admit), but counts nothing, and returns false instead of waiting.
    pub fn preview(&self, parts: &mut [Part]) -> bool {
        let ticket = self.ticket(parts);
        let gate = self.gate.lock();
        stamp(parts, gate.revision);
        !gate.holds(ticket) && !self.sends_are_due(&gate, ticket)
    }

    /// That of the calls that are admitted now.
    pub fn revision(&self) -> u32 {
        self.gate.lock().revision
    }

    /// Surveys now, unless that is no longer possible. All ranks must call it between the same calls.
    pub fn demand(self: &Arc<Self>) -> Result<()> {
        let mut gate = self.gate.lock();
        if gate.revision == 0 {
            gate.is_wanted = true;
            self.start(&mut gate);
        }
        while gate.barrier.is_some() {
            self.wait(&mut gate)?;
        }
        gate.is_wanted = false;
        Ok(())
    }

    /// Messages keep their plans, and so gain only where they can be steered over several paths.
    fn sends_are_due(&self, gate: &Gate, ticket: Ticket) -> bool {
        self.own_addresses.len() > 1
            && !(gate.is_off || gate.has_captured)
            && gate
                .sent
                .is_some_and(|sent| sent + ticket.sent >= WORTH_BYTES)
    }

    fn ticket(&self, parts: &[Part]) -> Ticket {
        let mut ticket = Ticket::default();
        for part in parts {
            let Part::Transfer(Transfer { shape, .. }) = part else {
                continue;
            };
            let bytes = shape.count * shape.data_type.bytes();
            if shape.operation.peer().is_none() {
                let (inputs, outputs) = shape.operation.blocks(self.topology.size());
                ticket.collectives += 1;
                ticket.bytes += bytes * inputs.max(outputs);
            } else if let anyccl_planner::Operation::Send(peer) = shape.operation {
                let host = |rank| self.topology.placement(rank).host;
                ticket.sent += bytes * u64::from(host(peer) != host(self.members.rank));
            }
        }
        ticket
    }
}

fn stamp(parts: &mut [Part], revision: u32) {
    for part in parts {
        if let Part::Transfer(transfer) = part
            && !transfer.is_message()
        {
            transfer.selection = transfer.selection.on(revision);
        }
    }
}
