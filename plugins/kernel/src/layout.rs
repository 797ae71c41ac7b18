//! The data that the host gives the kernels, as `device/layout.h` declares it.
//!
//! Each block of the executor has a segment of 64-bit words: a [`Segment`], its [`Lane`]s, their
//! [`End`]s and [`Watch`]es, and then [`Loop`]s and [`Step`]s, each step followed by its operands.
//! These refer to each other by their word within the segment, where zero means none. The block
//! works on a copy, in which it keeps its progress. No structure has padding.

use anyccl_plugin_api::abi::MAX_OPERANDS;
use bytemuck::NoUninit;

/// The most threads in a block.
pub const MAX_THREADS: u32 = 512;
/// The most blocks of the executor. They must all be resident at once.
pub const MAX_BLOCKS: usize = 32;
/// The longest segment that a block keeps in shared memory.
pub const SHARED_WORDS: usize = 2048;
/// The most words of segments that fit in 4 KiB of kernel arguments, after the [`Header`].
pub const ARGUMENT_WORDS: usize = 492;
/// A staging buffer starts with a 32-bit receipt for each block, which the block sets to one when
/// it has finished with the buffer and the workspace. The segments follow, and then the patches.
pub const RECEIPT_BYTES: usize = 4 * MAX_BLOCKS;

/// The `buffer` of a [`Patch`] that sets a signature.
pub const SIGNATURE: u32 = 2;

/// The `operation` of a reduction whose sources have weights.
pub const WEIGHTED: u8 = 4;

/// How the kernel combines 16 bytes of each source.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit)]
pub enum Method {
    /// Not at all.
    Copy,
    /// As four 32-bit integers, which may be expanded 8-bit ones.
    Integer32,
    /// As two 64-bit integers.
    Integer64,
    /// As four `f32`, which may be expanded narrow floats.
    Float32,
    /// As two `f64`.
    Float64,
    /// As eight `f16`.
    Halves,
    /// As eight `bf16`.
    BrainHalves,
}

/// A reduction without its addresses.
#[repr(C)]
#[derive(Clone, Copy, Debug, NoUninit)]
pub struct Recipe {
    /// The number of elements. A copy counts bytes.
    pub count: u64,
    /// The scale, as the method holds a value.
    pub scale: u64,
    /// If not zero, the address of the element that replaces `scale`.
    pub scale_address: u64,
    /// The divisor, or zero.
    pub divisor: u32,
    /// A bit for each operand that holds `f32` instead of a narrow float.
    pub wide: u16,
    /// A bit for each source that is scaled.
    pub scaled: u8,
    /// The ABI's `DataType`.
    pub data_type: u8,
    /// The ABI's `Operator`, or [`WEIGHTED`].
    pub operation: u8,
    /// How the sources combine.
    pub method: Method,
    /// The size of an element of an operand that is not wide.
    pub element_bytes: u8,
    /// The elements that the method takes at a time.
    pub unit: u8,
    /// The number of sources.
    pub sources: u8,
    /// The number of destinations that are written.
    pub destinations: u8,
    /// The number of lent destinations, which follow those.
    pub loans: u8,
    /// One if any source or destination may be lent.
    pub has_lent: u8,
}

/// The arguments of [`REDUCE`](crate::REDUCE).
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ReduceArguments {
    /// What to do.
    pub recipe: Recipe,
    /// The sources, and straight after them the destinations.
    pub addresses: [u64; 2 * MAX_OPERANDS],
    /// The flags of the sources, which hold their weights.
    pub flags: [u32; MAX_OPERANDS],
}

/// The arguments of [`SERVE`](crate::SERVE), which takes one block.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ServeArguments {
    /// The address of the `Mailbox`.
    pub mailbox: u64,
    /// The address of the communicator's `Health`.
    pub health: u64,
    /// Names the call to the host.
    pub ticket: u64,
}

/// The start of the arguments of [`EXECUTE`](crate::EXECUTE).
#[repr(C)]
#[derive(Clone, Copy, Debug, NoUninit)]
pub struct Header {
    /// The address of the staging buffer, or zero if the segments follow this header.
    pub staged: u64,
    /// Device memory for the segments that are too long for shared memory.
    pub workspace: u64,
    /// The word at which each block's segment starts, and the last one ends. All are even.
    pub starts: [u32; MAX_BLOCKS + 4],
}

/// What follows the [`Header`] of a staged program. Its buffer is the same from launch to launch, so
/// each block makes these changes to its copy.
#[repr(C)]
#[derive(Clone, Copy, Debug, NoUninit)]
pub struct Changes {
    /// What is added to the addresses in each of the call's buffers.
    pub shifts: [u64; 2],
    /// The signature of every step.
    pub signature: u64,
    /// The word at which each block's [`Patch`]es start, and the last one's end.
    pub starts: [u32; MAX_BLOCKS + 4],
}

/// A part of a prepared segment that differs from launch to launch.
#[repr(C)]
#[derive(Clone, Copy, Debug, NoUninit)]
pub struct Patch {
    /// That of an address, or the first of a step.
    pub word: u32,
    /// The buffer that the address lies in, or [`SIGNATURE`] for a step.
    pub buffer: u32,
}

/// The start of a segment.
#[repr(C)]
#[derive(Clone, Copy, Debug, NoUninit)]
pub struct Segment {
    /// How many lanes follow.
    pub lane_count: u32,
    /// How many ends follow the lanes.
    pub end_count: u32,
    /// How many watches follow the ends.
    pub watch_count: u32,
    /// Zero if nothing can move. Else the word that counts the `MovableOperand`s, which follow it.
    pub movables: u32,
}

/// An operand whose memory can move.
#[repr(C)]
#[derive(Clone, Copy, Debug, NoUninit)]
pub struct MovableOperand {
    /// As in the ABI's `Relocation`.
    pub forwarding: u64,
    /// As in the ABI's `Relocation`.
    pub key: u64,
    /// The word of the segment that holds its address.
    pub word: u64,
    /// How far that is from the start of the memory.
    pub offset: u64,
}

/// A lane and its progress.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, NoUninit)]
pub struct Lane {
    /// The round of its loop.
    pub round: u64,
    /// Its loop.
    pub r#loop: u32,
    /// Its next step.
    pub step: u32,
    /// The index of its communicator's watch.
    pub watch: u32,
    /// How many turns it has waited for its next step.
    pub waits: u32,
    /// One once it takes no more turns.
    pub finished: u64,
}

/// What a block knows of one communicator's health.
#[repr(C)]
#[derive(Clone, Copy, Debug, NoUninit)]
pub struct Watch {
    /// The address of the `Health`.
    pub health: u64,
    /// Zero until a thread has seen an abort or a wrong tag. Two while the block owes a wait for
    /// the abort.
    pub stopped: u64,
}

/// A link end and its progress.
#[repr(C)]
#[derive(Clone, Copy, Debug, NoUninit)]
pub struct End {
    /// The address of the `LinkControl`.
    pub control: u64,
    /// The address of the payload ring.
    pub payload: u64,
    /// Its next chunk. At first, the address of its `Forwarding`, or zero if it cannot move.
    pub position: u64,
    /// The chunks before this one are known to be ready. At first, the key of that.
    pub limit: u64,
    /// For a producer, the count of chunks up to its last lent one. For a consumer, not zero if its
    /// chunk may be lent. At first, zero.
    pub lent: u64,
    /// The distance between payloads.
    pub slot_bytes: u32,
    /// One for the producer's end.
    pub produces: u8,
    /// Its `END_*` bits.
    pub flags: u8,
    /// The index of its communicator's watch.
    pub watch: u16,
}

/// A loop.
#[repr(C)]
#[derive(Clone, Copy, Debug, NoUninit)]
pub struct Loop {
    /// How often its steps run.
    pub rounds: u64,
    /// The lane's next loop.
    pub next: u32,
    /// Its first step.
    pub first_step: u32,
}

/// A step. The ABI's operands follow it, with `end` counted within the segment.
#[repr(C)]
#[derive(Clone, Copy, Debug, NoUninit)]
pub struct Step {
    /// What to do.
    pub recipe: Recipe,
    /// The loop's next step.
    pub next: u32,
    /// The call's signature.
    pub signature: u32,
}

/// Added to the type of an 8-bit float in the format FNUZ.
pub const FNUZ: u8 = 2;
