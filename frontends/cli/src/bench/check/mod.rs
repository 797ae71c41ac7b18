//! A rank's buffers: filled and poisoned before a call, and checked after it.

mod pattern;
mod values;

use anyccl::{Buffer, Device, Rank};
use anyhow::{Context, Result};

use super::case::{Case, Piece};
use super::data::Data;
use pattern::{Pattern, Tile};
pub use values::hash;

/// The bytes before and after an output that a call must leave alone.
const GUARD_BYTES: usize = 256;
const GUARD: [u8; GUARD_BYTES] = [0xa5; GUARD_BYTES];
/// Data passes to and from the device in pieces that stay in the processor's cache.
const STAGE_BYTES: usize = 1 << 20;

/// A rank's two buffers. A call in place uses only the output.
pub struct Buffers {
    rank: Rank,
    data: Data,
    /// Where data starts in each buffer.
    start: usize,
    input: Buffer<u8>,
    output: Buffer<u8>,
    stage: Vec<u8>,
    found: Vec<u8>,
    pattern: Option<Pattern>,
    /// Differs for each checked call, so that what an earlier call left behind is wrong.
    serial: u64,
}

/// The device addresses that a call takes.
#[derive(Clone, Copy)]
pub struct Addresses {
    pub input: u64,
    pub output: u64,
}

impl Buffers {
    /// Allocates buffers that hold `bytes`, starting `offset` bytes past an aligned address.
    pub fn new(device: &Device, rank: Rank, bytes: u64, offset: u16, data: Data) -> Result<Self> {
        let start = GUARD_BYTES + usize::from(offset);
        let length = start + bytes as usize + GUARD_BYTES;
        // Not zeros, so that its pages are resident before the library's memory is measured.
        let stage = vec![1; length.min(STAGE_BYTES).next_multiple_of(8)];
        let failed = || format!("cannot allocate two buffers of {bytes} bytes; lower -e");
        Ok(Self {
            rank,
            data,
            start,
            input: device.alloc(length).with_context(failed)?,
            output: device.alloc(length).with_context(failed)?,
            found: stage.clone(),
            stage,
            pattern: None,
            serial: 0,
        })
    }

    pub fn both(&self) -> [&Buffer<u8>; 2] {
        [&self.input, &self.output]
    }

    pub fn addresses(&self, case: &Case, in_place: bool) -> Addresses {
        let (input, output) = self.starts(case, in_place);
        let holder = if in_place { &self.output } else { &self.input };
        Addresses {
            input: holder.address() + input as u64,
            output: self.output.address() + output as u64,
        }
    }

    /// Writes a fresh input, and poisons the output. All ranks must call it equally often.
    pub fn fill(&mut self, case: &Case, in_place: bool) -> Result<()> {
        self.serial += 1;
        self.pattern.take_if(|pattern| !pattern.suits(case));
        self.pattern
            .get_or_insert_with(|| Pattern::new(case, self.rank, &self.data));
        for at in self.guards(case, in_place) {
            self.output.write(at, &GUARD)?;
        }

        let inputs = self.input_stretches(case, in_place);
        for stretch in self.output_stretches(case, in_place) {
            let same = |input: &Stretch| (input.at, input.bytes) == (stretch.at, stretch.bytes);
            if !(in_place && inputs.iter().any(same)) {
                self.generate(Tile::Poison, &stretch)?;
                (self.output).write(stretch.at, &self.stage[..stretch.bytes])?;
            }
        }
        self.write_input(Tile::Input, case, in_place)
    }

    /// Writes the input of the timed calls, after `fill`.
    pub fn fill_for_timing(&mut self, case: &Case, in_place: bool) -> Result<()> {
        match case.kind.reduces() {
            true => self.write_input(Tile::Timed, case, in_place),
            false => Ok(()),
        }
    }

    fn write_input(&mut self, tile: Tile, case: &Case, in_place: bool) -> Result<()> {
        for stretch in self.input_stretches(case, in_place) {
            self.generate(tile, &stretch)?;
            let holder = match in_place {
                true => &mut self.output,
                false => &mut self.input,
            };
            holder.write(stretch.at, &self.stage[..stretch.bytes])?;
        }
        Ok(())
    }

    /// Counts the wrong elements, and the changed guard bytes, after one call that followed `fill`.
    pub fn count_wrong(&mut self, case: &Case, in_place: bool) -> Result<u64> {
        let mut wrong = 0;
        for at in self.guards(case, in_place) {
            let mut found = GUARD;
            self.output.read(at, &mut found)?;
            wrong += differences(&found, &GUARD, 1);
        }
        for stretch in self.output_stretches(case, in_place) {
            self.generate(Tile::Expected, &stretch)?;
            let found = &mut self.found[..stretch.bytes];
            self.output.read(stretch.at, found)?;
            let width = case.data_type.bytes() as usize;
            wrong += differences(found, &self.stage[..stretch.bytes], width);
        }
        Ok(wrong)
    }

    /// Where the input and the output start in their buffers, in bytes.
    fn starts(&self, case: &Case, in_place: bool) -> (usize, usize) {
        let shared = case.in_place(self.rank).filter(|_| in_place);
        let (input, output) = shared.unwrap_or_default();
        let at = |elements| self.start + (elements * case.data_type.bytes()) as usize;
        (at(input), at(output))
    }

    /// Where the guards start in the output buffer.
    fn guards(&self, case: &Case, in_place: bool) -> [usize; 2] {
        let bytes = match in_place {
            true => case.bytes(),
            false => case.layout(self.rank).output_length() * case.data_type.bytes(),
        };
        [self.start - GUARD_BYTES, self.start + bytes as usize]
    }

    fn input_stretches(&self, case: &Case, in_place: bool) -> Vec<Stretch> {
        let whole = Piece {
            source: (!case.kind.reduces()).then_some(self.rank),
            range: 0..case.layout(self.rank).input,
        };
        self.cut(case, &[whole], self.starts(case, in_place).0)
    }

    fn output_stretches(&self, case: &Case, in_place: bool) -> Vec<Stretch> {
        let pieces = case.layout(self.rank).output;
        self.cut(case, &pieces, self.starts(case, in_place).1)
    }

    /// Cuts pieces that lie end to end from byte `at` into stretches that fit the stage.
    fn cut(&self, case: &Case, pieces: &[Piece], mut at: usize) -> Vec<Stretch> {
        let width = case.data_type.bytes() as usize;
        let step = self.stage.len() / width;
        let mut stretches = Vec::new();
        for piece in pieces {
            for position in piece.range.clone().step_by(step) {
                let bytes = step.min((piece.range.end - position) as usize) * width;
                stretches.push(Stretch {
                    at,
                    bytes,
                    // Inputs that are reduced share a key, so that their windows line up.
                    key: self.serial << 32 | piece.source.map_or(0, |rank| rank.0.into()),
                    position,
                });
                at += bytes;
            }
        }
        stretches
    }

    fn generate(&mut self, tile: Tile, stretch: &Stretch) -> Result<()> {
        let pattern = self.pattern.as_ref().expect("`fill` makes the pattern");
        let out = &mut self.stage[..stretch.bytes];
        pattern.fill(tile, stretch.key, stretch.position, out)
    }
}

/// The start of what rank 0 gives to the timed calls of a case.
pub fn sample(case: &Case, data: &Data) -> Result<Vec<u8>> {
    let mut bytes = vec![0; 4 * STAGE_BYTES];
    Pattern::new(case, Rank(0), data).fill(Tile::Timed, 0, 0, &mut bytes)?;
    Ok(bytes)
}

/// Bytes of a buffer, and the part of a pattern that belongs there.
struct Stretch {
    at: usize,
    bytes: usize,
    key: u64,
    position: u64,
}

fn differences(found: &[u8], expected: &[u8], width: usize) -> u64 {
    if found == expected {
        return 0;
    }
    let pairs = found.chunks(width).zip(expected.chunks(width));
    pairs.filter(|(found, expected)| found != expected).count() as u64
}

#[cfg(test)]
mod tests {
    use anyccl::planner::Reducer;
    use anyccl::{DataType, Runtime};

    use super::*;
    use crate::bench::data::Made;
    use crate::names::Kind;

    const COUNT: usize = 400_000;
    const CASE: Case = Case {
        kind: Kind::AllReduce,
        data_type: DataType::F32,
        reducer: Reducer::Sum,
        root: Rank(0),
        ranks: 3,
        count: COUNT as u64,
    };

    /// Three filled ranks, and their inputs.
    fn filled(case: &Case) -> (Vec<Buffers>, Vec<Vec<f32>>) {
        let device = Runtime::from_env().unwrap().device("cpu", 0).unwrap();
        let ranks = case.peers().map(|rank| {
            let data = Data::Made(Made::Noise);
            let mut buffers = Buffers::new(&device, rank, case.bytes(), 3, data).unwrap();
            buffers.fill(case, false).unwrap();
            let mut bytes = vec![0; COUNT * 4];
            buffers.input.read(buffers.start, &mut bytes).unwrap();
            let input = bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes);
            (buffers, input.collect())
        });
        ranks.unzip()
    }

    fn sum(inputs: &[Vec<f32>]) -> Vec<f32> {
        let at = |i| inputs.iter().map(|input| input[i]).sum();
        (0..COUNT).map(at).collect()
    }

    fn judge(buffers: &mut Buffers, case: &Case, output: &[f32]) -> usize {
        let bytes: Vec<u8> = output.iter().flat_map(|x| x.to_le_bytes()).collect();
        buffers.output.write(buffers.start, &bytes).unwrap();
        buffers.count_wrong(case, false).unwrap() as usize
    }

    #[test]
    fn only_the_right_sum_passes() {
        let (mut ranks, inputs) = filled(&CASE);
        let buffers = &mut ranks[1];
        let right = sum(&inputs);
        assert_eq!(judge(buffers, &CASE, &[]), COUNT, "nothing written");
        assert_eq!(judge(buffers, &CASE, &right[..COUNT - 1]), 1, "cut short");
        assert_eq!(judge(buffers, &CASE, &right), 0);
        assert_eq!(judge(buffers, &CASE, &sum(&inputs[1..])), COUNT);

        let mut flipped = right.clone();
        flipped[300_000] = f32::from_bits(flipped[300_000].to_bits() ^ 1);
        assert_eq!(judge(buffers, &CASE, &flipped), 1);

        buffers.fill(&CASE, false).unwrap();
        assert!(judge(buffers, &CASE, &right) > COUNT * 9 / 10, "stale");
    }

    #[test]
    fn misplaced_chunks_show_at_any_distance() {
        let (mut ranks, inputs) = filled(&CASE);
        let right = sum(&inputs);
        for distance in [1, 256, 2039, 8192, 1 << 18] {
            let mut moved = right.clone();
            moved.copy_within(..100, distance);
            assert!(judge(&mut ranks[0], &CASE, &moved) > 90, "{distance}");
        }
    }

    #[test]
    fn a_copy_from_the_wrong_rank_shows() {
        let case = Case {
            kind: Kind::Broadcast,
            root: Rank(2),
            ..CASE
        };
        let (mut ranks, inputs) = filled(&case);
        assert_eq!(judge(&mut ranks[0], &case, &inputs[2]), 0);
        assert!(judge(&mut ranks[0], &case, &inputs[1]) > COUNT * 9 / 10);
    }

    #[test]
    fn a_write_beside_the_output_shows() {
        let (mut ranks, inputs) = filled(&CASE);
        let buffers = &mut ranks[0];
        buffers.output.write(buffers.start - 1, &[0]).unwrap();
        let too_long = [sum(&inputs), vec![0.0]].concat();
        assert_eq!(judge(buffers, &CASE, &too_long), 1 + 4);
    }
}
