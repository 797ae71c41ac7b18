//! Ranks as child processes, which talk with their parent in lines of text.

use std::fmt::Display;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyccl::{Communicator, Rank, Runtime, UniqueId};

/// Tells what a rank says from what a test harness prints.
const MARK: &str = "=> ";
/// Silence for this long is a hang, however busy the machine is.
const HANG: Duration = Duration::from_secs(120);

/// Dropping it kills them.
pub struct Ranks {
    pub children: Vec<Child>,
    /// `None` in place of a line is the end of a rank's output.
    lines: mpsc::Receiver<(usize, Option<String>)>,
}

impl Ranks {
    /// Starts the ranks, and once all are ready hands them the id that the first has made.
    pub fn start(commands: impl IntoIterator<Item = Command>) -> Self {
        let (sender, lines) = mpsc::channel();
        let children = Vec::new();
        let mut ranks = Self { children, lines };
        for (rank, mut command) in commands.into_iter().enumerate() {
            let mut child = command
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap();
            let output = BufReader::new(child.stdout.take().unwrap());
            let sender = sender.clone();
            thread::spawn(move || {
                let lines = output.lines().map_while(Result::ok);
                let lines = lines.filter_map(|line| said(&line).map(String::from));
                lines
                    .map(Some)
                    .chain([None])
                    .try_for_each(|line| sender.send((rank, line)))
            });
            ranks.children.push(child);
        }
        let id = ranks.hear_all().swap_remove(0);
        ranks.tell_all(&id);
        ranks
    }

    pub fn tell(&mut self, rank: usize, line: &str) {
        writeln!(self.children[rank].stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    pub fn tell_all(&mut self, line: &str) {
        (0..self.children.len()).for_each(|rank| self.tell(rank, line));
    }

    /// The next line of any rank.
    pub fn hear(&self) -> (usize, Option<String>) {
        self.lines.recv_timeout(HANG).expect("the ranks hang")
    }

    /// One line of each rank.
    pub fn hear_all(&self) -> Vec<String> {
        let mut lines = Vec::from_iter(self.children.iter().map(|_| {
            let (rank, line) = self.hear();
            (
                rank,
                line.unwrap_or_else(|| panic!("rank {rank} has crashed")),
            )
        }));
        lines.sort();
        lines.into_iter().map(|(_, line)| line).collect()
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        self.children
            .iter_mut()
            .for_each(|child| drop(child.kill()));
        self.children
            .iter_mut()
            .for_each(|child| drop(child.wait()));
    }
}

/// A rank's side of [`Ranks::start`].
pub fn exchange_id(runtime: &Runtime, rank: Rank) -> UniqueId {
    let id = (rank == Rank(0)).then(|| runtime.unique_id().unwrap().to_bytes().to_vec());
    say(serde_json::to_string(&id).unwrap());
    let bytes: Vec<u8> = serde_json::from_str(&hear().unwrap()).unwrap();
    UniqueId::from_bytes(&bytes.try_into().unwrap()).unwrap()
}

/// Joins the others as a rank on `cpu`.
pub fn join_on_cpu(runtime: &Runtime, rank: Rank, size: u32) -> Communicator {
    let (device, id) = (
        runtime.device("cpu", 0).unwrap(),
        exchange_id(runtime, rank),
    );
    Communicator::join(runtime, &device, &id, rank, size).unwrap()
}

pub fn say(line: impl Display) {
    println!("{MARK}{line}");
}

pub fn said(line: &str) -> Option<&str> {
    Some(line.split_once(MARK)?.1)
}

/// The parent's next line, or `None` once it has gone.
pub fn hear() -> Option<String> {
    std::io::stdin().lines().next()?.ok()
}

/// Seconds on a clock that all processes share.
pub fn now() -> f64 {
    seconds(libc::CLOCK_MONOTONIC)
}

pub fn seconds(clock: libc::clockid_t) -> f64 {
    let mut time = libc::timespec::default();
    // SAFETY: `time` is writable.
    assert_eq!(unsafe { libc::clock_gettime(clock, &mut time) }, 0);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}
