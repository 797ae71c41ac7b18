//! Takes connections. The service thread does their handshakes, so that a sender does not wait for
//! its receiver's next call.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use anyccl_plugin_api::Result;
use anyccl_plugin_api::abi::Greeting;
use anyccl_process::Process;
use parking_lot::Mutex;

use crate::connection::Connection;
use crate::handshake::Answer;
use crate::ports::Bundle;
use crate::service::Chore;
use crate::site::Site;

/// Takes connections for one port.
pub struct Listener {
    accept_queue: Arc<AcceptQueue>,
    owner: Process,
}

struct AcceptQueue {
    site: Arc<Site>,
    bundle: Bundle,
    /// Gone once the listener is.
    callers: Mutex<Option<(anyccl_socket::Listener, Vec<Answer>)>>,
    arrived: Mutex<VecDeque<Result<(Connection, Greeting)>>>,
}

impl Listener {
    pub(crate) fn new(site: Arc<Site>, bundle: Bundle, socket: anyccl_socket::Listener) -> Self {
        let accept_queue = Arc::new(AcceptQueue {
            site,
            bundle,
            callers: Mutex::new(Some((socket, Vec::new()))),
            arrived: Mutex::default(),
        });
        accept_queue.site.service.add(accept_queue.clone());
        let owner = Process::current();
        Self {
            accept_queue,
            owner,
        }
    }

    pub(crate) fn accept(&mut self) -> Result<Option<(Connection, Greeting)>> {
        self.accept_queue.arrived.lock().pop_front().transpose()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if !self.owner.is_current() {
            return std::mem::forget(self.accept_queue.clone());
        }
        *self.accept_queue.callers.lock() = None;
        self.accept_queue.arrived.lock().clear();
        self.accept_queue.site.service.ring();
    }
}

impl Chore for AcceptQueue {
    fn attend(&self, _: bool) -> Option<Vec<RawFd>> {
        let mut callers = self.callers.lock();
        let (socket, answers) = callers.as_mut()?;
        let mut descriptors = Vec::new();
        loop {
            match socket.accept() {
                Ok(Some(session)) => answers.push(Answer::new(session)),
                Ok(None) => break descriptors.extend(socket.descriptors().map(|d| d.as_raw_fd())),
                // The listener would stay readable, so it waits for the next tick.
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
