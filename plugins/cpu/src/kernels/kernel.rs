//! What a loop and an instruction set know of each other.

use super::array::LINE_BYTES;
use super::element::Element;

/// A loop that is compiled once for each instruction set.
pub trait Kernel {
    type Job;

    /// # Safety
    ///
    /// The processor must have the set, and the job's ranges must be valid.
    unsafe fn run<S: InstructionSet>(job: &Self::Job);
}

/// What differs between instruction sets. Its functions need a processor that has the set.
pub trait InstructionSet {
    type F16: Element<Accumulator = f32>;

    /// Runs a kernel, which is inlined here and so compiled for this set.
    unsafe fn enter<K: Kernel>(job: &K::Job);

    /// Writes an aligned line, past the cache if the set can.
    unsafe fn stream(address: u64, line: [u8; LINE_BYTES]);

    /// Asks for a line that will soon be written, which another core may hold.
    unsafe fn claim(address: u64);
}
