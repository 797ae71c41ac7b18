//! Writes planes, in the forms of [`Form`].

use std::iter::zip;

use crate::format::{Form, LINE, Line};
use crate::planes;
use crate::sample::{self, Choice, Code};
use crate::vector::{Vector, by_code, unnamed};

/// An element has at most eight bytes, and may lie among runs at each halving.
const MOST_CHOICES: usize = 6;

struct Encoder<'a, V> {
    vector: V,
    frame: &'a mut Vec<u8>,
}

/// The block must have an even number of lines.
pub(crate) fn block(
    vector: impl Vector,
    block: &[Line],
    scratch: &mut [Line],
    frame: &mut Vec<u8>,
) {
    Encoder { vector, frame }.halves::<1>(block, scratch, 0);
}

impl<V: Vector> Encoder<'_, V> {
    fn plane(&mut self, plane: &[Line], scratch: &mut [Line], depth: usize) {
        if plane.len() < 2 || depth >= MOST_CHOICES {
            return self.raw(plane);
        }
        let start = self.frame.len();
        let choice = self.vector.run(
            #[inline(always)]
            || sample::choose(plane, depth < MOST_CHOICES - 1),
        );
        match choice {
            Choice::Raw => return self.raw(plane),
            Choice::Halved => self.halves::<0>(plane, scratch, depth),
            Choice::Runs(byte) => self.runs(plane, byte, scratch, depth),
            Choice::Centered(code) => self.centered(plane, &code, scratch),
            Choice::Stripped(bits, code) => self.stripped(plane, bits, &code, scratch),
            Choice::Coded(code) => self.coded(plane, &code.bits, &code.symbols, scratch),
        }
        if self.frame.len() - start > plane.len() * LINE {
            self.frame.truncate(start);
            self.raw(plane);
        }
    }

    fn raw(&mut self, plane: &[Line]) {
        self.frame.push(Form::RAW);
        self.frame.extend(plane.as_flattened());
    }

    fn halves<const ROTATION: u32>(&mut self, plane: &[Line], scratch: &mut [Line], depth: usize) {
        (self.frame).push([Form::HALVED, Form::ROTATED][ROTATION as usize]);
        let (low, scratch) = scratch.split_at_mut(plane.len().div_ceil(2));
        let (high, scratch) = scratch.split_at_mut(low.len());
        self.vector.run(
            #[inline(always)]
            || planes::halve::<ROTATION>(plane, low, high),
        );
        for half in [low, high] {
            pad(half, plane.len() * LINE / 2);
            self.plane(half, scratch, depth + 1);
        }
    }

    fn runs(&mut self, plane: &[Line], byte: u8, scratch: &mut [Line], depth: usize) {
        self.frame.extend([Form::RUNS, byte]);
        let (vector, marks) = (self.vector, self.zeros(plane.len().div_ceil(8)));
        let mut count = 0;
        vector.run(
            #[inline(always)]
            || {
                for (index, line) in plane.iter().enumerate() {
                    if vector.equal(line, byte) != u64::MAX {
                        marks[index / 8] |= 1 << (index % 8);
                        scratch[count] = *line;
                        count += 1;
                    }
                }
            },
        );
        let (others, scratch) = scratch.split_at_mut(count);
        self.plane(others, scratch, depth + 1);
    }

    fn centered(&mut self, plane: &[Line], code: &Code, scratch: &mut [Line]) {
        self.frame.push(Form::CENTERED);
        let (differences, scratch) = scratch.split_at_mut(plane.len());
        let (vector, means) = (self.vector, self.zeros(plane.len()));
        vector.run(
            #[inline(always)]
            || {
                for (line, (mean, difference)) in zip(plane, zip(means, &mut *differences)) {
                    (*mean, *difference) = planes::center(line);
                }
            },
        );
        self.coded(differences, &code.bits, &code.symbols, scratch);
    }

    fn stripped(&mut self, plane: &[Line], bits: u8, code: &Code, scratch: &mut [Line]) {
        self.frame.extend([Form::STRIPPED, bits]);
        let (high, scratch) = scratch.split_at_mut(plane.len());
        let bytes = planes::stripped_lines(plane.len(), bits) * LINE;
        let (vector, low) = (self.vector, self.zeros(bytes).as_chunks_mut().0);
        vector.run(
            #[inline(always)]
            || planes::strip(plane, bits, low, high),
        );
        self.coded(high, &code.bits, &code.symbols, scratch);
    }

    /// Takes the bits of each level, and the symbols of all.
    fn coded(&mut self, plane: &[Line], levels: &[u8], symbols: &[u8], scratch: &mut [Line]) {
        let (bits, further) = match levels {
            [bits @ 1..=4, further @ ..] if !plane.is_empty() => (*bits, further),
            _ => return self.raw(plane),
        };
        let (own, later) = symbols.split_at((1 << bits) - 1);
        self.frame.extend([Form::CODED, bits]);
        self.frame.extend(own);
        let level = [
            Self::level::<1>,
            Self::level::<2>,
            Self::level::<3>,
            Self::level::<4>,
        ];
        let bytes = level[usize::from(bits) - 1](self, plane, own, scratch.as_flattened_mut());
        let (others, scratch) = scratch.split_at_mut(bytes.div_ceil(LINE));
        pad(others, bytes);
        self.coded(others, further, later, scratch);
    }

    /// Writes the masks, gathers the bytes that have no symbol in `others`, and counts those.
    fn level<const BITS: usize>(&mut self, plane: &[Line], own: &[u8], others: &mut [u8]) -> usize {
        let symbols = by_code(own);
        let (vector, room) = (self.vector, self.zeros(plane.len() * BITS * 8));
        vector.run(
            #[inline(always)]
            move || {
                let mut count = 0;
                let room = room.as_chunks_mut().0.as_chunks_mut::<BITS>().0;
                for (line, room) in zip(plane, room) {
                    let masks = vector.codes::<BITS>(line, &symbols);
                    *room = masks.map(u64::to_le_bytes);
                    let unnamed = unnamed(masks);
                    let next = others[count..].first_chunk_mut();
                    vector.gather(line, unnamed, next.expect("scratch has a line to spare"));
                    count += unnamed.count_ones() as usize;
                }
                count
            },
        )
    }

    fn zeros(&mut self, bytes: usize) -> &mut [u8] {
        let start = self.frame.len();
        self.frame.resize(start + bytes, 0);
        &mut self.frame[start..]
    }
}

/// Repeats the last of so many bytes, so that nothing of an earlier chunk gets into the frame.
fn pad(plane: &mut [Line], bytes: usize) {
    if let ([.., last], rest) = plane.as_flattened_mut().split_at_mut(bytes) {
        rest.fill(*last);
    }
}
