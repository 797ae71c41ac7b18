//! Makes connections. An NCCL listener serves only one, so for each caller that proves the key the
//! accepting end starts a new one, and sends its handle over the caller's socket.

use anyccl_plugin_api::abi::Greeting;
use anyccl_plugin_api::{Error, Result};
use anyccl_socket::Dial;
use bytemuck::cast;

use crate::comm::Comm;
use crate::library::Handle;
use crate::note::{Line, Note};
use crate::port::Port;
use crate::tables::Pointer;
use crate::transfer::Transfer;

/// Takes any number of connections.
pub struct Listener {
    port: Port,
    socket: anyccl_socket::Listener,
    callers: Vec<(Line, Option<(Greeting, Listening)>)>,
}

/// The connecting end, until it is established.
pub struct Call {
    port: Port,
    greeting: Greeting,
    dial: Dial,
    line: Option<Line>,
    /// Every try gets the same one.
    handle: Option<Box<Handle>>,
    transfer: Option<Transfer>,
    is_accepted: bool,
}

/// One of the plugin's listeners.
struct Listening(Pointer, Port);

// SAFETY: the pointer is only used under the NIC's lock.
unsafe impl Send for Listening {}

impl Listener {
    pub(crate) fn new(port: Port, socket: anyccl_socket::Listener) -> Self {
        let callers = Vec::new();
        Self {
            port,
            socket,
            callers,
        }
    }

    /// A caller that fails is told why, and dropped.
    pub(crate) fn accept(&mut self) -> Result<Option<(Line, Transfer, Greeting)>> {
        while let Some(session) = self.socket.accept()? {
            self.callers.push((Line::new(session), None));
        }
        for index in (0..self.callers.len()).rev() {
            let (line, stage) = &mut self.callers[index];
            match answer(self.port, line, stage) {
                Ok(None) => {}
                Ok(Some((transfer, greeting))) => {
                    line.send(&Note::Accepted);
                    return Ok(Some((self.callers.remove(index).0, transfer, greeting)));
                }
                Err(error) => (self.callers.remove(index).0).send(&Note::Refusal(error.message)),
            }
        }
        Ok(None)
    }
}

fn answer(
    port: Port,
    line: &mut Line,
    stage: &mut Option<(Greeting, Listening)>,
) -> Result<Option<(Transfer, Greeting)>> {
    let Port { library, nic } = port;
    match (line.receive()?, &stage) {
        (None, _) => {}
        (Some(Note::Greeting(greeting)), None) => {
            let (mut handle, _lock) = (Box::new(Handle([0; _])), nic.lock.lock());
            // SAFETY: the lock is held.
            let raw = unsafe { library.listen(nic.index, &mut handle) }?;
            *stage = Some((
                Greeting {
                    bytes: cast(greeting),
                },
                Listening(raw, port),
            ));
            line.send(&Note::Handle(cast(handle.0)));
        }
        _ => return Err(line.confused()),
    }
    let Some((greeting, listening)) = stage else {
        return Ok(None);
    };
    let lock = nic.lock.lock();
    // SAFETY: the lock is held, and the listener is dropped once it has given a connection.
    let raw = unsafe { library.accept(listening.0) }?;
    drop(lock);
    if raw.is_null() {
        return Ok(None);
    }
    // SAFETY: it has just been accepted.
    let transfer = Transfer::new(unsafe { Comm::new(raw, port, false) })?;
    Ok(Some((transfer, *greeting)))
}

impl Call {
    pub fn new(port: Port, dial: Dial, greeting: Greeting) -> Self {
        Self {
            port,
            greeting,
            dial,
            line: None,
            handle: None,
            transfer: None,
            is_accepted: false,
        }
    }

    /// It must not be called again after it has given anything.
    pub fn advance(&mut self) -> Result<Option<(Line, Transfer)>> {
        match self.try_advance() {
            // The other end drops its half too.
            Err(error)
                if !self.is_accepted
                    && self.line.as_ref().is_some_and(|line| line.0.was_reset()) =>
            {
                (self.line, self.transfer, self.handle) = (None, None, None);
                self.dial.retry(error).map(|()| None)
            }
            outcome => outcome,
        }
    }

    fn try_advance(&mut self) -> Result<Option<(Line, Transfer)>> {
        if self.line.is_none()
            && let Some(session) = self.dial.advance()?
        {
            let line = self.line.insert(Line::new(session));
            line.send(&Note::Greeting(cast(self.greeting.bytes)));
        }
        let Some(line) = &mut self.line else {
            return Ok(None);
        };
        while !self.is_accepted
            && let Some(note) = line.receive()?
        {
            match (note, &self.handle) {
                (Note::Handle(handle), None) => self.handle = Some(Box::new(Handle(cast(handle)))),
                (Note::Accepted, Some(_)) => self.is_accepted = true,
                (Note::Refusal(reason), _) => {
                    let message = format!("{} cannot accept: {reason}", line.0.peer());
                    return Err(Error::failed(message));
                }
                _ => return Err(line.confused()),
            }
        }
        if let (Some(handle), None) = (&mut self.handle, &self.transfer) {
            let Port { library, nic } = self.port;
            let lock = nic.lock.lock();
            // SAFETY: the lock is held.
            let raw = unsafe { library.connect(nic.index, handle) }?;
            drop(lock);
            if !raw.is_null() {
                // SAFETY: it has just been connected.
                self.transfer = Some(Transfer::new(unsafe { Comm::new(raw, self.port, true) })?);
            } else if self.is_accepted && line.has_closed() {
                let message = format!("{} closed the connection", line.0.peer());
                return Err(Error::peer_lost(message));
            }
        }
        let is_done = self.is_accepted && self.transfer.is_some();
        Ok(is_done
            .then(|| self.line.take().zip(self.transfer.take()))
            .flatten())
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        let _lock = self.1.nic.lock.lock();
        // SAFETY: the lock is held, and it is never used again. The plugin has logged any failure.
        let _ = unsafe { self.1.library.unlisten(self.0) };
    }
}
