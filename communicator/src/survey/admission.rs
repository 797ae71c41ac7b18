//! Takes a rank's calls through its gate.

use std::sync::Arc;

use anyccl_scheduler::{Part, Transfer};

use super::Surveyor;
use super::gate::{Gate, Ticket, WORTH_BYTES};
use crate::{Error, Result};

impl Surveyor {
    /// Waits for a survey if one is due, and tells the collectives which plans they follow.
    /// [`settle`](Self::settle) must follow.
    pub fn admit(self: &Arc<Self>, parts: &mut [Part]) -> Result<Ticket> {
        let ticket = self.ticket(parts);
        let mut gate = self.gate.lock();
        if self.sends_are_due(&gate, ticket) {
            gate.sent = None;
            self.start(&mut gate);
            // A rank that is behind must go on, to the collectives that the others have made.
            while gate.barrier.is_some_and(|barrier| gate.admitted >= barrier) {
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
        let captures = !gate.has_captured && self.state.has_graphs();
        gate.has_captured |= captures;
        // The others have changed plans at a count that this rank's replays would pass unseen.
        let is_stranded = captures && gate.admitted - ticket.collectives < gate.first_revised;
        if were_submitted {
            gate.submitted += ticket.collectives;
        } else {
            gate.admitted -= ticket.collectives;
            gate.bytes -= ticket.bytes;
            gate.sent = gate.sent.map(|sent| sent - ticket.sent);
        }
        drop(gate);
        if is_stranded {
            (self.fail)(Error::usage(
                "this rank has captured a call that others made eagerly before they measured the \
                 network; capture it on all ranks, or set ANYCCL_MEASURE=0",
            ));
        }
    }

    /// Like [`admit`](Self::admit), but counts nothing, and returns false instead of waiting.
    pub fn preview(&self, parts: &mut [Part]) -> bool {
        let ticket = self.ticket(parts);
        let gate = self.gate.lock();
        gate.stamp(parts);
        !gate.holds(ticket) && !self.sends_are_due(&gate, ticket)
    }

    /// That of the calls that are admitted now.
    pub fn revision(&self) -> u32 {
        let gate = self.gate.lock();
        gate.revision_after(gate.admitted)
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
