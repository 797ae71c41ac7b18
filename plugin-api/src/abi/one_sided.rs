use std::ffi::{CStr, c_void};
use std::sync::atomic::AtomicU64;

use super::{Extension, Status, Stream};

/// The number of commands in a mailbox's ring.
pub const MAILBOX_COMMANDS: usize = 4;

/// A copy between ranges that do not overlap, of any alignment. One of no bytes ends the call.
#[repr(C)]
#[derive(Debug, Default)]
pub struct Command {
    /// A device address.
    pub destination: AtomicU64,
    /// A device address.
    pub source: AtomicU64,
    /// The length.
    pub bytes: AtomicU64,
}

/// Host memory through which the core tells a running call what to copy. Only one call at a time
/// uses it. Command `n`, counted from zero over its life, is `commands[n % MAILBOX_COMMANDS]`.
///
/// - A call begins at `n = done`. It stores `ticket`, and then `started = n + 1`.
/// - It waits for `posted > n`, runs the command, stores `done = n + 1`, and goes on with the next.
///
/// Counters are stored with release and loaded with acquire ordering, at system scope. They are all
/// of its state, so a replayed graph needs no host call.
#[repr(C)]
#[derive(Debug, Default)]
pub struct Mailbox {
    /// How many commands the core has published.
    pub posted: AtomicU64,
    /// The ring.
    pub commands: [Command; MAILBOX_COMMANDS],
    /// Gives the device's words cache lines of their own.
    pub after_commands: [u64; 3],
    /// Names the call that has begun last.
    pub ticket: AtomicU64,
    /// The position of that call's first command, plus one.
    pub started: AtomicU64,
    /// How many commands have run.
    pub done: AtomicU64,
}

/// The extension `one_sided`, version 1: a stream makes copies that the core chooses only when the
/// stream has reached them. A host device needs none.
#[repr(C)]
#[derive(Debug)]
pub struct OneSidedTable {
    /// The size of this table.
    pub bytes: usize,
    /// Enqueues a call that serves the `Mailbox` at `mailbox`, and that can be captured. It polls
    /// `abort` in the `Health` at `health` before each command and while it waits. Once that is
    /// set, it ends and runs no further command.
    pub serve: unsafe extern "C" fn(
        context: *mut c_void,
        stream: Stream,
        mailbox: u64,
        health: u64,
        ticket: u64,
    ) -> Status,
}

// SAFETY: it is `#[repr(C)]`, starts with its size, and has a name of its own.
unsafe impl Extension for OneSidedTable {
    const NAME: &'static CStr = c"one_sided";
    const VERSION: u32 = 1;
}
