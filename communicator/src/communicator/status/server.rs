//! Answers `anyccl status`. Each asker has a thread while it is served, so that a slow one holds up
//! neither the samples nor other askers.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashSet};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyccl_planner::Rank;
use anyccl_socket::{Stream, accept_stream};
use anyccl_status::Answer;

use super::answer::{Asker, answer};
use super::ranks::RANKS;
use super::socket::{self, Connection, Reach, Request};
use crate::BUILD;
use crate::communicator::Condition;
use crate::communicator::gauges::Inquiry;

pub(super) struct Server {
    listener: Stream,
    /// Each asker's thread has a clone.
    askers: Arc<()>,
}

const MOST_ASKERS: usize = 16;
/// How long an asker may take to say what it wants.
const REQUEST_TIME: Duration = Duration::from_secs(10);
const LONGEST_PATIENCE: Duration = Duration::from_secs(600);

impl Server {
    pub fn bind() -> io::Result<Self> {
        Ok(Self {
            listener: socket::listen()?,
            askers: Arc::default(),
        })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }

    /// Takes one connection. Returns false if there is no point in trying again at once.
    pub fn accept(&self) -> bool {
        if Arc::strong_count(&self.askers) > MOST_ASKERS {
            return false;
        }
        let Ok((socket, _)) = accept_stream(&self.listener) else {
            return false;
        };
        let Ok(connection) = Connection::new(socket, Instant::now() + REQUEST_TIME) else {
            return true;
        };
        let counted = self.askers.clone();
        // An error means that the asker has gone or given up, and so concerns nobody.
        let run = move || drop((serve(connection), counted));
        anyccl_host::spawn("anyccl-answer", run).is_ok()
    }
}

fn serve(mut connection: Connection) -> io::Result<()> {
    connection.send_frame(BUILD.as_bytes())?;
    connection.send(&reach())?;
    let mut request: Request = connection.receive()?;
    request.patience = request.patience.min(LONGEST_PATIENCE);
    connection.deadline = Instant::now() + request.patience;
    let (sender, answers) = mpsc::channel();
    let mut awaited = ask_others(&request, sender);
    connection.send_frame(&answer(request.question, Asker::Local))?;
    while !awaited.is_empty()
        && let Ok((number, answer)) = answers.recv_timeout(connection.time_left()?)
    {
        if awaited.remove(&(number, answer.rank)) {
            connection.send_frame(&answer.body)?;
        }
    }
    Ok(())
}

/// Returns the ranks that should answer, each after its communicator's place in the request.
fn ask_others(request: &Request, answers: mpsc::Sender<(usize, Answer)>) -> BTreeSet<(usize, u32)> {
    let ranks = RANKS.lock();
    let mut awaited = BTreeSet::new();
    for (number, id) in request.through.iter().enumerate() {
        let own = ranks.running.iter().filter(|r| r.recorder.name == *id);
        let Some(rank) = own.min_by_key(|rank| has_left(rank)) else {
            continue;
        };
        awaited.extend(peers(rank).map(|peer| (number, peer.0)));
        rank.gauges.inquiries.lock().push(Inquiry {
            question: request.question,
            deadline: anyccl_process::Instant::now() + request.patience,
            answers: answers.clone(),
            number,
        });
        rank.control_thread.wake();
    }
    awaited
}

/// Processes of one job choose alike, so that the asker has only one of them ask the rest.
fn reach() -> Reach {
    let ranks = RANKS.lock();
    let mut all = Vec::from_iter(&ranks.running);
    all.sort_by_key(|rank| {
        (
            has_left(rank),
            Reverse(rank.members.size),
            &rank.recorder.name,
        )
    });
    let mut reached = HashSet::new();
    all.retain(|rank| {
        let Some(topology) = rank.gauges.topology.get() else {
            return true;
        };
        let process = |rank| (&topology.member(rank).host, topology.member(rank).process);
        reached.insert(process(rank.rank));
        let before = reached.len();
        reached.extend(peers(rank).map(process));
        reached.len() > before
    });
    all.iter().map(|rank| rank.recorder.name.clone()).collect()
}

/// The other ranks that may still answer.
fn peers(rank: &Condition) -> impl Iterator<Item = Rank> {
    let all = (0..rank.members.size).map(Rank);
    all.filter(|&peer| peer != rank.rank && rank.members.gone(peer).is_none())
}

/// Whether the others no longer keep up their connections to it.
fn has_left(rank: &Condition) -> bool {
    rank.own_exit().is_some_and(|exit| !exit.still_answers())
}
