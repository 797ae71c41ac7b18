//! The thread that serves a communicator's lines, passes news on, and watches over its calls.

mod verdicts;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use anyccl_planner::Rank;
use anyccl_socket::Instant;

use super::board::Board;
use super::line::Event;
use super::mesh::Shared;
use super::roll_call::RollCall;
use super::{Contact, Message, Notice, Party, seat, survivors};
use crate::Error;
use crate::communicator::{Condition, Farewell, Watch};
use crate::diagnosis::Diagnosis;

pub(super) struct Server {
    board: Board,
    shared: Arc<Shared>,
    condition: Arc<Condition>,
    peers: BTreeMap<Rank, Party>,
    ranks: HashMap<Party, Rank>,
    /// The first rank after this one that has not left, and since when it has been that.
    successor: (Rank, Instant),
    /// Departures that are yet to be passed on.
    gone: Vec<Notice>,
    roll_call: RollCall,
    /// Whether this rank has found that it is the one that is cut off.
    is_cut_off: bool,
    /// The neighbours that have been named in a warning as stopped, until they run again.
    stopped: HashSet<Rank>,
    told_exit: bool,
    told_failure: bool,
    told_farewell: Option<Farewell>,
    watch: Watch,
    diagnosis: Diagnosis,
}

const TICK: Duration = Duration::from_millis(100);
/// Ranks mostly leave together, and then nobody need find a way round those that were first.
const REPAIR_AFTER: Duration = Duration::from_millis(200);
/// How long the farewell of a rank that has not finished may take. An abort may have two to say, and
/// must return within a second.
const HASTY: Duration = Duration::from_millis(250);

impl Server {
    pub fn new(board: Board, shared: Arc<Shared>, neighbours: &[Contact]) -> Self {
        let condition = shared.condition.clone();
        let ranks = seat::neighbours(condition.rank, shared.size);
        let mut server = Self {
            successor: (Rank((condition.rank.0 + 1) % shared.size), Instant::now()),
            roll_call: RollCall::new(condition.rank, board.longest_cut()),
            board,
            shared,
            condition,
            peers: BTreeMap::new(),
            ranks: HashMap::new(),
            gone: Vec::new(),
            is_cut_off: false,
            stopped: HashSet::new(),
            told_exit: false,
            told_failure: false,
            told_farewell: None,
            watch: Watch::default(),
            diagnosis: Diagnosis::default(),
        };
        for (rank, contact) in ranks.zip(neighbours) {
            let party = server.board.call(&contact.endpoint);
            server.greet(rank, party, contact.host.clone());
        }
        server
    }

    pub fn run(mut self) {
        let condition = self.condition.clone();
        // The seat may have heard a neighbour already.
        let mut timeout = Duration::ZERO;
        loop {
            if let Err(error) = self.board.advance(Some(condition.alarm.as_fd()), timeout) {
                condition.fail(error);
            }
            condition.alarm.silence();
            timeout = TICK;
            while let Some((party, event)) = self.board.events.pop_front() {
                self.handle(party, event);
            }
            // Read first, so that all that was decided before closing is told.
            let (outgoing, exiting, closing) = {
                let mut mail = self.shared.mail.lock();
                (
                    std::mem::take(&mut mail.outgoing),
                    mail.exiting,
                    mail.closing,
                )
            };
            for (rank, message) in outgoing {
                self.send(rank, &message);
            }
            if exiting {
                self.announce_exit();
            }
            self.call_the_roll();
            self.warn_of_stops();
            let stall = self.watch.inspect(&condition);
            let present: Vec<_> = self.present().map(|(rank, _)| rank).collect();
            let finding = self.diagnosis.advance(&condition, &present, stall, closing);
            for (rank, remark) in self.diagnosis.take_remarks() {
                self.send(rank, &Message::Remark(remark));
            }
            // The others hear of it before this rank's caller does, who may exit at once.
            self.tell(finding.clone());
            finding
                .into_iter()
                .for_each(|finding| condition.conclude(finding));
            condition.trace_failure();
            if closing {
                condition.trace();
                return self.close();
            }
            self.repair();
        }
    }

    /// Tells the neighbours, and lets the process go on exiting once they have heard.
    fn announce_exit(&mut self) {
        if !std::mem::replace(&mut self.told_exit, true) {
            let parties = self.peers.values().copied();
            self.board.send(parties, &Message::Exiting);
            self.board.ask_for_acknowledgements();
        }
        if self
            .present()
            .all(|(_, party)| self.board.has_delivered(party))
        {
            self.shared.mail.lock().exiting = false;
            self.shared.delivered.notify_all();
        }
    }

    /// A rank that has finished must not be taken for dead, and so waits out a cut.
    fn close(mut self) {
        let is_finished = self.condition.farewell() == Some(Farewell::Finished);
        let patience = if is_finished {
            self.board.longest_cut()
        } else {
            HASTY
        };
        let deadline = self.board.start_closing(patience);
        while self.board.settle(deadline) {
            while let Some((party, event)) = self.board.events.pop_front() {
                self.handle(party, event);
            }
        }
    }

    fn handle(&mut self, party: Party, event: Event) {
        let message = match event {
            Event::Heard(message) => message,
            Event::Ended(ending) => return self.lose(party, &ending),
        };
        let (shared, size) = (self.shared.clone(), self.shared.size);
        match (message, self.ranks.get(&party).copied()) {
            (Message::Hello(rank, host), None) if rank.0 < size => self.greet(rank, party, host),
            (_, Some(rank)) if self.has_given_up(rank) => {}
            (Message::Reports(reports), Some(_)) => self.hear_reports(reports),
            (Message::CutOff, Some(rank)) => self.hear_cut_off(rank),
            (Message::Exiting, Some(_)) => self.board.expect_exit(party),
            (Message::Share { round, values }, Some(_)) => {
                if let Some(queue) = shared.mail.lock().shares.get_mut(round as usize) {
                    queue.push_back(values);
                }
                shared.delivered.notify_all();
            }
            (Message::Gone(ranks), Some(_)) => {
                for (rank, farewell, host) in ranks.into_iter().filter(|gone| gone.0.0 < size) {
                    host.into_iter()
                        .for_each(|host| self.condition.note_host(rank, host));
                    self.spread(rank, farewell);
                }
            }
            (Message::Failed(error) | Message::Refused(error), Some(_)) => {
                self.condition.learn(error)
            }
            (Message::Remark(remark), Some(rank)) => {
                self.diagnosis.hear(&self.condition, rank, remark)
            }
            (message @ (Message::Request(_) | Message::Reply(..)), Some(rank)) => {
                survivors::deliver(&mut shared.mail.lock(), rank, message);
                shared.delivered.notify_all();
            }
            _ => {}
        }
    }

    /// Takes on a line, and says first who this is, and then what the other rank may have missed.
    fn greet(&mut self, rank: Rank, party: Party, host: String) {
        let condition = &self.condition;
        condition.note_host(rank, host);
        self.peers.insert(rank, party);
        self.ranks.insert(party, rank);
        let hello = Message::Hello(
            condition.rank,
            condition.host(condition.rank).unwrap_or_default(),
        );
        self.board.send([party], &hello);
        let gone = condition.departures.all().into_iter();
        let gone = gone
            .map(|(rank, farewell)| self.notice(rank, farewell))
            .collect();
        let failure = condition.news().filter(|_| self.told_failure);
        for message in self.news(gone, failure, self.told_farewell) {
            self.board.send([party], &message);
        }
        if self.told_exit {
            self.board.send([party], &Message::Exiting);
        }
        if condition.departures.gone(rank).is_some() {
            self.board.retire(party);
        }
    }

    /// Sends to any rank, over a new line if need be.
    fn send(&mut self, rank: Rank, message: &Message) {
        self.reach(rank);
        self.board.send(self.peers.get(&rank).copied(), message);
    }

    fn reach(&mut self, rank: Rank) {
        let shared = self.shared.clone();
        let contact = shared.contacts.get().and_then(|all| all.get(rank.index()));
        let is_new = rank != self.condition.rank && !self.peers.contains_key(&rank);
        if let Some(contact) = contact.filter(|_| is_new) {
            let party = self.board.call(&contact.endpoint);
            self.greet(rank, party, contact.host.clone());
        }
    }

    /// The ranks at the other ends of the lines, unless they have left.
    fn present(&self) -> impl Iterator<Item = (Rank, Party)> {
        let peers = self.peers.iter().map(|(&rank, &party)| (rank, party));
        peers.filter(|&(rank, _)| self.condition.departures.gone(rank).is_none())
    }

    fn spread(&mut self, rank: Rank, farewell: Farewell) {
        // Of itself, a rank learns only that the others have given it up.
        let is_known = rank == self.condition.rank && !farewell.is_verdict();
        if is_known || !self.condition.departures.note(rank, farewell) {
            return;
        }
        self.gone.push(self.notice(rank, farewell));
        if let Some(&party) = self.peers.get(&rank).filter(|_| !farewell.stays()) {
            self.board.retire(party);
        }
    }

    fn notice(&self, rank: Rank, farewell: Farewell) -> Notice {
        let host = farewell.is_loss().then(|| self.condition.host(rank));
        (rank, farewell, host.flatten())
    }

    /// Passes on what is new. The failure may be a `finding` of this moment.
    fn tell(&mut self, finding: Option<Error>) {
        // The farewell is read first: a failure that led to it must go ahead of it.
        let farewell = self
            .condition
            .farewell()
            .filter(|&own| Some(own) != self.told_farewell);
        let failure = finding
            .or_else(|| self.condition.news())
            .filter(|_| !self.told_failure);
        self.told_failure |= failure.is_some();
        self.told_farewell = farewell.or(self.told_farewell);
        let gone = std::mem::take(&mut self.gone);
        for message in self.news(gone, failure, farewell) {
            // Also to ranks that count as gone, which may be stopped for a while, or still closing.
            self.board.send(self.peers.values().copied(), &message);
        }
    }

    /// Each message after its cause.
    fn news(
        &self,
        gone: Vec<Notice>,
        failure: Option<Error>,
        own: Option<Farewell>,
    ) -> Vec<Message> {
        let gone = (!gone.is_empty()).then_some(Message::Gone(gone));
        let own = own.map(|own| Message::Gone(vec![self.notice(self.condition.rank, own)]));
        [gone, failure.map(Message::Failed), own]
            .into_iter()
            .flatten()
            .collect()
    }

    /// Keeps the ranks that are left in one ring, so that each is watched and hears all news.
    fn repair(&mut self) {
        let (own, size) = (self.condition.rank, self.shared.size);
        while self.successor.0 != own
            && let Some(farewell) = self.condition.departures.gone(self.successor.0)
        {
            self.successor.0 = Rank((self.successor.0.0 + 1) % size);
            if farewell != Farewell::Vanished {
                self.successor.1 = Instant::now();
            }
        }
        if self.successor.1.elapsed() > REPAIR_AFTER {
            self.reach(self.successor.0);
            if let Some(&party) = self.peers.get(&self.successor.0) {
                self.board.watch_closely(party);
            }
        }
    }
}
