//! The extension `one_sided`.

use std::sync::atomic::Ordering::SeqCst;

use anyccl_plugin_api::Device;
use anyccl_plugin_api::abi::{
    Health, MAILBOX_COMMANDS, Mailbox, MemoryKind, OneSidedTable, Stream,
};

use super::graphs::capture;
use crate::compare::assert_is;
use crate::device::{PluginFile, Rig};
use crate::plugin::{require_table, subject};
use crate::rule::rules;
use crate::wait::eventually;

rules! { Extensions;
    4 Rig(copies_what_it_is_told) "With `one_sided`, a call announces its ticket in stream order, makes copies of any size and alignment, and holds its stream until it is ended.";
    5 Rig(an_abort_ends_a_call) "With `one_sided`, an abort ends a call that waits, and a later one runs no command.";
}

rules! { Graphs;
    7 Rig(each_replay_serves_anew) "With `one_sided`, each replay of a captured call goes on where the mailbox stands.";
}

const BYTES: usize = 140_000;
/// A ticket that needs all of its bits.
const TICKET: u64 = 1 << 40 | 7;

struct Server<'a> {
    device: &'a PluginFile,
    stream: Stream,
    mailbox: (&'a Mailbox, u64),
    health: (&'a Health, u64),
}

fn copies_what_it_is_told(device: &PluginFile, rig: &Rig) {
    let server = Server::new(device, rig);
    let (memory, staging) = (rig.memory(BYTES), rig.alloc(MemoryKind::Host, 2 * BYTES));
    let (before, after) = (rig.word(), rig.word());
    let mut expected = vec![0; BYTES];
    rig.upload(memory, &expected);
    // SAFETY: the stream is live, and the rig keeps the words.
    unsafe {
        device.wait_flags(server.stream, &[before.at(1)]).unwrap();
        server.serve(TICKET);
        server.serve(1);
        device.write_flags(server.stream, &[after.at(1)]).unwrap();
    }
    std::thread::sleep(crate::wait::A_WHILE);
    let started = server.mailbox.0.started.load(SeqCst);
    assert!(
        started == 0,
        "the call has begun before its stream reached it"
    );
    before.set(1);
    server.await_start(TICKET);
    let sizes = [
        (0, 0, 131_072),
        (1, 6, 9001),
        (7, 3, 1),
        (4101, 2, 8195),
        (16, 5, 17),
    ];
    for (round, (at, from, bytes)) in (1u8..).zip(sizes) {
        let data = Vec::from_iter((0..bytes).map(|index| (index % 251) as u8 ^ round));
        let back = BYTES + from + 1;
        // SAFETY: the range lies in the staging memory, which no command uses now.
        let host = |at| unsafe {
            std::slice::from_raw_parts_mut((staging.host as usize + at) as *mut u8, bytes)
        };
        host(from).copy_from_slice(&data);
        expected[at..][..bytes].copy_from_slice(&data);
        let place = memory + at as u64;
        server.post(place, staging.device + from as u64, bytes);
        server.post(staging.device + back as u64, place, bytes);
        server.await_done();
        assert!(
            *host(back) == data,
            "{bytes} bytes at offset {at} have not come back"
        );
    }
    server.post(0, 0, 0);
    server.await_start(1);
    after.stays(0, "the stream has run on before the call was ended");
    server.post(0, 0, 0);
    after.reaches(1, "the call has not ended");
    assert!(
        rig.download(memory, BYTES) == expected,
        "a copy has written outside its range"
    );
}

fn an_abort_ends_a_call(device: &PluginFile, rig: &Rig) {
    let server = Server::new(device, rig);
    let (from, to, after) = (rig.word(), rig.word(), rig.word());
    let follow = |value| {
        server.serve(value);
        // SAFETY: the stream is live, and the rig keeps the word.
        unsafe { device.write_flags(server.stream, &[after.at(value)]) }.unwrap();
    };
    follow(1);
    server.await_start(1);
    server.health.0.abort.store(1, SeqCst);
    after.reaches(1, "the abort has not ended the call");
    from.set(5);
    server.post(to.address, from.address, 8);
    follow(2);
    after.reaches(2, "the abort has not ended a later call");
    assert_is("a command has run after the abort: its word", to.get(), 0);
}

fn each_replay_serves_anew(device: &PluginFile, rig: &Rig) {
    let server = Server::new(device, rig);
    let (from, to) = (rig.word(), rig.word());
    let graph = capture(device, server.stream, || server.serve(TICKET));
    for round in 1..=3 {
        // SAFETY: the stream is live, and the rig outlives its work.
        unsafe { graph.replay(server.stream) };
        server.await_start(TICKET);
        from.set(round);
        server.post(to.address, from.address, 8);
        server.post(0, 0, 0);
        // SAFETY: the stream is live.
        unsafe { device.stream_synchronize(server.stream) }.unwrap();
        assert_is("a replay has not made its copy: the word", to.get(), round);
    }
}

impl<'a> Server<'a> {
    fn new(device: &'a PluginFile, rig: &'a Rig) -> Self {
        /// `T` must consist of integers.
        fn zeroed<'a, T>(rig: &'a Rig) -> (&'a T, u64) {
            let memory = rig.alloc(MemoryKind::Host, size_of::<T>());
            let host = memory.host as *mut T;
            // SAFETY: the memory is new, aligned and large enough, and lives as long as the rig.
            unsafe {
                host.write_bytes(0, 1);
                (&*host, memory.device)
            }
        }
        require_table::<OneSidedTable>();
        Self {
            device,
            stream: rig.stream(),
            mailbox: zeroed(rig),
            health: zeroed(rig),
        }
    }

    fn serve(&self, ticket: u64) {
        let table: &OneSidedTable = require_table();
        let (context, mailbox, health) = (self.device.context(), self.mailbox.1, self.health.1);
        // SAFETY: the context is open, and the rig keeps the stream and all memory.
        let serve = || unsafe { (table.serve)(context, self.stream, mailbox, health, ticket) };
        subject().get("serve", |_: *mut ()| serve()).unwrap();
    }

    fn await_start(&self, ticket: u64) {
        let mailbox = self.mailbox.0;
        let first = mailbox.posted.load(SeqCst);
        eventually("the call stores `started`", || {
            mailbox.started.load(SeqCst) == first + 1
        });
        let found = mailbox.ticket.load(SeqCst);
        assert!(
            found == ticket,
            "the call has stored the ticket {found}, not {ticket}"
        );
    }

    fn post(&self, destination: u64, source: u64, bytes: usize) {
        let mailbox = self.mailbox.0;
        let command = &mailbox.commands[mailbox.posted.load(SeqCst) as usize % MAILBOX_COMMANDS];
        command.destination.store(destination, SeqCst);
        command.source.store(source, SeqCst);
        command.bytes.store(bytes as u64, SeqCst);
        mailbox.posted.fetch_add(1, SeqCst);
    }

    fn await_done(&self) {
        let Mailbox { posted, done, .. } = self.mailbox.0;
        eventually("the commands have run", || {
            done.load(SeqCst) == posted.load(SeqCst)
        });
    }
}

impl Drop for Server<'_> {
    /// A check that fails must leave no stream held.
    fn drop(&mut self) {
        self.health.0.abort.store(1, SeqCst);
    }
}
