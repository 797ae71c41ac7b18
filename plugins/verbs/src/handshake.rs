//! How two ends make their queue pairs, over an authenticated socket.
//!
//! | From | Message | Holds |
//! |---|---|---|
//! | Sender | `Hello` | The core's greeting, and its rails |
//! | Receiver | `Welcome` | Its rails, and its end of each path; or `Refusal` |
//! | Sender | `Ready` | Its end of each path |
//!
//! Data waits for the receiver's first offer, so nothing reaches a queue that is not ready.

use std::sync::Arc;

use anyccl_plugin_api::abi::{GREETING_BYTES, Greeting};
use anyccl_plugin_api::{Error, Result};
use anyccl_socket::{Channel, Dial, Session, Spawned, Waker, random};
use rustix::event::PollFlags;
use serde::{Deserialize, Serialize};

use crate::flow::{End, Flow};
use crate::pairing::pair;
use crate::path::{Path, PathAddress};
use crate::ports::Bundle;
use crate::rail::{Rail, RailAddress};
use crate::receiver::Receiver;
use crate::region::Refusal;
use crate::routing::Routing;
use crate::sender::Sender;
use crate::site::Site;
use crate::wire::{MOST_RAILS, violation};

/// Names the protocol and its version.
pub(crate) const PROTOCOL_ID: [u8; 8] = *b"anyrdma2";
const LONGEST_MESSAGE: usize = 16 << 10;

#[derive(Deserialize, Serialize)]
enum Message {
    Hello {
        greeting: Vec<u8>,
        rails: Vec<RailAddress>,
        /// Random, so that a late packet of an earlier queue with the same number is dropped.
        first_packet: u32,
    },
    Welcome(Vec<RailAddress>, Vec<PathAddress>),
    Refusal(String),
    Ready(Vec<PathAddress>),
}

/// The sender's side.
pub(crate) struct Call {
    dial: Dial,
    channel: Option<Channel>,
    ends: Option<Ends>,
    /// From registrations that came before the paths.
    pub refusals: Vec<Refusal>,
    greeting: Greeting,
    first_packet: u32,
}

/// The receiver's side.
pub(crate) struct Answer {
    channel: Channel,
    welcomed: Option<(Ends, Greeting)>,
}

/// The rails of both ends, and this end of the paths between them.
pub(crate) struct Ends {
    rails: Vec<Rail>,
    peers: Vec<RailAddress>,
    is_sender: bool,
    first_packet: u32,
    /// Empty while `routing` has them.
    paths: Vec<Path>,
    routing: Option<Routing>,
}

/// A receiver's open connection.
pub(crate) struct Answered {
    pub rails: Vec<Rail>,
    pub flow: Spawned<Flow>,
    pub greeting: Greeting,
}

impl Call {
    pub fn new(dial: Dial, greeting: Greeting) -> Result<Self> {
        Ok(Self {
            dial,
            channel: None,
            ends: None,
            refusals: Vec::new(),
            greeting,
            first_packet: u32::from_ne_bytes(random()?),
        })
    }

    /// It must not be called after a flow or an error.
    pub fn advance(&mut self, site: &Arc<Site>, rails: &[Rail]) -> Result<Option<Spawned<Flow>>> {
        let mut channel = match self.channel.take() {
            Some(channel) => channel,
            None => {
                let Some(session) = self.dial.advance()? else {
                    return Ok(None);
                };
                let mut channel = Channel::new(session, LONGEST_MESSAGE);
                let hello = Message::Hello {
                    greeting: self.greeting.bytes.into(),
                    rails: addresses(rails),
                    first_packet: self.first_packet,
                };
                say(&mut channel, &hello);
                channel
            }
        };
        match hear(&mut channel) {
            Ok(None) => {}
            Ok(Some(message)) => self.ends = Some(self.welcome(message, &channel, site, rails)?),
            // The receiver drops its half too.
            Err(error) if channel.was_reset() => {
                self.ends = None;
                return self.dial.retry(error).map(|()| None);
            }
            Err(error) => return Err(error),
        }
        let is_connected = self.ends.as_mut().map_or(Ok(false), Ends::is_connected)?;
        let Some(ends) = self.ends.take_if(|_| is_connected) else {
            self.channel = Some(channel);
            return Ok(None);
        };
        say(&mut channel, &Message::Ready(ends.path_addresses()));
        let mut flow = ends.open(site, channel).1;
        flow.leave_out(&self.refusals)?;
        Ok(Some(site.spawner.spawn(flow)))
    }

    fn welcome(
        &self,
        message: Message,
        channel: &Channel,
        site: &Site,
        rails: &[Rail],
    ) -> Result<Ends> {
        match message {
            Message::Welcome(peers, paths) if self.ends.is_none() => {
                let mut ends = Ends::new(rails.into(), peers, true, self.first_packet)?;
                ends.connect(site, &paths, None)?;
                Ok(ends)
            }
            Message::Refusal(reason) => {
                let peer = channel.peer().ip();
                Err(Error::failed(format!("{peer} refuses: {reason}")))
            }
            _ => Err(violation("a handshake out of order")),
        }
    }
}

impl Answer {
    pub fn new(session: Session) -> Self {
        Self {
            channel: Channel::new(session, LONGEST_MESSAGE),
            welcomed: None,
        }
    }

    /// Says whether the handshake is over. The caller hears of an error, and reports it.
    pub fn advance(&mut self, site: &Site, bundle: &Bundle, waker: &Waker) -> Result<bool> {
        let advanced = self.try_advance(site, bundle, waker);
        if let Err(error) = &advanced {
            say(&mut self.channel, &Message::Refusal(error.to_string()));
        }
        advanced
    }

    /// Opens the connection, once the handshake is over.
    pub fn open(self, site: &Arc<Site>) -> Option<Answered> {
        let (ends, greeting) = self.welcomed?;
        let (rails, flow) = ends.open(site, self.channel);
        Some(Answered {
            rails,
            flow: site.spawner.spawn(flow),
            greeting,
        })
    }

    fn try_advance(&mut self, site: &Site, bundle: &Bundle, waker: &Waker) -> Result<bool> {
        // What follows `Ready` on the channel is for the open connection.
        if let Some((ends, _)) = &mut self.welcomed
            && ends.routing.is_some()
        {
            return ends.is_connected();
        }
        while let Some(message) = hear(&mut self.channel)? {
            match (message, &mut self.welcomed) {
                (
                    Message::Hello {
                        greeting,
                        rails,
                        first_packet,
                    },
                    None,
                ) => {
                    let bytes = <[u8; GREETING_BYTES]>::try_from(greeting);
                    let bytes = bytes.map_err(|_| violation("a greeting of the wrong length"))?;
                    let mut own = site.rails_of(bundle)?;
                    site.add_neighbours(&mut own, bundle, &rails);
                    let ends = Ends::new(own, rails, false, first_packet)?;
                    let welcome = Message::Welcome(addresses(&ends.rails), ends.path_addresses());
                    say(&mut self.channel, &welcome);
                    self.welcomed = Some((ends, Greeting { bytes }));
                }
                (Message::Ready(paths), Some((ends, _))) => {
                    return ends
                        .connect(site, &paths, Some(waker.clone()))
                        .map(|()| false);
                }
                _ => return Err(violation("a handshake out of order")),
            }
        }
        waker.watch(self.channel.socket(), PollFlags::IN)?;
        Ok(false)
    }
}

impl Ends {
    fn new(
        rails: Vec<Rail>,
        peers: Vec<RailAddress>,
        is_sender: bool,
        first_packet: u32,
    ) -> Result<Self> {
        if peers.len() > MOST_RAILS || !peers.iter().all(RailAddress::is_sane) {
            return Err(violation("rails that cannot exist"));
        }
        let own = addresses(&rails);
        let pairings = pair(if is_sender {
            [&own, &peers]
        } else {
            [&peers, &own]
        });
        if pairings.is_empty() {
            let [own, peers] = [&own, &peers].map(|rails| {
                let each = rails
                    .iter()
                    .map(|r| format!("{} is on {}", r.name, r.fabric));
                each.collect::<Vec<_>>().join(", ")
            });
            return Err(Error::failed(format!(
                "the ends share no fabric: at one {own}, and at the other {peers}"
            )));
        }
        let [near, far] = sides(is_sender);
        let paths = pairings.iter().map(|&pairing| {
            let (rail, peer) = (&rails[pairing.rails[near]], &peers[pairing.rails[far]]);
            Path::new(rail, peer, pairing, pairings.len())
        });
        Ok(Self {
            paths: paths.collect::<Result<_>>()?,
            routing: None,
            rails,
            peers,
            is_sender,
            first_packet,
        })
    }

    fn path_addresses(&self) -> Vec<PathAddress> {
        self.paths.iter().map(Path::address).collect()
    }

    /// Starts to connect the paths.
    fn connect(
        &mut self,
        site: &Site,
        addresses: &[PathAddress],
        waker: Option<Waker>,
    ) -> Result<()> {
        if addresses.len() != self.paths.len() {
            return Err(violation("the wrong number of paths"));
        }
        let [near, far] = sides(self.is_sender);
        let ways = self.paths.iter().zip(addresses).map(|(path, &address)| {
            let rails = path.pairing.rails;
            let (own, peer) = (&self.rails[rails[near]].address, &self.peers[rails[far]]);
            let route = own.route(peer, address.queue, self.first_packet, &site.options);
            (route, address)
        });
        let ways = ways.collect();
        let paths = std::mem::take(&mut self.paths);
        self.routing = Some(Routing::start(paths, ways, site.network.patience, waker)?);
        Ok(())
    }

    /// It must not be called again once it has said yes.
    fn is_connected(&mut self) -> Result<bool> {
        let Some(paths) = self.routing.as_mut().map_or(Ok(None), Routing::finish)? else {
            return Ok(false);
        };
        (self.paths, self.routing) = (paths, None);
        Ok(true)
    }

    fn open(self, site: &Arc<Site>, channel: Channel) -> (Vec<Rail>, Flow) {
        let end = match self.is_sender {
            true => End::Sending(Box::new(Sender::new(self.paths.len()))),
            false => End::Receiving(Receiver::default()),
        };
        let flow = Flow::new(end, self.paths, channel, site.clone());
        (self.rails, flow)
    }
}

/// The places of this end and the other in a pairing.
fn sides(is_sender: bool) -> [usize; 2] {
    if is_sender { [0, 1] } else { [1, 0] }
}

fn addresses(rails: &[Rail]) -> Vec<RailAddress> {
    rails.iter().map(|rail| rail.address.clone()).collect()
}

fn say(channel: &mut Channel, message: &Message) {
    channel.send(&postcard::to_stdvec(message).expect("it is plain data"));
}

fn hear(channel: &mut Channel) -> Result<Option<Message>> {
    let unreadable = |_| violation("a handshake that cannot be read");
    let read = |bytes: Vec<u8>| postcard::from_bytes(&bytes).map_err(unreadable);
    channel.receive()?.map(read).transpose()
}
