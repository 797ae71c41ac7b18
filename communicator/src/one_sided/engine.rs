//! Runs a rank's one-sided calls as their streams reach them, and takes what its peers put.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

use anyccl_control::Members;
use anyccl_planner::Rank;
use anyccl_plugin_api::abi::LINK_SLOTS;
use anyccl_scheduler::State;

use super::backlog::Backlog;
use super::pipe::Header;
use super::target::Target;
use super::{Access, Counter, Mover, Peers, Put, WindowId};
use crate::{Error, Result};

/// No method waits, or calls a device.
pub(crate) struct Engine {
    peers: Peers,
    target: Target,
    /// Made by the rank's first call of its own.
    pub mover: Option<Mover>,
    state: Arc<State>,
    /// The last ticket.
    tickets: u64,
    /// The calls that have not ended, and those that graphs hold, by ticket.
    eager: BTreeMap<u64, Arc<Access>>,
    captured: BTreeMap<u64, Weak<Access>>,
    running: Option<Running>,
    /// Counts the calls that have started, and the pieces of the backlog that they have written.
    steps: u64,
    /// The windows that are deregistered, but stay for the calls up to a ticket.
    closing: Vec<(WindowId, u64)>,
}

struct Running {
    ticket: u64,
    access: Arc<Access>,
    /// The bytes of a put that have been sent.
    sent: u64,
    /// Whether only its end is left to do.
    is_complete: bool,
}

/// The peers that the running call waits for.
pub(crate) struct Awaited {
    pub peers: Vec<Rank>,
    pub purpose: &'static str,
    /// It changes whenever the call comes further.
    pub progress: (u64, u64),
}

impl Engine {
    pub fn new(peers: Peers, members: Arc<Members>, state: Arc<State>) -> Self {
        Self {
            peers,
            target: Target::new(members),
            mover: None,
            state,
            tickets: 0,
            eager: BTreeMap::new(),
            captured: BTreeMap::new(),
            running: None,
            steps: 0,
            closing: Vec::new(),
        }
    }

    /// # Safety
    ///
    /// Waits may write to the memory until it is deregistered, and those before that have ended.
    pub unsafe fn register(&mut self, memory: Range<u64>) -> WindowId {
        self.target.open(memory)
    }

    pub fn deregister(&mut self, window: WindowId) {
        self.peers.forget(window);
        self.closing.push((window, self.tickets));
        self.close_windows();
    }

    /// Fails if a call is wrong. Returns the peer that must answer before that is known, if any.
    pub fn check(&mut self, access: &Access) -> Result<Option<Rank>> {
        let members = &self.target.members;
        let check_rank = |peer: Rank| match peer.0 < members.size {
            true => Ok(()),
            false => Err(Error::argument(format_args!(
                "there is no {peer} among {} ranks",
                members.size
            ))),
        };
        let (peer, put) = match *access {
            Access::Signal(peer, _, put) => check_rank(peer).map(|()| (peer, put))?,
            Access::Wait(ref all) => {
                return all.iter().try_for_each(|w| check_rank(w.0)).map(|()| None);
            }
        };
        let window = put.map(|put| put.window);
        if let Some(window) = window
            && (!self.target.windows.contains_key(&window)
                || self.closing.iter().any(|each| each.0 == window))
        {
            return Err(Error::argument("the window is not registered"));
        }
        let size = match peer == members.rank {
            true => window.map_or(Some(None), |window| self.target.size(window)),
            false => self.peers.answer_of(peer, window),
        };
        let problem = match (size, put) {
            (None, _) => return Ok(Some(peer)),
            (_, None) => return Ok(None),
            (Some(None), _) => "has been deregistered".into(),
            (Some(Some(size)), Some(Put { offset, bytes, .. })) => {
                if offset.checked_add(bytes).is_some_and(|end| end <= size) {
                    return Ok(None);
                }
                format!("has {size} bytes, so {bytes} from offset {offset} on do not fit")
            }
        };
        let peer = members.describe(peer);
        Err(Error::argument(format_args!(
            "the window of {peer} {problem}"
        )))
    }

    /// Gives a call that has passed `check` its ticket. A captured one lasts as long as its `Arc`.
    ///
    /// # Safety
    ///
    /// A put's source must be valid whenever a stream reaches the ticket, until the call ends.
    pub unsafe fn add(&mut self, access: &Arc<Access>, is_captured: bool) -> u64 {
        self.tickets += 1;
        if is_captured {
            self.captured.retain(|_, other| other.strong_count() > 0);
            self.captured.insert(self.tickets, Arc::downgrade(access));
        } else {
            self.eager.insert(self.tickets, access.clone());
        }
        self.tickets
    }

    /// Takes a message of the control plane.
    pub fn handle(&mut self, peer: Rank, message: &[u8]) -> Result<()> {
        self.peers.handle(peer, message)
    }

    /// The messages for the control plane.
    pub fn take_outbox(&mut self) -> Vec<(Rank, Vec<u8>)> {
        std::mem::take(&mut self.peers.outbox)
    }

    /// Does what can be done now, and returns whether anything has moved. Once the communicator
    /// has failed, it touches no buffer.
    pub fn advance(&mut self) -> Result<bool> {
        self.state.status()?;
        self.peers.answer(|window| self.target.size(window))?;
        self.peers.advance()?;
        self.close_windows();
        let has_started = self.running.is_none() && self.start()?;
        let has_moved = self.receive()? | self.send()?;
        Ok(has_started | has_moved | self.end()?)
    }

    pub fn awaited(&self) -> Option<Awaited> {
        let running = self.running.as_ref().filter(|call| !call.is_complete)?;
        let (peers, pipes, purpose) = match &*running.access {
            Access::Signal(peer, ..) => (vec![*peer], &self.peers.outgoing, "to take a put"),
            Access::Wait(all) => (self.target.missing(all), &self.peers.incoming, "to signal"),
        };
        let moved = peers.iter().filter_map(|peer| pipes.get(peer));
        Some(Awaited {
            progress: (self.steps, moved.map(|pipe| pipe.progress()).sum()),
            peers,
            purpose,
        })
    }

    /// Whether a call has been made and has not ended.
    pub fn has_calls(&self) -> bool {
        self.running.is_some() || !self.eager.is_empty()
    }

    /// Whether a graph may start a call at any time.
    pub fn has_graphs(&self) -> bool {
        self.captured.values().any(|call| call.strong_count() > 0)
    }

    pub fn undelivered(&mut self) -> Vec<Rank> {
        self.peers.undelivered()
    }

    /// Gives up the connections of a communicator that has failed.
    pub fn stop(&mut self) {
        self.peers.disconnect();
        self.target.backlog = Backlog::default();
    }

    /// Lets its streams run on.
    pub fn release(&self) {
        self.mover.iter().for_each(Mover::release);
    }

    fn start(&mut self) -> Result<bool> {
        let Some(ticket) = self.mover.as_ref().and_then(Mover::started) else {
            return Ok(false);
        };
        let captured = || self.captured.get(&ticket)?.upgrade();
        let access = self.eager.get(&ticket).cloned().or_else(captured);
        let unknown = || Error::usage("a stream has run a one-sided call of a graph that is gone");
        self.steps += 1;
        self.running = Some(Running {
            ticket,
            access: access.ok_or_else(unknown)?,
            sent: 0,
            is_complete: false,
        });
        Ok(true)
    }

    /// Takes frames: into the windows during a wait, and otherwise into the backlog.
    fn receive(&mut self) -> Result<bool> {
        let is_waiting =
            |call: &Running| matches!(*call.access, Access::Wait(_)) && !call.is_complete;
        let is_waiting = self.running.as_ref().is_some_and(is_waiting);
        let mut mover = self.mover.as_mut().filter(|_| is_waiting);
        let mut has_moved = false;
        while let Some(mover) = mover.as_mut().filter(|mover| mover.has_room())
            && let Some((address, data)) = self.target.backlog.pop()
        {
            // SAFETY: the backlog has only what lies in windows, and a wait is running.
            unsafe { mover.write(address, &data) };
            self.steps += 1;
            has_moved = true;
        }
        for (&peer, pipe) in &mut self.peers.incoming {
            for _ in 0..LINK_SLOTS {
                // Newer data must not pass the backlog.
                let is_full =
                    |mover: &&mut Mover| !mover.has_room() || !self.target.backlog.is_empty();
                let Some((header, data)) = pipe.peek().filter(|_| !mover.iter().any(is_full))
                else {
                    break;
                };
                self.target.take(peer, header, data, mover.as_deref_mut())?;
                pipe.pop();
                has_moved = true;
            }
        }
        Ok(has_moved)
    }

    /// Sends frames of the running put or signal.
    fn send(&mut self) -> Result<bool> {
        let (Some(call), Some(mover)) = (&mut self.running, &mut self.mover) else {
            return Ok(false);
        };
        let Access::Signal(peer, Counter { context, index }, put) = *call.access else {
            return Ok(false);
        };
        let (source, bytes) = put.map_or((0, 0), |put| (put.source, put.bytes));
        let mut frames = 0;
        while !call.is_complete && frames < LINK_SLOTS {
            // SAFETY: this is the rest of the source, which is valid while the call runs.
            let Some(data) = (unsafe { mover.read(source + call.sent..source + bytes) }) else {
                break;
            };
            // A stream that a failure has released leaves garbage in the source.
            self.state.status()?;
            let sent = call.sent + data.len() as u64;
            let header = Header {
                window: put.map_or(0, |put| put.window.0),
                offset: put.map_or(0, |put| put.offset + call.sent),
                bytes: data.len() as u32,
                signals: (sent == bytes).into(),
                context,
                index,
            };
            if peer == self.target.members.rank {
                self.target.take(peer, header, data, None)?;
            } else if !(self.peers.outgoing.get_mut(&peer)).is_some_and(|p| p.write(header, data)) {
                break;
            }
            mover.take();
            (call.sent, call.is_complete) = (sent, sent == bytes);
            frames += 1;
        }
        if frames > 0 {
            self.peers.advance()?;
        }
        Ok(frames > 0)
    }

    fn end(&mut self) -> Result<bool> {
        let (Some(call), Some(mover)) = (&mut self.running, &mut self.mover) else {
            return Ok(false);
        };
        if let Access::Wait(all) = &*call.access
            && !call.is_complete
        {
            call.is_complete = self.target.complete(all)?;
        }
        // The copies first, so that a call that has ended here uses no window.
        if !call.is_complete || !mover.is_idle() {
            return Ok(false);
        }
        mover.end();
        self.eager.remove(&call.ticket);
        self.running = None;
        self.close_windows();
        Ok(true)
    }

    fn close_windows(&mut self) {
        let first = self.eager.keys().next().copied().unwrap_or(u64::MAX);
        for (window, _) in self.closing.extract_if(.., |each| each.1 < first) {
            self.target.close(window);
        }
    }
}
