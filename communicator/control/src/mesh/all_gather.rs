//! Bruck's all-gather. In round `k` a rank sends what it has to the rank `2^k` places after it.

use std::collections::VecDeque;

use crate::message::{Message, Values};
use crate::{Error, ErrorKind, Rank, Result};

/// One rank's state.
pub struct AllGather {
    rank: Rank,
    size: usize,
    /// What has come for each round. A peer may be an all-gather ahead.
    inbox: Vec<VecDeque<Values>>,
    /// Value `i` is that of the rank `i` places before this one. Empty between all-gathers.
    values: Values,
    /// Whether the first round has yet to be sent.
    is_new: bool,
    is_garbled: bool,
    /// Makes the message of a round.
    wrap: fn(u32, Values) -> Message,
}

/// How far an all-gather has come.
#[derive(Debug)]
pub enum Gathering {
    /// It waits for a message of this rank.
    WaitingFor(Rank),
    /// Every rank's value, by rank.
    Done(Vec<Vec<u8>>),
}

impl AllGather {
    pub(super) fn new(rank: Rank, size: u32, wrap: fn(u32, Values) -> Message) -> Self {
        let size = size as usize;
        Self {
            rank,
            size,
            inbox: vec![VecDeque::new(); size.next_power_of_two().ilog2() as usize],
            values: Values::default(),
            is_new: false,
            is_garbled: false,
            wrap,
        }
    }

    /// Starts to gather a value from every rank. All ranks must do so in the same order.
    pub fn start(&mut self, bytes: Vec<u8>) {
        let lengths = vec![bytes.len() as u32];
        self.values = Values { lengths, bytes };
        self.is_new = true;
    }

    /// Whether another rank has started an all-gather that this one has not.
    pub fn is_awaited(&self) -> bool {
        self.known() == 0 && self.inbox.iter().any(|round| !round.is_empty())
    }

    pub(super) fn handle(&mut self, round: u32, values: Values) {
        if let Some(queue) = self.inbox.get_mut(round as usize) {
            queue.push_back(values);
        }
    }

    /// How far it has come.
    pub fn poll(&mut self) -> Result<Gathering> {
        if self.is_garbled {
            let problem = "garbled all-gather: a round has the wrong length";
            return Err(Error::new(ErrorKind::Internal, problem));
        }
        if self.known() < self.size {
            let source = self.rank_at(self.size - self.known());
            return Ok(Gathering::WaitingFor(source));
        }
        let Values { lengths, bytes } = std::mem::take(&mut self.values);
        let mut rest = &bytes[..];
        let each = lengths
            .iter()
            .map(|&length| rest.split_off(..length as usize));
        let mut values = Vec::from_iter(each.flatten().map(<[u8]>::to_vec));
        values.reverse();
        values.rotate_right((self.rank.index() + 1) % self.size);
        Ok(Gathering::Done(values))
    }

    /// Returns the messages to send.
    pub(super) fn advance(&mut self) -> Vec<(Rank, Message)> {
        let is_new = std::mem::take(&mut self.is_new);
        let mut messages = Vec::from_iter(is_new.then(|| self.message()).flatten());
        while let Some((round, count)) = self.round()
            && let Some(values) = self.inbox[round as usize].pop_front()
        {
            self.is_garbled |=
                values.lengths.len() != count || sum(&values.lengths) != values.bytes.len();
            self.values.lengths.extend(values.lengths);
            self.values.bytes.extend(values.bytes);
            messages.extend(self.message());
        }
        messages
    }

    /// The round in progress, and how many values each rank sends in it.
    fn round(&self) -> Option<(u32, usize)> {
        let known = self.known();
        let is_running = (1..self.size).contains(&known) && !self.is_garbled;
        is_running.then(|| (known.ilog2(), known.min(self.size - known)))
    }

    fn message(&self) -> Option<(Rank, Message)> {
        let (round, count) = self.round()?;
        let lengths = self.values.lengths[..count].to_vec();
        let bytes = self.values.bytes[..sum(&lengths)].to_vec();
        let target = self.rank_at(self.known());
        Some((target, (self.wrap)(round, Values { lengths, bytes })))
    }

    fn known(&self) -> usize {
        self.values.lengths.len()
    }

    fn rank_at(&self, distance: usize) -> Rank {
        Rank(((self.rank.index() + distance) % self.size) as u32)
    }
}

fn sum(lengths: &[u32]) -> usize {
    lengths.iter().map(|&length| length as usize).sum()
}
