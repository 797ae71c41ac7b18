//! How ranks wait for each other and share their figures.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Barrier, Mutex};

use anyccl::{Buffer, Call, Collective, Communicator, DataType, Op, Rank};
use anyhow::Result;

/// The most words that a rank shares at once: an id's worth.
pub const MOST_WORDS: usize = 16;

/// Synchronises the ranks that are threads of this process.
pub struct ThreadBarrier {
    pub threads: u32,
    barrier: Barrier,
    awake: AtomicU64,
    words: Mutex<Vec<[u64; MOST_WORDS]>>,
}

/// How one rank reaches all the others.
pub enum Exchange<'a> {
    /// Threads use host memory. On a shared GPU, one thread's copy could otherwise wait for
    /// another thread's kernel, which waits for it in turn.
    Threads(&'a ThreadBarrier, Rank),
    /// Processes have only the communicator.
    Processes {
        communicator: &'a Communicator,
        input: &'a mut Buffer<u64>,
        output: &'a mut Buffer<u64>,
    },
}

impl ThreadBarrier {
    pub fn new(threads: u32) -> Self {
        Self {
            threads,
            barrier: Barrier::new(threads as usize),
            awake: AtomicU64::new(0),
            words: Mutex::new(vec![[0; MOST_WORDS]; threads as usize]),
        }
    }

    /// Returns once all threads have called it, on all of them at nearly the same time.
    pub fn wait(&self) {
        self.barrier.wait();
        // Waking takes longer than a small collective, and would count as part of it. Relaxed: the
        // barrier has published everything, and the counter only aligns the start.
        let arrived = self.awake.fetch_add(1, Ordering::Relaxed) + 1;
        let all = arrived.next_multiple_of(self.threads.into());
        while self.awake.load(Ordering::Relaxed) < all {
            std::thread::yield_now();
        }
    }
}

impl Exchange<'_> {
    /// Gives every rank the words of every rank, in rank order.
    pub fn share<const N: usize>(&mut self, words: [u64; N]) -> Result<Vec<[u64; N]>> {
        const { assert!(N <= MOST_WORDS) };
        match self {
            Self::Threads(barrier, rank) => {
                let lock = || barrier.words.lock().expect("a panic ends the process");
                lock()[rank.index()][..N].copy_from_slice(&words);
                barrier.wait();
                let first = |all: &[u64; MOST_WORDS]| std::array::from_fn(|i| all[i]);
                let shared = lock().iter().map(first).collect();
                barrier.wait();
                Ok(shared)
            }
            Self::Processes {
                communicator,
                input,
                output,
            } => {
                // A sum, unlike a gather, exists in whichever algorithm the user has forced.
                let mut shared = vec![[0; N]; communicator.size() as usize];
                shared[communicator.rank().index()] = words;
                let flat = shared.as_flattened_mut();
                input.write(0, flat)?;
                let sum = Collective::AllReduce(Op::Sum);
                let from = input.address();
                let to = output.address();
                let count = flat.len() as u64;
                // SAFETY: both buffers hold `MOST_WORDS` for each rank, and `run` blocks.
                communicator.run(unsafe { Call::raw(sum, from, to, count, DataType::U64) })?;
                output.read(0, flat)?;
                Ok(shared)
            }
        }
    }

    /// How many ranks this process holds.
    pub fn ranks_in_process(&self) -> u32 {
        match self {
            Self::Threads(barrier, _) => barrier.threads,
            Self::Processes { .. } => 1,
        }
    }

    pub fn barrier(&mut self) -> Result<()> {
        self.share([0]).map(drop)
    }
}
