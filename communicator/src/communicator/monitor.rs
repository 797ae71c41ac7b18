//! What a communicator does on its control thread: it shows the diagnosis its links, and passes
//! failures between that, the other ranks and its own caller.

use std::sync::Arc;

use anyccl_control::mesh::Event;
use anyccl_control::{ExitReason, Turn};
use anyccl_diagnosis::{Diagnosis, Failure, Snapshot};

use super::Condition;
use super::watch::{check_expected_tags, chunks, device_fault, link_states};

pub(super) struct Monitor {
    condition: Arc<Condition>,
    diagnosis: Diagnosis,
    has_traced_failure: bool,
}

impl Monitor {
    pub fn new(condition: Arc<Condition>) -> Self {
        Self {
            diagnosis: Diagnosis::new(condition.recorder.clone()),
            condition,
            has_traced_failure: false,
        }
    }

    pub fn take_turn(&mut self, mut turn: Turn<'_>) {
        let condition = &*self.condition;
        if turn.is_closing {
            // Any other reason has been announced before, and stays.
            condition.announce_exit(ExitReason::Aborted);
        }
        let mut payloads = Vec::new();
        for event in turn.events.drain(..) {
            match event {
                Event::Payload(rank, payload) => payloads.push((rank, payload)),
                Event::RemoteFailure(error) => condition.fail_jointly(error),
                Event::LocalFailure(error) => drop(condition.fail(error)),
            }
        }
        let is_running = || !condition.has_failed() && condition.own_exit().is_none();
        if is_running()
            && let Err(error) =
                device_fault(condition).and_then(|()| check_expected_tags(condition))
        {
            condition.fail(error);
        }

        let snapshot = Snapshot {
            links: link_states(condition),
            chunks: chunks(condition),
            neighbours: &turn.neighbours,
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
            self.diagnosis.handle(rank, &payload, &snapshot);
        }
        let mut joint = None;
        match self.diagnosis.advance(&snapshot) {
            Some(Failure::Local(error)) => drop(condition.fail(error)),
            Some(Failure::Joint(error)) => joint = Some(error),
            None if let Some(group) = condition.vendor_group.get().filter(|_| is_running()) => {
                let checked = group.check_exits(&condition.members);
                if let Err(error) = checked.and_then(|()| group.check(&condition.state)) {
                    condition.fail(error);
                }
            }
            None => {}
        }

        // The exit is read first, since a failure that led to it must go ahead of it.
        let exit = condition.own_exit();
        let failure = joint.clone().or_else(|| condition.peer_error());
        // The others hear of a joint failure before this rank's caller does, who may exit at once.
        turn.send(self.diagnosis.payloads(), failure.clone(), exit);
        if let Some(error) = joint {
            condition.fail_jointly(error);
        }
        // The program may never destroy a communicator that has failed.
        let is_new = failure.is_some() && !std::mem::replace(&mut self.has_traced_failure, true);
        if condition.recorder.take_trace_request() || is_new || turn.is_closing {
            condition.write_trace();
        }
    }
}
