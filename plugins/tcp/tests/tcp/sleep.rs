//! Idle connections, which give up their sockets.

use std::time::Duration;

use anyccl_plugin_api::abi::NO_PORT;
use anyccl_plugin_api::{Host, Messages, Net, Paths, Resends};
use anyccl_tcp::{Connection, Tcp};

use crate::ends::*;
use crate::processes::{alone, entries};
use crate::proxy::Proxy;

#[test]
fn only_a_few_idle_connections_keep_their_sockets_and_all_go_on() {
    alone(&[], || {
        let tcp = open_with("3", "600");
        let (mut listener, address) = tcp.listen(0, &ENCRYPTED).unwrap();
        let before = entries("fd").len();
        let mut pairs = [(); 20].map(|()| {
            let sender = connect_with(&tcp, &ENCRYPTED, &address).unwrap();
            (sender, accept(&tcp, &mut listener))
        });
        drop(listener);
        for _ in 0..2 {
            for (sender, receiver) in &mut pairs {
                stream(&tcp, sender, receiver, [0, 300_000, 7], |_| ());
            }
            // Each end has a socket for data, and at most one for acknowledgements.
            wait_for(|| entries("fd").len() <= before + 3 * 4);
            for (sender, _) in &mut pairs {
                assert_eq!(
                    tcp.resent_bytes(sender).map(|bytes| bytes < 300_000),
                    Ok(true)
                );
                assert_ne!(tcp.describe(sender).unwrap().port, NO_PORT);
                until(|| tcp.drained(sender).unwrap().then_some(()));
            }
        }
    });
}

#[test]
fn a_receiver_waits_through_a_sleep_that_outlasts_the_patience() {
    let (tcp, proxy, mut sender, mut receiver) = sleepy_pair("0.1");
    let mut buffer = [0; 5];
    assert!(receive(&tcp, &mut receiver, &mut buffer).unwrap());
    wait_for(|| proxy.path().connections == 2);
    for _ in 0..90 {
        assert_eq!(test(&tcp, &mut receiver), Ok(vec![]));
        std::thread::sleep(Duration::from_millis(50));
    }
    send_now(&tcp, &mut sender, b"after");
    complete(&tcp, &mut receiver).unwrap();
    assert_eq!(&buffer, b"after");
}

#[test]
fn a_message_that_waits_for_its_buffer_keeps_the_connection_awake() {
    let (tcp, proxy, mut sender, mut receiver) = sleepy_pair("600");
    send_now(&tcp, &mut sender, b"early");
    wait_for(|| proxy.path().connections >= 2);
    until(|| tcp.drained(&mut sender).unwrap().then_some(()));
    drop(sender);
    assert_eq!(receive_now(&tcp, &mut receiver, 9).unwrap(), b"early");
    assert_lost(receive_now(&tcp, &mut receiver, 9).unwrap_err());
}

#[test]
fn what_was_lost_before_a_sleep_is_sent_again_though_nobody_calls_the_sender() {
    let (tcp, proxy, mut sender, mut receiver) = sleepy_pair("600");
    proxy.path().swallows_after = Some(crate::breaks::OPENING_BYTES);
    send_now(&tcp, &mut sender, &pattern(1, 1000));
    wait_for(|| proxy.path().connections >= 2);
    proxy.path().swallows_after = None;
    assert!(receive_now(&tcp, &mut receiver, 1000).unwrap() == pattern(1, 1000));
}

#[test]
fn a_sender_that_wakes_finds_that_its_receiver_has_left() {
    alone(&[], || {
        let tcp = open_with("0", "600");
        let (mut listener, address) = tcp.listen(0, &PLAIN).unwrap();
        let before = entries("fd").len();
        let mut sender = connect(&tcp, &address).unwrap();
        let receiver = accept(&tcp, &mut listener);
        wait_for(|| entries("fd").len() == before);
        drop(receiver);
        assert!(send(&tcp, &mut sender, b"late", 0).unwrap());
        assert_lost(complete(&tcp, &mut sender).unwrap_err());
    });
}

fn open_with(idle_connections: &str, patience: &str) -> Tcp {
    let host = Host::default().with("interfaces", "lo=127.0.0.1");
    let host = host.with("idle_connections", idle_connections);
    Tcp::open(&host.with("patience", patience)).unwrap()
}

fn sleepy_pair(patience: &str) -> (Tcp, Proxy, Connection, Connection) {
    let tcp = open_with("0", patience);
    let (mut listener, address) = tcp.listen(0, &PLAIN).unwrap();
    let proxy = Proxy::to(&address);
    let sender = connect(&tcp, &proxy.address).unwrap();
    let receiver = accept(&tcp, &mut listener);
    (tcp, proxy, sender, receiver)
}

fn wait_for(holds: impl Fn() -> bool) {
    until(|| {
        std::thread::sleep(Duration::from_millis(10));
        holds().then_some(())
    });
}
