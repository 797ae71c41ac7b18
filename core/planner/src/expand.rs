//! Turns an algorithm's description of one window into the plan of a whole call.

use crate::algorithm::{Algorithm, Order};
use crate::algorithms::{ALGORITHMS, Local};
use crate::cluster::FULL_WEIGHT;
use crate::instance::Instance;
use crate::span::Span;
use crate::window::{ROLES, Window};
use crate::{Cluster, Lane, Loop, Plan, Rank, Reducer, Shape, Step, Track};

/// How a call is cut up, and how long it is then expected to take.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tuning {
    /// How many channels share the buffer.
    pub channels: u32,
    /// The most units in a chunk.
    pub chunk: u64,
    pub seconds: f64,
}

/// Windows of one size that lie one after another.
pub(crate) struct Run {
    pub first: Span,
    first_round: u64,
    rounds: u64,
}

impl Run {
    /// Splits off so many windows from its start, and at least one.
    fn take(&mut self, rounds: u64) -> Self {
        let rounds = rounds.clamp(1, self.rounds);
        let taken = Self { rounds, ..*self };
        self.first.start += rounds * self.first.count;
        self.first_round += rounds;
        self.rounds -= rounds;
        taken
    }

    /// The loop that takes the steps of the first window through all of them.
    pub fn repeat(&self, steps: Vec<Step>) -> Loop {
        Loop {
            first_round: self.first_round,
            rounds: self.rounds,
            steps,
        }
    }
}

impl<'a> Instance<'a> {
    pub fn new(cluster: &'a Cluster, shape: Shape, index: usize) -> Self {
        let reducer = shape.operation.reducer();
        let narrow = reducer.is_some() && shape.data_type.is_narrow();
        let premultiplied = reducer == Some(Reducer::PreMulSum);
        let at_once = cluster.size() == 1 || ALGORITHMS[index].order(cluster) == Order::AtOnce;
        // A rank must not use its own scaled input more exactly than the others get it.
        let wide = match at_once {
            true => narrow && premultiplied,
            false => narrow && cluster.constraints().reproducible,
        };
        Self {
            cluster,
            shape,
            index,
            wide,
            scaled: premultiplied,
            quarters: false,
            by_block: false,
            round_limit: u64::MAX,
            stage_limit: u32::MAX,
        }
    }

    pub fn algorithm(&self) -> &'static dyn Algorithm {
        match self.cluster.size() {
            1 => &Local,
            _ => ALGORITHMS[self.index],
        }
    }

    /// Whether a window is a range of the larger buffer, instead of a part of every block.
    pub fn joins_blocks(&self) -> bool {
        self.shape.operation.blocks(self.cluster.size()) != (1, 1)
            && self.algorithm().joins_blocks(self)
    }

    /// See [`Algorithm::prunes`]. Such a call may have twice the channels of an all-reduce.
    pub fn is_pruned(&self) -> bool {
        self.algorithm().prunes(self.shape.operation)
    }

    /// What the channels share, and cut into windows.
    pub fn span(&self) -> Span {
        let mut span = Span::whole(&self.shape);
        if self.joins_blocks() {
            span.count *= u64::from(self.cluster.size());
        }
        span
    }

    /// The order in which it combines inputs.
    pub fn order(&self) -> Order {
        match self.quarters {
            true => Order::Any,
            false => self.algorithm().order(self.cluster),
        }
    }

    /// The most units in a window, if a chunk has at most `chunk`.
    pub fn window(&self, chunk: u64) -> u64 {
        self.algorithm().window(self, chunk)
    }

    /// The steps of `rank` in one window of one channel.
    pub fn describe(&self, rank: Rank, channel: u32, span: Span) -> Window<'a> {
        let mut window = Window::new(*self, rank, channel, span);
        self.algorithm().describe(&mut window);
        window
    }

    pub fn plan(&self, tuning: Tuning, rank: Rank) -> Plan {
        let mut lanes = Vec::new();
        let weights = |channels| self.cluster.channel_weights(channels);
        let all = weights(tuning.channels);
        for channel in 0..tuning.channels {
            let share = self
                .span()
                .between(weights(channel), weights(channel + 1), all);
            let chunk = (tuning.chunk * self.cluster.channel_weight(channel)).div_ceil(FULL_WEIGHT);
            let mut own: [Lane; ROLES] = std::array::from_fn(|role| Lane {
                track: Track {
                    role: (self.index * ROLES + role) as u8,
                    index: channel.into(),
                },
                phase: role as u8,
                scratch_bytes: 0,
                loops: Vec::new(),
            });
            for mut rest in cut_into_windows(share, self.window(chunk)) {
                while rest.rounds > 0 && rest.first_round < self.round_limit {
                    let window = self.describe(rank, channel, rest.first);
                    let run = rest.take(window.next_edge.get() / rest.first.count);
                    for (lane, described) in own.iter_mut().zip(window.lanes) {
                        if !described.steps.is_empty() {
                            lane.scratch_bytes = lane.scratch_bytes.max(described.scratch_bytes);
                            lane.loops.push(run.repeat(described.steps));
                        }
                    }
                }
            }
            lanes.extend(own.into_iter().filter(|lane| !lane.loops.is_empty()));
        }
        Plan {
            algorithm: self.algorithm().name(),
            lanes,
            pipeline: None,
        }
    }
}

/// Covers `span` with the fewest windows of at most `most` units: equal ones, then a shorter one.
pub(crate) fn cut_into_windows(span: Span, most: u64) -> impl Iterator<Item = Run> {
    let rounds = span.units().div_ceil(most).max(1);
    let length = (span.units().div_ceil(rounds) * span.unit)
        .min(span.count)
        .max(1);
    let full = span.count / length;
    let rest = span.count % length;
    let run = |first_round: u64, rounds, count| Run {
        first: Span {
            start: span.start + first_round * length,
            count,
            ..span
        },
        first_round,
        rounds,
    };
    [run(0, full, length), run(full, 1, rest)]
        .into_iter()
        .filter(|run| run.rounds > 0 && run.first.count > 0)
}
