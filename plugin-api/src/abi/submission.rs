use abi_stable::StableAbi;

use super::Arithmetic;

/// All the work of one group on one device, as flat arrays that refer to each other by index.
/// Every address in it is a device address.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Submission {
    /// The lanes.
    pub lanes: *const Lane,
    /// How many lanes there are. At least one.
    pub lane_count: usize,
    /// The loops of all lanes.
    pub loops: *const Loop,
    /// How many loops there are.
    pub loop_count: usize,
    /// The steps of all loops.
    pub steps: *const Step,
    /// How many steps there are.
    pub step_count: usize,
    /// The operands of all steps.
    pub operands: *const Operand,
    /// How many operands there are.
    pub operand_count: usize,
    /// The link ends of all lanes.
    pub ends: *const LinkEnd,
    /// How many link ends there are.
    pub end_count: usize,
    /// How many ranks may each have a submission on the device, waiting for one another. All of
    /// them must fit on it at once. At least one.
    pub sharers: u32,
}

/// Loops that run one after another. A lane that waits must never hold up another lane.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Lane {
    /// The address of its communicator's `Health`.
    pub health: u64,
    /// The index of its first loop.
    pub first_loop: u32,
    /// How many loops it has. At least one.
    pub loop_count: u32,
    /// The index of its first link end. No other lane of the submission uses these ends.
    pub first_end: u32,
    /// How many link ends it has.
    pub end_count: u32,
}

/// Steps that run in order, again and again, each round on the next chunk of their buffers.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Loop {
    /// The arithmetic of its steps.
    pub arithmetic: Arithmetic,
    /// How often the steps run. At least once.
    pub rounds: u64,
    /// The index of its first step.
    pub first_step: u32,
    /// How many steps it has. At least one.
    pub step_count: u32,
    /// The call's signature, for the tags of its slots.
    pub signature: u32,
}

/// One reduction. It waits until every link among its sources has a chunk and every link among its
/// destinations has a free slot, reduces, and then publishes and frees those slots. Later steps of
/// the lane see what it wrote.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Step {
    /// The number of elements in each round. At least one.
    pub count: u64,
    /// The index of its first source. The destinations follow the sources.
    pub first_operand: u32,
    /// The divisor, or zero for none.
    pub divisor: u32,
    /// How many sources it has: 1 to `MAX_OPERANDS`. No link end occurs twice.
    pub source_count: u32,
    /// How many destinations it has: 1 to `MAX_OPERANDS`.
    pub destination_count: u32,
}

/// The value of `Operand::end` for local memory.
pub const NO_LINK: u32 = 0xffff_ffff;

/// A source or destination of a step: local memory, or the next slot of a link.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi, bytemuck::NoUninit)]
pub struct Operand {
    /// Local memory: the address in the first round. It may have any alignment. A destination
    /// either is exactly a source, or overlaps none.
    pub address: u64,
    /// Local memory: the bytes that the address advances by in each round.
    pub stride: u64,
    /// The index of the link end in the submission, or `NO_LINK`.
    pub end: u32,
    /// `OPERAND_*` bits.
    pub flags: u32,
}

/// It is the producer's end, and not the consumer's.
pub const END_PRODUCES: u32 = 1;
/// The consumer must check `intact` after it has read a payload, and before it passes anything on.
pub const END_GUARDED: u32 = 2;

/// This plugin's fused executor runs both ends for the link's whole life, and the ring lies in device
/// memory, from `share` if the plugin has `ipc`. `ANNEX_BYTES` of undefined content follow the ring,
/// and are the executor's to use. It may hand chunks over there, sooner than through host memory. The
/// stamps and counters of the `LinkControl` must still follow, but its tags and tiny payloads need not.
pub const END_HAS_ANNEX: u32 = 4;

/// The size of a link's annex: as much as its slots.
pub const ANNEX_BYTES: u32 = 512;

/// One end of a link.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct LinkEnd {
    /// The address of the `LinkControl`, a multiple of 128.
    pub control: u64,
    /// The address of the payload ring, a multiple of 128.
    pub payload: u64,
    /// The distance between the payloads of neighbouring slots, a multiple of 128.
    pub slot_bytes: u32,
    /// `END_*` bits.
    pub flags: u32,
}
