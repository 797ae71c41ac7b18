//! Memory that holds terms, and knows who last touched each part.

use std::collections::BTreeMap;

use super::FaultKind;
use super::terms::{Piece, Term, append};

/// Who touches memory, and what it knows to have happened.
#[derive(Clone, Copy)]
pub struct Access<'a> {
    pub thread: usize,
    /// For each thread, how many of its steps are known to have happened.
    pub clock: &'a [u32],
}

pub type Problem = (FaultKind, &'static str);

/// Segments by their first byte. They do not overlap; what lies between was never written.
#[derive(Default)]
pub struct Memory(BTreeMap<u64, Segment>);

#[derive(Clone)]
struct Segment {
    end: u64,
    term: Term,
    position: u64,
    element_bytes: u64,
    /// A thread, and the number of its step.
    written: (usize, u32),
    read: Vec<(usize, u32)>,
}

impl Memory {
    pub fn read(
        &mut self,
        start: u64,
        count: u64,
        element_bytes: u64,
        by: Access,
    ) -> Result<Vec<Piece>, Problem> {
        let end = start + count * element_bytes;
        self.split_at(start);
        self.split_at(end);
        let mut pieces = Vec::new();
        let mut reached = start;
        for (&first, segment) in self.0.range_mut(start..end) {
            if first != reached || segment.element_bytes != element_bytes {
                break;
            }
            if !by.follows(segment.written) {
                return Err((FaultKind::Race, "it reads what another lane may be writing"));
            }
            segment.read.retain(|&(thread, _)| thread != by.thread);
            segment.read.push(by.moment());
            let piece = Piece {
                term: segment.term,
                position: segment.position,
                count: (segment.end - first) / element_bytes,
            };
            append(&mut pieces, piece);
            reached = segment.end;
        }
        match reached == end {
            true => Ok(pieces),
            false => Err((
                FaultKind::WrongData,
                "it reads what was not written, or not at that width",
            )),
        }
    }

    pub fn write(
        &mut self,
        mut start: u64,
        pieces: &[Piece],
        element_bytes: u64,
        by: Access,
    ) -> Result<(), Problem> {
        for piece in pieces {
            let end = start + piece.count * element_bytes;
            self.split_at(start);
            self.split_at(end);
            while let Some((&first, old)) = self.0.range(start..end).next() {
                let mut uses = old.read.iter().chain(Some(&old.written));
                if !uses.all(|&moment| by.follows(moment)) {
                    return Err((FaultKind::Race, "it writes what another lane may be using"));
                }
                self.0.remove(&first);
            }
            let segment = Segment {
                end,
                term: piece.term,
                position: piece.position,
                element_bytes,
                written: by.moment(),
                read: Vec::new(),
            };
            self.0.insert(start, segment);
            start = end;
        }
        Ok(())
    }

    fn split_at(&mut self, at: u64) {
        let Some((&first, head)) = self.0.range_mut(..at).next_back() else {
            return;
        };
        if head.end > at {
            let mut tail = head.clone();
            tail.position += (at - first) / head.element_bytes;
            head.end = at;
            self.0.insert(at, tail);
        }
    }
}

impl Access<'_> {
    fn follows(&self, (thread, step): (usize, u32)) -> bool {
        self.clock[thread] >= step
    }

    fn moment(&self) -> (usize, u32) {
        (self.thread, self.clock[self.thread])
    }
}
