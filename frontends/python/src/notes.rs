//! Notes between ranks. Those of all communicators come to one inbox, which one thread reads.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use anyccl::{PerProcess, Rank};
use parking_lot::{Condvar, Mutex};

use crate::handle::Handle;
use crate::{Outcome, report};

#[derive(Default)]
struct Inbox {
    notes: Mutex<VecDeque<Note>>,
    has_note: Condvar,
}

struct Note {
    mailbox: u64,
    sender: Rank,
    bytes: Vec<u8>,
}

/// What `anyccl_py_take_note` has found. Mailbox zero means nothing.
#[repr(C)]
struct Heading {
    mailbox: u64,
    sender: u64,
    len: usize,
}

static INBOX: PerProcess<Arc<Inbox>> = PerProcess::new();

/// Has the communicator's notes put in the inbox, under a number that is not zero.
#[unsafe(no_mangle)]
extern "C" fn anyccl_py_receive_notes(handle: &Handle, mailbox: u64) -> Outcome {
    report(|| {
        let inbox = INBOX.lock().clone();
        handle.comm()?.receive_notes(move |sender, bytes| {
            inbox.notes.lock().push_back(Note {
                mailbox,
                sender,
                bytes,
            });
            inbox.has_note.notify_one();
        });
        Ok(())
    })
}

/// # Safety
///
/// `note` must point to `len` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn anyccl_py_send_note(
    handle: &Handle,
    rank: u32,
    note: *const u8,
    len: usize,
) -> Outcome {
    // SAFETY: `_native.py` passes a `bytes` and its length, and that outlives the call.
    let note = unsafe { std::slice::from_raw_parts(note, len) };
    report(|| handle.comm()?.send_note(Rank(rank), note))
}

/// Waits at most so many milliseconds for a note, and describes it. It takes the note if that fits.
///
/// # Safety
///
/// `to` must point to `room` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn anyccl_py_take_note(
    milliseconds: u32,
    heading: &mut Heading,
    to: *mut u8,
    room: usize,
) -> Outcome {
    // SAFETY: `_native.py` passes a buffer and its length, and uses it on no other thread.
    let to = unsafe { std::slice::from_raw_parts_mut(to, room) };
    report(|| {
        let inbox = INBOX.lock().clone();
        let mut notes = inbox.notes.lock();
        let patience = Duration::from_millis(milliseconds.into());
        (inbox.has_note).wait_while_for(&mut notes, |notes| notes.is_empty(), patience);
        heading.mailbox = notes.front().map_or(0, |note| note.mailbox);
        if let Some(note) = notes.front() {
            heading.sender = note.sender.0.into();
            heading.len = note.bytes.len();
            if let Some(to) = to.get_mut(..heading.len) {
                to.copy_from_slice(&note.bytes);
                notes.pop_front();
            }
        }
        Ok(())
    })
}
