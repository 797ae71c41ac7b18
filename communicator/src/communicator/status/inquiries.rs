//! The control thread's part: it asks the other ranks, and answers them.

use anyccl_planner::Rank;
use anyccl_process::Instant;
use anyccl_status::Flood;

use super::answer::{Asker, answer};
use crate::communicator::gauges::{Gauges, Inquiry};

pub(crate) struct Inquiries {
    flood: Flood,
    /// Those of this rank, with their serial numbers.
    open: Vec<(Inquiry, u64)>,
}

impl Inquiries {
    pub fn new(rank: Rank) -> Self {
        Self {
            flood: Flood::new(rank.0),
            open: Vec::new(),
        }
    }

    pub fn handle(&mut self, neighbour: Rank, payload: &[u8]) {
        let Some(answer) = self.flood.handle(neighbour.0, payload) else {
            return;
        };
        self.open.retain(|(inquiry, serial)| {
            !answer.serves(inquiry.question, *serial)
                || (inquiry.answers.send((inquiry.number, answer.clone()))).is_ok()
        });
    }

    /// Returns the payloads to send.
    pub fn advance(
        &mut self,
        gauges: &Gauges,
        neighbours: &[Rank],
        now: Instant,
    ) -> impl Iterator<Item = (Rank, Vec<u8>)> + use<> {
        self.open.retain(|(inquiry, _)| now < inquiry.deadline);
        for inquiry in std::mem::take(&mut *gauges.inquiries.lock()) {
            let serial = self.flood.ask(inquiry.question);
            self.open.push((inquiry, serial));
        }
        let neighbours = Vec::from_iter(neighbours.iter().map(|rank| rank.0));
        let answer = |question| answer(question, Asker::Remote);
        let payloads = self.flood.advance(&neighbours, answer).into_iter();
        payloads.map(|(rank, payload)| (Rank(rank), payload))
    }
}
