//! Connections through a proxy that resets and cuts them, and drops their data.

use std::time::Duration;

use anyccl_plugin_api::abi::Credentials;
use anyccl_plugin_api::{Host, Messages, Net, Resends};
use anyccl_tcp::{Connection, Listener, Tcp};

use crate::ends::*;
use crate::proxy::Proxy;

/// Longer than any test waits, so an error shows that the patience was not waited out.
pub const ENDLESS: &str = "600";
/// What a sender puts on each socket before the stream: the handshake and the hello.
pub const OPENING_BYTES: usize = 84 + 96;

#[test]
fn resets_at_any_moment_lose_and_double_nothing() {
    for credentials in [PLAIN, ENCRYPTED] {
        let (tcp, proxy, mut sender, mut receiver) = proxied_pair(&credentials, ENDLESS);
        let sizes = [0, 7, 300_000, 5000, 1 << 20, 131_072, 131_071, 90, 60_000].repeat(12);
        let (mut turns, mut last) = (0, usize::MAX);
        stream(&tcp, &mut sender, &mut receiver, sizes, |received| {
            turns += 1;
            if turns % 7 == 0 && std::mem::replace(&mut last, received) != received {
                proxy.path().reset();
            }
        });
        assert!(proxy.path().connections > 5);
    }
}

#[test]
fn a_reset_at_any_byte_of_the_opening_loses_nothing() {
    // The handshake, the hello and the message take 88, 89 and 27 bytes.
    for budget in [1, 55, 56, 87, 88, 89, 176, 177, 178, 193, 197, 200, 203] {
        let (tcp, mut listener, proxy) = proxied_listener(&PLAIN, ENDLESS);
        proxy.path().budget = Some(budget);
        let mut sender = tcp.connect(0, &PLAIN, &proxy.address, &GREETING).unwrap();
        assert!(send(&tcp, &mut sender, b"one", 0).unwrap());
        let mut completed = 0;
        until(|| {
            completed += test(&tcp, &mut sender).unwrap().len();
            (proxy.path().connections > 1).then_some(())
        });
        proxy.path().budget = None;
        if completed == 0 {
            complete(&tcp, &mut sender).unwrap();
        }
        send_now(&tcp, &mut sender, b"two");
        let mut receiver = accept(&tcp, &mut listener);
        for expected in [b"one", b"two"] {
            assert_eq!(receive_now(&tcp, &mut receiver, 9).unwrap(), expected);
        }
        assert!(tcp.accept(&mut listener).unwrap().is_none());
    }
}

#[test]
fn what_a_reset_has_lost_counts_as_resent() {
    let (tcp, proxy, mut sender, mut receiver) = proxied_pair(&PLAIN, ENDLESS);
    assert_eq!(tcp.resent_bytes(&mut receiver).unwrap(), 0);
    proxy.path().swallows = true;
    let message = pattern(1, 100_000);
    send_now(&tcp, &mut sender, &message);
    proxy.path().reset();
    assert!(receive_now(&tcp, &mut receiver, 100_000).unwrap() == message);
    assert!(tcp.resent_bytes(&mut sender).unwrap() >= 100_000);
}

#[test]
fn completed_sends_are_sent_again_though_nobody_calls_the_sender() {
    for credentials in [PLAIN, ENCRYPTED] {
        let (tcp, proxy, mut sender, mut receiver) = proxied_pair(&credentials, ENDLESS);
        proxy.path().swallows = true;
        let sizes = [10, 2 << 20, 0, 100_000, 2 << 20];
        for (seed, size) in sizes.into_iter().enumerate() {
            send_now(&tcp, &mut sender, &pattern(seed, size));
        }
        proxy.path().reset();
        for (seed, size) in sizes.into_iter().enumerate() {
            assert!(receive_now(&tcp, &mut receiver, size).unwrap() == pattern(seed, size));
        }
    }
}

#[test]
fn a_message_survives_a_reset_before_it_is_accepted_and_its_sender_leaving() {
    let (tcp, mut listener, proxy) = proxied_listener(&PLAIN, ENDLESS);
    let mut sender = connect(&tcp, &proxy.address).unwrap();
    proxy.path().swallows = true;
    send_now(&tcp, &mut sender, b"early");
    proxy.path().is_cut = true;
    proxy.path().reset();
    until(|| (proxy.path().connections > 1).then_some(()));
    assert_eq!(tcp.drained(&mut sender), Ok(false));
    proxy.path().is_cut = false;
    until(|| tcp.drained(&mut sender).unwrap().then_some(()));
    drop(sender);
    let mut receiver = accept(&tcp, &mut listener);
    assert_eq!(receive_now(&tcp, &mut receiver, 9).unwrap(), b"early");
    assert_lost(receive_now(&tcp, &mut receiver, 9).unwrap_err());
}

#[test]
fn an_idle_connection_outlives_a_cut() {
    let (tcp, proxy, mut sender, mut receiver) = proxied_pair(&PLAIN, ENDLESS);
    let mut buffer = [0; 5];
    assert!(receive(&tcp, &mut receiver, &mut buffer).unwrap());
    proxy.path().is_cut = true;
    proxy.path().reset();
    for _ in 0..20 {
        assert_eq!(test(&tcp, &mut receiver), Ok(vec![]));
        std::thread::sleep(Duration::from_millis(50));
    }
    proxy.path().is_cut = false;
    send_now(&tcp, &mut sender, b"after");
    complete(&tcp, &mut receiver).unwrap();
    assert_eq!(&buffer, b"after");
}

#[test]
fn a_full_line_resumes_after_a_reset_that_only_its_receiver_sees() {
    let (tcp, proxy, mut sender, mut receiver) = proxied_pair(&PLAIN, "2");
    send_now(&tcp, &mut sender, b"first");
    assert_eq!(receive_now(&tcp, &mut receiver, 5).unwrap(), b"first");
    proxy.path().reset_listeners();
    stream(&tcp, &mut sender, &mut receiver, [16 << 20], |_| ());
}

#[test]
fn a_receiver_that_is_later_than_the_patience_loses_nothing() {
    let (tcp, proxy, mut sender, mut receiver) = proxied_pair(&ENCRYPTED, "1");
    let message = pattern(3, HUGE / 2);
    assert!(send(&tcp, &mut sender, &message, 0).unwrap());
    until(|| {
        assert_eq!(test(&tcp, &mut sender), Ok(vec![]));
        (proxy.path().connections > 2).then_some(())
    });
    let mut buffer = vec![0; message.len()];
    assert!(receive(&tcp, &mut receiver, &mut buffer).unwrap());
    until(|| {
        test(&tcp, &mut sender).unwrap();
        test(&tcp, &mut receiver).unwrap().pop()
    });
    assert!(buffer == message);
}

#[test]
fn a_cut_that_outlasts_the_patience_fails_both_ends() {
    let (tcp, proxy, mut sender, mut receiver) = proxied_pair(&PLAIN, "0.5");
    proxy.path().is_cut = true;
    proxy.path().reset();
    let errors = [
        receive_now(&tcp, &mut receiver, 1).unwrap_err(),
        until(|| test(&tcp, &mut sender).err()),
    ];
    for error in errors {
        assert!(error.message.contains("within 500ms"), "{error}");
        assert_lost(error);
    }
}

#[test]
fn a_path_that_takes_calls_but_no_data_is_given_up() {
    let (tcp, _listener, proxy) = proxied_listener(&PLAIN, "0.5");
    let mut sender = connect(&tcp, &proxy.address).unwrap();
    proxy.path().budget = Some(100);
    assert!(send(&tcp, &mut sender, b"never", 0).unwrap());
    assert_lost(until(|| test(&tcp, &mut sender).err()));
}

#[test]
fn a_receiver_that_left_during_a_break_is_not_waited_for() {
    let (tcp, mut listener, proxy) = proxied_listener(&PLAIN, ENDLESS);
    let mut sender = connect(&tcp, &proxy.address).unwrap();
    let receiver = accept(&tcp, &mut listener);
    proxy.path().is_cut = true;
    proxy.path().reset();
    drop(receiver);
    proxy.path().is_cut = false;
    assert_lost(until(|| test(&tcp, &mut sender).err()));
    assert!(tcp.accept(&mut listener).unwrap().is_none());
}

#[test]
fn only_plain_traffic_can_be_read_and_no_two_sessions_look_alike() {
    const SECRET: &[u8] = b"the weights of the model";
    for credentials in [PLAIN, ENCRYPTED] {
        let (tcp, proxy, mut sender, mut receiver) = proxied_pair(&credentials, ENDLESS);
        let start = proxy.path().seen.len();
        proxy.path().swallows = true;
        assert!(send(&tcp, &mut sender, SECRET, u64::from_le_bytes(*b"some tag")).unwrap());
        complete(&tcp, &mut sender).unwrap();
        until(|| (proxy.path().seen.len() > start).then_some(()));
        let first = proxy.path().seen[start..].to_vec();
        proxy.path().reset();
        assert_eq!(receive_now(&tcp, &mut receiver, 99).unwrap(), SECRET);
        let seen = &proxy.path().seen;
        let count = |part: &[u8]| {
            seen.windows(part.len())
                .filter(|each| *each == part)
                .count()
        };
        let expected = if credentials == PLAIN {
            [2, 2, 2]
        } else {
            [0, 0, 1]
        };
        assert_eq!([SECRET, b"some tag", &first[4..20]].map(count), expected);
    }
}

#[test]
fn data_that_a_proxy_has_acknowledged_and_dropped_is_sent_again() {
    let (tcp, proxy, mut sender, mut receiver) = proxied_pair(&PLAIN, "2");
    let start = proxy.path().seen.len();
    proxy.path().swallows = true;
    send_now(&tcp, &mut sender, b"dropped");
    until(|| (proxy.path().seen.len() >= start + 31).then_some(()));
    proxy.path().swallows = false;
    assert_eq!(receive_now(&tcp, &mut receiver, 9).unwrap(), b"dropped");
}

#[test]
fn a_path_that_drops_all_data_is_named_at_both_ends() {
    let (tcp, proxy, mut sender, mut receiver) = proxied_pair(&PLAIN, "2");
    proxy.path().swallows_after = Some(OPENING_BYTES);
    send_now(&tcp, &mut sender, b"never");
    let errors = [
        until(|| tcp.drained(&mut sender).err()),
        receive_now(&tcp, &mut receiver, 9).unwrap_err(),
    ];
    for error in errors {
        let cause = "the path from 127.0.0.1 to 127.0.0.1 takes connections, but the data";
        assert!(error.message.contains(cause), "{error}");
        assert!(error.message.contains("MTU"), "{error}");
    }
}

#[test]
fn a_call_that_is_taken_and_never_answered_is_given_up() {
    let host = Host::default().with("interfaces", "lo=127.0.0.1");
    let tcp = Tcp::open(&host.with("patience", "0.5").with("stop_patience", "1")).unwrap();
    let (_listener, address) = tcp.listen(0, &PLAIN).unwrap();
    let proxy = Proxy::to(&address);
    proxy.path().swallows = true;
    let error = connect(&tcp, &proxy.address).unwrap_err();
    assert!(error.message.contains("proxy or firewall"), "{error}");
    assert_lost(error);
}

pub fn proxied_listener(credentials: &Credentials, patience: &str) -> (Tcp, Listener, Proxy) {
    let host = Host::default().with("interfaces", "lo=127.0.0.1");
    let tcp = Tcp::open(&host.with("patience", patience)).unwrap();
    let (listener, address) = tcp.listen(0, credentials).unwrap();
    (tcp, listener, Proxy::to(&address))
}

/// The listener is dropped, since connections must resume without it.
pub fn proxied_pair(
    credentials: &Credentials,
    patience: &str,
) -> (Tcp, Proxy, Connection, Connection) {
    let (tcp, mut listener, proxy) = proxied_listener(credentials, patience);
    let sender = connect_with(&tcp, credentials, &proxy.address).unwrap();
    let receiver = accept(&tcp, &mut listener);
    (tcp, proxy, sender, receiver)
}
