//! Reads planes, in the forms of [`Form`]. It trusts nothing in a frame, and allocates nothing.

use std::iter::zip;

use crate::format::{Damaged, Form, LINE, Line, MOST_DEPTH};
use crate::planes;
use crate::vector::{Vector, by_code, unnamed};

type Result<T = ()> = std::result::Result<T, Damaged>;

struct Decoder<'a, V> {
    vector: V,
    /// What is left of the frame.
    rest: &'a [u8],
    depth: usize,
}

/// Takes a block's plane off the front of `frame`.
pub(crate) fn block(
    vector: impl Vector,
    frame: &mut &[u8],
    block: &mut [Line],
    scratch: &mut [Line],
) -> Result {
    let mut decoder = Decoder {
        vector,
        rest: frame,
        depth: 0,
    };
    decoder.plane(block, scratch)?;
    *frame = decoder.rest;
    Ok(())
}

impl<'a, V: Vector> Decoder<'a, V> {
    /// Any form but the raw one.
    fn plane(&mut self, plane: &mut [Line], scratch: &mut [Line]) -> Result {
        match self.byte()? {
            Form::ROTATED => self.halves::<1>(plane, scratch),
            Form::HALVED => self.halves::<0>(plane, scratch),
            Form::RUNS => self.runs(plane, scratch),
            Form::CENTERED => self.centered(plane, scratch),
            Form::STRIPPED => self.stripped(plane, scratch),
            Form::CODED => match self.byte()? {
                1 => self.coded::<1>(plane, scratch),
                2 => self.coded::<2>(plane, scratch),
                3 => self.coded::<3>(plane, scratch),
                4 => self.coded::<4>(plane, scratch),
                _ => Err(Damaged),
            },
            _ => Err(Damaged),
        }
    }

    /// Gives the next plane, in the frame or at the front of `scratch`, which it then shortens.
    fn inner<'b>(&mut self, lines: usize, scratch: &mut &'b mut [Line]) -> Result<&'b [Line]>
    where
        'a: 'b,
    {
        if let [Form::RAW, rest @ ..] = self.rest {
            self.rest = rest;
            return self.lines(lines);
        }
        self.depth += 1;
        let plane = scratch.split_off_mut(..lines).ok_or(Damaged)?;
        if self.depth > MOST_DEPTH {
            return Err(Damaged);
        }
        self.plane(plane, scratch)?;
        self.depth -= 1;
        Ok(plane)
    }

    fn halves<const ROTATION: u32>(&mut self, plane: &mut [Line], scratch: &mut [Line]) -> Result {
        let scratch = &mut &mut *scratch;
        let low = self.inner(plane.len().div_ceil(2), scratch)?;
        let high = self.inner(low.len(), scratch)?;
        self.vector.run(
            #[inline(always)]
            || planes::join::<ROTATION>(low, high, plane),
        );
        Ok(())
    }

    fn runs(&mut self, plane: &mut [Line], scratch: &mut [Line]) -> Result {
        let run = [self.byte()?; LINE];
        let marks = self.take(plane.len().div_ceil(8))?;
        let is_other = |index: usize| marks[index / 8] >> (index % 8) & 1 == 1;
        let count = (0..plane.len()).filter(|&index| is_other(index)).count();
        let mut others = self.inner(count, &mut &mut *scratch)?.iter();
        self.vector.run(
            #[inline(always)]
            || {
                for (index, line) in plane.iter_mut().enumerate() {
                    let other = is_other(index).then(|| others.next()).flatten();
                    *line = *other.unwrap_or(&run);
                }
            },
        );
        Ok(())
    }

    fn centered(&mut self, plane: &mut [Line], scratch: &mut [Line]) -> Result {
        let means = self.take(plane.len())?;
        let differences = self.inner(plane.len(), &mut &mut *scratch)?;
        self.vector.run(
            #[inline(always)]
            || {
                for (line, (difference, &mean)) in zip(plane, zip(differences, means)) {
                    *line = planes::add(difference, mean);
                }
            },
        );
        Ok(())
    }

    fn stripped(&mut self, plane: &mut [Line], scratch: &mut [Line]) -> Result {
        let bits = self.byte()?;
        let low = self.lines(planes::stripped_lines(plane.len(), bits))?;
        let high = self.inner(plane.len(), &mut &mut *scratch)?;
        self.vector.run(
            #[inline(always)]
            || planes::unstrip(low, high, bits, plane),
        );
        Ok(())
    }

    fn coded<const BITS: usize>(&mut self, plane: &mut [Line], scratch: &mut [Line]) -> Result {
        let symbols = by_code(self.take((1 << BITS) - 1)?);
        let all = self.take(plane.len() * BITS * 8)?.as_chunks().0;
        let all = all.as_chunks::<BITS>().0.iter();
        let all = all.map(|masks| masks.map(u64::from_le_bytes));
        let count = |masks: [u64; BITS]| unnamed(masks).count_ones() as usize;
        let vector = self.vector;
        let bytes = vector.run(
            #[inline(always)]
            || all.clone().map(count).sum::<usize>(),
        );
        let others = self.inner(bytes.div_ceil(LINE), &mut &mut *scratch)?;
        vector.run(
            #[inline(always)]
            move || {
                let (mut others, mut last) = (others.as_flattened(), [0; LINE]);
                for (line, masks) in zip(plane, all) {
                    let next = others.first_chunk().unwrap_or_else(|| {
                        last[..others.len()].copy_from_slice(others);
                        &last
                    });
                    vector.restore(masks, &symbols, next, line);
                    others = &others[count(masks)..];
                }
            },
        );
        Ok(())
    }

    fn take(&mut self, bytes: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..bytes).ok_or(Damaged)
    }

    fn lines(&mut self, count: usize) -> Result<&'a [Line]> {
        Ok(self.take(count * LINE)?.as_chunks().0)
    }

    fn byte(&mut self) -> Result<u8> {
        Ok(self.take(1)?[0])
    }
}
