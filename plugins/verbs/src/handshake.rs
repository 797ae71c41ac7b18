//! How two ends make their queue pairs, over an authenticated socket.
//!
//! | From | Message | Holds |
//! |---|---|---|
//! | Sender | `Hello` | The core's greeting, and its ports |
//! | Receiver | `Reply` | Its ports, and its end of each path; or `Refusal` |
//! | Sender | `Ready` | Its end of each path |
//!
//! Data waits for the receiver's first offer, so nothing reaches a queue that is not ready.

use std::iter::repeat_n;
use std::sync::Arc;

use anyccl_plugin_api::abi::{GREETING_BYTES, Greeting};
use anyccl_plugin_api::{Error, Result};
use anyccl_socket::{Channel, Dial, Session, Spawned, Waker, random};
use rustix::event::PollFlags;
use serde::{Deserialize, Serialize};

use crate::bundle::Bundle;
use crate::context::Context;
use crate::ends::Ends;
use crate::flow::{End, Flow};
use crate::options::MAX_QUEUES;
use crate::pairing::{Pairing, pair};
use crate::path::{Path, PathAddress, PathId};
use crate::port::{Port, PortAddress};
use crate::receiver::Receiver;
use crate::region::Refusal;
use crate::revival::Revival;
use crate::routing::Routing;
use crate::sender::Sender;
use crate::wire::{MAX_PORTS, violation};

/// Names the protocol and its version.
pub(crate) const PROTOCOL_ID: [u8; 8] = *b"anyrdma4";
const LONGEST_MESSAGE: usize = 16 << 10;

#[derive(Deserialize, Serialize)]
enum Message {
    Hello(Hello),
    Reply(Vec<PortAddress>, Vec<PathAddress>),
    Refusal(String),
    Ready(Vec<PathAddress>),
}

#[derive(Deserialize, Serialize)]
struct Hello {
    greeting: Vec<u8>,
    ports: Vec<PortAddress>,
    /// Random, so that a late packet of an earlier queue with the same number is dropped.
    first_packet: u32,
    /// How many queue pairs join two working ports.
    queues: usize,
}

/// The sender's side.
pub(crate) struct Connecting {
    dial: Dial,
    channel: Option<Channel>,
    half: Option<Half>,
    /// From registrations that came before the paths.
    pub refusals: Vec<Refusal>,
    greeting: Greeting,
    first_packet: u32,
}

/// The receiver's side.
pub(crate) struct Accepting {
    channel: Channel,
    replied: Option<(Half, Greeting)>,
}

/// This end of the paths, until the connection opens.
struct Half {
    ends: Ends,
    /// Empty while `routing` has them.
    paths: Vec<Path>,
    routing: Option<Routing>,
}

impl Connecting {
    pub fn new(dial: Dial, greeting: Greeting) -> Result<Self> {
        Ok(Self {
            dial,
            channel: None,
            half: None,
            refusals: Vec::new(),
            greeting,
            first_packet: u32::from_ne_bytes(random()?),
        })
    }

    /// It must not be called after a flow or an error.
    pub fn advance(
        &mut self,
        context: &Arc<Context>,
        ports: &[Port],
    ) -> Result<Option<Spawned<Flow>>> {
        let mut channel = match self.channel.take() {
            Some(channel) => channel,
            None => {
                let Some(session) = self.dial.advance()? else {
                    return Ok(None);
                };
                let mut channel = Channel::new(session, LONGEST_MESSAGE);
                let hello = Hello {
                    greeting: self.greeting.bytes.into(),
                    ports: addresses(ports),
                    first_packet: self.first_packet,
                    queues: context.options.queues,
                };
                send(&mut channel, &Message::Hello(hello));
                channel
            }
        };
        match receive(&mut channel) {
            Ok(None) => {}
            Ok(Some(Message::Reply(peers, paths))) if self.half.is_none() => {
                let ends = Ends {
                    ports: ports.into(),
                    peers,
                    is_sender: true,
                    first_packet: self.first_packet,
                };
                let mut half = Half::new(ends, context.options.queues)?;
                half.connect(context, &paths, None)?;
                self.half = Some(half);
            }
            Ok(Some(Message::Refusal(reason))) => {
                let peer = channel.peer().ip();
                return Err(Error::failed(format!("{peer} refuses: {reason}")));
            }
            Ok(Some(_)) => return Err(violation("a handshake out of order")),
            // The receiver drops its half too.
            Err(error) if channel.was_reset() => {
                self.half = None;
                return self.dial.retry(error).map(|()| None);
            }
            Err(error) => return Err(error),
        }
        let is_connected = self.half.as_mut().map_or(Ok(false), Half::is_connected)?;
        let Some(half) = self.half.take_if(|_| is_connected) else {
            self.channel = Some(channel);
            return Ok(None);
        };
        send(&mut channel, &Message::Ready(half.path_addresses()));
        let mut flow = half.open(context, channel).1;
        flow.leave_out(&self.refusals)?;
        Ok(Some(context.spawner.spawn(flow)))
    }
}

impl Accepting {
    pub fn new(session: Session) -> Self {
        Self {
            channel: Channel::new(session, LONGEST_MESSAGE),
            replied: None,
        }
    }

    /// Returns whether the handshake is over. An error is also sent to the connecting end, which
    /// reports it.
    pub fn advance(&mut self, context: &Context, bundle: &Bundle, waker: &Waker) -> Result<bool> {
        let advanced = self.try_advance(context, bundle, waker);
        if let Err(error) = &advanced {
            send(&mut self.channel, &Message::Refusal(error.to_string()));
        }
        advanced
    }

    /// Opens the connection, once the handshake is over.
    pub fn open(self, context: &Arc<Context>) -> (Vec<Port>, Spawned<Flow>, Greeting) {
        let (half, greeting) = self.replied.expect("the handshake is over");
        let (ports, flow) = half.open(context, self.channel);
        (ports, context.spawner.spawn(flow), greeting)
    }

    fn try_advance(&mut self, context: &Context, bundle: &Bundle, waker: &Waker) -> Result<bool> {
        // What follows `Ready` on the channel is for the open connection.
        if let Some((half, _)) = &mut self.replied
            && half.routing.is_some()
        {
            return half.is_connected();
        }
        while let Some(message) = receive(&mut self.channel)? {
            match (message, &mut self.replied) {
                (Message::Hello(hello), None) => {
                    let bytes = <[u8; GREETING_BYTES]>::try_from(hello.greeting);
                    let bytes = bytes.map_err(|_| violation("a greeting of the wrong length"))?;
                    let mut own = context.ports_of(bundle)?;
                    context.add_neighbours(&mut own, bundle, &hello.ports);
                    let ends = Ends {
                        ports: own,
                        peers: hello.ports,
                        is_sender: false,
                        first_packet: hello.first_packet,
                    };
                    let half = Half::new(ends, hello.queues)?;
                    let reply = Message::Reply(addresses(&half.ends.ports), half.path_addresses());
                    send(&mut self.channel, &reply);
                    self.replied = Some((half, Greeting { bytes }));
                }
                (Message::Ready(paths), Some((half, _))) => {
                    half.connect(context, &paths, Some(waker.clone()))?;
                    return Ok(false);
                }
                _ => return Err(violation("a handshake out of order")),
            }
        }
        waker.watch(self.channel.socket(), PollFlags::IN)?;
        Ok(false)
    }
}

impl Half {
    fn new(ends: Ends, queues: usize) -> Result<Self> {
        if ends.peers.len() > MAX_PORTS
            || !ends.peers.iter().all(PortAddress::is_sane)
            || !(1..=MAX_QUEUES).contains(&queues)
        {
            return Err(violation("ports that cannot exist"));
        }
        let own = addresses(&ends.ports);
        let pairings = pair(ends.own_first([&own, &ends.peers])).into_iter();
        let copies = |each: Pairing| repeat_n(each, if each.is_spare { 1 } else { queues });
        let pairings = Vec::from_iter(pairings.flat_map(copies));
        if pairings.is_empty() {
            let [own, peers] = [&own, &ends.peers].map(|ports| {
                let place = |port: &PortAddress| format!("{} is on {}", port.name, port.fabric);
                Vec::from_iter(ports.iter().map(place)).join(", ")
            });
            return Err(Error::failed(format!(
                "the ends share no fabric: at one {own}, and at the other {peers}"
            )));
        }
        let is_routed = |pairing| {
            let (port, peer) = ends.ports_of(pairing);
            port.address.subnet() != peer.subnet()
        };
        let has_sure_path = !pairings.iter().copied().all(is_routed);
        let paths = pairings.iter().enumerate().map(|(index, &pairing)| {
            let (port, peer) = ends.ports_of(pairing);
            let mut path = Path::new(PathId::new(index, 0), port, peer, pairing, pairings.len())?;
            // There may be no router, and finding that out must hold nothing up. A revival does it.
            if has_sure_path && is_routed(pairing) {
                path.end();
                path.is_proved = false;
            }
            Ok(path)
        });
        Ok(Self {
            paths: paths.collect::<Result<_>>()?,
            routing: None,
            ends,
        })
    }

    fn path_addresses(&self) -> Vec<PathAddress> {
        self.paths.iter().map(Path::address).collect()
    }

    /// Starts to connect the paths.
    fn connect(
        &mut self,
        context: &Context,
        addresses: &[PathAddress],
        waker: Option<Waker>,
    ) -> Result<()> {
        if addresses.len() != self.paths.len() {
            return Err(violation("the wrong number of paths"));
        }
        let route = |(path, &to)| self.ends.route(path, to, &context.options);
        let routes = self.paths.iter().zip(addresses).map(route).collect();
        let paths = std::mem::take(&mut self.paths);
        let patience = context.network.patience;
        self.routing = Some(Routing::start(paths, routes, patience, waker)?);
        Ok(())
    }

    /// It must not be called again once it has returned true.
    fn is_connected(&mut self) -> Result<bool> {
        let Some(paths) = self.routing.as_mut().map_or(Ok(None), Routing::finish)? else {
            return Ok(false);
        };
        (self.paths, self.routing) = (paths, None);
        Ok(true)
    }

    fn open(self, context: &Arc<Context>, channel: Channel) -> (Vec<Port>, Flow) {
        let end = match self.ends.is_sender {
            true => End::Sending(Box::new(Sender::new(self.paths.len()))),
            false => End::Receiving(Receiver::default()),
        };
        let ports = self.ends.ports.clone();
        let revival = Revival::new(self.ends, self.paths.len());
        let flow = Flow::new(end, self.paths, revival, channel, context.clone());
        (ports, flow)
    }
}

fn addresses(ports: &[Port]) -> Vec<PortAddress> {
    ports.iter().map(|port| port.address.clone()).collect()
}

fn send(channel: &mut Channel, message: &Message) {
    channel.send(&postcard::to_stdvec(message).expect("it is plain data"));
}

fn receive(channel: &mut Channel) -> Result<Option<Message>> {
    let unreadable = |_| violation("a handshake that cannot be read");
    let read = |bytes: Vec<u8>| postcard::from_bytes(&bytes).map_err(unreadable);
    channel.receive()?.map(read).transpose()
}
