//! What a chunk says of its call: which call it is, and its place in the communicator's sequence.
//!
//! A signature has 14 bits for the call and 16 for its place. The place has 11 bits that sum up the
//! planned collectives so far, and 5 for the gathers and scatters since the last of those. Either part may
//! be open, as `abi::END_OPEN_PLACES` defines it, because one rank's sends and receives may stand
//! for another's all-to-all, gather or scatter, and because nobody counts a graph's replays.

use std::fmt;

use anyccl_planner::{Operation, Rank, Shape};

/// A planned collective or a message, as the user stated it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stated {
    /// Its count may be zero.
    pub shape: Shape,
    pub within: Within,
    /// Whether it is the first part of its call.
    pub is_first: bool,
    /// The same on two ranks only if their parts match. A message is known by its size alone.
    pub hash: u64,
    /// The same in 14 bits.
    code: u16,
}

/// The call that a planned collective or a message is a part of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Within {
    /// It is the whole call.
    Itself,
    Barrier,
    AllToAll,
    Gather(Rank),
    Scatter(Rank),
}

/// How far a rank's calls have come.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sequence {
    planned: u32,
    /// How many gathers and scatters there have been since the last planned collective.
    rooted: u32,
    /// A hash of their roots.
    roots: u32,
    /// Whether there has been a send or a receive since then.
    has_messages: bool,
    pub knows: Knowledge,
}

/// What a rank's signatures can say of places.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Knowledge {
    #[default]
    Places,
    /// A graph has captured a call, so every place is open.
    Replays,
    /// Some rank's executor knows no open places, so the bits say more of the call instead.
    CallsOnly,
}

/// The place that matches any.
pub(crate) const OPEN_PLACE: u16 = u16::MAX;
const OPEN_MINOR: u32 = 31;
/// A prime that leaves 16 values below that for the messages of gathers and scatters.
const ROOTS: u32 = 13;
/// The largest prime of 11 bits.
const MAJORS: u32 = 2039;
/// The largest prime of 14 bits.
const CALLS: u64 = 16381;

impl Stated {
    #[inline]
    pub fn new(shape: Shape, within: Within, is_first: bool) -> Self {
        let operation = shape.operation;
        let kind = match operation {
            _ if within == Within::Barrier => 6,
            Operation::Send(_) | Operation::Receive(_) => 0,
            Operation::AllReduce(_) => 1,
            Operation::Reduce(..) => 2,
            Operation::ReduceScatter(_) => 3,
            Operation::AllGather => 4,
            Operation::Broadcast(_) => 5,
        };
        let reducer = operation.reducer().map_or(0, |reducer| reducer as u64);
        let kind = (kind * 8 + reducer) * 16 + shape.data_type as u64;
        let root = operation.root().map_or(0, |root| root.0.into());
        Self {
            shape,
            within,
            is_first,
            hash: mix([kind, root, shape.count]),
            // A sum, so that calls which differ in one field differ here, unless by a multiple of
            // `CALLS`.
            code: ((kind + root * 1543 + shape.count % CALLS * 6151) % CALLS) as u16,
        }
    }

    /// A call of its own.
    #[inline]
    pub fn whole(shape: Shape) -> Self {
        Self::new(shape, Within::Itself, true)
    }

    /// Whether it is a send or a receive that the user made.
    pub fn is_lone_message(&self) -> bool {
        self.within == Within::Itself && self.shape.operation.peer().is_some()
    }

    /// Whether it is the first part of a gather or a scatter.
    pub fn opens_rooted_call(&self) -> bool {
        self.is_first && matches!(self.within, Within::Gather(_) | Within::Scatter(_))
    }

    /// Matches that of another rank only if they made matching calls in matching places.
    #[inline]
    pub fn signature(&self, place: u16) -> u32 {
        u32::from(self.code) << 16 | u32::from(place)
    }

    /// The same on two ranks only if the collectives that their parts belong to match.
    #[inline]
    pub fn hash_of_call(&self) -> u64 {
        match self.within {
            Within::Itself | Within::Barrier => self.hash,
            // Its sizes differ from pair to pair.
            Within::AllToAll => mix([u64::MAX, 0, 0]),
            Within::Gather(root) => mix([u64::MAX - 1, root.0.into(), self.shape.count]),
            Within::Scatter(root) => mix([u64::MAX - 2, root.0.into(), self.shape.count]),
        }
    }

    /// The call that it is a part of, in words.
    pub fn call(&self) -> String {
        let bytes = self.shape.count;
        match self.within {
            Within::Itself | Within::Barrier => self.to_string(),
            Within::AllToAll => "all-to-all".into(),
            Within::Gather(root) => format!("gather of {bytes} bytes with root {}", root.0),
            Within::Scatter(root) => format!("scatter of {bytes} bytes with root {}", root.0),
        }
    }

    /// What follows the words for a message, to name its call.
    pub fn context(&self) -> String {
        match self.within {
            Within::Itself | Within::Barrier => String::new(),
            _ => format!(" in {}", self.call()),
        }
    }
}

impl fmt::Display for Stated {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.within == Within::Barrier {
            return f.write_str("barrier");
        }
        let (operation, count) = (self.shape.operation, self.shape.count);
        f.write_str(operation.name())?;
        match operation.reducer() {
            Some(reducer) => {
                let reducer = format!("{reducer:?}").to_lowercase();
                write!(f, " ({reducer}) of {count} {}", self.shape.data_type.name())?;
            }
            None => write!(f, " of {count} bytes")?,
        }
        match operation {
            Operation::Send(rank) => write!(f, " to {rank}{}", self.context()),
            Operation::Receive(rank) => write!(f, " from {rank}{}", self.context()),
            Operation::Reduce(_, root) | Operation::Broadcast(root) => {
                write!(f, " with root {}", root.0)
            }
            _ => Ok(()),
        }
    }
}

impl Sequence {
    /// Gives the place of the rank's next part, and moves past it.
    #[inline]
    pub fn advance(&mut self, part: &Stated) -> u16 {
        match self.knows {
            Knowledge::Places => {}
            Knowledge::Replays => return OPEN_PLACE,
            Knowledge::CallsOnly => {
                let [major, minor] = [32, 16].map(|shift| (part.hash >> shift) as u32);
                return place(major % MAJORS, minor % OPEN_MINOR);
            }
        }
        self.has_messages |= part.is_lone_message();
        // A send may overtake collectives, and stand for a part of any.
        if part.is_lone_message() && matches!(part.shape.operation, Operation::Send(_)) {
            return OPEN_PLACE;
        }
        let (kind, root) = match part.within {
            Within::Gather(root) => (1, root.0),
            Within::Scatter(root) => (2, root.0),
            _ => (0, 0),
        };
        if kind > 0 && part.is_first {
            self.rooted = self.rooted.saturating_add(1);
            // Each step is one to one, so that a difference in a root stays one.
            self.roots = (self.roots * 2 + root % ROOTS + kind * 5) % ROOTS;
        }
        // A rank that gathers and scatters by those calls makes none out of messages meanwhile.
        // Their messages have values of their own, so that no other call can take a stray one.
        let minor = match (kind, self.rooted) {
            (0, 0) if self.has_messages => OPEN_MINOR,
            (0, 0) => 0,
            (0, _) => 1 + self.roots,
            (_, rooted) => ROOTS + rooted % 8 * 2 + kind,
        };
        let place = place(self.planned, minor);
        if part.shape.operation.peer().is_none() {
            // Never zero, so that a call which one rank leaves out always shows.
            let step = 1 + u32::from(part.code) % (MAJORS - 1);
            self.planned = (self.planned + step) % MAJORS;
            (self.rooted, self.roots, self.has_messages) = (0, 0, false);
        }
        place
    }
}

#[inline]
fn place(major: u32, minor: u32) -> u16 {
    (major << 5 | minor) as u16
}

/// Fibonacci hashing, whose high bits depend on every bit of every field.
#[inline]
fn mix(fields: [u64; 3]) -> u64 {
    let mix =
        |hash: u64, field: u64| (hash.rotate_left(23) ^ field).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    fields.into_iter().fold(1, mix)
}
