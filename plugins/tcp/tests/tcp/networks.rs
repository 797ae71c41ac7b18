//! Faults of the kernel's own networks, in namespaces that the tests make.

use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use anyccl_conformance::program::skip;
use anyccl_plugin_api::Net;
use anyccl_tcp::{Connection, Tcp};

use crate::ends::*;
use crate::processes::alone;

const UNSHARE: [&str; 3] = ["unshare", "--map-root-user", "--net"];

#[test]
fn a_connection_moves_to_another_address_when_its_own_goes_silent() {
    in_namespace("ip link set lo up", || {
        run("ip link set lo up; ip address add 192.0.2.1 dev lo; ip address add 192.0.2.2 dev lo");
        let (tcp, mut sender, mut receiver) = pair("a=192.0.2.1,b=192.0.2.2");
        stream(&tcp, &mut sender, &mut receiver, [8, 9 << 20], |_| ());
        run("ip address del 192.0.2.1/32 dev lo");
        stream(&tcp, &mut sender, &mut receiver, [8, 9 << 20, 8], |_| ());
    });
}

#[test]
fn data_gets_through_a_path_that_drops_large_packets_without_a_word() {
    in_namespace("ip link add near type veth", || {
        // As in a tunnel, Ethernet's usual size is too large as well.
        let (tcp, mut sender, mut receiver) = hosts_with_path_mtu(1400);
        stream(
            &tcp[0],
            &mut sender,
            &mut receiver,
            [8, 400_000, 2000],
            |_| (),
        );
    });
}

#[test]
fn a_path_that_drops_all_but_tiny_packets_is_named_with_its_likely_cause() {
    in_namespace("ip link add near type veth", || {
        let (tcp, mut sender, mut receiver) = hosts_with_path_mtu(300);
        send_now(&tcp[0], &mut sender, &[1; 2000]);
        let errors = [
            receive_now(&tcp[1], &mut receiver, 2000).unwrap_err(),
            until(|| test(&tcp[0], &mut sender).err()),
        ];
        for error in errors {
            let path = "the path from 192.0.2.1 to 192.0.2.2";
            assert!(error.message.contains(path), "{error}");
            assert!(error.message.contains("MTU"), "{error}");
        }
    });
}

#[test]
fn seconds_of_resets_by_a_firewall_lose_nothing() {
    let firewall = "nft 'add table inet wall; \
        add chain inet wall in { type filter hook input priority 0; }; \
        add rule inet wall in tcp flags & rst == 0 reject with tcp reset'";
    in_namespace(firewall, || {
        run("ip link set lo up");
        for credentials in [PLAIN, ENCRYPTED] {
            let tcp = open("lo=127.0.0.1").unwrap();
            let (mut listener, address) = tcp.listen(0, &credentials).unwrap();
            let mut sender = connect_with(&tcp, &credentials, &address).unwrap();
            let mut receiver = accept(&tcp, &mut listener);
            run(firewall);
            thread::scope(|scope| {
                scope.spawn(|| {
                    thread::sleep(Duration::from_secs(3));
                    run("nft delete table inet wall");
                });
                stream(&tcp, &mut sender, &mut receiver, [8, 1 << 20], |_| ());
            });
        }
    });
}

/// Connects two hosts that believe in an MTU of 9000, where packets above `mtu` are dropped.
fn hosts_with_path_mtu(mtu: u32) -> ([Tcp; 2], Connection, Connection) {
    let open = |interface| {
        let host = anyccl_plugin_api::Host::default().with("interfaces", interface);
        Tcp::open(&host.with("patience", "2")).unwrap()
    };
    // The plugin's thread stays in the namespace of the thread that first listens.
    let far = thread::spawn(move || {
        // SAFETY: this changes only the network of this thread, which soon ends.
        assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0);
        run(&format!(
            "ip link add far mtu {mtu} up type veth peer name near mtu 9000 netns {}
             ip address add 192.0.2.2/24 dev far noprefixroute
             ip route add 192.0.2.0/24 dev far advmss 8960",
            std::process::id()
        ));
        let tcp = open("far=192.0.2.2");
        (tcp.listen(0, &PLAIN).unwrap(), tcp)
    });
    let ((mut listener, address), far) = far.join().unwrap();
    // A veth passes a batch of segments whatever their size.
    run("ip link set near gso_max_segs 1 up; ip address add 192.0.2.1/24 dev near");
    until(|| succeeds("ip link show near | grep -q 'state UP'").then_some(()));
    let near = open("near=192.0.2.1");
    let sender = connect(&near, &address).unwrap();
    let receiver = accept(&far, &mut listener);
    ([near, far], sender, receiver)
}

/// Runs the body in a network of its own, if this machine can run `probe` in one.
fn in_namespace(probe: &str, body: impl FnOnce()) {
    if succeeds(&format!("{} {probe}", UNSHARE.join(" "))) {
        return alone(&UNSHARE, body);
    }
    skip(&format!(
        "this needs user namespaces in which it can run: {probe}"
    ));
}

fn run(script: &str) {
    assert!(succeeds(script), "{script}");
}

fn succeeds(script: &str) -> bool {
    let path = format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap_or_default());
    let mut shell = Command::new("sh");
    let status = shell.args(["-ec", script]).env("PATH", path).status();
    status.is_ok_and(|status| status.success())
}
