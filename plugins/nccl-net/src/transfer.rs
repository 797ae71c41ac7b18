//! anyccl's messages as an NCCL plugin's requests.
//!
//! NCCL's receives report no tag, so each message is two requests: a header with its tag and
//! length, and then its payload. A plugin may put off either, and some match requests in the order
//! in which they are tested, so both posting and testing go strictly oldest first.

use std::collections::VecDeque;
use std::ptr::NonNull;

use anyccl_plugin_api::abi::Completion;
use anyccl_plugin_api::{Error, Result};
use anyccl_process::Pages;

use crate::comm::{Comm, Region};
use crate::library::Span;
use crate::tables::{MAX_REQUESTS, Pointer};

/// The most messages that are pending. Each takes two requests.
const WINDOW: usize = MAX_REQUESTS / 4;

/// A tag and a length, little-endian.
type Header = [u64; 2];

pub struct Transfer {
    /// Dropped before the headers, which the plugin uses.
    pub comm: Comm,
    header_region: Region,
    /// Plugins register whole pages, and a `fork` then loses whatever else lies in them.
    headers: Pages,
    messages: VecDeque<Message>,
    /// The plugin's requests for the oldest messages, less the header's if that is done.
    requests: VecDeque<Pointer>,
    has_header: bool,
    /// Why a request could not be posted. It is reported after those that are done.
    refusal: Option<Error>,
    flush: Option<Pointer>,
    /// How many messages have completed.
    pub completed: u64,
}

// SAFETY: the plugin's pointers are only used under the NIC's lock.
unsafe impl Send for Transfer {}

#[derive(Clone, Copy)]
struct Message {
    payload: Span,
    tag: u64,
}

impl Transfer {
    pub fn new(comm: Comm) -> Result<Self> {
        let headers = Pages::private(1).map_err(|_| Error::failed("memory has run out"))?;
        let (data, bytes) = headers.extent();
        // SAFETY: the page outlives the connection.
        let region =
            comm.adopt(|plugin, raw| unsafe { plugin.register(raw, data as _, bytes as _) })?;
        Ok(Self {
            header_region: region,
            comm,
            headers,
            messages: VecDeque::with_capacity(WINDOW),
            requests: VecDeque::with_capacity(2 * WINDOW),
            has_header: false,
            refusal: None,
            flush: None,
            completed: 0,
        })
    }

    pub fn is_idle(&self) -> bool {
        self.messages.is_empty()
    }

    /// Queues a message, or a buffer for one, unless too many are pending.
    ///
    /// # Safety
    ///
    /// The memory must lie in the region, and be left alone until the message completes.
    pub unsafe fn post(
        &mut self,
        memory: NonNull<[u8]>,
        region: Option<&Region>,
        tag: u64,
    ) -> Result<bool> {
        let bytes = memory.len();
        let longest = self.comm.port.nic.longest;
        if self.comm.sends && bytes > longest {
            return Err(Error::invalid(format_args!(
                "a message has {bytes} bytes, and the NCCL plugin takes {longest}; lower \
                 ANYCCL_CHUNK_BYTES"
            )));
        }
        if self.messages.len() == WINDOW {
            return Ok(false);
        }
        let header = self.header(self.messages.len());
        let payload = match region {
            // Plugins check the address of an empty message too.
            _ if bytes == 0 => Span { bytes, ..header },
            Some(region) => span(memory, region, longest),
            None => return Err(Error::invalid("memory must be registered")),
        };
        if self.comm.sends {
            let words = [tag, bytes as u64].map(u64::to_le);
            // SAFETY: no pending message has this place in the page.
            unsafe { header.data.cast::<Header>().write(words) };
        }
        self.messages.push_back(Message { payload, tag });
        Ok(true)
    }

    /// Hands the plugin what it takes, and gives the oldest message if that is complete.
    pub fn advance(&mut self) -> Result<Option<Completion>> {
        let library = self.comm.port.library;
        let comm = self.comm.raw;
        let sends = self.comm.sends;
        let _lock = self.comm.port.nic.lock.lock();
        while self.refusal.is_none() && self.requests.len() < self.comm.port.nic.requests / 2 {
            let next = self.requests.len() + usize::from(self.has_header);
            let span = match self.messages.get(next / 2) {
                None => break,
                Some(message) if next % 2 == 1 => message.payload,
                Some(_) => self.header(next / 2),
            };
            // SAFETY: the lock is held, and the memory is ours or lent until it completes.
            let request = unsafe {
                match sends {
                    true => library.send(comm, span),
                    false => library.receive(comm, span),
                }
            };
            match request {
                Ok(request) if request.is_null() => break,
                Ok(request) => self.requests.push_back(request),
                Err(error) => self.refusal = Some(error),
            }
        }
        while let Some(&request) = self.requests.front() {
            // SAFETY: the lock is held, and the request is dropped once it is done.
            let Some(bytes) = (unsafe { library.test(request) })? else {
                break;
            };
            self.requests.pop_front();
            if !sends {
                // SAFETY: the lock is held, and the request is this connection's and has just
                // finished.
                unsafe { library.consumed(comm, request) }?;
            }
            if let Some(completion) = self.complete(bytes)? {
                return Ok(Some(completion));
            }
        }
        self.refusal.clone().map_or(Ok(None), Err)
    }

    /// Returns whether the device now sees what has arrived.
    ///
    /// # Safety
    ///
    /// `message` must have arrived in the region.
    pub unsafe fn flush(&mut self, message: NonNull<[u8]>, region: &Region) -> Result<bool> {
        let library = self.comm.port.library;
        let nic = self.comm.port.nic;
        let _lock = nic.lock.lock();
        let request = match self.flush.take() {
            Some(request) => request,
            // SAFETY: the lock is held, the connection is live, and the message lies in `region`.
            None => unsafe { library.flush(self.comm.raw, span(message, region, nic.longest)) }?,
        };
        // SAFETY: the request is kept only until it is done.
        let is_done = request.is_null() || unsafe { library.test(request) }?.is_some();
        self.flush = (!is_done).then_some(request);
        Ok(is_done)
    }

    /// Takes note that the oldest request is done, and has moved that many bytes.
    fn complete(&mut self, moved: u64) -> Result<Option<Completion>> {
        let Message { payload, tag } = self.messages[0];
        let capacity = payload.bytes as u64;
        let [tag, bytes] = match self.comm.sends {
            true => [tag, capacity],
            // SAFETY: the header has arrived, and the plugin is done with it.
            false => unsafe { self.header(0).data.cast::<Header>().read() }.map(u64::from_le),
        };
        self.has_header = !self.has_header;
        let expected = match self.has_header {
            true => size_of::<Header>() as u64,
            false => bytes,
        };
        if !self.comm.sends && moved != expected {
            let message = format!("the NCCL plugin delivered {moved} bytes of {expected}");
            return Err(Error::failed(message));
        }
        // Some plugins would cut it short without a word.
        if bytes > capacity {
            let message = format!("a message of {bytes} bytes came for a buffer of {capacity}");
            return Err(Error::invalid(message));
        }
        if self.has_header {
            return Ok(None);
        }
        self.messages.pop_front();
        self.completed += 1;
        Ok(Some(Completion { tag, bytes }))
    }

    /// The header of a pending message, counted from the oldest.
    fn header(&self, message: usize) -> Span {
        let place = (self.completed as usize + message) % WINDOW;
        let page = self.headers.extent().0 as *mut Header;
        Span {
            data: page.wrapping_add(place).cast(),
            bytes: size_of::<Header>(),
            region: self.header_region.raw,
        }
    }
}

fn span(memory: NonNull<[u8]>, region: &Region, longest: usize) -> Span {
    Span {
        data: memory.as_ptr().cast(),
        bytes: memory.len().min(longest),
        region: region.raw,
    }
}
