//! One rank: the real state machines, and a model of the program and of its communicator.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use anyccl_control::connection::Machine;
use anyccl_control::mesh::{Event, Gathering, Mesh};
use anyccl_control::rendezvous::Client;
use anyccl_control::{Contact, ExitReason, Welcome};
use anyccl_diagnosis::{Diagnosis, Failure, Recorder, Snapshot, Wait};
use anyccl_host::{Error, ErrorKind};
use anyccl_planner::Rank;
use anyccl_process::Instant;

use crate::calls::{Call, DataPlane};

/// What the program does next.
#[derive(Clone, Copy, Debug)]
pub enum Step {
    Call(Call),
    /// Until this time since the start of the run.
    Sleep(Duration),
    /// Sends a rank a number over the control plane.
    Note(Rank, u8),
    /// Destroys the communicator.
    Finish,
    /// Ends the process with success, and does not.
    Exit,
}

pub struct Process<'a> {
    pub recorder: &'a Arc<Recorder>,
    pub stage: Stage,
    pub program: VecDeque<Step>,
    /// Whether the program revokes the communicator after a failure, and shrinks it.
    pub recovers: bool,
    pub failure: Option<Error>,
    /// Whether the other ranks are to be told of that.
    is_shared: bool,
    mismatched_peer: Option<Rank>,
    pub own_exit: Option<ExitReason>,
    diagnosis: Diagnosis,
    wait: Option<Wait<'a>>,
    /// Those that it has received.
    pub notes: Vec<(Rank, u8)>,
    pub shrink: Shrink,
    attempts: u8,
    contact: Contact,
}

pub enum Stage {
    Joining(Box<Client>),
    Running(Box<Mesh>),
    Ended,
}

#[derive(Debug)]
pub enum Shrink {
    NotBefore(Duration),
    Waiting(Vec<Rank>),
    /// With the ranks that it has excluded.
    Done(Vec<Rank>, Welcome),
}

/// The time by each clock.
#[derive(Clone, Copy)]
pub struct Time {
    pub run: Duration,
    pub now: Instant,
    pub call_time: std::time::Instant,
}

/// No message of the diagnosis starts with it.
const NOTE: u8 = 0xff;
/// The timeout of a rank's first all-gather.
const START_UP: Duration = Duration::from_secs(30);

impl<'a> Process<'a> {
    pub fn new(recorder: &'a Arc<Recorder>, client: Client, contact: Contact) -> Self {
        Self {
            recorder,
            stage: Stage::Joining(Box::new(client)),
            program: VecDeque::new(),
            recovers: false,
            failure: None,
            is_shared: false,
            mismatched_peer: None,
            own_exit: None,
            diagnosis: Diagnosis::new(recorder.clone()),
            wait: None,
            shrink: Shrink::NotBefore(Duration::ZERO),
            notes: Vec::new(),
            attempts: 0,
            contact,
        }
    }

    pub fn machine(&mut self) -> Option<&mut dyn Machine> {
        match &mut self.stage {
            Stage::Joining(client) => Some(&mut **client),
            Stage::Running(mesh) => Some(&mut **mesh),
            Stage::Ended => None,
        }
    }

    pub fn has_started(&self) -> bool {
        self.recorder.members.contacts.get().is_some()
    }

    /// Whether the ranks have yet to explain its failure.
    pub fn is_comparing(&self) -> bool {
        self.mismatched_peer.is_some()
    }

    pub fn lost(&self) -> Vec<Rank> {
        let mut lost = Vec::from_iter(self.recorder.members.lost().iter().map(|exit| exit.rank));
        lost.sort();
        lost
    }

    /// Follows an advance of its machine. Returns whether its sockets stay open.
    pub fn take_turn(&mut self, data: &mut DataPlane, time: Time) -> bool {
        let mut mesh = match std::mem::replace(&mut self.stage, Stage::Ended) {
            Stage::Joining(mut client) => match client.outcome.take() {
                None => {
                    self.stage = Stage::Joining(client);
                    return true;
                }
                Some(Ok(welcome)) => {
                    let members = self.recorder.members.clone();
                    let mut mesh = Box::new(Mesh::new(client.connections, members, &welcome));
                    mesh.all_gather
                        .start(self.recorder.members.rank.0.to_le_bytes().into());
                    self.wait = Some(Wait::new(self.recorder, Some(START_UP), time.now));
                    mesh
                }
                Some(Err(error)) => {
                    self.failure = Some(error);
                    return false;
                }
            },
            Stage::Running(mesh) => mesh,
            Stage::Ended => return false,
        };
        let mut is_open = !mesh.connections().is_closed();
        if self.own_exit.is_none_or(ExitReason::still_answers) {
            is_open = self.run_program(&mut mesh, data, time);
            // The caller wakes the control thread.
            mesh.advance(time.now);
            let is_closing = self.own_exit.is_some_and(|exit| !exit.still_answers());
            self.run_control_thread(&mut mesh, data, time, is_closing);
            if is_closing {
                mesh.close();
            }
        }
        self.stage = Stage::Running(mesh);
        is_open
    }

    /// Returns whether the process goes on.
    fn run_program(&mut self, mesh: &mut Mesh, data: &mut DataPlane, time: Time) -> bool {
        let recorder = self.recorder;
        let rank = recorder.members.rank;
        if self.failure.is_some() {
            self.wait = None;
            recorder.calls.end(None);
            if !self.has_started() {
                self.own_exit = Some(ExitReason::Aborted);
            } else if self.recovers && !self.is_comparing() {
                self.own_exit = Some(ExitReason::Revoked);
                self.recover(mesh, time);
            }
            return true;
        }
        if let Some(wait) = &mut self.wait {
            match mesh.all_gather.poll().unwrap() {
                Gathering::WaitingFor(peer) => {
                    let outcome = wait.check([peer], "to start", time.now);
                    outcome.unwrap_or_else(|error| self.fail(error));
                    return true;
                }
                Gathering::Done(values) => {
                    assert!(values.len() == data.contacts.len());
                    assert!(
                        (0u32..)
                            .zip(values)
                            .all(|(rank, value)| value == rank.to_le_bytes())
                    );
                    recorder
                        .members
                        .contacts
                        .set(data.contacts.clone())
                        .unwrap();
                    self.wait = None;
                }
            }
        }
        while let Some(&step) = self.program.front() {
            match step {
                Step::Call(call) => match data.advance(recorder, call, time.call_time) {
                    Ok(true) => {}
                    Ok(false) => break,
                    Err(peer) => {
                        self.failure = Some(Error::usage("a chunk has the wrong tag"));
                        self.mismatched_peer = Some(peer);
                        break;
                    }
                },
                Step::Sleep(until) if time.run < until => {
                    let outcome = recorder.check_deaths(|| data.chunks(rank));
                    outcome.unwrap_or_else(|error| self.fail(error));
                    break;
                }
                Step::Sleep(_) => {}
                Step::Note(peer, number) => mesh.send_payload(peer, vec![NOTE, number]),
                Step::Finish => self.own_exit = Some(ExitReason::Finished),
                Step::Exit => return !mesh.announce_process_exit(),
            }
            self.program.pop_front();
        }
        true
    }

    /// Shrinks by the lost ranks, again and again.
    fn recover(&mut self, mesh: &mut Mesh, time: Time) {
        let rank = self.recorder.members.rank;
        match &self.shrink {
            Shrink::NotBefore(at) if time.run >= *at => {
                let excluded = self.lost();
                // A program gives up when the others have, or it has lost sight of them.
                let is_cut_off = (self.failure.iter())
                    .any(|error| error.to_string().starts_with(&format!("{rank}: cut off")));
                if excluded.contains(&rank) || is_cut_off || self.attempts == 20 {
                    self.own_exit = Some(ExitReason::Aborted);
                    return;
                }
                self.attempts += 1;
                let mut contact = self.contact.clone();
                contact.endpoint.id[7] = self.attempts;
                let nonce = [contact.endpoint.id; 2].concat().try_into().unwrap();
                mesh.shrink
                    .start(excluded.clone(), contact, nonce, time.now);
                self.shrink = Shrink::Waiting(excluded);
            }
            Shrink::Waiting(excluded) => {
                if let Some(outcome) = mesh.shrink.outcome.take() {
                    self.shrink = match outcome {
                        Ok(welcome) => Shrink::Done(excluded.clone(), welcome),
                        Err(_) => Shrink::NotBefore(time.run + Duration::from_secs(1)),
                    };
                }
            }
            _ => {}
        }
    }

    fn run_control_thread(
        &mut self,
        mesh: &mut Mesh,
        data: &DataPlane,
        time: Time,
        is_closing: bool,
    ) {
        let mut payloads = Vec::new();
        for event in mesh.events.drain(..) {
            match event {
                Event::Payload(rank, payload) => match payload[..] {
                    [NOTE, number] => self.notes.push((rank, number)),
                    _ => payloads.push((rank, payload)),
                },
                Event::RemoteFailure(error) => self.share(error),
                Event::LocalFailure(error) => self.fail(error),
            }
        }
        let members = &self.recorder.members;
        let links = data.links(members);
        let chunks = data.chunks(members.rank);
        let snapshot = Snapshot {
            now: time.now,
            call_time: time.call_time,
            links,
            chunks,
            neighbours: &mesh.neighbours(),
            has_failed: self.failure.is_some(),
            mismatched_peer: self.mismatched_peer,
            own_exit: self.own_exit,
            is_closing,
            uses_vendor: false,
            process: &Vec::new,
        };
        for (rank, payload) in payloads {
            self.diagnosis.handle(rank, &payload, &snapshot);
        }
        match self.diagnosis.advance(&snapshot) {
            Some(Failure::Local(error)) => self.fail(error),
            Some(Failure::Joint(error)) => self.share(error),
            None => {}
        }
        for (rank, payload) in self.diagnosis.payloads() {
            mesh.send_payload(rank, payload);
        }
        let failure = self.failure.as_ref().filter(|_| self.is_shared);
        mesh.announce(failure.cloned(), self.own_exit);
    }

    fn fail(&mut self, error: Error) {
        self.share(error.within(self.recorder.members.rank));
    }

    /// The first failure stays, but for the explanation of a wrong tag.
    fn share(&mut self, error: Error) {
        let explains = self.is_comparing() && error.kind() == ErrorKind::InvalidUsage;
        if self.failure.is_none() || explains {
            self.failure = Some(error);
            self.mismatched_peer = None;
            self.is_shared = true;
        }
    }
}
