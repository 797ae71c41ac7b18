//! Turns a link's chunks into a connection's messages, and back.
//!
//! A chunk is one message, unless the consumer's ring may lie in device memory. The consumer posts
//! its buffers before it knows a chunk's size, and no host thread could then move an inline payload
//! from the ring to its slot. So on such a link each chunk is a pair of messages with the same tag:
//! one for the ring and one for the slot, of which at most one has any bytes.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyccl_host::{Connection, Error, ErrorKind, Region, Result};
use anyccl_plugin_api::abi::{Completion, FLAG_RELEASED, INLINE_BYTES, LINK_SLOTS, Wakeup};
use anyccl_scheduler::{End, HEADER_BYTES, SLOTS, protocol};

use crate::buffers::Buffers;
use crate::compressor::{Coding, Compressor};

/// The connection of a pumped end, before it is used.
pub struct Wire {
    /// It is established.
    pub connection: Connection,
    /// Registers the ring, if that lies in device memory.
    pub device_region: Option<Region>,
    /// Runs between the device's use of such a ring and the NIC's. It outlives the connection.
    pub device_fence: Box<dyn Fn() + Send>,
    /// Whether each chunk is a pair of messages.
    pub paired: bool,
    /// It is not used where a ring may lie in device memory.
    pub compressor: Box<dyn Compressor>,
}

pub(crate) struct Flow {
    /// These are dropped in order: each uses those after it.
    pub connection: Connection,
    codings: [Option<Box<dyn Coding>>; LINK_SLOTS],
    pub buffers: Buffers,
    regions: Regions,
    pub end: Arc<End>,
    paired: bool,
    compressor: Option<Box<dyn Compressor>>,
    /// How many chunks the compressor has been offered.
    offered: u64,
    /// The length of the next chunk's frame, once that has taken the chunk's place in the ring.
    frame_bytes: Option<u64>,
    /// How many messages have been handed to the plugin, and how many it has completed.
    started: u64,
    completed: u64,
    /// How many chunks have been freed, or published.
    pub done: u64,
    /// The tags of the chunks that have arrived and are not yet published, by slot.
    tags: [u64; LINK_SLOTS],
    /// The position and length of the last chunk in device memory, until it is flushed.
    unflushed: Option<(u64, u64)>,
    /// Why no more will arrive, until all that has arrived is published.
    failure: Option<Error>,
}

struct Regions {
    /// `None` only while it is being replaced.
    host: Option<Region>,
    device: Option<Region>,
    fence: Box<dyn Fn() + Send>,
}

const INLINE: u64 = INLINE_BYTES as u64;

impl Flow {
    pub fn new(end: Arc<End>, mut wire: Wire) -> Result<Self> {
        let bytes = match wire.device_region {
            Some(_) => HEADER_BYTES,
            None => HEADER_BYTES + SLOTS * u64::from(end.on_device.slot_bytes),
        };
        let header = end.on_host(end.on_device.control);
        // SAFETY: this is the end's host memory, and the flow drops the end after the region.
        let host = unsafe { wire.connection.register(header, bytes) }?;
        let device = wire.device_region;
        let is_in_host_memory = device.is_none() && !wire.paired;
        Ok(Self {
            connection: wire.connection,
            codings: Default::default(),
            buffers: Buffers::default(),
            regions: Regions {
                host: Some(host),
                device,
                fence: wire.device_fence,
            },
            end,
            paired: wire.paired,
            compressor: is_in_host_memory.then_some(wire.compressor),
            offered: 0,
            frame_bytes: None,
            started: 0,
            completed: 0,
            done: 0,
            tags: [0; _],
            unflushed: None,
            failure: None,
        })
    }

    /// Frees the pages of a ring in host memory, which come back as zeros when they are next used.
    /// After an error the flow must be dropped.
    ///
    /// # Safety
    ///
    /// The ring must hold no chunk, and nothing may use it meanwhile.
    pub unsafe fn discard_ring(&mut self) -> Result<()> {
        if self.regions.device.is_some() {
            return Ok(());
        }
        let header = self.end.on_host(self.end.on_device.control);
        let bytes = SLOTS * u64::from(self.end.on_device.slot_bytes);
        // A plugin that has pinned the old pages must not go on using them.
        self.regions.host = None;
        anyccl_process::forbid_huge_pages(span(header, HEADER_BYTES + bytes));
        // SAFETY: the ring follows the header, in the end's memory, which outlives the region. The
        // caller has said that its contents are of no use.
        self.regions.host = Some(unsafe {
            anyccl_process::discard(span(header + HEADER_BYTES, bytes));
            self.connection.register(header, HEADER_BYTES + bytes)?
        });
        Ok(())
    }

    /// A number that grows whenever something moves.
    pub fn progress(&self) -> u64 {
        self.offered + self.started + self.completed + self.done
    }

    /// What to sleep on, if it waits for a message.
    pub fn wakeup(&mut self) -> Option<Wakeup> {
        let waits = self.completed < self.started && self.unflushed.is_none();
        waits.then(|| self.connection.wakeup())?
    }

    /// For a producer with nothing pending: why messages that have completed will never arrive.
    pub fn loss(&mut self) -> Option<Error> {
        if self.completed == 0 || self.completed < self.started {
            return None;
        }
        // A failure that has lost nothing can wait until the link is used again.
        self.connection.test(&mut [Completion::default()]).err()?;
        self.connection.is_drained().err()
    }

    pub fn send(&mut self, has_failed: impl Fn() -> bool) -> Result<()> {
        // The stream of a failed communicator is released, and publishes garbage.
        while self.offered < self.done + SLOTS
            && self.end.is_published(self.offered)
            && !has_failed()
        {
            (self.regions.fence)();
            self.offer();
        }
        let end = &*self.end;
        let control = end.control();
        while self.chunk(self.started) < self.offered && !has_failed() {
            let position = self.chunk(self.started);
            let tag = protocol::tag(control, position);
            let bytes = self.length(self.started, tag);
            let lent = protocol::zero_copy(control, position);
            let coding = &mut self.codings[(position % SLOTS) as usize];
            if let Some(pending) = coding {
                let Some(frame_bytes) = pending.poll() else {
                    break;
                };
                (self.frame_bytes, *coding) = (frame_bytes?.map(|bytes| bytes as u64), None);
            }
            let (address, region) = match lent.filter(|_| self.frame_bytes.is_none()) {
                Some(address) => (address, self.buffers.region(position, address, bytes)),
                None => {
                    let (address, region) = self.regions.locate(end, position, bytes <= INLINE);
                    (address, Some(region))
                }
            };
            let bytes = self.frame_bytes.unwrap_or(bytes);
            // SAFETY: the producer leaves a payload alone until its slot is freed, or `stop`.
            if !unsafe { self.connection.send(address, bytes, region, tag) }? {
                break;
            }
            self.started += 1;
            if self.chunk(self.started) > position {
                protocol::set_zero_copy(control, position, 0);
            }
            // The wire gets this frame before the next is made.
            if self.frame_bytes.take().is_some() {
                break;
            }
        }
        if self.completed < self.started {
            let mut completions = [Completion::default(); 2 * LINK_SLOTS];
            self.completed += self.connection.test(&mut completions)?.len() as u64;
            if self.chunk(self.completed) > self.done {
                self.done = self.chunk(self.completed);
                self.buffers.release(self.done);
                protocol::free(control, self.done - 1);
            }
        }
        Ok(())
    }

    /// Shows the next published chunk to the compressor.
    fn offer(&mut self) {
        let (end, position) = (&*self.end, self.offered);
        let is_alone = self.is_alone(position);
        self.offered += 1;
        let bytes = u64::from(protocol::tag(end.control(), position) as u32);
        if let Some(compressor) = self.compressor.as_mut().filter(|_| bytes > INLINE) {
            let slot = span(end.on_host(end.in_ring(position)), bytes);
            let lent = protocol::zero_copy(end.control(), position).map(|at| span(at, bytes));
            // SAFETY: as a consumer, the flow may read the payload and overwrite the slot until it
            // frees that, and it drops the coding first. A lent payload is apart from the slot.
            self.codings[(position % SLOTS) as usize] =
                unsafe { compressor.compress(slot, lent, is_alone, &mut self.connection) };
        }
    }

    /// `start` is the last that the rank's stream has stored.
    pub fn receive(&mut self, demand: u64, start: u64) -> Result<()> {
        // The peer may have closed, and that must not be reported before what it sent is published.
        if self.unflushed.is_none() && self.failure.is_none() {
            let outcome = self.post(demand, start).and_then(|()| self.collect());
            self.failure = outcome.err().map(|error| self.explain(error));
        }
        if let Some((position, bytes)) = self.unflushed {
            let (address, region) = self.regions.target(&self.end, &self.buffers, position);
            // SAFETY: this is a message that has arrived in the region.
            if !unsafe { self.connection.flush(address, bytes, region) }? {
                return Ok(());
            }
            (self.regions.fence)();
            self.unflushed = None;
        }
        while self.done < self.chunk(self.completed) {
            let slot = (self.done % SLOTS) as usize;
            if let Some(coding) = &mut self.codings[slot] {
                if coding.poll().transpose()?.is_none() {
                    return Ok(());
                }
                self.codings[slot] = None;
            }
            let landing = (self.buffers.landings).pop_front_if(|each| each.position == self.done);
            self.buffers.release(self.done + 1);
            let lent = landing.map_or(0, |landing| landing.address);
            protocol::set_zero_copy(self.end.control(), self.done, lent);
            protocol::publish(self.end.control(), self.done, self.tags[slot]);
            self.done += 1;
        }
        self.failure.take().map_or(Ok(()), Err)
    }

    /// A slot takes any chunk, whose tag then shows a mismatch, but a landing takes only its own.
    fn explain(&self, error: Error) -> Error {
        let landing = self.buffers.landing(self.chunk(self.completed));
        match landing.filter(|_| error.kind() == ErrorKind::InvalidArgument) {
            Some(_) => Error::usage(format_args!("it made another call than this rank: {error}")),
            None => error,
        }
    }

    fn post(&mut self, demand: u64, start: u64) -> Result<()> {
        let end = &*self.end;
        while self.chunk(self.started) < demand && end.has_room(self.chunk(self.started)) {
            let position = self.chunk(self.started);
            let in_slot = self.is_for_slot(self.started);
            let capacity = match self.buffers.landing(position) {
                _ if in_slot => INLINE,
                Some(landing) if landing.start > start => break,
                Some(landing) => landing.bytes,
                None => end.on_device.slot_bytes.into(),
            };
            let (address, region) = match in_slot {
                true => self.regions.locate(end, position, true),
                false => self.regions.target(end, &self.buffers, position),
            };
            // SAFETY: the slot is free, and the consumer leaves it alone until it is published. So
            // it does a landing, whose call has started, and which a failure recalls.
            if !unsafe { self.connection.receive(address, capacity, region) }? {
                break;
            }
            self.started += 1;
        }
        Ok(())
    }

    fn collect(&mut self) -> Result<()> {
        let end = &*self.end;
        if self.completed == self.started {
            return Ok(());
        }
        let mut completions = [Completion::default(); 2 * LINK_SLOTS];
        for &Completion { tag, bytes } in self.connection.test(&mut completions)? {
            let position = self.chunk(self.completed);
            let earlier = std::mem::replace(&mut self.tags[(position % SLOTS) as usize], tag);
            let length = self.length(self.completed, tag);
            let is_for_slot = self.is_for_slot(self.completed);
            let is_alone = self.is_alone(position);
            let compressor = (self.compressor.as_mut()).filter(|_| length > bytes.max(INLINE));
            let landing = self.buffers.landing(position);
            if tag >= FLAG_RELEASED
                || length > landing.map_or(end.on_device.slot_bytes.into(), |each| each.bytes)
                || bytes != length && compressor.is_none()
                || is_for_slot && tag != earlier
            {
                let message = format!("a message of {bytes} bytes has the tag {tag:#x}");
                return Err(Error::new(ErrorKind::Internal, message));
            }
            if let Some(compressor) = compressor {
                let slot = span(self.regions.target(end, &self.buffers, position).0, length);
                // SAFETY: the length fits the chunk's place, which is published only after the coding.
                self.codings[(position % SLOTS) as usize] =
                    Some(unsafe { compressor.restore(slot, bytes as usize, is_alone) });
            } else if bytes > INLINE && self.regions.device.is_some() {
                self.unflushed = Some((position, bytes));
            } else if bytes <= INLINE && !self.paired {
                let inline = end.on_host(end.payload(position, bytes)) as *mut u8;
                let ring = end.on_host(end.in_ring(position)) as *const u8;
                // SAFETY: without pairs the ring is host memory, and the slot is not yet published.
                unsafe { inline.copy_from_nonoverlapping(ring, bytes as usize) };
            }
            self.completed += 1;
        }
        Ok(())
    }

    /// Whether no other chunk is on its way, or known to follow.
    fn is_alone(&self, position: u64) -> bool {
        self.done == position && self.end.demand.load(Relaxed) <= position + 1
    }

    /// The chunk that a message belongs to.
    fn chunk(&self, message: u64) -> u64 {
        message >> u32::from(self.paired)
    }

    /// Whether a message is the second of a pair.
    fn is_for_slot(&self, message: u64) -> bool {
        self.paired && message % 2 == 1
    }

    /// How many bytes a message has, if its chunk has this tag.
    fn length(&self, message: u64, tag: u64) -> u64 {
        let bytes = u64::from(tag as u32);
        let is_other_half = self.paired && self.is_for_slot(message) != (bytes <= INLINE);
        if is_other_half { 0 } else { bytes }
    }
}

fn span(address: u64, bytes: u64) -> NonNull<[u8]> {
    let start = NonNull::new(address as *mut u8).expect("a payload has an address");
    NonNull::slice_from_raw_parts(start, bytes as usize)
}

impl Regions {
    /// Where a chunk is received, unless it is inline.
    fn target<'a>(&'a self, end: &End, buffers: &'a Buffers, position: u64) -> (u64, &'a Region) {
        let Some(landing) = buffers.landing(position) else {
            return self.locate(end, position, false);
        };
        let region = buffers.region(position, landing.address, landing.bytes);
        (landing.address, region.expect("a landing keeps its region"))
    }

    /// Where the plugin finds a chunk's place in its slot or in the ring.
    fn locate(&self, end: &End, position: u64, in_slot: bool) -> (u64, &Region) {
        let host = self.host.as_ref().expect("a flow has its region");
        match &self.device {
            _ if in_slot => (end.on_host(end.payload(position, 0)), host),
            Some(device) => (end.in_ring(position), device),
            None => (end.on_host(end.in_ring(position)), host),
        }
    }
}
