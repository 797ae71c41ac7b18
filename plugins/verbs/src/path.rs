//! One queue pair of a connection, between a port of each end.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use anyccl_plugin_api::{Error, Result};
use anyccl_socket::Instant;
use serde::{Deserialize, Serialize};

use crate::adapter::{Done, Ece, Event, EventKind, Queue, Remote, Request, Route, Span, Verb};
use crate::memlock;
use crate::memory::Scratch;
use crate::pairing::Pairing;
use crate::port::{Port, PortAddress};
use crate::wire::{Control, DEPTH, ENTRY_BYTES, Entry, Header, violation};

/// How many requests a queue has pending at most.
const REQUESTS: usize = 64;
/// Marks the id of a receive, whose other bits are its entry.
const RECEIVE: u64 = 1 << 63;
/// How long a stopped queue gets to flush its receives. Only a dead device needs it.
const LONGEST_FLUSH: Duration = Duration::from_millis(200);

/// A path's index in its connection, and above its low byte, which attempt made its queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PathId(pub u64);

pub(crate) struct Path {
    pub id: PathId,
    /// Whether it has been relied on, so that its failure is worth a warning.
    pub is_proved: bool,
    /// Gone once the path has ended. Dropped before `scratch`.
    queue: Option<Box<dyn Queue>>,
    /// `slots` entries for the peer's headers, as many for receives, and one for each request.
    scratch: Scratch,
    slots: usize,
    peer_headers: Remote,
    pub pairing: Pairing,
    /// Whether either port [is far](PortAddress::is_far).
    pub is_far: bool,
    /// Whether either end keeps it from its device's memory for that reason. That is no failure.
    pub is_withdrawn: bool,
    /// What the queue offers, and once it is connected, what the ends have agreed on.
    ece: Option<Ece>,
    /// The name of this end's port.
    pub port: String,
    /// Both ports, this end's first.
    pub name: String,
    /// What has gone wrong, if anything.
    pub problem: Option<String>,
    longest: u64,
    inline_bytes: u64,
    backlog: VecDeque<Work>,
    /// Requests that have been posted, and those known to have completed.
    posted: u64,
    retired: u64,
    /// For each stripe that is posted but not acknowledged, the count of requests up to its end.
    stripe_ends: VecDeque<u64>,
    /// Stripes that this end has sent, or received.
    pub stripes: u64,
    /// How many of those that it sent the peer's NIC has acknowledged.
    pub acknowledged: u64,
    /// Whether a receive has failed, after which none succeeds.
    is_flushed: bool,
    requests: Vec<Request>,
    completions: Vec<Done>,
}

/// What the other end must know of a path.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(crate) struct PathAddress {
    pub queue: u32,
    pub headers: Remote,
    pub ece: Option<Ece>,
}

/// The bytes of a stripe.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Payload {
    pub address: u64,
    pub key: u32,
    pub is_on_device: bool,
    pub target: Remote,
}

/// What has come in on a path.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Arrival {
    Control(Control),
    /// With the receiver's port that it came in on.
    Stripe(Header, usize),
}

enum Work {
    Entry(Entry, Verb),
    /// With the bytes that are left.
    Payload(Payload, u64),
}

impl PathId {
    pub fn new(index: usize, generation: u64) -> Self {
        Self(generation << 8 | index as u64)
    }

    pub fn index(self) -> usize {
        (self.0 & 0xff) as usize
    }

    pub fn generation(self) -> u64 {
        self.0 >> 8
    }
}

impl Path {
    /// `paths` is how many the connection has.
    pub fn new(
        id: PathId,
        port: &Port,
        peer: &PortAddress,
        pairing: Pairing,
        paths: usize,
    ) -> Result<Self> {
        // A message has at most one stripe for each path, and after failures all may take this one.
        let slots = DEPTH * paths;
        let bytes = (2 * slots + REQUESTS) * ENTRY_BYTES;
        let name = format!("{} to {peer}", port.address.name);
        let make = || -> io::Result<_> {
            let scratch = Scratch::new(&port.nic, bytes)?;
            let mut queue = port.queue(REQUESTS as u32, slots as u32)?;
            for entry in slots..2 * slots {
                // SAFETY: the scratch memory outlives the queue.
                unsafe { queue.post_receive(RECEIVE | entry as u64, scratch.span(entry)) }?;
            }
            Ok((scratch, queue))
        };
        let (scratch, queue) = make().map_err(|error| {
            let advice = memlock::advice(&error, bytes as u64);
            Error::failed(format!("cannot make a queue from {name}: {error}{advice}"))
        })?;
        Ok(Self {
            id,
            is_proved: true,
            inline_bytes: queue.inline_bytes().into(),
            is_withdrawn: false,
            is_far: port.address.is_far || peer.is_far,
            ece: port.has_ece.then(|| queue.ece().ok()).flatten(),
            queue: Some(queue),
            scratch,
            slots,
            peer_headers: Remote::default(),
            pairing,
            port: port.address.name.clone(),
            name,
            problem: None,
            longest: port.address.longest.min(peer.longest).into(),
            backlog: VecDeque::new(),
            posted: 0,
            retired: 0,
            stripe_ends: VecDeque::new(),
            stripes: 0,
            acknowledged: 0,
            is_flushed: false,
            requests: Vec::new(),
            completions: Vec::new(),
        })
    }

    pub fn address(&self) -> PathAddress {
        PathAddress {
            queue: self.queue.as_ref().map_or(0, |queue| queue.number()),
            headers: self.scratch.remote(),
            ece: self.ece,
        }
    }

    /// It may block. A refusal, such as for want of a route, is only this path's problem. Says
    /// whether the peer's address was not resolved in time, so that another try may succeed.
    pub fn connect(&mut self, route: &Route, address: PathAddress) -> bool {
        self.peer_headers = address.headers;
        let error = self.queue.as_mut().and_then(|queue| {
            // NICs of two vendors refuse each other's options, and do without.
            let offered = self.ece.and(address.ece);
            let has_agreed = offered.is_some_and(|ece| queue.set_ece(ece).is_ok());
            let connected = queue.connect(route);
            self.ece = has_agreed.then(|| queue.ece().ok()).flatten();
            connected.err()
        });
        self.problem = error.as_ref().map(|error| format!("no route: {error}"));
        error.is_some_and(|error| error.kind() == io::ErrorKind::TimedOut)
    }

    /// Whether the peer's NIC has ever acknowledged anything.
    pub fn has_worked(&self) -> bool {
        self.retired > 0
    }

    pub fn is_usable(&self) -> bool {
        self.queue.is_some() && self.problem.is_none()
    }

    /// Whether it was left out from the start.
    pub fn is_doubted(&self) -> bool {
        !self.is_proved && self.has_ended()
    }

    /// Fails it if that event of a NIC concerns its queue.
    pub fn suffer(&mut self, nic: &str, event: &Event) {
        let is_hit = |queue: &dyn Queue| match event.kind {
            EventKind::QueueFailed(number) => number == queue.number(),
            kind => kind == EventKind::DeviceFailed,
        };
        let is_own = self.port.rsplit_once(':').is_some_and(|port| port.0 == nic);
        if is_own && self.queue.as_deref().is_some_and(is_hit) {
            self.problem.get_or_insert(event.text.clone());
        }
    }

    pub fn has_ended(&self) -> bool {
        self.queue.is_none()
    }

    pub fn send_control(&mut self, control: Control) {
        (self.backlog).push_back(Work::Entry(control.to_entry(), Verb::Send));
    }

    /// # Safety
    ///
    /// The payload must stay valid until the stripe is acknowledged or the path has ended.
    pub unsafe fn send_stripe(&mut self, header: Header, payload: Payload) {
        let offset = self.stripes % self.slots as u64 * ENTRY_BYTES as u64;
        let mut slot = self.peer_headers;
        slot.address = slot.address.wrapping_add(offset);
        // Adaptive routing may spread the packets of a write only if that has no immediate value.
        if header.stripe_bytes > 0 {
            (self.backlog).push_back(Work::Payload(payload, header.stripe_bytes));
        }
        let verb = Verb::Write(slot, Some(self.stripes as u32));
        self.backlog.push_back(Work::Entry(header.to_entry(), verb));
        self.stripes += 1;
    }

    /// Posts as much of the backlog as the queue has room for. Only the end of a stripe, and of the
    /// whole batch, asks for a completion.
    pub fn post(&mut self) {
        if self.backlog.is_empty() || !self.is_usable() {
            return;
        }
        self.requests.clear();
        while self.posted - self.retired < REQUESTS as u64
            && let Some(work) = self.backlog.pop_front()
        {
            let (verb, local, is_on_device) = self.next_request(work);
            self.posted += 1;
            let ends_a_stripe = matches!(verb, Verb::Write(_, Some(_)));
            self.stripe_ends
                .extend(ends_a_stripe.then_some(self.posted));
            self.requests.push(Request {
                id: self.posted,
                verb,
                local,
                is_inline: !is_on_device && u64::from(local.bytes) <= self.inline_bytes,
                is_signalled: ends_a_stripe,
            });
        }
        let (Some(last), Some(queue)) = (self.requests.last_mut(), &mut self.queue) else {
            return;
        };
        last.is_signalled = true;
        // SAFETY: a request's entry is reused only once it has retired, and `send_stripe`'s caller
        // answers for payloads.
        if let Err(error) = unsafe { queue.post(&self.requests) } {
            self.problem = Some(format!("cannot post: {error}"));
        }
    }

    /// Appends what has come in. An error is the peer's fault; the path's own goes to `problem`.
    pub fn poll(&mut self, arrivals: &mut Vec<Arrival>) -> Result<()> {
        let Some(queue) = &mut self.queue else {
            return Ok(());
        };
        if let Err(error) = queue.poll(&mut self.completions) {
            self.problem.get_or_insert(error.to_string());
            self.is_flushed = true;
        }
        for Done { id, outcome } in self.completions.drain(..) {
            match outcome {
                Err(problem) => {
                    self.problem.get_or_insert(problem);
                    self.is_flushed |= id & RECEIVE != 0;
                }
                Ok(_) if id & RECEIVE == 0 => {
                    self.retired = id;
                    while self.stripe_ends.pop_front_if(|end| *end <= id).is_some() {
                        self.acknowledged += 1;
                    }
                }
                Ok(immediate) => {
                    let entry = (id & !RECEIVE) as usize;
                    arrivals.push(match immediate {
                        None => Arrival::Control(Control::from_entry(self.scratch.read(entry))?),
                        Some(count) if count == self.stripes as u32 => {
                            let slot = (self.stripes % self.slots as u64) as usize;
                            self.stripes += 1;
                            let header = Header::from_entry(self.scratch.read(slot));
                            Arrival::Stripe(header, self.pairing.ports[1])
                        }
                        Some(_) => return Err(violation("a stripe out of turn")),
                    });
                    // SAFETY: the scratch memory outlives the queue.
                    if let Err(error) = unsafe { queue.post_receive(id, self.scratch.span(entry)) }
                    {
                        self.problem.get_or_insert(format!("cannot post: {error}"));
                    }
                }
            }
        }
        Ok(())
    }

    /// Ends the path, but first collects every stripe that its NIC may have acknowledged.
    /// Destroying a queue would discard their completions.
    pub fn drain_and_end(&mut self, arrivals: &mut Vec<Arrival>) -> Result<()> {
        let since = Instant::now();
        let problem = self.problem.clone();
        let is_stopped = self.queue.as_mut().is_some_and(|q| q.stop().is_ok());
        loop {
            // Read first: the thread may be held up for any time after a poll.
            let is_last = since.elapsed() >= LONGEST_FLUSH;
            self.poll(arrivals)?;
            if is_last || !is_stopped || self.is_flushed {
                break;
            }
            std::thread::yield_now();
        }
        self.problem = problem;
        self.end();
        Ok(())
    }

    /// On return the NIC neither reads nor writes for this path.
    pub fn end(&mut self) {
        self.queue = None;
        self.backlog.clear();
    }

    /// Cuts a payload at the ports' limit, and puts back what is left.
    fn next_request(&mut self, work: Work) -> (Verb, Span, bool) {
        match work {
            Work::Entry(words, verb) => {
                let entry = 2 * self.slots + self.posted as usize % REQUESTS;
                (verb, self.scratch.write(entry, words), false)
            }
            Work::Payload(payload, left) => {
                let bytes = left.min(self.longest);
                if bytes < left {
                    let rest = Work::Payload(payload.after(bytes), left - bytes);
                    self.backlog.push_front(rest);
                }
                let verb = Verb::Write(payload.target, None);
                let local = Span {
                    address: payload.address,
                    bytes: bytes as u32,
                    key: payload.key,
                };
                (verb, local, payload.is_on_device)
            }
        }
    }
}

impl Payload {
    /// The same, without its first bytes.
    pub fn after(mut self, bytes: u64) -> Self {
        self.address += bytes;
        self.target.address = self.target.address.wrapping_add(bytes);
        self
    }
}

/// The paths that carry data now: the working ones, or without any, the first spare one.
pub(crate) fn active_paths(paths: &[Path]) -> impl Iterator<Item = usize> + Clone {
    let usable = (0..paths.len()).filter(|&index| paths[index].is_usable());
    // Spare paths come last.
    let first = usable.clone().next();
    usable.filter(move |&index| !paths[index].pairing.is_spare || Some(index) == first)
}
