//! Makes connections. An NCCL listener serves only one, so for each dialer that proves the key the
//! accepting end starts a new one, and sends its handle over the dialer's socket.

use anyccl_plugin_api::abi::Greeting;
use anyccl_plugin_api::{Error, Result};
use anyccl_socket::Dial;
use bytemuck::cast;

use crate::comm::Comm;
use crate::control::{Control, Message};
use crate::library::Handle;
use crate::port::Port;
use crate::tables::Pointer;
use crate::transfer::Transfer;

/// Takes any number of connections.
pub struct Listener {
    port: Port,
    socket: anyccl_socket::Listener,
    handshakes: Vec<(Control, Option<(Greeting, Listening)>)>,
}

/// The connecting end, until it is established.
pub struct Connecting {
    port: Port,
    greeting: Greeting,
    dial: Dial,
    control: Option<Control>,
    /// Every call of the plugin's `connect` gets the same handle, in which it may keep state.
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
        Self {
            port,
            socket,
            handshakes: Vec::new(),
        }
    }

    /// A dialer that fails is told why, and dropped.
    pub(crate) fn accept(&mut self) -> Result<Option<((Control, Transfer), Greeting)>> {
        while let Some(session) = self.socket.accept()? {
            self.handshakes.push((Control::new(session), None));
        }
        for index in (0..self.handshakes.len()).rev() {
            let (control, stage) = &mut self.handshakes[index];
            match answer(self.port, control, stage) {
                Ok(None) => {}
                Ok(Some((transfer, greeting))) => {
                    control.send(&Message::Accepted);
                    let (control, _) = self.handshakes.remove(index);
                    return Ok(Some(((control, transfer), greeting)));
                }
                Err(error) => {
                    (self.handshakes.remove(index).0).send(&Message::Refusal(error.message))
                }
            }
        }
        Ok(None)
    }
}

fn answer(
    port: Port,
    control: &mut Control,
    stage: &mut Option<(Greeting, Listening)>,
) -> Result<Option<(Transfer, Greeting)>> {
    let Port { library, nic } = port;
    match (control.receive()?, &stage) {
        (None, _) => {}
        (Some(Message::Greeting(greeting)), None) => {
            let mut handle = Box::new(Handle([0; _]));
            let _lock = nic.lock.lock();
            // SAFETY: the lock is held.
            let raw = unsafe { library.listen(nic.index, &mut handle) }?;
            let bytes = cast(greeting);
            *stage = Some((Greeting { bytes }, Listening(raw, port)));
            control.send(&Message::Handle(cast(handle.0)));
        }
        _ => return Err(control.violation()),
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

impl Connecting {
    pub fn new(port: Port, dial: Dial, greeting: Greeting) -> Self {
        Self {
            port,
            greeting,
            dial,
            control: None,
            handle: None,
            transfer: None,
            is_accepted: false,
        }
    }

    /// It must not be called again after it has returned a connection or an error.
    pub fn advance(&mut self) -> Result<Option<(Control, Transfer)>> {
        let outcome = self.try_advance();
        let was_reset = self.control.as_ref().is_some_and(|c| c.0.was_reset());
        match outcome {
            // The other end drops its half too.
            Err(error) if was_reset && !self.is_accepted => {
                (self.control, self.transfer, self.handle) = (None, None, None);
                self.dial.retry(error).map(|()| None)
            }
            outcome => outcome,
        }
    }

    fn try_advance(&mut self) -> Result<Option<(Control, Transfer)>> {
        if self.control.is_none()
            && let Some(session) = self.dial.advance()?
        {
            let control = self.control.insert(Control::new(session));
            control.send(&Message::Greeting(cast(self.greeting.bytes)));
        }
        let Some(control) = &mut self.control else {
            return Ok(None);
        };
        while !self.is_accepted
            && let Some(message) = control.receive()?
        {
            match (message, &self.handle) {
                (Message::Handle(handle), None) => {
                    self.handle = Some(Box::new(Handle(cast(handle))))
                }
                (Message::Accepted, Some(_)) => self.is_accepted = true,
                (Message::Refusal(reason), _) => {
                    let message = format!("{} cannot accept: {reason}", control.0.peer());
                    return Err(Error::failed(message));
                }
                _ => return Err(control.violation()),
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
            } else if self.is_accepted && control.has_closed() {
                let message = format!("{} closed the connection", control.0.peer());
                return Err(Error::peer_lost(message));
            }
        }
        let transfer = self.transfer.take_if(|_| self.is_accepted);
        Ok(transfer.and_then(|transfer| Some((self.control.take()?, transfer))))
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        let _lock = self.1.nic.lock.lock();
        // SAFETY: the lock is held, and it is never used again. The plugin has logged any failure.
        let _ = unsafe { self.1.library.unlisten(self.0) };
    }
}
