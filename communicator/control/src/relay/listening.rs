//! The listeners that only relay: the entrance, and the hubs.

use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use anyccl_process::sleep_on;
use anyccl_settings::Settings;
use anyccl_socket::{Entrance, Key, Listener, Network, PreSharedKey};
use parking_lot::Mutex;
use rustix::event::PollFlags;

use super::requests::serve;
use super::router::{Hub, ROUTER, is_relaying, tag};
use crate::{Instant, Result, interfaces};

/// A hub stays for this long even if nobody has come.
const SHORTEST_LIFE: Duration = Duration::from_secs(10);
const HUB_TICK: Duration = Duration::from_millis(50);

/// The entrance stays open for the life of the process, since open plugins have its address.
pub(super) fn open_entrance(settings: &Settings) -> Result<Entrance> {
    let tag = tag()?;
    let mut router = ROUTER.lock();
    if let Some(entrance) = &router.entrance {
        return Ok(entrance.clone());
    }
    let loopback = interfaces::describe(&[interfaces::loopback(settings)]);
    let network = Network::parse(&loopback, None, Duration::ZERO)?;
    let key = Key::random()?;
    let (mut listener, endpoint) =
        Listener::bind(&network, &PreSharedKey::new([0; _], &key, false))?;
    listener.only_relay();
    anyccl_host::spawn("anyccl-entrance", move || {
        loop {
            sleep_on(turn(&mut listener), Duration::from_secs(3600));
        }
    })?;
    let address = SocketAddr::new(endpoint.addresses[0], endpoint.port);
    Ok(router
        .entrance
        .insert(Entrance { address, tag, key })
        .clone())
}

/// Keeps a listener open for the holders of `key`, until this process has no use for it and relays
/// for no other. With no key, it is kept only if it was a hub before.
pub(crate) fn keep_as_hub(mut listener: Listener, key: Option<Key>) {
    listener.only_relay();
    let port = listener.port();
    let mut router = ROUTER.lock();
    if let Some(hub) = router.hubs.iter_mut().find(|hub| hub.port == port) {
        hub.keys.extend(key);
        // The hub's thread locks the two in the other order.
        let place = hub.listener.clone();
        drop(router);
        *place.lock() = Some(listener);
    } else if let Some(key) = key {
        let listener = Arc::new(Mutex::new(Some(listener)));
        let own = listener.clone();
        if anyccl_host::spawn("anyccl-hub", move || run(&own)).is_ok() {
            let keys = vec![key];
            router.hubs.push(Hub {
                keys,
                port,
                listener,
            });
        }
    }
}

/// Lends the hub at a port to a rendezvous that wants the port.
pub(crate) fn take_hub(port: u16) -> Option<Listener> {
    let router = ROUTER.lock();
    let hub = router.hubs.iter().find(|hub| hub.port == Some(port))?;
    let place = hub.listener.clone();
    drop(router);
    place.lock().take()
}

fn run(place: &Arc<Mutex<Option<Listener>>>) {
    let mut needed = Instant::now();
    loop {
        let mut listener = place.lock();
        let descriptors = listener.as_mut().map(turn);
        if descriptors.is_none() || is_relaying() || ROUTER.lock().memberships().next().is_some() {
            needed = Instant::now();
        } else if needed.elapsed() > SHORTEST_LIFE {
            *listener = None;
            return (ROUTER.lock().hubs).retain(|hub| !Arc::ptr_eq(&hub.listener, place));
        }
        drop(listener);
        sleep_on(descriptors.into_iter().flatten(), HUB_TICK);
    }
}

/// Serves all that has come, and returns what to sleep on.
fn turn(listener: &mut Listener) -> Vec<(i32, i16)> {
    serve(listener);
    // A lack of descriptors passes, and leaves the listener ready meanwhile.
    if listener.accept().is_err() {
        std::thread::sleep(HUB_TICK);
    }
    serve(listener);
    let descriptors = listener.descriptors();
    Vec::from_iter(descriptors.map(|each| (each.as_raw_fd(), PollFlags::IN.bits() as i16)))
}
