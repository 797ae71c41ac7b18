//! Flag waits, which SYCL does not have.
//!
//! A kernel that spins, or a host task that blocks, keeps one of a few workers, so enough of them
//! starve the streams that they wait for. Here a waiting stream keeps none. It stores a word to say
//! that it has arrived, and then depends on a *gate*: an event that only the host completes. One
//! thread polls the flags of all streams that have arrived, and opens their gates.
//!
//! Flags must not be read before the stream arrives, since one that is high now may fall.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyccl_plugin_api::abi::{Flag, MemoryKind};
use anyccl_plugin_api::{Error, Result};
use parking_lot::Mutex;

use crate::bridge::Handle;
use crate::context::Context;

const PAGE_BYTES: u64 = 4096;
/// The thread polls without sleeping for this long after a gate last came or opened.
const EAGER: Duration = Duration::from_micros(200);
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

pub struct Waits {
    pool: Arc<Pool>,
    /// Dropping the sender ends the thread.
    watcher: Option<(Sender<Arc<Gate>>, JoinHandle<()>)>,
}

struct Pool {
    context: Arc<Context>,
    stock: Mutex<Stock>,
    /// Gates that have been opened, oldest first. No runtime is called under this lock.
    opened: Mutex<VecDeque<Arc<Gate>>>,
    failure: Mutex<Option<Error>>,
}

/// All that the pool has made, and frees at its end.
#[derive(Default)]
struct Stock {
    pages: Vec<u64>,
    gates: Vec<Handle>,
}

/// The thread that enqueues a wait and the one that watches it each hold its gate for a while.
struct Gate {
    handle: Handle,
    /// The address of a word that the stream sets to one when it arrives.
    arrival: u64,
    /// What is still awaited, the next one last.
    flags: Mutex<Vec<Flag>>,
    /// The event of the stream's passing, which belongs to `handle`.
    barrier: OnceLock<Handle>,
}

impl Waits {
    pub fn new(context: Arc<Context>) -> Result<Self> {
        let pool = Arc::new(Pool {
            context,
            stock: Mutex::default(),
            opened: Mutex::default(),
            failure: Mutex::default(),
        });
        let (sender, receiver) = channel();
        let watched = pool.clone();
        let thread = std::thread::Builder::new().name("anyccl-sycl".into());
        let thread = (thread.spawn(move || watch(&watched, &receiver)))
            .map_err(|error| Error::failed(format!("cannot start a thread: {error}")))?;
        Ok(Self {
            pool,
            watcher: Some((sender, thread)),
        })
    }

    /// # Safety
    ///
    /// The queue must be a live one of the context, and the flags valid until it has passed them.
    pub unsafe fn enqueue(&self, queue: Handle, flags: &[Flag]) -> Result<()> {
        self.status()?;
        let context = &self.pool.context;
        let (handle, arrival) = self.pool.take()?;
        let arrived = Flag {
            address: arrival,
            value: 1,
        };
        // SAFETY: the queue is live, and nothing else uses the gate or its word. The launch
        // publishes the store.
        unsafe {
            word(arrival).store(0, Relaxed);
            context.bridge.gate_close(context.device, handle)?;
            context.store_flags(queue, &[arrived])?;
        }
        let gate = Arc::new(Gate {
            handle,
            arrival,
            flags: Mutex::new(flags.iter().rev().copied().chain([arrived]).collect()),
            barrier: OnceLock::new(),
        });
        // First, since some drivers do not return from the next call until the gate is open.
        if let Some((sender, _)) = &self.watcher {
            let _ = sender.send(gate.clone());
        }
        let mut barrier = Handle(0);
        // SAFETY: the queue is live, and the gate is not used again while this holds it.
        unsafe {
            // Without a barrier, nothing keeps the flags valid.
            (context.bridge.gate_hold(handle, queue, &mut barrier))
                .inspect_err(|_| gate.flags.lock().clear())?;
            gate.barrier.get_or_init(|| barrier);
            context.bridge.flush(queue)
        }
    }

    /// Fails once a gate could not be opened, as when the device is lost.
    pub fn status(&self) -> Result<()> {
        self.pool.failure.lock().clone().map_or(Ok(()), Err)
    }
}

impl Drop for Waits {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.watcher.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}

impl Pool {
    /// The handle and the word of a gate that nothing uses.
    fn take(&self) -> Result<(Handle, u64)> {
        let Context { bridge, device, .. } = *self.context;
        let oldest = self.opened.lock().pop_front();
        if let Some(mut gate) = oldest {
            let mut is_passed = false;
            if let Some(&barrier) = Arc::get_mut(&mut gate).and_then(|gate| gate.barrier.get()) {
                // SAFETY: the gate keeps its barrier.
                unsafe { bridge.event_query(barrier, &mut is_passed) }?;
            }
            if is_passed {
                return Ok((gate.handle, gate.arrival));
            }
            self.opened.lock().push_back(gate);
        }

        let mut stock = self.stock.lock();
        let offset = 8 * stock.gates.len() as u64;
        if offset / PAGE_BYTES == stock.pages.len() as u64 {
            (stock.pages).push(self.context.alloc(MemoryKind::Host, PAGE_BYTES)?);
        }
        let mut handle = Handle(0);
        // SAFETY: the device is live.
        unsafe { bridge.gate_create(device, &mut handle) }?;
        stock.gates.push(handle);
        let page = stock.pages[(offset / PAGE_BYTES) as usize];
        Ok((handle, page + offset % PAGE_BYTES))
    }

    fn open(&self, gate: Arc<Gate>) {
        // SAFETY: the gate is closed, and only this thread opens it.
        match unsafe { self.context.bridge.gate_open(gate.handle) } {
            Ok(()) => self.opened.lock().push_back(gate),
            Err(error) => *self.failure.lock() = Some(error),
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        let Context { bridge, device, .. } = *self.context;
        let Stock { pages, gates } = self.stock.get_mut();
        // SAFETY: a device is closed only once its work is done.
        unsafe {
            (gates.iter()).for_each(|&gate| _ = bridge.gate_destroy(gate));
            (pages.iter()).for_each(|&page| _ = bridge.free(device, page));
        }
    }
}

impl Gate {
    /// Passes the flags that are high enough, in turn, and gives whether that was all of them.
    fn advance(&self) -> bool {
        // SAFETY: a flag is valid until its stream has passed the gate. The load acquires what was
        // written before the flag, and opening the gate hands that on to the stream.
        let is_reached =
            |flag: &mut Flag| unsafe { word(flag.address) }.load(Acquire) >= flag.value;
        let mut flags = self.flags.lock();
        while flags.pop_if(is_reached).is_some() {}
        flags.is_empty()
    }
}

fn watch(pool: &Pool, receiver: &Receiver<Arc<Gate>>) {
    let mut closed = Vec::new();
    let mut last_change = Instant::now();
    loop {
        let idle = last_change.elapsed();
        let sleep = if closed.is_empty() {
            Duration::MAX
        } else if idle < EAGER {
            std::thread::yield_now();
            Duration::ZERO
        } else {
            // So sleeping adds at most an eighth to a wait.
            LONGEST_SLEEP.min(idle / 8)
        };
        match receiver.recv_timeout(sleep) {
            Ok(gate) => {
                closed.push(gate);
                closed.extend(receiver.try_iter());
                last_change = Instant::now();
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        for gate in closed.extract_if(.., |gate| gate.advance()) {
            pool.open(gate);
            last_change = Instant::now();
        }
    }
}

/// # Safety
///
/// The address must be that of a live, aligned word of host memory. USM gives it to the device too.
unsafe fn word<'a>(address: u64) -> &'a AtomicU64 {
    // SAFETY: the word is live and aligned.
    unsafe { AtomicU64::from_ptr(address as *mut u64) }
}
