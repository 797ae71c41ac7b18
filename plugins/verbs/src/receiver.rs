//! The receiving end: offers buffers, and counts the stripes that land in them.

use std::collections::VecDeque;

use anyccl_plugin_api::Result;
use anyccl_plugin_api::abi::Completion;

use crate::path::Path;
use crate::region::Keys;
use crate::wire::{Control, DEPTH, Header, Offer, too_long, violation};

#[derive(Default)]
pub(crate) struct Receiver {
    /// Posted and not yet reported. The first has the number `first`.
    buffers: VecDeque<Buffer>,
    first: u64,
    /// The number of the next buffer to offer.
    offered: u64,
    /// A bit for each port that has written into device memory since the last flush began.
    pub unflushed: u8,
}

struct Buffer {
    offer: Offer,
    is_on_device: bool,
    /// Known from the first stripe on.
    message: Option<Completion>,
    arrived_bytes: u64,
}

impl Receiver {
    pub fn post(&mut self, address: u64, capacity: u64, keys: Keys) -> bool {
        let has_room = self.buffers.len() < DEPTH;
        let offer = Offer {
            number: self.first + self.buffers.len() as u64,
            address,
            capacity,
            keys: keys.remote_keys,
        };
        self.buffers.extend(has_room.then_some(Buffer {
            offer,
            is_on_device: keys.is_on_device,
            message: None,
            arrived_bytes: 0,
        }));
        has_room
    }

    pub fn take_stripe(&mut self, header: Header, port: usize) -> Result<()> {
        let place = header.number.wrapping_sub(self.first) as usize;
        let buffer = self.buffers.get_mut(place);
        let buffer = buffer.ok_or_else(|| violation("a stripe for no posted buffer"))?;
        let tag = header.tag;
        let bytes = header.message_bytes;
        let message = Completion { tag, bytes };
        if *buffer.message.get_or_insert(message) != message
            || header.stripe_bytes > bytes - buffer.arrived_bytes
        {
            return Err(violation("stripes that do not add up to a message"));
        }
        buffer.arrived_bytes += header.stripe_bytes;
        self.unflushed |= u8::from(buffer.is_on_device) << port;
        Ok(())
    }

    /// Has all pending buffers offered again, since a path that died may have lost their offers.
    pub fn offer_again(&mut self) {
        self.offered = self.first;
    }

    pub fn advance(&mut self, paths: &mut [Path]) {
        self.offered = self.offered.max(self.first);
        while let Some(buffer) = self.buffers.get((self.offered - self.first) as usize)
            && let Some(path) = paths.iter_mut().find(|path| path.is_usable())
        {
            path.send_control(Control::Offer(buffer.offer));
            self.offered += 1;
        }
    }

    /// Completes the oldest buffer if it is full. An error stays.
    pub fn complete(&mut self) -> Result<Option<Completion>> {
        let Some(buffer) = self.buffers.front() else {
            return Ok(None);
        };
        match buffer.message {
            Some(message) if message.bytes > buffer.offer.capacity => {
                Err(too_long(message.bytes, buffer.offer.capacity))
            }
            Some(message) if message.bytes == buffer.arrived_bytes => {
                self.buffers.pop_front();
                self.first += 1;
                Ok(Some(message))
            }
            _ => Ok(None),
        }
    }
}
