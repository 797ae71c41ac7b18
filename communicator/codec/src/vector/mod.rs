//! The sets of vector instructions, and the choice among them at run time.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod operations;
mod portable;
mod shuffles;

pub(crate) use operations::{Vector, by_code, unnamed};

/// A set of instructions that this processor has.
#[derive(Clone, Copy, Debug)]
pub struct Instructions(pub(crate) Set);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Set {
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon),
    Portable(portable::Portable),
}

/// Evaluates an expression with the [`Vector`] of some [`Instructions`].
macro_rules! with_vector {
    ($instructions:expr, $vector:ident => $work:expr) => {
        match $instructions.0 {
            #[cfg(target_arch = "x86_64")]
            vector::Set::Avx512($vector) => $work,
            #[cfg(target_arch = "x86_64")]
            vector::Set::Avx2($vector) => $work,
            #[cfg(target_arch = "aarch64")]
            vector::Set::Neon($vector) => $work,
            vector::Set::Portable($vector) => $work,
        }
    };
}
pub(crate) use with_vector;

impl Instructions {
    /// All that it has, fastest first.
    pub fn available() -> Vec<Self> {
        let sets = [
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(Set::Avx512),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Set::Avx2),
            #[cfg(target_arch = "aarch64")]
            Some(Set::Neon(neon::Neon)),
            Some(Set::Portable(portable::Portable)),
        ];
        sets.into_iter().flatten().map(Self).collect()
    }

    /// Its name, for people.
    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Set::Avx512(_) => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            Set::Avx2(_) => "AVX2",
            #[cfg(target_arch = "aarch64")]
            Set::Neon(_) => "NEON",
            Set::Portable(_) => "portable",
        }
    }
}
