//! The things that a stream does.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyccl_plugin_api::abi::{Flag, Reduction};

use crate::kernels::Kernels;
use crate::{memory, reduce};

/// A point in a stream, which is set when the stream gets there.
pub type Marker = Arc<OnceLock<()>>;

pub enum Work {
    Copy {
        destination: u64,
        source: u64,
        bytes: u64,
    },
    Reduce(&'static Kernels, Box<Reduction>),
    WriteFlag(Flag),
    WaitFlag(Flag),
    SetMarker(Marker),
    WaitMarker(Marker),
}

const SPINS: u32 = 100;
const YIELD_FOR: Duration = Duration::from_micros(200);
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

impl Work {
    /// # Safety
    ///
    /// Its addresses must be valid, and keep the rules of the ABI.
    pub unsafe fn run(self) {
        // SAFETY: the work's addresses stay valid until this returns, and a flag is an aligned word
        // that is only used atomically.
        unsafe {
            let word = |flag: Flag| AtomicU64::from_ptr(flag.address as *mut u64);
            match self {
                Self::Copy {
                    destination,
                    source,
                    bytes,
                } => memory::copy(destination, source, bytes),
                Self::Reduce(kernels, reduction) => reduce::run(kernels, &reduction),
                // Publishes all that the stream wrote before.
                Self::WriteFlag(flag) => word(flag).store(flag.value, Ordering::Release),
                // Sees all that was written before the flag.
                Self::WaitFlag(flag) => poll(|| word(flag).load(Ordering::Acquire) >= flag.value),
                Self::SetMarker(marker) => *marker.get_or_init(|| ()),
                Self::WaitMarker(marker) => *marker.wait(),
            }
        }
    }
}

/// Waits without being woken, since a flag's writer may be a GPU or a NIC.
fn poll(reached: impl Fn() -> bool) {
    for _ in 0..SPINS {
        if reached() {
            return;
        }
        std::hint::spin_loop();
    }
    let start = Instant::now();
    while !reached() {
        let waited = start.elapsed();
        if waited < YIELD_FOR {
            std::thread::yield_now();
        } else {
            // Oversleeping then adds only a small share to the time already spent.
            std::thread::sleep((waited / 8).min(LONGEST_SLEEP));
        }
    }
}
