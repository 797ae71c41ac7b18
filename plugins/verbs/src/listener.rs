//! Takes connections. The service thread does their handshakes, so that a sender does not wait for
//! its receiver's next call.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use anyccl_plugin_api::Result;
use anyccl_plugin_api::abi::Greeting;
use anyccl_socket::Door;
use parking_lot::Mutex;

use crate::connection::Connection;
use crate::handshake::Answer;
use crate::owner::Owner;
use crate::ports::Bundle;
use crate::service::Chore;
use crate::site::Site;

/// Takes connections for one port.
pub struct Listener {
    lobby: Arc<Lobby>,
    owner: Owner,
}

struct Lobby {
    site: Arc<Site>,
    bundle: Bundle,
    /// Gone once the listener is.
    callers: Mutex<Option<(Door, Vec<Answer>)>>,
    arrived: Mutex<VecDeque<Result<(Connection, Greeting)>>>,
}

impl Listener {
    pub(crate) fn new(site: Arc<Site>, bundle: Bundle, door: Door) -> Self {
        let lobby = Arc::new(Lobby {
            site,
            bundle,
            callers: Mutex::new(Some((door, Vec::new()))),
            arrived: Mutex::default(),
        });
        lobby.site.service.add(lobby.clone());
        let owner = Owner::this_process();
        Self { lobby, owner }
    }

    pub(crate) fn accept(&mut self) -> Result<Option<(Connection, Greeting)>> {
        self.lobby.arrived.lock().pop_front().transpose()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if !self.owner.is_this_process() {
            return std::mem::forget(self.lobby.clone());
        }
        *self.lobby.callers.lock() = None;
        self.lobby.arrived.lock().clear();
        self.lobby.site.service.ring();
    }
}

impl Chore for Lobby {
    fn attend(&self, _: bool) -> Option<Vec<RawFd>> {
        let mut callers = self.callers.lock();
        let (door, answers) = callers.as_mut()?;
        let mut descriptors = Vec::new();
        loop {
            match door.accept() {
                Ok(Some(session)) => answers.push(Answer::new(session)),
                Ok(None) => break descriptors.extend(door.descriptors().map(|d| d.as_raw_fd())),
                // The door would stay readable, so it waits for the next tick.
                Err(error) => {
                    let mut arrived = self.arrived.lock();
                    arrived.retain(Result::is_ok);
                    break arrived.push_back(Err(error));
                }
            }
        }
        for mut answer in std::mem::take(answers) {
            match answer.advance(&self.site, &self.bundle) {
                Ok(false) => {
                    descriptors.push(answer.descriptor());
                    answers.push(answer);
                }
                Ok(true) => {
                    let opened = answer.open(&self.site).map(|answered| {
                        let greeting = answered.greeting;
                        Ok((Connection::accepted(self.site.clone(), answered), greeting))
                    });
                    self.arrived.lock().extend(opened);
                }
                Err(error) => (self.site.host).info(format_args!("dropped a caller: {error}")),
            }
        }
        Some(descriptors)
    }
}
