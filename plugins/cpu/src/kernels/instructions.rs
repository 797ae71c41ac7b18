//! Choosing the kernels for this processor.

use std::fmt;
use std::str::FromStr;

use super::array::LINE_BYTES;
use super::kernel::{InstructionSet, Kernel};
#[cfg(target_arch = "aarch64")]
use super::neon::Neon;
#[cfg(target_arch = "x86_64")]
use super::x86;
use super::{Kernels, element};

/// An instruction set that there are kernels for.
#[derive(Clone, Copy)]
pub enum Instructions {
    Portable,
    Avx2,
    Avx512,
    Neon,
}

impl Instructions {
    const WIDEST_FIRST: [Self; 4] = [Self::Avx512, Self::Avx2, Self::Neon, Self::Portable];

    pub fn widest() -> Self {
        let mut all = Self::WIDEST_FIRST.into_iter();
        let present = all.find(|set| set.kernels().is_some());
        present.unwrap_or(Self::Portable)
    }

    /// The set's kernels, if this processor has it.
    pub fn kernels(self) -> Option<&'static Kernels> {
        match self {
            Self::Portable => Some(&const { Kernels::new::<Portable>() }),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 if x86::has_avx2() => Some(&const { Kernels::new::<x86::Avx2>() }),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 if x86::has_avx512() => Some(&const { Kernels::new::<x86::Avx512>() }),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => Some(&const { Kernels::new::<Neon>() }),
            _ => None,
        }
    }
}

impl fmt::Display for Instructions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Portable => "portable",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
            Self::Neon => "neon",
        })
    }
}

impl FromStr for Instructions {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let mut all = Self::WIDEST_FIRST.into_iter();
        let named = all.find(|set| set.to_string() == name);
        named.ok_or("use portable, avx2, avx512 or neon")
    }
}

/// Whatever the compiler's target has.
struct Portable;

impl InstructionSet for Portable {
    type F16 = element::F16;

    unsafe fn enter<K: Kernel>(job: &K::Job) {
        // SAFETY: every processor has this set, and the job's ranges are valid.
        unsafe { K::run::<Self>(job) }
    }

    #[inline(always)]
    unsafe fn stream(address: u64, line: [u8; LINE_BYTES]) {
        // SAFETY: `address` is a whole line of a destination.
        unsafe { super::array::write(address, 0, line) }
    }

    #[inline(always)]
    unsafe fn claim(_: u64) {}
}
