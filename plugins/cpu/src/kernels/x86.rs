//! AVX2 and AVX-512, and the instructions that the compiler does not find by itself.

use std::arch::asm;
use std::arch::x86_64::{
    __m256i, _MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph, _mm256_stream_si256,
};

use bytemuck::{cast, cast_slice, cast_slice_mut};

use super::array::{LINE_BYTES, each};
use super::element::{Element, F16};
use super::kernel::{InstructionSet, Kernel};

pub struct Avx2;
pub struct Avx512;

pub fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
}

pub fn has_avx512() -> bool {
    has_avx2()
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
}

impl InstructionSet for Avx2 {
    type F16 = F16c;

    #[target_feature(enable = "avx2,f16c")]
    unsafe fn enter<K: Kernel>(job: &K::Job) {
        // SAFETY: `Instructions::kernels` gives out this function only if the processor has the
        // set, and the job's ranges are valid.
        unsafe { K::run::<Self>(job) }
    }

    #[inline(always)]
    unsafe fn stream(address: u64, line: [u8; LINE_BYTES]) {
        let [low, high]: [__m256i; 2] = cast(line);
        let start = address as *mut __m256i;
        // SAFETY: this set includes AVX, and `address` is an aligned line of a destination.
        unsafe {
            _mm256_stream_si256(start, low);
            _mm256_stream_si256(start.add(1), high);
        }
    }

    #[inline(always)]
    unsafe fn claim(address: u64) {
        // SAFETY: a processor with AVX2 has the instruction or skips it, and it never faults.
        unsafe {
            asm!("prefetchw [{}]", in(reg) address, options(nomem, nostack, preserves_flags));
        }
    }
}

impl InstructionSet for Avx512 {
    type F16 = F16c;

    #[target_feature(enable = "avx2,f16c,avx512f,avx512bw,avx512dq,avx512vl")]
    unsafe fn enter<K: Kernel>(job: &K::Job) {
        // SAFETY: `Instructions::kernels` gives out this function only if the processor has the
        // set, and the job's ranges are valid.
        unsafe { K::run::<Self>(job) }
    }

    #[inline(always)]
    unsafe fn stream(address: u64, line: [u8; LINE_BYTES]) {
        // SAFETY: this set includes AVX2, and `address` is an aligned line of a destination.
        unsafe { Avx2::stream(address, line) }
    }

    #[inline(always)]
    unsafe fn claim(address: u64) {
        // SAFETY: this set includes AVX2.
        unsafe { Avx2::claim(address) }
    }
}

/// `F16`, converted eight at a time by the processor. Only the sets above may name it.
pub struct F16c;

impl Element for F16c {
    type Bits = u16;
    type Accumulator = f32;

    #[inline(always)]
    fn widen<const L: usize>(elements: [u16; L]) -> [f32; L] {
        if !L.is_multiple_of(8) {
            return F16::widen(elements);
        }
        let mut values = [0.0; L];
        let to: &mut [[f32; 8]] = cast_slice_mut(&mut values);
        let from: &[[u16; 8]] = cast_slice(&elements);
        for group in 0..L / 8 {
            // SAFETY: both sets that use this type have F16C.
            to[group] = cast(unsafe { _mm256_cvtph_ps(cast(from[group])) });
        }
        values
    }

    #[inline(always)]
    fn narrow<const L: usize>(values: [f32; L]) -> [u16; L] {
        if !L.is_multiple_of(8) {
            return F16::narrow(values);
        }
        let mut elements = [0; L];
        let to: &mut [[u16; 8]] = cast_slice_mut(&mut elements);
        let from: &[[f32; 8]] = cast_slice(&values);
        for group in 0..L / 8 {
            let eight = cast(from[group]);
            // SAFETY: both sets that use this type have F16C.
            to[group] = cast(unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(eight) });
        }
        let is_nan = |bits: u16| (bits & 0x7fff).cast_signed() > 0x7c00;
        each(elements, |bits| if is_nan(bits) { 0x7fff } else { bits })
    }
}
