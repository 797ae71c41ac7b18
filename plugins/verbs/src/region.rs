//! Memory that is registered for one connection.

use std::ops::Range;
use std::sync::Arc;

use anyccl_plugin_api::{Error, Result};

use crate::adapter::{Access, Memory, Registration};
use crate::memlock;
use crate::rail::Rail;
use crate::wire::MOST_RAILS;

/// A spare rail of a connection that cannot serve device memory, and why.
pub(crate) type Refusal = (usize, Error);

/// Memory that is registered with every rail of one connection.
pub struct Region {
    connection: u64,
    range: Range<u64>,
    reach: Reach,
    _registrations: Vec<Arc<dyn Registration>>,
}

/// How a connection's rails reach a region.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Reach {
    pub local_keys: [u32; MOST_RAILS],
    pub remote_keys: [u32; MOST_RAILS],
    pub is_on_device: bool,
}

impl Region {
    /// A spare rail may refuse device memory. It is then added to `refusals`, and has no keys.
    ///
    /// # Safety
    ///
    /// The memory must stay valid as long as the region lives.
    pub(crate) unsafe fn new(
        connection: u64,
        rails: &[Rail],
        memory: Memory,
        access: Access,
        is_on_device: bool,
        refusals: &mut Vec<Refusal>,
    ) -> Result<Self> {
        let Memory { address, bytes, .. } = memory;
        let end = address.checked_add(bytes);
        let end = end.ok_or_else(|| Error::invalid("the memory ends past the last address"))?;
        let mut reach = Reach {
            is_on_device,
            ..Reach::default()
        };
        let mut registrations = Vec::new();
        for (index, rail) in rails.iter().enumerate().filter(|_| bytes > 0) {
            // SAFETY: the memory outlives the region, which holds the registration.
            let registration = unsafe {
                match is_on_device {
                    true => rail.nic.adapter.register(memory, access).map(Arc::from),
                    false => rail.nic.share(memory, access),
                }
            };
            let registration = registration.map_err(|error| {
                let what = match (is_on_device, memory.dma_buf) {
                    (true, Some(_)) => "a dma-buf",
                    (true, None) => "device memory, which takes a peer-memory driver",
                    (false, _) => "memory",
                };
                let advice = memlock::advice(&error, bytes * (rails.len() - index) as u64);
                let name = &rail.address.name;
                Error::failed(format!(
                    "{name} cannot register {bytes} bytes of {what}: {error}{advice}"
                ))
            });
            let registration: Arc<dyn Registration> = match registration {
                Err(error) if is_on_device && rail.address.is_spare => {
                    refusals.push((index, error));
                    continue;
                }
                registration => registration?,
            };
            reach.local_keys[index] = registration.local_key();
            reach.remote_keys[index] = registration.remote_key();
            registrations.push(registration);
        }
        Ok(Self {
            connection,
            range: address..end,
            reach,
            _registrations: registrations,
        })
    }

    /// Checks that a buffer may be posted to a connection.
    pub(crate) fn reach(
        this: Option<&Self>,
        connection: u64,
        at: u64,
        bytes: u64,
    ) -> Result<Reach> {
        let buffer = at..at.saturating_add(bytes);
        match this {
            _ if bytes == 0 => Ok(Reach::default()),
            Some(this) if this.connection == connection && contains(&this.range, &buffer) => {
                Ok(this.reach)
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
