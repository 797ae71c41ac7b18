//! What one check holds of a device, released when the check passes.

use std::sync::atomic::{AtomicU64, Ordering};

use anyccl_plugin_api::abi::{Allocation, Event, FLAG_RELEASED, Flag, MemoryKind, Stream};
use anyccl_plugin_api::{Device, Result};
use parking_lot::Mutex;

use super::PluginFile;
use crate::compare::assert_is;
use crate::wait::{A_WHILE, limit, within};

/// The runtime's default stream.
pub(crate) const DEFAULT: Stream = Stream(0);

/// Owns memory, streams and events. A check makes them all before it holds a stream, since a GPU
/// runtime may wait for the device while it does so.
pub(crate) struct Rig<'a, D: Device = PluginFile> {
    device: &'a D,
    allocations: Mutex<Vec<(MemoryKind, Allocation)>>,
    flags: Mutex<Vec<Word<'static>>>,
    streams: Mutex<Vec<Stream>>,
    events: Mutex<Vec<Event>>,
}

/// A word of host memory that both the host and the device reach.
#[derive(Clone, Copy)]
pub(crate) struct Word<'a> {
    pub host: &'a AtomicU64,
    pub address: u64,
}

impl<'a, D: Device> Rig<'a, D> {
    pub fn new(device: &'a D) -> Self {
        Self {
            device,
            allocations: Mutex::default(),
            flags: Mutex::default(),
            streams: Mutex::default(),
            events: Mutex::default(),
        }
    }

    pub fn alloc(&self, kind: MemoryKind, bytes: usize) -> Allocation {
        self.try_alloc(kind, bytes).unwrap()
    }

    /// The address of new device memory.
    pub fn memory(&self, bytes: usize) -> u64 {
        self.alloc(MemoryKind::Device, bytes).device
    }

    pub fn try_alloc(&self, kind: MemoryKind, bytes: usize) -> Result<Allocation> {
        let allocation = self.device.alloc(kind, bytes as u64)?;
        self.allocations.lock().push((kind, allocation));
        Ok(allocation)
    }

    /// A word that holds zero. It is released at the end, so that no stream stays held.
    pub fn word(&self) -> Word<'_> {
        self.words(1)[0]
    }

    /// Such words, side by side in one allocation.
    pub fn words(&self, count: usize) -> Vec<Word<'_>> {
        let allocation = self.alloc(MemoryKind::Host, 8 * count);
        assert!(allocation.host != 0, "host memory has no host address");
        let words = Vec::from_iter((0..count as u64).map(|index| Word {
            // SAFETY: the memory is aligned, and the result borrows the rig that frees it.
            host: unsafe { AtomicU64::from_ptr((allocation.host + 8 * index) as *mut u64) },
            address: allocation.device + 8 * index,
        }));
        words.iter().for_each(|word| word.set(0));
        self.flags.lock().extend(&words);
        words
    }

    pub fn stream(&self) -> Stream {
        let stream = self.device.stream_create().expect("stream_create");
        self.streams.lock().push(stream);
        stream
    }

    pub fn event(&self) -> Event {
        let event = self.device.event_create().expect("event_create");
        self.events.lock().push(event);
        event
    }

    /// Writes to memory of this rig, and waits until that is done.
    pub fn upload(&self, address: u64, data: &[u8]) {
        self.copy_now(address, data.as_ptr() as u64, data.len());
    }

    /// Reads memory of this rig, after all work in the default stream.
    pub fn download(&self, address: u64, bytes: usize) -> Vec<u8> {
        let mut data = vec![0; bytes];
        self.copy_now(data.as_mut_ptr() as u64, address, bytes);
        data
    }

    fn copy_now(&self, destination: u64, source: u64, bytes: usize) {
        let device = self.device;
        // SAFETY: both callers pass ranges that live until the stream has been waited for.
        let copied = unsafe { device.copy(DEFAULT, destination, source, bytes as u64) };
        copied.expect("copy");
        // SAFETY: the default stream always exists.
        unsafe { device.stream_synchronize(DEFAULT) }.expect("stream_synchronize");
    }
}

impl<D: Device> Drop for Rig<'_, D> {
    fn drop(&mut self) {
        for word in self.flags.get_mut() {
            word.set(FLAG_RELEASED);
        }
        let device = self.device;
        let streams = self.streams.get_mut();
        let mut results = Vec::new();
        // SAFETY: the rig made each of these, and releases it once, after all work is done.
        unsafe {
            let all = streams.iter().chain([&DEFAULT]);
            results.extend(all.map(|&stream| device.stream_synchronize(stream)));
            results.extend(streams.iter().map(|&stream| device.stream_destroy(stream)));
            for &event in &*self.events.get_mut() {
                results.push(device.event_destroy(event));
            }
            for (kind, allocation) in self.allocations.get_mut() {
                results.push(device.free(*kind, allocation));
            }
        }
        let result: Result<(), _> = results.into_iter().collect();
        result.expect("releasing streams, events and memory");
    }
}

impl Word<'_> {
    pub fn at(self, value: u64) -> Flag {
        let address = self.address;
        Flag { address, value }
    }

    pub fn set(self, value: u64) {
        // Publishes what the check wrote to host memory.
        self.host.store(value, Ordering::Release);
    }

    pub fn get(self) -> u64 {
        // Sees what the stream wrote before the flag.
        self.host.load(Ordering::Acquire)
    }

    /// Panics with `failure` unless the word comes to hold `value` or more.
    pub fn reaches(self, value: u64, failure: &str) {
        let is_reached = within(limit(), || self.get() >= value);
        assert!(
            is_reached,
            "{failure}: a flag is {}, not {value}",
            self.get()
        );
    }

    /// Panics with `failure` unless the word still holds `value` a while from now.
    pub fn stays(self, value: u64, failure: &str) {
        std::thread::sleep(A_WHILE);
        assert_is(format_args!("{failure}: a later flag"), self.get(), value);
    }
}
