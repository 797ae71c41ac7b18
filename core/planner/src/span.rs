use crate::Shape;
use crate::instance::UNIT_BYTES;

/// A range of elements that is cut only between units.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub start: u64,
    pub count: u64,
    /// The elements in a unit.
    pub unit: u64,
}

impl Span {
    /// All of one block of a call's buffers.
    pub fn whole(shape: &Shape) -> Self {
        Self {
            start: 0,
            count: shape.count,
            unit: UNIT_BYTES / shape.data_type.bytes(),
        }
    }

    pub fn units(self) -> u64 {
        self.count.div_ceil(self.unit)
    }

    /// One of `parts` even parts. It may be empty.
    pub fn part(self, index: u64, parts: u64) -> Self {
        self.between(index, index + 1, parts)
    }

    /// The part from `from / whole` to `to / whole` of the way.
    pub fn between(self, from: u64, to: u64, whole: u64) -> Self {
        let edge = |share: u64| {
            let units = (u128::from(self.units()) * u128::from(share)).div_ceil(whole.into());
            (units as u64 * self.unit).min(self.count)
        };
        Self {
            start: self.start + edge(from),
            count: edge(to) - edge(from),
            unit: self.unit,
        }
    }

    /// What it has in common with `other`. It may be empty.
    pub fn within(self, other: Self) -> Self {
        let start = self.start.max(other.start);
        let end = (self.start + self.count).min(other.start + other.count);
        Self {
            start,
            count: end.saturating_sub(start),
            ..self
        }
    }
}
