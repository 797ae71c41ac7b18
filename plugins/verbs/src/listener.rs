//! Accepts connections. The reactor does their handshakes, so that a sender does not wait for its
//! receiver's next call.

use std::collections::VecDeque;
use std::sync::Arc;

use anyccl_plugin_api::Result;
use anyccl_plugin_api::abi::Greeting;
use anyccl_socket::{Instant, Spawned, Task, Waker};
use rustix::event::PollFlags;

use crate::bundle::Bundle;
use crate::connection::{Connection, Stage};
use crate::context::Context;
use crate::handshake::Accepting;

/// Accepts connections for one bundle.
pub struct Listener(Spawned<AcceptQueue>);

struct AcceptQueue {
    context: Arc<Context>,
    bundle: Bundle,
    socket: anyccl_socket::Listener,
    handshakes: Vec<Accepting>,
    arrived: VecDeque<Result<(Connection, Greeting)>>,
}

impl Listener {
    pub(crate) fn new(
        context: &Arc<Context>,
        bundle: Bundle,
        socket: anyccl_socket::Listener,
    ) -> Self {
        Self(context.spawner.spawn(AcceptQueue {
            context: context.clone(),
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
            self.handshakes.push(Accepting::new(session));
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
            match handshake.advance(&self.context, &self.bundle, waker) {
                Ok(false) => self.handshakes.push(handshake),
                Ok(true) => {
                    let (ports, flow, greeting) = handshake.open(&self.context);
                    let opened = Connection::new(self.context.clone(), ports, Stage::Open(flow));
                    self.arrived.push_back(Ok((opened, greeting)));
                }
                Err(error) => {
                    (self.context.host).info(format_args!("dropped a connection: {error}"))
                }
            }
        }
        Some(self.context.next_tick())
    }
}
