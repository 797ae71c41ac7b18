//! Carries a question to all ranks of a communicator, and their answers back.
//!
//! Each rank passes a new question to its neighbours, and answers go back the way that it first came.
//! So it gets round a rank that is stopped, and no rank waits for another. It also opens no
//! connection, whose failure could have a rank evicted only because somebody asked.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// What a process is asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Question {
    /// Its [`Report`](crate::Report).
    Counters,
    /// Nothing, but it is to time its calls for so long.
    TimeCalls(Duration),
    /// The trace of at most so many calls of each of its ranks.
    Trace(u32),
}

/// One rank's answer to a question of this rank's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Answer {
    /// The rank that gave it.
    pub rank: u32,
    /// What it said.
    pub body: Vec<u8>,
    asker: u32,
    topic: Topic,
    serial: u64,
}

/// One rank's part. Of an asker's questions on one topic only the latest counts, and its answers
/// serve the earlier ones too. So a rank that was stopped does not work through a backlog.
pub struct Flood {
    rank: u32,
    routes: BTreeMap<(u32, Topic), Route>,
    outbox: Vec<(u32, Message)>,
}

type Topic = u8;

struct Route {
    question: Question,
    serial: u64,
    /// The neighbour that it came from, or this rank.
    parent: u32,
    /// Whether it is yet to be passed on and answered.
    is_new: bool,
}

#[derive(Serialize, Deserialize)]
enum Message {
    /// With its asker and its serial number.
    Question(Question, u32, u64),
    Answer(Answer),
}

impl Flood {
    /// That of `rank`.
    pub fn new(rank: u32) -> Self {
        Self {
            rank,
            routes: BTreeMap::new(),
            outbox: Vec::new(),
        }
    }

    /// Asks all other ranks. Returns the serial number, for [`Answer::serves`].
    pub fn ask(&mut self, question: Question) -> u64 {
        let last = self.routes.get(&(self.rank, question.topic()));
        let serial = last.map_or(0, |route| route.serial + 1);
        self.learn(question, self.rank, serial, self.rank);
        serial
    }

    /// Takes in a payload from a neighbour, and returns it if it is an answer to this rank. All
    /// ranks run one build, so any other bytes are damaged, and are dropped.
    pub fn handle(&mut self, neighbour: u32, payload: &[u8]) -> Option<Answer> {
        match postcard::from_bytes(payload).ok()? {
            Message::Question(question, asker, serial) => {
                self.learn(question, asker, serial, neighbour);
            }
            Message::Answer(answer) if answer.asker == self.rank => return Some(answer),
            Message::Answer(answer) => {
                let parent = self.routes.get(&(answer.asker, answer.topic))?.parent;
                self.outbox.push((parent, Message::Answer(answer)));
            }
        }
        None
    }

    /// Returns what to send, for the [`handle`](Self::handle) of other ranks. `answer` gives this
    /// rank's answer to a new question.
    pub fn advance(
        &mut self,
        neighbours: &[u32],
        mut answer: impl FnMut(Question) -> Vec<u8>,
    ) -> Vec<(u32, Vec<u8>)> {
        for (&(asker, topic), route) in &mut self.routes {
            if !std::mem::take(&mut route.is_new) {
                continue;
            }
            let (question, serial) = (route.question, route.serial);
            let others = (neighbours.iter()).filter(|&&rank| rank != route.parent && rank != asker);
            let pass_on = |&rank| (rank, Message::Question(question, asker, serial));
            self.outbox.extend(others.map(pass_on));
            if asker != self.rank {
                let answer = Answer {
                    rank: self.rank,
                    body: answer(question),
                    asker,
                    topic,
                    serial,
                };
                self.outbox.push((route.parent, Message::Answer(answer)));
            }
        }
        let encode = |message| postcard::to_stdvec(&message).expect("all lengths are known");
        let messages = self.outbox.drain(..);
        Vec::from_iter(messages.map(|(rank, message)| (rank, encode(message))))
    }

    /// A parent has had a later question, or this one sooner, so the routes have no loop.
    fn learn(&mut self, question: Question, asker: u32, serial: u64, parent: u32) {
        let key = (asker, question.topic());
        if (self.routes.get(&key)).is_none_or(|known| known.serial < serial) {
            let route = Route {
                question,
                serial,
                parent,
                is_new: true,
            };
            self.routes.insert(key, route);
        }
    }
}

impl Answer {
    /// Whether it was given after the question with that serial number was asked.
    pub fn serves(&self, question: Question, serial: u64) -> bool {
        self.topic == question.topic() && self.serial >= serial
    }
}

impl Question {
    fn topic(self) -> Topic {
        match self {
            Self::Counters => 0,
            Self::TimeCalls(_) => 1,
            Self::Trace(_) => 2,
        }
    }
}
