//! Turns an algorithm's description of one window into the plan of a whole call.

use crate::algorithms::{ALGORITHMS, Algorithm, Sums};
use crate::window::{ROLES, Span, Window};
use crate::{Lane, Loop, Plan, Rank, Reducer, Shape, Topology, Track};

/// Buffers are cut only at multiples of this many bytes, which keeps chunks as aligned as the
/// buffer is. Sizes of windows and chunks are counted in these units.
pub(crate) const UNIT_BYTES: u64 = 128;

/// A collective and the algorithm that serves it, which together fix its arithmetic.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub topology: &'a Topology,
    pub shape: Shape,
    /// An index into `ALGORITHMS`.
    pub index: usize,
    /// Whether partial results travel and rest as `f32`.
    pub wide: bool,
    /// Whether each rank scales its input.
    pub scaled: bool,
    /// Whether the step that finishes a reduction divides.
    pub divides: bool,
    /// Steps from this stage on are left out, so that the simulator can sample a long chain.
    pub horizon: u32,
}

/// How a call is cut up, and how long it is then expected to take.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cut {
    /// How many copies of the algorithm share the buffer.
    pub copies: u32,
    /// The most units in a chunk.
    pub chunk: u64,
    pub seconds: f64,
}

/// Windows of one size that lie one after another.
pub(crate) struct Run {
    pub first: Span,
    pub first_round: u64,
    pub rounds: u64,
}

impl<'a> Call<'a> {
    pub fn new(topology: &'a Topology, shape: Shape, index: usize) -> Self {
        let reducer = shape.operation.reducer();
        let narrow = reducer.is_some() && shape.data_type.is_narrow();
        let premultiplied = reducer == Some(Reducer::PreMulSum);
        let at_once = topology.size() == 1 || ALGORITHMS[index].sums(topology) == Sums::AtOnce;
        // A rank must not use its own scaled input more exactly than the others get it.
        let wide = narrow
            && if at_once {
                premultiplied
            } else {
                topology.policy().reproducible
            };
        Self {
            topology,
            shape,
            index,
            wide,
            scaled: premultiplied,
            divides: reducer == Some(Reducer::Average),
            horizon: u32::MAX,
        }
    }

    pub fn algorithm(&self) -> &'static dyn Algorithm {
        ALGORITHMS[self.index]
    }

    /// The most bytes that one unit of the buffer takes in a slot.
    pub fn unit_in_slot(&self) -> u64 {
        let data_type = self.shape.data_type;
        match self.wide {
            true => UNIT_BYTES / data_type.bytes() * data_type.accumulator().bytes(),
            false => UNIT_BYTES,
        }
    }

    /// The most units in a window, if a chunk has at most `chunk`.
    pub fn window(&self, chunk: u64) -> u64 {
        match self.topology.size() {
            1 => chunk,
            _ => self.algorithm().window(self, chunk),
        }
    }

    /// The steps of `rank` in one window of one copy.
    pub fn describe(&self, rank: Rank, copy: u32, span: Span) -> Window<'a> {
        let mut window = Window::new(*self, rank, copy, span);
        if self.topology.size() == 1 {
            window.finish(0, window.all, &[window.input()], &[window.output()]);
        } else {
            self.algorithm().describe(&mut window);
        }
        window
    }

    pub fn plan(&self, cut: Cut, rank: Rank) -> Plan {
        let mut lanes = Vec::new();
        for copy in 0..cut.copies {
            let mut own: [Lane; ROLES] = std::array::from_fn(|role| Lane {
                track: Track {
                    role: (self.index * ROLES + role) as u8,
                    index: copy.into(),
                },
                phase: role as u8,
                scratch_bytes: 0,
                loops: Vec::new(),
            });
            let share = Span::whole(&self.shape).part(copy.into(), cut.copies.into());
            for run in cut_into_windows(share, self.window(cut.chunk)) {
                let drafts = self.describe(rank, copy, run.first).drafts;
                for (lane, draft) in own.iter_mut().zip(drafts) {
                    if draft.steps.is_empty() {
                        continue;
                    }
                    lane.scratch_bytes = lane.scratch_bytes.max(draft.scratch_bytes);
                    lane.loops.push(Loop {
                        first_round: run.first_round,
                        rounds: run.rounds,
                        steps: draft.steps,
                    });
                }
            }
            lanes.extend(own.into_iter().filter(|lane| !lane.loops.is_empty()));
        }
        Plan {
            algorithm: self.name(),
            lanes,
        }
    }

    pub fn name(&self) -> &'static str {
        match self.topology.size() {
            1 => "local",
            _ => self.algorithm().name(),
        }
    }
}

/// Covers `span` with the fewest windows of at most `most` units: equal ones, then a shorter one.
pub(crate) fn cut_into_windows(span: Span, most: u64) -> impl Iterator<Item = Run> {
    let rounds = span.units().div_ceil(most).max(1);
    let length = (span.units().div_ceil(rounds) * span.unit)
        .min(span.count)
        .max(1);
    let (full, rest) = (span.count / length, span.count % length);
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
