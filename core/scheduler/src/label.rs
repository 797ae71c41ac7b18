//! What a chunk says of its call: which call it is, and its place in the communicator's sequence.
//!
//! A signature has 14 bits for the call and 16 for its place. A collective's place sums up the
//! collectives so far in 15 bits. The user's sends and receives may overtake collectives, so they
//! share one place, which no collective has. Two places are open, as `abi::END_OPEN_PLACES` defines
//! it: one matches every collective, since nobody counts a graph's replays, and the other matches
//! everything, since one rank's exchange of messages may stand for another's all-to-all.

use anyccl_planner::{Operation, Rank, Shape};

/// A transfer, as the user stated it.
#[derive(Clone, Copy, Debug)]
pub struct Label {
    /// Its count may be zero.
    pub shape: Shape,
    /// The call that it is a part of.
    pub origin: Origin,
    /// Whether it is the first part of its call.
    pub is_first: bool,
    /// The same on two ranks only if their parts match. The peer of a message is no part of it.
    pub hash: u64,
    /// The same in 14 bits.
    code: u16,
}

/// The call that a transfer is a part of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// It is the whole call.
    Itself,
    /// A barrier.
    Barrier,
    /// It is the whole call, in a group that sends to every peer and receives from every peer.
    Exchange,
    /// An all-to-all.
    AllToAll,
    /// A gather to this root.
    Gather(Rank),
    /// A scatter from this root.
    Scatter(Rank),
}

/// How far a rank's calls have come.
pub(crate) struct Sequence {
    place: u16,
    /// What that was before the last group.
    before: u16,
    places: Places,
}

/// What a rank's signatures can say of places.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Places {
    Exact,
    /// A graph has captured a call, so the place of every collective is open.
    Open,
    /// Some rank's executor knows no open places, so the bits say more of the call instead.
    Absent,
}

/// The place that matches any.
const ANY_PLACE: u16 = u16::MAX;
/// The place that matches that of any collective.
const ANY_COLLECTIVE: u16 = 0x7fff;
/// The place of sends and receives.
const MESSAGES: u16 = 0x8000;
/// The largest prime of 15 bits.
const PLACES: u64 = 32749;
/// The largest prime of 14 bits.
const CALLS: u64 = 16381;

impl Label {
    /// A part of a call.
    #[inline]
    pub fn new(shape: Shape, origin: Origin, is_first: bool) -> Self {
        let operation = shape.operation;
        let kind = match (origin, operation) {
            (Origin::Barrier, _) => 6,
            (Origin::Gather(_), _) => 7,
            (Origin::Scatter(_), _) => 8,
            (_, Operation::Send(_) | Operation::Receive(_)) => 0,
            (_, Operation::AllReduce(_)) => 1,
            (_, Operation::Reduce(..)) => 2,
            (_, Operation::ReduceScatter(_)) => 3,
            (_, Operation::AllGather) => 4,
            (_, Operation::Broadcast(_)) => 5,
        };
        let reducer = operation.reducer().map_or(0, |reducer| reducer as u64);
        let kind = (kind * 8 + reducer) * 16 + shape.data_type as u64;
        let root = match origin {
            Origin::Gather(root) | Origin::Scatter(root) => root.0.into(),
            _ => operation.root().map_or(0, |root| root.0.into()),
        };
        Self {
            shape,
            origin,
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
        Self::new(shape, Origin::Itself, true)
    }

    /// Whether it is a send or a receive that the user made.
    pub fn is_lone_message(&self) -> bool {
        matches!(self.origin, Origin::Itself | Origin::Exchange)
            && self.shape.operation.peer().is_some()
    }

    /// Whether it opens a collective that every rank makes in this form. An all-to-all is none,
    /// since other ranks may make an exchange instead.
    #[inline]
    pub fn is_counted(&self) -> bool {
        self.is_first && self.origin != Origin::AllToAll && !self.is_lone_message()
    }

    /// Matches that of another rank only if they made matching calls in matching places.
    #[inline]
    pub fn signature(&self, place: u16) -> u32 {
        u32::from(self.code) << 16 | u32::from(place)
    }

    /// The same on two ranks only if the collectives that their parts belong to match.
    #[inline]
    pub fn hash_of_call(&self) -> u64 {
        match self.origin {
            // Its sizes differ from pair to pair.
            Origin::AllToAll => mix([u64::MAX, 0, 0]),
            _ => self.hash,
        }
    }
}

impl Sequence {
    pub fn new(knows_places: bool) -> Self {
        Self {
            place: 0,
            before: 0,
            places: match knows_places {
                true => Places::Exact,
                false => Places::Absent,
            },
        }
    }

    #[inline]
    pub fn begin_group(&mut self) {
        self.before = self.place;
    }

    pub fn retract_group(&mut self) {
        self.place = self.before;
    }

    /// Returns whether the places of collectives are open from now on.
    pub fn note_capture(&mut self) -> bool {
        if self.places == Places::Exact {
            self.places = Places::Open;
        }
        self.places == Places::Open
    }

    /// Moves on to the rank's next part, and gives its place.
    #[inline]
    pub fn advance(&mut self, label: &Label) -> u16 {
        match (self.places, label.origin) {
            (Places::Absent, _) => ((label.hash >> 32) % PLACES) as u16,
            (_, Origin::Exchange) => ANY_PLACE,
            _ if label.is_lone_message() => MESSAGES,
            (Places::Open, _) => ANY_COLLECTIVE,
            (Places::Exact, _) => {
                if label.is_counted() {
                    // Never zero, so that a call which one rank leaves out always shows.
                    let step = 1 + u64::from(label.code);
                    self.place = ((u64::from(self.place) + step) % PLACES) as u16;
                }
                self.place
            }
        }
    }
}

/// The bits to set in a place, or in a signature, when a graph captures its call.
#[inline]
pub fn opened_by_capture(place: u16) -> u16 {
    if place < MESSAGES { ANY_COLLECTIVE } else { 0 }
}

/// Fibonacci hashing, whose high bits depend on every bit of every field.
#[inline]
fn mix(fields: [u64; 3]) -> u64 {
    let mix =
        |hash: u64, field: u64| (hash.rotate_left(23) ^ field).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    fields.into_iter().fold(1, mix)
}
