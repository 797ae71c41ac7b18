//! Accepts connections. The reactor does their handshakes, so that a sender does not wait for its
//! receiver's next call.

use std::collections::VecDeque;
use std::sync::Arc;

use anyccl_plugin_api::Result;
use anyccl_plugin_api::abi::Greeting;
use anyccl_socket::{Instant, Spawned, Task, Waker};
use rustix::event::PollFlags;

use crate::connection::Connection;
use crate::handshake::Answer;
use crate::ports::Bundle;
use crate::site::Site;

/// Accepts connections for one port.
pub struct Listener(Spawned<AcceptQueue>);

struct AcceptQueue {
    site: Arc<Site>,
    bundle: Bundle,
    socket: anyccl_socket::Listener,
    handshakes: Vec<Answer>,
    arrived: VecDeque<Result<(Connection, Greeting)>>,
}

impl Listener {
    pub(crate) fn new(site: &Arc<Site>, bundle: Bundle, socket: anyccl_socket::Listener) -> Self {
        Self(site.spawner.spawn(AcceptQueue {
            site: site.clone(),
            bundle,
            socket,
            handshakes: Vec::new(),
            arrived: VecDeque::new(),
        }))
    }

    pub(crate) fn accept(&mut self) -> Result<Option<(Connection, Greeting)>> {
        self.0.task.lock().arrived.pop_front().transpose()
    }
}

impl AcceptQueue {
    fn accept_sockets(&mut self, waker: &Waker) -> Result<()> {
        while let Some(session) = self.socket.accept()? {
            self.handshakes.push(Answer::new(session));
        }
        (self.socket.descriptors()).try_for_each(|socket| waker.watch(socket, PollFlags::IN))
    }
}

impl Task for AcceptQueue {
    fn run(&mut self, waker: &Waker, _: bool) -> Option<Instant> {
        // After an error the socket would stay readable, so it waits for the next tick.
        if let Err(error) = self.accept_sockets(waker) {
            self.arrived.retain(Result::is_ok);
            self.arrived.push_back(Err(error));
        }
        for mut handshake in std::mem::take(&mut self.handshakes) {
            match handshake.advance(&self.site, &self.bundle, waker) {
                Ok(false) => self.handshakes.push(handshake),
                Ok(true) => self
                    .arrived
                    .extend(handshake.open(&self.site).map(|answered| {
                        let greeting = answered.greeting;
                        Ok((Connection::accepted(self.site.clone(), answered), greeting))
                    })),
                Err(error) => (self.site.host).info(format_args!("dropped a connection: {error}")),
            }
        }
        Some(self.site.next_tick())
    }
}
