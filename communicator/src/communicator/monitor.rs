//! What a communicator does on its control thread: it shows the diagnosis its links, and passes
//! failures between that, the other ranks and its own caller.

use std::sync::{Arc, Weak};

use anyccl_control::mesh::Event;
use anyccl_control::{ExitReason, Turn};
use anyccl_diagnosis::{Diagnosis, Failure, LinkState, Snapshot};
use anyccl_scheduler::Chunks;

use super::Condition;
use super::inspection::Inspection;
use super::status::{Inquiries, Listing};
use super::watch::device_fault;
use crate::{Error, Rank};

/// The last byte of a payload says whose it is.
const DIAGNOSIS: u8 = 0;
const NOTE: u8 = 1;
const REGISTRATION: u8 = 2;
const ONE_SIDED: u8 = 3;
const STATUS: u8 = 4;

/// Returns what the control thread calls in each turn.
pub(super) fn monitor(condition: Arc<Condition>) -> impl FnMut(Turn<'_>) {
    let mut diagnosis = Diagnosis::new(condition.recorder.clone());
    let mut inspection = Inspection::default();
    // For the diagnosis, at the next inspection.
    let mut payloads = Vec::new();
    let mut has_traced_failure = false;
    let mut inquiries = Inquiries::new(condition.rank);
    let listing = Listing::running(&condition);
    move |mut turn| {
        // The rank can be watched for as long as its control thread runs.
        let _listing = &listing;
        let condition = &*condition;
        // The others hear of a death before it fails this rank's caller, who may end the process.
        turn.flush();
        if turn.is_closing {
            // Any other reason has been announced before, and stays.
            condition.announce_exit(ExitReason::Aborted);
        }
        for event in turn.mesh.events.drain(..) {
            match event {
                Event::Payload(rank, mut payload) => match payload.pop() {
                    Some(NOTE) => condition.notes.deliver(rank, payload),
                    Some(REGISTRATION) => condition.registrations.deliver(rank, payload),
                    Some(ONE_SIDED) => condition.one_sided.deliver(rank, payload),
                    Some(STATUS) => inquiries.handle(rank, &payload),
                    _ => payloads.push((rank, payload)),
                },
                Event::RemoteFailure(error) => condition.fail_jointly(error),
                Event::LocalFailure(error) => drop(condition.fail(error)),
            }
        }
        if turn.mesh.aside.is_awaited()
            && let Some(surveyor) = condition.surveyor.get().and_then(Weak::upgrade)
        {
            surveyor.follow();
        }
        let neighbours = turn.mesh.neighbours();
        let mut joint = None;
        if turn.is_closing || inspection.is_due(turn.now) {
            let links = inspection.look(condition, turn.now);
            let payloads = payloads.drain(..);
            joint = diagnose(
                condition,
                &mut diagnosis,
                &turn,
                &neighbours,
                links,
                payloads,
            );
        }

        // The exit is read first, since the notes and a failure that came before must go ahead of it.
        let exit = condition.own_exit();
        send(&mut turn, DIAGNOSIS, diagnosis.payloads());
        send(
            &mut turn,
            REGISTRATION,
            condition.registrations.take_outgoing(),
        );
        send(&mut turn, ONE_SIDED, condition.one_sided.take_outgoing());
        send(&mut turn, NOTE, condition.notes.take_outgoing());
        let failure = joint.clone().or_else(|| condition.peer_error());
        turn.mesh.announce(failure.clone(), exit);
        // The others hear of a joint failure before this rank's caller does, who may exit at once.
        turn.flush();
        if let Some(error) = joint {
            condition.fail_jointly(error);
        }
        let asked = inquiries.advance(&condition.gauges, &neighbours, turn.now);
        send(&mut turn, STATUS, asked);
        // The program may never destroy a communicator that has failed.
        let is_new = failure.is_some() && !std::mem::replace(&mut has_traced_failure, true);
        if condition.recorder.take_trace_request() || is_new || turn.is_closing {
            condition.write_trace();
        }
    }
}

fn send(turn: &mut Turn<'_>, owner: u8, payloads: impl IntoIterator<Item = (Rank, Vec<u8>)>) {
    for (rank, mut payload) in payloads {
        payload.push(owner);
        turn.mesh.send_payload(rank, payload);
    }
}

/// Fails the communicator for what this rank finds. Returns a failure that the ranks have found together.
fn diagnose(
    condition: &Condition,
    diagnosis: &mut Diagnosis,
    turn: &Turn<'_>,
    neighbours: &[Rank],
    (links, chunks): (Vec<LinkState>, Chunks),
    payloads: impl Iterator<Item = (Rank, Vec<u8>)>,
) -> Option<Error> {
    if condition.is_running()
        && let Err(error) = device_fault(condition)
    {
        condition.fail(error);
    }

    let snapshot = Snapshot {
        links,
        chunks,
        neighbours,
        has_failed: condition.has_failed(),
        mismatched_peer: condition.mismatched_peer(),
        own_exit: condition.own_exit(),
        is_closing: turn.is_closing,
        uses_vendor: condition.vendor_group.get().is_some(),
        process: &|| Vec::from_iter(Condition::all().iter().map(|c| c.recorder.clone())),
        now: turn.now,
        call_time: std::time::Instant::now(),
    };
    for (rank, payload) in payloads {
        diagnosis.handle(rank, &payload, &snapshot);
    }
    match diagnosis.advance(&snapshot) {
        Some(Failure::Local(error)) => drop(condition.fail(error)),
        Some(Failure::Joint(error)) => return Some(error),
        None => {
            let group = condition.vendor_group.get();
            if let Some(group) = group.filter(|_| condition.is_running()) {
                let checked = group.check_exits(&condition.members);
                if let Err(error) = checked.and_then(|()| group.check(&condition.state)) {
                    condition.fail(error);
                }
            }
        }
    }

    None
}
