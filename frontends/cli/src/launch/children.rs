//! Local ranks as processes.
//!
//! A child is this program with the same arguments. Its standard input is a socket: the id, which
//! holds a secret, comes in on it, and the child's error goes back.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::mpsc;
use std::{env, thread};

use anyccl::UniqueId;
use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Signal, set_parent_process_death_signal};

/// Starts the ranks and waits for them. The first to fail ends the rest, and only its error shows.
pub fn run(ranks: u32, id: UniqueId) -> Result<()> {
    let mut children = Children(Vec::new());
    let (sender, endings) = mpsc::channel();
    for rank in 0..ranks {
        let (child, mut socket) =
            start(rank).with_context(|| format!("cannot start rank {rank}"))?;
        children.0.push(child);
        let sender = sender.clone();
        let listener = thread::Builder::new().spawn(move || {
            // The socket breaks only when the child has ended, and then its status tells why.
            let _ = socket.write_all(&id.to_bytes());
            let mut error = String::new();
            let _ = socket.read_to_string(&mut error);
            sender.send((rank, error))
        });
        listener.map_err(anyccl::Error::no_thread)?;
    }
    for (rank, error) in endings.iter().take(ranks as usize) {
        if !error.is_empty() {
            bail!(error);
        }
        let status = children.0[rank as usize].wait()?;
        ensure!(status.success(), "rank {rank} ended with {status}");
    }
    Ok(())
}

/// In a child, renames the process from `exe` to the program's name, and reads the parent's id.
pub fn begin() -> Result<UniqueId> {
    rustix::thread::set_name(c"anyccl")?;
    let mut bytes = [0; 128];
    let read = io::stdin().read_exact(&mut bytes);
    read.context("the process that started this rank sent no id")?;
    Ok(UniqueId::from_bytes(&bytes)?)
}

/// Ends the process while other ranks may still be running in it. Only the first caller's error is
/// shown: by the parent, if this is a child.
pub fn fail(child_rank: Option<u32>, error: &anyhow::Error) -> ! {
    let _first = io::stderr().lock();
    if child_rank.is_none() || tell_parent(error).is_err() {
        crate::show(error);
    }
    crate::exit_now()
}

fn tell_parent(error: &anyhow::Error) -> io::Result<()> {
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    socket.write_all(format!("{error:#}").as_bytes())?;
    // The parent gets it before the peers can notice this rank's end, and report that.
    socket.shutdown(std::net::Shutdown::Write)
}

/// Kills what is still running when dropped.
struct Children(Vec<Child>);

impl Drop for Children {
    fn drop(&mut self) {
        // Both fail only for a child that is already gone.
        self.0.iter_mut().for_each(|child| drop(child.kill()));
        self.0.iter_mut().for_each(|child| drop(child.wait()));
    }
}

/// Another run of this program, which ends with the thread that starts it.
pub fn this_program() -> Command {
    // Unlike its path, this still names the running program after an upgrade has replaced it.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("anyccl");
    let die_with_parent = || Ok(set_parent_process_death_signal(Some(Signal::KILL))?);
    // SAFETY: the closure makes one system call, and allocates nothing.
    unsafe { command.pre_exec(die_with_parent) };
    command
}

fn start(rank: u32) -> io::Result<(Child, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut command = this_program();
    // The flag follows the subcommand at once, where no `--` can precede it.
    command.args(env::args_os().nth(1));
    command.args(["--child-rank", &rank.to_string()]);
    command.args(env::args_os().skip(2));
    command.stdin(OwnedFd::from(theirs));
    Ok((command.spawn()?, ours))
}
