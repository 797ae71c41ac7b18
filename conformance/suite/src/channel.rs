//! A copy of this program in another process, and the messages to and from it.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use serde::{Deserialize, Serialize};

use crate::outcome::{Kind, Outcome};
use crate::wait::within;

/// Tells the program that it is a child, whose standard input is its channel.
const MARK: &str = "CONFORM_CHILD_OF_ANYCCL";

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Message {
    Run { rule: String, as_peer: bool },
    Done(Outcome, Option<Kind>),
    Data(Vec<u8>),
}

pub(crate) struct Channel {
    socket: BufReader<UnixStream>,
    line: Vec<u8>,
}

/// A child, which is killed when this is dropped, or when the thread that started it ends.
pub(crate) struct Process {
    pub channel: Channel,
    child: Child,
}

impl Channel {
    /// The channel to the parent, if this is a child.
    pub fn to_parent() -> io::Result<Option<Self>> {
        if std::env::var_os(MARK).is_none() {
            return Ok(None);
        }
        let socket = io::stdin().as_fd().try_clone_to_owned()?;
        // A program that the plugin starts must not keep the channel open.
        rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
        Ok(Some(Self::new(socket.into())))
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        self.socket.get_ref().try_clone().map(Self::new)
    }

    /// If the other end has gone, the next `receive` says so.
    pub fn send(&self, message: &Message) {
        let line = serde_json::to_string(message).expect("plain data") + "\n";
        let _ = self.socket.get_ref().write_all(line.as_bytes());
    }

    /// Returns `None` if the time runs out, and an error if the other end has gone.
    pub fn receive(&mut self, time: Option<Duration>) -> io::Result<Option<Message>> {
        self.socket.get_ref().set_read_timeout(time)?;
        match self.socket.read_until(b'\n', &mut self.line) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            read => Ok(Some(serde_json::from_slice(
                &read.map(|_| std::mem::take(&mut self.line))?,
            )?)),
        }
    }

    fn new(socket: UnixStream) -> Self {
        let socket = BufReader::new(socket);
        let line = Vec::new();
        Self { socket, line }
    }
}

impl Process {
    /// Starts this program with the same arguments.
    pub fn start(prepare: impl FnOnce(&mut Command)) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(std::env::current_exe()?);
        command.args(std::env::args_os().skip(1)).env(MARK, "1");
        prepare(command.stdin(OwnedFd::from(theirs)));
        // SAFETY: it is one system call.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        Ok(Self {
            channel: Channel::new(ours),
            child: command.spawn()?,
        })
    }

    /// Has it say which call it is in, and end.
    pub fn interrupt(&mut self) {
        let _ = kill_process(Pid::from_child(&self.child), Signal::TERM);
        self.ending();
    }

    /// How it ended, if it does so soon.
    pub fn ending(&mut self) -> Option<ExitStatus> {
        within(Duration::from_secs(10), || {
            matches!(self.child.try_wait(), Ok(Some(_)))
        });
        self.child.try_wait().ok().flatten()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        // A process that is stuck in a driver cannot even be killed.
        self.ending();
    }
}
