//! All that follows from a seed.

use std::time::Duration;

use anyccl::{Collective, Op, Rank};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Kill,
    Abort,
    /// The victim is stopped, and then continued.
    Pause,
    Stop,
    /// Every connection of the victim's host is reset, a few times.
    Reset,
    /// The victim's host is cut off, and then comes back.
    Cut,
    Partition,
}

pub const FAULTS: [Fault; 7] = {
    use Fault::*;
    [Kill, Abort, Pause, Stop, Reset, Cut, Partition]
};

impl Fault {
    pub fn name(self) -> &'static str {
        [
            "kill",
            "abort",
            "pause",
            "stop",
            "reset",
            "cut",
            "partition",
        ][self as usize]
    }

    /// Whether every rank must succeed all the same.
    pub fn is_harmless(self) -> bool {
        matches!(self, Self::Pause | Self::Reset | Self::Cut)
    }
}

#[derive(Debug)]
pub struct Round {
    pub seed: u64,
    pub size: u32,
    pub transports: &'static str,
    pub encrypts: bool,
    pub calls: Vec<Step>,
    pub fault: Fault,
    pub victim: Rank,
    /// The fault comes `delay` after the victim has started on this stage. Zero is joining, then
    /// come the calls, and then destroying.
    pub stage: usize,
    pub delay: Duration,
    /// How long a pause or a cut lasts.
    pub length: Duration,
    /// The pauses before each reset after the first.
    pub repeats: Vec<Duration>,
    /// Whether the victim has a host of its own, if there are namespaces to make one.
    pub is_apart: bool,
    pub is_ipv6: bool,
    /// Whether a cut takes the victim's link down, instead of dropping packets without a word.
    pub pulls_cable: bool,
    /// Whether the victim has a forked child, which outlives it.
    pub forks: bool,
}

#[derive(Debug)]
pub struct Step {
    /// `Send` stands for a group that sends to the next rank and receives from the last.
    pub collective: Collective,
    /// Elements in a block.
    pub count: usize,
    /// Whether it runs on a stream, instead of the calling thread.
    pub in_background: bool,
}

impl Round {
    pub fn of(seed: u64) -> Self {
        let mut dice = Dice(seed);
        let size = 2 + dice.below(4) as u32;
        let calls = Vec::from_iter((0..3 + dice.below(6)).map(|_| Step::of(&mut dice, size)));
        // Any seven seeds in a row have every fault.
        let fault = FAULTS[(seed % FAULTS.len() as u64) as usize];
        let transports = ["shm,tcp", "tcp"][dice.below(2)];
        let needs_network = matches!(fault, Fault::Cut | Fault::Partition);
        let is_ipv6 = dice.below(3) == 0;
        let mut round = Self {
            seed,
            size,
            transports,
            encrypts: dice.below(4) == 0,
            fault,
            victim: Rank(dice.below(size as usize) as u32),
            stage: dice.below(calls.len() + 3).saturating_sub(1),
            delay: Duration::from_micros(dice.spread(15) as u64),
            length: Duration::from_millis(50 + dice.below(3000) as u64),
            repeats: (0..dice.below(4))
                .map(|_| Duration::from_micros(dice.spread(15) as u64))
                .collect(),
            is_apart: dice.below(3) == 0 || needs_network,
            is_ipv6,
            // A link that goes down loses its IPv6 addresses.
            pulls_cable: dice.below(2) == 0 && !is_ipv6,
            forks: dice.below(2) == 0 && fault == Fault::Kill,
            calls,
        };
        if round.stage == 0 {
            // Joining takes longer than most calls.
            round.delay += Duration::from_millis(dice.spread(8) as u64);
        }
        round
    }
}

impl Step {
    fn of(dice: &mut Dice, size: u32) -> Self {
        use Collective::*;
        let root = Rank(dice.below(size as usize) as u32);
        let collective = match dice.below(11) {
            0 => Reduce(Op::Sum, root),
            1 => ReduceScatter(Op::Sum),
            2 => AllGather,
            3 => Broadcast(root),
            4 => AllToAll,
            5 => Gather(root),
            6 => Scatter(root),
            7 => Send(root),
            _ => AllReduce(Op::Sum),
        };
        Self {
            collective,
            count: 1 + [dice.spread(18), dice.below(1 << 19)][usize::from(dice.below(3) == 0)],
            in_background: dice.below(3) == 0,
        }
    }
}

/// SplitMix64. A crate's generator might change with its version, and a seed's round with it.
struct Dice(u64);

impl Dice {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ mixed >> 31) % bound as u64) as usize
    }

    /// Below `2^bits`, with every magnitude as likely.
    fn spread(&mut self, bits: usize) -> usize {
        let bound = 2 << self.below(bits);
        self.below(bound)
    }
}
