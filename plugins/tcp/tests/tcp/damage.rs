//! Connections through a proxy that changes bytes, which TCP's own checksum then vouches for.

use anyccl_plugin_api::{Messages, Net};

use crate::breaks::{ENDLESS, OPENING_BYTES, proxied_listener, proxied_pair};
use crate::ends::*;
use crate::proxy::Damage;

fn damage(side: usize, position: usize, times: usize) -> Option<Damage> {
    Some(Damage {
        side,
        position,
        times,
    })
}

#[test]
fn damage_anywhere_in_the_opening_or_a_message_is_repaired() {
    let in_opening = (0..OPENING_BYTES).step_by(21);
    let in_stream = (OPENING_BYTES..OPENING_BYTES + 60).step_by(3);
    let sent = in_opening.chain(in_stream).chain([40_000, 300_000]);
    // The handshake's answer, and then the first acknowledgement.
    let answered = [0, 47, 48, 79];
    let places = sent.map(|at| (0, at)).chain(answered.map(|at| (1, at)));
    for (side, position) in places {
        for credentials in [PLAIN, ENCRYPTED] {
            let (tcp, mut listener, proxy) = proxied_listener(&credentials, ENDLESS);
            proxy.path().damage = damage(side, position, 1);
            let mut sender = connect_with(&tcp, &credentials, &proxy.address).unwrap();
            let mut receiver = accept(&tcp, &mut listener);
            stream(&tcp, &mut sender, &mut receiver, [8, 0, 310_000], |_| ());
            until(|| (proxy.path().damage?.times == 0).then_some(()));
        }
    }
}

#[test]
fn a_path_that_damages_every_socket_still_carries_all() {
    for credentials in [PLAIN, ENCRYPTED] {
        let (tcp, proxy, mut sender, mut receiver) = proxied_pair(&credentials, ENDLESS);
        proxy.path().damage = damage(0, 150_000, usize::MAX);
        let sizes = [1 << 20, 5, 100_000, 400_000];
        stream(&tcp, &mut sender, &mut receiver, sizes, |_| ());
        assert!(proxy.path().connections > 10);
    }
}

#[test]
fn a_sender_drains_only_once_its_late_receiver_has_the_data_sound() {
    let (tcp, proxy, mut sender, mut receiver) = proxied_pair(&PLAIN, ENDLESS);
    proxy.path().damage = damage(0, 50_000, 1);
    let message = pattern(1, 100_000);
    send_now(&tcp, &mut sender, &message);
    until(|| tcp.drained(&mut sender).unwrap().then_some(()));
    drop(sender);
    assert!(receive_now(&tcp, &mut receiver, 100_000).unwrap() == message);
    assert_eq!(proxy.path().damage.unwrap().times, 0);
}

#[test]
fn damage_that_persists_fails_both_ends_with_the_path() {
    for credentials in [PLAIN, ENCRYPTED] {
        let (tcp, mut listener, proxy) = proxied_listener(&credentials, "2");
        proxy.path().damage = damage(0, OPENING_BYTES + 100, usize::MAX);
        let mut sender = connect_with(&tcp, &credentials, &proxy.address).unwrap();
        let mut receiver = accept(&tcp, &mut listener);
        send_now(&tcp, &mut sender, &[7; 1000]);
        let errors = [
            receive_now(&tcp, &mut receiver, 1000).unwrap_err(),
            until(|| test(&tcp, &mut sender).err()),
        ];
        for error in errors {
            let cause = "the path from 127.0.0.1 to 127.0.0.1 keeps damaging data";
            assert!(error.message.contains(cause), "{error}");
        }
        assert!(tcp.accept(&mut listener).unwrap().is_none());
    }
}
