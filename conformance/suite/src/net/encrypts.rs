//! Ports that claim `PORT_ENCRYPTS`.

use std::collections::BTreeSet;
use std::os::fd::{BorrowedFd, RawFd};

use anyccl_plugin_api::abi::{CREDENTIALS_ENCRYPT, PORT_ENCRYPTS};
use rustix::net::{RecvFlags, recv};

use super::Network;
use super::flow::Script;
use super::table::net;
use crate::options::options;
use crate::outcome::skip;
use crate::pages::pattern;
use crate::rule::rules;
use crate::wait::eventually;

rules! { Encrypts;
    1 Plain(encrypted_messages_arrive) "With `CREDENTIALS_ENCRYPT`, messages of any length still arrive whole and in order.";
    2 Plain(the_wire_hides_them) "With `CREDENTIALS_ENCRYPT`, what waits in the plugin's sockets holds neither the payload nor the key.";
}

fn open(flags: u32) -> Network {
    let mut network = Network::open();
    if network.port(options().port).flags & PORT_ENCRYPTS == 0 {
        skip("the port does not claim PORT_ENCRYPTS");
    }
    if net().messages.is_null() {
        skip("it has no `messages` table");
    }
    network.credentials.flags = flags;
    network
}

fn encrypted_messages_arrive() {
    let net = open(CREDENTIALS_ENCRYPT);
    let mut script = Script::of(&[0, 1, 15, 16, 17, 16_384, 65_537, (1 << 20) + 1], 17);
    script.is_aligned = false;
    super::messages::run(&net, &script);
}

fn the_wire_hides_them() {
    // Every message repeats the whole pattern, and so holds this.
    let payload = pattern(32, 0);
    let holds = |wire: &[u8], secret: &[u8]| wire.windows(secret.len()).any(|part| part == secret);
    let net = open(CREDENTIALS_ENCRYPT);
    let wire = overhear(&net);
    assert!(!holds(&wire, &payload), "a payload was sent in the clear");
    assert!(!holds(&wire, &net.credentials.key), "the key was sent");
    if wire.len() < 2000 {
        skip("its messages do not wait in a socket, where the suite could look at them");
    }
}

/// Sends messages, and peeks at the sockets that this connection has added to the process.
fn overhear(net: &Network) -> Vec<u8> {
    let earlier = sockets();
    let (_listener, mut flow) = net.flow(&Script::of(&[2000], 20));
    let own = &sockets() - &earlier;
    let mut wire = Vec::new();
    eventually("all messages complete", || {
        let is_sent = flow.sender.turn().unwrap();
        for &socket in &own {
            let mut bytes = [0; 8192];
            // SAFETY: peeking takes nothing, and fails if the plugin has closed the socket since.
            let socket = unsafe { BorrowedFd::borrow_raw(socket) };
            let peeked = recv(socket, &mut bytes, RecvFlags::PEEK | RecvFlags::DONTWAIT);
            wire.extend(&bytes[..peeked.map_or(0, |(length, _)| length)]);
        }
        flow.receiver.turn().unwrap() && is_sent
    });
    wire
}

fn sockets() -> BTreeSet<RawFd> {
    let entries = std::fs::read_dir("/proc/self/fd").expect("/proc").flatten();
    let sockets = entries.filter_map(|entry| {
        let target = entry.path().read_link().ok()?;
        target.to_str()?.strip_prefix("socket:")?;
        entry.file_name().to_str()?.parse().ok()
    });
    sockets.collect()
}
