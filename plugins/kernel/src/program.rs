//! Packs a submission into one segment for each block of the executor.

use std::mem::offset_of;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyccl_plugin_api::abi::{
    self, INLINE_BYTES, LaunchArguments, NO_BUFFER, NO_LINK, Operand, Relocation, Submission,
};
use anyccl_plugin_api::{Error, Result};
use bytemuck::{NoUninit, bytes_of, cast_slice, cast_slice_mut};

use crate::Grid;
use crate::arrays::{Arrays, range};
use crate::layout::{
    ARGUMENT_WORDS, Changes, End, Header, Lane, Loop, MAX_BLOCKS, MAX_THREADS, Method,
    MovableOperand, Patch, Recipe, SHARED_WORDS, SIGNATURE, Segment, Step, Watch,
};
use crate::recipe::operand_counts;

const HEADER_WORDS: usize = words::<Header>();
const STAGED_WORDS: usize = HEADER_WORDS + words::<Changes>();
/// Enough for the executor's three roles. Small blocks start sooner, and more of them fit.
const FEW_THREADS: u32 = 256;

/// A submission in the form that [`EXECUTE`](crate::EXECUTE) runs.
#[derive(Debug)]
pub struct Program {
    /// A `Header`, then the segments, and then the patches if it must be staged.
    words: Vec<u64>,
    header: Header,
    changes: Changes,
    grid: Grid,
    longest_segment: usize,
    /// Those that the host makes, with words that count from the header.
    patches: Vec<Patch>,
    id: u64,
}

impl Program {
    /// Shares the lanes among at most `max_blocks` blocks. `is_fnuz` gives 8-bit floats that
    /// format. `buffers` is empty unless it is to be [prepared](anyccl_plugin_api::Prepared).
    ///
    /// # Safety
    ///
    /// The submission's arrays must have the lengths that it states.
    pub unsafe fn new(
        submission: &Submission,
        relocations: &[Relocation],
        buffers: &[u8],
        max_blocks: u32,
        is_fnuz: bool,
    ) -> Result<Self> {
        // SAFETY: the submission's arrays have their stated lengths, and `arrays` does not outlive
        // this call.
        let arrays = unsafe { Arrays::new(submission) };
        let blocks = (max_blocks as usize).clamp(1, MAX_BLOCKS);
        let blocks = blocks.min(arrays.lanes.len());
        if blocks == 0 {
            return Err(Error::invalid("a submission has no lanes"));
        }
        let mut packer = Packer {
            arrays,
            words: Vec::with_capacity(most_words(&arrays)),
            healths: Vec::new(),
            relocations,
            movables: Vec::new(),
            buffers,
            patches: Vec::new(),
            segment: 0,
            most_tiles: 0,
            is_fnuz,
        };
        packer.words.resize(HEADER_WORDS, 0);
        let (mut starts, mut patch_starts) = ([0; MAX_BLOCKS + 4], [0; MAX_BLOCKS + 4]);
        let mut longest_segment = 0;
        let assigned = arrays.assign(blocks);
        for (block, lanes) in assigned.chunk_by(|a, b| a.0 == b.0).enumerate() {
            packer.segment(lanes.iter().map(|&(_, lane)| lane))?;
            longest_segment = longest_segment.max(packer.words.len() - packer.segment);
            if packer.words.len() + packer.patches.len() > u32::MAX as usize {
                return Err(Error::unsupported("a group is too large: split it"));
            }
            starts[block + 1] = (packer.words.len() - HEADER_WORDS) as u32;
            patch_starts[block + 1] = packer.patches.len() as u32;
        }
        let header = Header {
            staged: 0,
            workspace: 0,
            starts,
        };
        put(&mut packer.words, header);

        let (mut words, mut patches, mut id) = (packer.words, packer.patches, 0);
        let length = words.len() - HEADER_WORDS;
        if length <= ARGUMENT_WORDS {
            for (block, start) in starts.into_iter().enumerate().take(blocks) {
                let own = patch_starts[block] as usize..patch_starts[block + 1] as usize;
                (patches[own].iter_mut()).for_each(|each| each.word += HEADER_WORDS as u32 + start);
            }
        } else if !patches.is_empty() {
            // It orders nothing.
            static NEXT_ID: AtomicU64 = AtomicU64::new(1);
            id = NEXT_ID.fetch_add(1, Relaxed);
            let patches = std::mem::take(&mut patches).into_iter();
            words.extend(patches.map(bytemuck::cast::<_, u64>));
            words.resize(words.len().next_multiple_of(2), 0);
        }
        let small = packer.most_tiles <= FEW_THREADS.into();
        Ok(Self {
            words,
            header,
            changes: Changes {
                shifts: [0; 2],
                signature: 0,
                starts: patch_starts.map(|start| start + length as u32),
            },
            grid: Grid {
                blocks: blocks as u32,
                threads: if small { FEW_THREADS } else { MAX_THREADS },
            },
            longest_segment,
            patches,
            id,
        })
    }

    /// Gives a prepared program the buffers and the signature of the next call.
    pub fn set(&mut self, arguments: &LaunchArguments) {
        let last = std::mem::replace(&mut self.changes.shifts, arguments.shifts);
        self.changes.signature = arguments.signature.into();
        for patch in &self.patches {
            let (words, buffer) = (
                &mut self.words[patch.word as usize..],
                patch.buffer as usize,
            );
            if patch.buffer == SIGNATURE {
                let step = cast_slice_mut::<_, u32>(words);
                step[offset_of!(Step, signature) / 4] = arguments.signature;
            } else {
                let shift = arguments.shifts[buffer].wrapping_sub(last[buffer]);
                words[0] = words[0].wrapping_add(shift);
            }
        }
    }

    /// A number of its own if it is prepared and must be staged, and else zero. What such a program
    /// stages never changes.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The grid to launch.
    pub fn grid(&self) -> Grid {
        self.grid
    }

    /// The kernel's arguments, if the whole program fits in them.
    pub fn arguments(&self) -> Option<&[u64]> {
        (self.segments().len() <= ARGUMENT_WORDS).then_some(&self.words)
    }

    /// What a staging buffer must hold after its receipts.
    pub fn segments(&self) -> &[u64] {
        &self.words[HEADER_WORDS..]
    }

    /// Whether the kernel needs a workspace: device memory as large as the segments.
    pub fn needs_workspace(&self) -> bool {
        self.longest_segment > SHARED_WORDS
    }

    /// The kernel's arguments, for a program in the staging buffer at `staged`.
    pub fn staged_arguments(&self, staged: u64, workspace: u64) -> [u64; STAGED_WORDS] {
        let mut header = self.header;
        (header.staged, header.workspace) = (staged, workspace);
        let mut arguments = [0; _];
        put(&mut arguments, header);
        put(&mut arguments[HEADER_WORDS..], self.changes);
        arguments
    }
}

struct Packer<'a> {
    is_fnuz: bool,
    arrays: Arrays<'a>,
    words: Vec<u64>,
    /// Where the segment that is being packed starts.
    segment: usize,
    /// The communicators of that segment, in order.
    healths: Vec<u64>,
    relocations: &'a [Relocation],
    /// The operands of that segment that have one.
    movables: Vec<MovableOperand>,
    buffers: &'a [u8],
    patches: Vec<Patch>,
    most_tiles: u64,
}

/// The link ends of one lane.
struct Ends<'a> {
    ends: &'a [abi::LinkEnd],
    first_in_submission: u32,
    first_in_segment: u32,
}

impl<'a> Packer<'a> {
    fn segment(&mut self, lanes: impl Iterator<Item = &'a abi::Lane> + Clone) -> Result<()> {
        self.segment = self.words.len();
        let lane_count = lanes.clone().count();
        let first_lane = self.segment + words::<Segment>();
        self.words
            .resize(first_lane + lane_count * words::<Lane>(), 0);
        let mut healths = std::mem::take(&mut self.healths);
        healths.clear();
        healths.extend(lanes.clone().map(|lane| lane.health));
        healths.sort_unstable();
        healths.dedup();
        if healths.len() > u16::MAX.into() {
            return Err(Error::unsupported("a group is too large: split it"));
        }
        let watch = |lane: &abi::Lane| healths.partition_point(|&health| health < lane.health);
        let mut end_count = 0;
        for lane in lanes.clone() {
            for end in self.arrays.ends_of(lane)? {
                let relocation = self.relocation(end.control);
                self.push(End {
                    control: end.control,
                    payload: end.payload,
                    position: relocation.map_or(0, |found| found.forwarding),
                    limit: relocation.map_or(0, |found| found.key),
                    slot_bytes: end.slot_bytes,
                    produces: (end.flags & abi::END_PRODUCES != 0).into(),
                    flags: end.flags as u8,
                    lent: 0,
                    watch: watch(lane) as u16,
                });
                end_count += 1;
            }
        }
        for &health in &healths {
            self.push(Watch { health, stopped: 0 });
        }

        let mut first_end = 0;
        for (index, lane) in lanes.enumerate() {
            let packed = Lane {
                watch: watch(lane) as u32,
                ..self.lane(lane, first_end)?
            };
            let start = first_lane + index * words::<Lane>();
            put(&mut self.words[start..], packed);
            first_end += lane.end_count;
        }
        let header = Segment {
            lane_count: lane_count as u32,
            end_count,
            watch_count: healths.len() as u32,
            movables: self.push_movables(),
        };
        put(&mut self.words[self.segment..], header);
        self.healths = healths;
        // The kernel fetches a staged segment 16 bytes at a time.
        self.words.resize(self.words.len().next_multiple_of(2), 0);
        Ok(())
    }

    /// Packs from the back, so that each loop and step knows its successor.
    fn lane(&mut self, lane: &abi::Lane, first_in_segment: u32) -> Result<Lane> {
        let arrays = self.arrays;
        let ends = Ends {
            ends: arrays.ends_of(lane)?,
            first_in_submission: lane.first_end,
            first_in_segment,
        };
        let mut packed = Lane::default();
        let loops = range(arrays.loops, lane.first_loop, lane.loop_count, "loops")?;
        for looped in loops.iter().rev() {
            let steps = range(arrays.steps, looped.first_step, looped.step_count, "steps")?;
            let mut first_step = 0;
            for step in steps.iter().rev() {
                first_step = self.step(looped, step, &ends, first_step)?;
            }
            if first_step != 0 && looped.rounds != 0 {
                packed.step = first_step;
                packed.r#loop = self.push(Loop {
                    rounds: looped.rounds,
                    next: packed.r#loop,
                    first_step,
                });
            }
        }
        packed.finished = u64::from(packed.r#loop == 0);
        Ok(packed)
    }

    /// Returns where the step lies, or `next` if it would change nothing.
    fn step(
        &mut self,
        looped: &abi::Loop,
        step: &abi::Step,
        ends: &Ends,
        next: u32,
    ) -> Result<u32> {
        let (sources, destinations) = operand_counts(step.source_count, step.destination_count)?;
        let count = (sources + destinations) as u32;
        let operands = range(self.arrays.operands, step.first_operand, count, "operands")?;
        let flags = operands.iter().map(|operand| operand.flags);
        let mut recipe = Recipe::new(&looped.arithmetic, step.count, step.divisor, sources, flags);
        if self.is_fnuz {
            recipe.use_fnuz();
        }

        recipe.loans = count_loans(&operands[sources..])?;
        recipe.destinations -= recipe.loans;
        let is_lent = |operand: &Operand| operand.flags & abi::OPERAND_LENT != 0;
        recipe.has_lent = operands.iter().any(is_lent).into();

        let start = self.words.len();
        let (movables, patches) = (self.movables.len(), self.patches.len());
        self.words.resize(start + words::<Step>(), 0);
        for (index, operand) in operands.iter().enumerate() {
            let copied = index > 0 && recipe.method == Method::Copy;
            if copied && same_memory(operand, &operands[0], looped.rounds) {
                recipe.destinations -= 1;
                continue;
            }
            let end = ends.find(operand.end, index >= sources, recipe.operand_bytes(index))?;
            let word = self.push(Operand { end, ..*operand });
            if let Some(&buffer @ ..NO_BUFFER) =
                self.buffers.get(step.first_operand as usize + index)
            {
                self.patches.push(Patch {
                    word: word + offset_of!(Operand, address) as u32 / 8,
                    buffer: buffer.into(),
                });
            }
            if let Some(found) = self.relocation(operand.address).filter(|_| end == NO_LINK) {
                self.movables.push(MovableOperand {
                    forwarding: found.forwarding,
                    key: found.key,
                    word: u64::from(word) + offset_of!(Operand, address) as u64 / 8,
                    offset: operand.address - found.address,
                });
            }
        }
        if !recipe.has_effect() {
            self.words.truncate(start);
            self.movables.truncate(movables);
            self.patches.truncate(patches);
            return Ok(next);
        }
        if !self.buffers.is_empty() {
            self.patches.push(Patch {
                word: (start - self.segment) as u32,
                buffer: SIGNATURE,
            });
        }
        self.most_tiles = self.most_tiles.max(recipe.tiles());
        let packed = Step {
            recipe,
            next,
            signature: looped.signature,
        };
        put(&mut self.words[start..], packed);
        Ok((start - self.segment) as u32)
    }

    /// The one whose range holds `address`.
    fn relocation(&self, address: u64) -> Option<&'a Relocation> {
        let after = (self.relocations).partition_point(|each| each.address <= address);
        let last = self.relocations[..after].last();
        last.filter(|found| address - found.address < found.bytes)
    }

    /// Returns the segment's `movables`.
    fn push_movables(&mut self) -> u32 {
        if self.relocations.is_empty() {
            return 0;
        }
        let count = self.push(self.movables.len() as u64);
        self.words.extend(cast_slice::<_, u64>(&self.movables));
        self.movables.clear();
        count
    }

    /// Returns where in the segment the value lies.
    fn push<T: NoUninit>(&mut self, value: T) -> u32 {
        let start = self.words.len();
        self.words.resize(start + words::<T>(), 0);
        put(&mut self.words[start..], value);
        (start - self.segment) as u32
    }
}

impl Ends<'_> {
    /// Checks an operand's end, since a fault in a kernel would end the whole application's use of
    /// the device, and gives its index in the segment.
    fn find(&self, end: u32, produces: bool, bytes: u64) -> Result<u32> {
        if end == NO_LINK {
            return Ok(NO_LINK);
        }
        let index = end.wrapping_sub(self.first_in_submission);
        let fault = match self.ends.get(index as usize) {
            None => "belongs to another lane",
            Some(found) if (found.flags & abi::END_PRODUCES != 0) != produces => {
                "goes the other way"
            }
            Some(found) if bytes > u64::from(found.slot_bytes).max(INLINE_BYTES as u64) => {
                "has smaller slots"
            }
            Some(_) => return Ok(self.first_in_segment + index),
        };
        Err(Error::invalid(format!(
            "a step moves {bytes} bytes through link end {end}, which {fault}"
        )))
    }
}

fn count_loans(destinations: &[Operand]) -> Result<u8> {
    let is_written = |operand: &Operand| operand.flags & abi::OPERAND_LENT == 0;
    let lent = &destinations[destinations.iter().take_while(|to| is_written(to)).count()..];
    match lent.iter().all(|to| !is_written(to) && to.end != NO_LINK) {
        true => Ok(lent.len() as u8),
        false => Err(Error::invalid(
            "lent destinations must be links, and their step's last operands",
        )),
    }
}

fn same_memory(a: &Operand, b: &Operand, rounds: u64) -> bool {
    let local = a.end == NO_LINK && b.end == NO_LINK;
    local && a.address == b.address && (a.stride == b.stride || rounds == 1)
}

/// The room that the program needs, unless its parts refer to an entry twice.
fn most_words(arrays: &Arrays) -> usize {
    let per_lane = words::<Segment>() + words::<Lane>() + words::<Watch>() + 1;
    HEADER_WORDS
        + arrays.lanes.len() * per_lane
        + arrays.loops.len() * words::<Loop>()
        + arrays.steps.len() * words::<Step>()
        + arrays.operands.len() * words::<Operand>()
        + arrays.ends.len() * words::<End>()
}

const fn words<T>() -> usize {
    const { assert!(size_of::<T>().is_multiple_of(8)) };
    size_of::<T>() / 8
}

fn put<T: NoUninit>(place: &mut [u64], value: T) {
    cast_slice_mut(&mut place[..words::<T>()]).copy_from_slice(bytes_of(&value));
}
