//! Memory that is registered for one connection.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use anyccl_plugin_api::{Error, Result};

use crate::adapter::{Access, Memory, Registration};
use crate::memlock;
use crate::port::Port;
use crate::wire::MAX_PORTS;

const TOO_FAR: &str = "it is beyond NCCL_NET_GDR_LEVEL";

/// A spare port of a connection that cannot serve device memory, and why.
pub(crate) type Refusal = (usize, Error);

/// Memory that is registered with every port of one connection.
pub struct Region {
    connection: u64,
    range: Range<u64>,
    keys: Keys,
    _registrations: Vec<Arc<dyn Registration>>,
}

/// How a connection's ports reach a region.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Keys {
    pub local_keys: [u32; MAX_PORTS],
    pub remote_keys: [u32; MAX_PORTS],
    pub is_on_device: bool,
}

impl Region {
    /// A spare port may refuse device memory. It is then added to `refusals`, and has no keys.
    ///
    /// # Safety
    ///
    /// The memory must stay valid as long as the region lives.
    pub(crate) unsafe fn new(
        connection: u64,
        ports: &[Port],
        memory: Memory,
        access: Access,
        is_on_device: bool,
        refusals: &mut Vec<Refusal>,
    ) -> Result<Self> {
        let Memory { address, bytes, .. } = memory;
        let end = address.checked_add(bytes);
        let end = end.ok_or_else(|| Error::invalid("the memory ends past the last address"))?;
        let mut keys = Keys {
            is_on_device,
            ..Keys::default()
        };
        let mut registrations = Vec::new();
        for (index, port) in ports.iter().enumerate().filter(|_| bytes > 0) {
            // SAFETY: the memory outlives the region, which holds the registration.
            let registration = unsafe {
                match is_on_device {
                    true if port.address.is_far => Err(io::Error::other(TOO_FAR)),
                    true => port.nic.adapter.register(memory, access).map(Arc::from),
                    false => port.nic.share(memory, access),
                }
            };
            let registration = registration.map_err(|error| {
                let what = match (is_on_device, memory.dma_buf) {
                    (true, Some(_)) => "a dma-buf",
                    (true, None) => "device memory, which takes a peer-memory driver",
                    (false, _) => "memory",
                };
                let advice = memlock::advice(&error, bytes * (ports.len() - index) as u64);
                let name = &port.address.name;
                Error::failed(format!(
                    "{name} cannot register {bytes} bytes of {what}: {error}{advice}"
                ))
            });
            let registration: Arc<dyn Registration> = match registration {
                Err(error) if is_on_device && port.address.is_spare => {
                    refusals.push((index, error));
                    continue;
                }
                registration => registration?,
            };
            keys.local_keys[index] = registration.local_key();
            keys.remote_keys[index] = registration.remote_key();
            registrations.push(registration);
        }
        Ok(Self {
            connection,
            range: address..end,
            keys,
            _registrations: registrations,
        })
    }

    /// Checks that a buffer may be posted to a connection.
    pub(crate) fn keys(this: Option<&Self>, connection: u64, at: u64, bytes: u64) -> Result<Keys> {
        let buffer = at..at.saturating_add(bytes);
        match this {
            _ if bytes == 0 => Ok(Keys::default()),
            Some(this) if this.connection == connection && contains(&this.range, &buffer) => {
                Ok(this.keys)
            }
            _ => Err(Error::invalid(
                "the buffer is not within a region that was registered for this connection",
            )),
        }
    }
}

fn contains(outer: &Range<u64>, inner: &Range<u64>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}
