//! Asks this user's processes on this host, and through them the rest of their jobs.

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use anyccl_socket::explain;
use anyccl_status::{Question, Status};
use parking_lot::Mutex;

use super::answer::Traces;
use super::socket::{self, Connection, Reach, Request};
use crate::{BUILD, Error, Result};

/// A question to the live jobs of this user on this host.
#[derive(Clone, Debug)]
pub struct Query {
    /// Only the jobs of these processes are asked, or all if there are none.
    pub processes: Vec<u32>,
    /// How long ranks have to answer.
    pub timeout: Duration,
}

/// What came of a question.
#[derive(Default)]
struct Replies {
    /// Those of this host's processes, which leave nothing out.
    local: Vec<Vec<u8>>,
    remote: Vec<Vec<u8>>,
    problems: Vec<String>,
    /// The communicators through which some process has been told to ask.
    asked: HashSet<String>,
}

const LONGEST_TIME: Duration = Duration::from_secs(600);
/// A trace has all the calls that a rank keeps, unless the job's would be more than a viewer takes.
const MOST_CALLS_IN_ALL: usize = 1 << 19;
/// A trace is far longer than the counters.
const TRACE_PATIENCE: u32 = 10;

impl Default for Query {
    /// It asks all jobs, and is done within a second.
    fn default() -> Self {
        Self {
            processes: Vec::new(),
            timeout: Duration::from_millis(700),
        }
    }
}

impl Query {
    /// What every rank of the jobs is doing.
    pub fn status(&self) -> Result<Status> {
        let mut replies = self.ask(Question::Counters, self.timeout)?;
        let problems = std::mem::take(&mut replies.problems);
        Ok(Status::new(replies.decode(), problems))
    }

    /// Has the ranks time their calls for that `time`, and gives the recent calls of those that answer
    /// as JSON in Chrome's trace format. `ranks` is the number of ranks of all communicators.
    pub fn trace(&self, time: Duration, ranks: usize) -> Result<String> {
        let patience = self.timeout.saturating_mul(TRACE_PATIENCE);
        let time = time.min(LONGEST_TIME);
        let start = Instant::now();
        // A rank goes on until its trace is taken, or its last calls would have no times.
        let margin = self.timeout.saturating_mul(2).min(LONGEST_TIME);
        self.ask(Question::TimeCalls(time + margin), self.timeout)?;
        std::thread::sleep(time.saturating_sub(start.elapsed()));
        let most_calls = (MOST_CALLS_IN_ALL / ranks.max(1)).max(16) as u32;
        let replies = self.ask(Question::Trace(most_calls), patience)?;
        let traces = Traces::from_iter(replies.decode::<Traces>().flatten());
        let events = Vec::from_iter(traces.into_values().flatten());
        Ok(format!("[\n{}\n]\n", events.join(",\n")))
    }

    fn ask(&self, question: Question, timeout: Duration) -> Result<Replies> {
        let deadline = Instant::now() + timeout.min(LONGEST_TIME);
        let sockets = socket::list().map_err(|e| explain("cannot read /proc/net/unix", e))?;
        let is_wanted = |pid: &u32| self.processes.is_empty() || self.processes.contains(pid);
        let replies = Mutex::new(Replies::default());
        let note = |pid, error| replies.lock().problems.extend(problem(pid, &error));
        std::thread::scope(|scope| {
            for &(pid, ref name) in sockets.iter().filter(|(pid, _)| is_wanted(pid)) {
                let connection = match Connection::open(name, deadline) {
                    Ok(connection) => connection,
                    // Its backlog is full, so the socket cannot tell whose it is.
                    Err(error) if error.kind() == ErrorKind::WouldBlock && !is_own(pid) => continue,
                    Err(error) => {
                        note(pid, error);
                        continue;
                    }
                };
                let (replies, note) = (&replies, &note);
                let run = move || converse(connection, question, replies).map_err(|e| note(pid, e));
                let started = std::thread::Builder::new().spawn_scoped(scope, run);
                started.map_err(Error::no_thread)?;
            }
            Ok::<_, Error>(())
        })?;
        let mut replies = replies.into_inner();
        replies.problems.sort();
        Ok(replies)
    }
}

impl Replies {
    fn decode<T: serde::de::DeserializeOwned>(self) -> impl Iterator<Item = T> {
        let all = self.local.into_iter().chain(self.remote);
        all.filter_map(|bytes| postcard::from_bytes(&bytes).ok())
    }
}

/// Fails if the process itself does not answer.
fn converse(
    mut connection: Connection,
    question: Question,
    replies: &Mutex<Replies>,
) -> io::Result<()> {
    let build = connection.receive_frame()?;
    if build != BUILD.as_bytes() {
        return Err(io::Error::other(format!(
            "it runs anyccl {}, and this is {BUILD}; use the command that came with its library",
            String::from_utf8_lossy(&build)
        )));
    }
    let mut through: Reach = connection.receive()?;
    through.retain(|id| replies.lock().asked.insert(id.clone()));
    connection.send(&Request {
        question,
        through,
        patience: connection.time_left()?,
    })?;
    let own = connection.receive_frame()?;
    replies.lock().local.push(own);
    while let Ok(answer) = connection.receive_frame() {
        replies.lock().remote.push(answer);
    }
    Ok(())
}

/// `None` if the process has just ended, or the socket is another user's.
fn problem(pid: u32, error: &io::Error) -> Option<String> {
    use ErrorKind::*;
    match error.kind() {
        ConnectionRefused | ConnectionReset | BrokenPipe | UnexpectedEof => None,
        PermissionDenied | InvalidInput => None,
        WouldBlock => Some(format!(
            "Process {pid} of this host does not answer: it is stopped, or the host is overloaded."
        )),
        _ => Some(format!("Process {pid} cannot be asked: {error}.")),
    }
}

fn is_own(pid: u32) -> bool {
    let process = std::fs::metadata(format!("/proc/{pid}"));
    process.is_ok_and(|facts| facts.uid() == rustix::process::geteuid().as_raw())
}
