//! NEON, which every aarch64 processor has, and the instructions that the compiler does not find
//! by itself.

use std::arch::aarch64::{
    uint8x16_t, vcvt_f16_f32, vcvt_f32_f16, vreinterpret_f16_u16, vreinterpret_u16_f16,
};
use std::arch::asm;

use bytemuck::{cast, cast_slice, cast_slice_mut};

use super::array::{LINE_BYTES, each};
use super::element::{Element, F16};
use super::kernel::{InstructionSet, Kernel};

pub struct Neon;

impl InstructionSet for Neon {
    type F16 = NeonF16;

    unsafe fn enter<K: Kernel>(job: &K::Job) {
        // SAFETY: every aarch64 processor has this set, and the job's ranges are valid.
        unsafe { K::run::<Self>(job) }
    }

    #[inline(always)]
    unsafe fn stream(address: u64, line: [u8; LINE_BYTES]) {
        let [a, b, c, d]: [uint8x16_t; 4] = cast(line);
        // SAFETY: `address` is a whole line of a destination.
        unsafe {
            asm!(
                "stnp {a:q}, {b:q}, [{address}]",
                "stnp {c:q}, {d:q}, [{address}, #32]",
                address = in(reg) address,
                a = in(vreg) a,
                b = in(vreg) b,
                c = in(vreg) c,
                d = in(vreg) d,
                options(nostack, preserves_flags),
            );
        }
    }

    #[inline(always)]
    unsafe fn claim(address: u64) {
        // SAFETY: a prefetch never faults.
        unsafe {
            asm!("prfm pstl1keep, [{}]", in(reg) address, options(nomem, nostack, preserves_flags));
        }
    }
}

/// `F16`, converted four at a time by the processor.
pub struct NeonF16;

impl Element for NeonF16 {
    type Bits = u16;
    type Accumulator = f32;

    #[inline(always)]
    fn widen<const L: usize>(elements: [u16; L]) -> [f32; L] {
        if !L.is_multiple_of(4) {
            return F16::widen(elements);
        }
        let mut values = [0.0; L];
        let to: &mut [[f32; 4]] = cast_slice_mut(&mut values);
        let from: &[[u16; 4]] = cast_slice(&elements);
        for group in 0..L / 4 {
            // SAFETY: every aarch64 processor has NEON.
            to[group] = cast(unsafe { vcvt_f32_f16(vreinterpret_f16_u16(cast(from[group]))) });
        }
        values
    }

    #[inline(always)]
    fn narrow<const L: usize>(values: [f32; L]) -> [u16; L] {
        if !L.is_multiple_of(4) {
            return F16::narrow(values);
        }
        let mut elements = [0; L];
        let to: &mut [[u16; 4]] = cast_slice_mut(&mut elements);
        let from: &[[f32; 4]] = cast_slice(&values);
        for group in 0..L / 4 {
            // SAFETY: every aarch64 processor has NEON.
            to[group] = cast(unsafe { vreinterpret_u16_f16(vcvt_f16_f32(cast(from[group]))) });
        }
        let is_nan = |bits: u16| (bits & 0x7fff).cast_signed() > 0x7c00;
        each(elements, |bits| if is_nan(bits) { 0x7fff } else { bits })
    }
}
