//! One relayed connection, on a thread of its own: it finds the way on, and then copies bytes.

use std::collections::HashSet;
use std::io::{self, Read};
use std::net::{Shutdown, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyccl_socket::{
    Endpoint, ProcessTag, RelayRequest, Response, Stream, WRONG_LISTENER, connect_stream,
    open_stream, receive, send, would_block,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::{Domain, TcpKeepalive};

use super::router::{ROUTER, Router};
use crate::Instant;

/// Who asks for a circuit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    /// A dial of this process, which has tried the listener's addresses itself.
    Inside,
    Outside,
}

/// A way on towards the listener.
struct Way {
    /// When it is tried, counted from the start, unless all before it have failed sooner.
    delay: Duration,
    next: Next,
    /// What is sent first.
    request: Vec<u8>,
    socket: Option<Stream>,
    /// `None` until the request has been sent.
    answer: Option<Vec<u8>>,
    failures: u32,
}

enum Next {
    Address(SocketAddr),
    /// A connection that this process has parked here. The request is signed with its key.
    Parked(ProcessTag, RelayRequest),
}

/// Each has a thread and two buffers.
const MOST_CIRCUITS: usize = 2048;
const BUFFER_BYTES: usize = 128 << 10;
/// The head start of an address on the next, and of a relay on the next.
const STAGGER: Duration = Duration::from_millis(100);
const BETWEEN_RELAYS: Duration = Duration::from_millis(500);
/// After this the dial is left to ask again.
const PATIENCE: Duration = Duration::from_secs(4);
/// So many parked connections may turn out to be of no use, before a request fails.
const MOST_STALE: u32 = 32;
const TICK: Duration = Duration::from_millis(5);
/// A connection is probed when it has been idle for this long, which also keeps a NAT's entry.
const PROBE_AFTER: Duration = Duration::from_secs(5);

/// Dropping the socket tells its dialer that there is no way.
pub(super) fn start(
    router: &mut Router,
    socket: Stream,
    origin: Origin,
    endpoint: Endpoint,
    request: Vec<u8>,
) {
    router.sweep();
    let process = endpoint.process();
    if router.gone.contains(&process) {
        let _ = send(&socket, &RelayRequest::GONE);
        return;
    }
    let is_own = Some(process) == router.tag;
    let ways = ways(router, origin, is_own, endpoint, request);
    let may_ask_again = origin == Origin::Inside && router.is_hidden() && !is_own;
    let give_up = move |socket: &Stream| {
        if may_ask_again {
            let _ = send(socket, &RelayRequest::LATER);
        }
    };
    if ways.is_empty() || Arc::strong_count(&router.circuits) > MOST_CIRCUITS {
        return give_up(&socket);
    }
    let is_transit = origin == Origin::Outside && !is_own;
    let counted = router.circuits.clone();
    let transit = is_transit.then(|| router.transits.clone());
    let run = move || {
        let _counted = (counted, transit);
        let Some((onward, answer)) = race(ways, is_own) else {
            return give_up(&socket);
        };
        if send(&socket, &answer).is_ok()
            && let Some(onward) = onward
        {
            splice([socket, onward], is_transit);
        }
    };
    let _ = anyccl_host::spawn("anyccl-relay", run);
}

/// Has the kernel notice a silent peer.
pub(super) fn keep_alive(socket: &Stream) {
    // All works without these options, so a refusal is ignored.
    let probes = TcpKeepalive::new().with_time(PROBE_AFTER);
    let _ = socket.set_tcp_keepalive(&probes.with_interval(PROBE_AFTER / 2).with_retries(4));
    let _ = socket.set_tcp_nodelay(true);
}

/// A socket is first awaited to connect, and once it has sent its request, to answer.
pub(super) fn awaited(socket: Option<&Stream>, has_asked: bool) -> Option<(&Stream, PollFlags)> {
    let events = match has_asked {
        true => PollFlags::IN,
        false => PollFlags::OUT,
    };
    Some((socket?, events))
}

pub(super) fn sleep<'a>(sockets: impl Iterator<Item = (&'a Stream, PollFlags)>, time: Duration) {
    let mut sockets = Vec::from_iter(sockets.map(|(socket, events)| PollFd::new(socket, events)));
    // A failure is only an early wake-up.
    let _ = poll(&mut sockets, Timespec::try_from(time).ok().as_ref());
}

fn ways(
    router: &Router,
    origin: Origin,
    is_own: bool,
    endpoint: Endpoint,
    request: Vec<u8>,
) -> Vec<Way> {
    let process = endpoint.process();
    let forward = RelayRequest::Forward(endpoint.clone(), request.clone());
    let mut groups: Vec<(Vec<Next>, Vec<u8>)> = Vec::new();
    let addresses = |of: &Endpoint| {
        let each = of.addresses.iter();
        Vec::from_iter(each.map(|&address| Next::Address(SocketAddr::new(address, of.port))))
    };
    let parked = || (vec![Next::Parked(process, forward.clone())], Vec::new());
    let has_parked = router.parked.contains_key(&process);
    groups.extend(has_parked.then(parked));
    if origin == Origin::Outside {
        groups.push((addresses(&endpoint), request));
        // A hidden process learns of a hub at the same time as those that dial it.
        groups.extend((!has_parked && !is_own && !router.hubs.is_empty()).then(parked));
    } else if !is_own {
        let mut asked = HashSet::<ProcessTag>::from_iter(router.tag);
        for each in router.memberships() {
            let ranks = each.ranks.lock().clone();
            for relay in each.hub.iter().chain(&ranks) {
                if asked.insert(relay.process()) {
                    groups.push((addresses(relay), forward.sign(&each.key)));
                }
            }
        }
    }
    let ways = (0..).zip(groups).flat_map(|(group, (nexts, request))| {
        (0..).zip(nexts).map(move |(place, next)| Way {
            delay: group * BETWEEN_RELAYS + place * STAGGER,
            next,
            request: request.clone(),
            socket: None,
            answer: None,
            failures: 0,
        })
    });
    ways.collect()
}

/// The first answer of the very listener, and its socket. A listener answers a request only once.
fn race(mut ways: Vec<Way>, is_own: bool) -> Option<(Option<Stream>, Vec<u8>)> {
    let start = Instant::now();
    let mut was_refused = false;
    while !ways.is_empty() && start.elapsed() < PATIENCE {
        let mut index = 0;
        while index < ways.len() && (index == 0 || ways[index].delay <= start.elapsed()) {
            match ways[index].advance() {
                Ok(false) => index += 1,
                Ok(true) => {
                    let way = ways.remove(index);
                    let answer = way.answer.filter(|answer| *answer != WRONG_LISTENER);
                    if let Some(answer) = answer {
                        return Some((way.socket.filter(|_| answer != RelayRequest::GONE), answer));
                    }
                }
                // Its communicator may just have ended, and the process have parked others.
                Err(_) if ways[index].can_retry() => {
                    let way = &mut ways[index];
                    (way.socket, way.answer, way.failures) = (None, None, way.failures + 1);
                }
                Err(error) => {
                    was_refused |= error.kind() == io::ErrorKind::ConnectionRefused;
                    ways.remove(index);
                }
            }
        }
        let waits =
            (ways.iter()).filter_map(|way| awaited(way.socket.as_ref(), way.answer.is_some()));
        sleep(waits, TICK * u32::from(!ways.is_empty()));
    }
    (is_own && was_refused).then(|| (None, RelayRequest::GONE.into()))
}

impl Way {
    fn can_retry(&self) -> bool {
        matches!(self.next, Next::Parked(..)) && self.failures < MOST_STALE
    }

    /// Returns whether the answer has come.
    fn advance(&mut self) -> io::Result<bool> {
        if self.socket.is_none() {
            self.socket = match &self.next {
                Next::Address(address) => Some(open_stream(Domain::for_address(*address))?),
                Next::Parked(process, forward) => {
                    let parked = ROUTER.lock().parked.get_mut(process).and_then(Vec::pop);
                    parked.map(|(socket, key)| {
                        self.request = forward.sign(&key);
                        socket
                    })
                }
            };
        }
        let Some(socket) = &self.socket else {
            return Ok(false);
        };
        if self.answer.is_none() {
            if let Next::Address(address) = self.next
                && !connect_stream(socket, address)?
            {
                return Ok(false);
            }
            send(socket, &self.request)?;
        }
        let answer = self.answer.get_or_insert_default();
        receive(socket, answer, size_of::<Response>())
    }
}

/// One direction's bytes on their way through.
struct Flow {
    buffer: Vec<u8>,
    pending: std::ops::Range<usize>,
    has_ended: bool,
}

/// Copies both ways, and passes on an orderly close as one, and anything else as a reset.
fn splice(sockets: [Stream; 2], is_transit: bool) {
    let end_with_reset = |resets: bool| {
        let linger = resets.then_some(Duration::ZERO);
        sockets
            .iter()
            .for_each(|each| drop(each.set_linger(linger)));
    };
    sockets.iter().for_each(keep_alive);
    // An orderly close at this process's death would say that one of the two ends has died.
    end_with_reset(is_transit);
    let mut flows = [(); 2].map(|()| Flow {
        buffer: vec![0; BUFFER_BYTES],
        pending: 0..0,
        has_ended: false,
    });
    while !flows.iter().all(|flow| flow.has_ended) {
        let mut waits = Vec::new();
        for (from, flow) in flows.iter_mut().enumerate() {
            match flow.advance(&sockets[from], &sockets[1 - from]) {
                Ok(wait) => waits.extend(wait),
                Err(_) => return end_with_reset(true),
            }
        }
        if !waits.is_empty() {
            sleep(waits.into_iter(), Duration::from_secs(1));
        }
        if !is_transit && ROUTER.lock().is_exiting {
            return;
        }
    }
    end_with_reset(false);
}

impl Flow {
    /// Moves a buffer at most, and returns what to wait for.
    fn advance<'a>(
        &mut self,
        from: &'a Stream,
        to: &'a Stream,
    ) -> io::Result<Option<(&'a Stream, PollFlags)>> {
        if self.pending.is_empty() && !self.has_ended {
            match (&**from).read(&mut self.buffer) {
                Ok(0) => {
                    self.has_ended = true;
                    to.shutdown(Shutdown::Write)?;
                }
                Ok(length) => self.pending = 0..length,
                Err(error) if would_block(&error) => {}
                Err(error) => return Err(error),
            }
        }
        if !self.pending.is_empty() {
            match to.send_with_flags(&self.buffer[self.pending.clone()], libc::MSG_NOSIGNAL) {
                Ok(sent) => self.pending.start += sent,
                Err(error) if would_block(&error) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(match self.pending.is_empty() {
            true => (!self.has_ended).then_some((from, PollFlags::IN)),
            false => Some((to, PollFlags::OUT)),
        })
    }
}
