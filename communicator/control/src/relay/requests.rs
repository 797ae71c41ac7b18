//! Serves what asks this process for a relay.

use anyccl_socket::{Listener, RelayRequest, Stream};

use super::circuit::{self, Origin};
use super::router::{ROUTER, Router};

/// Serves the connections that have asked a listener for a relay.
pub(crate) fn serve(listener: &mut Listener) {
    for (socket, bytes) in listener.take_relayed() {
        admit(&mut ROUTER.lock(), socket, &bytes);
    }
}

/// Whoever has none of the keys is dropped.
pub(super) fn admit(router: &mut Router, socket: Stream, bytes: &[u8]) {
    let own = router
        .entrance
        .iter()
        .map(|each| (each.key.clone(), Origin::Inside));
    let others = router.memberships().map(|each| each.key.clone());
    let others = others.chain(router.hubs.iter().flat_map(|hub| hub.keys.clone()));
    let verified = (own.chain(others.map(|key| (key, Origin::Outside))))
        .find_map(|(key, origin)| Some((RelayRequest::verify(bytes, &key)?, key, origin)));
    match verified {
        Some((RelayRequest::Forward(endpoint, request), _, origin)) => {
            circuit::start(router, socket, origin, endpoint, request);
        }
        Some((RelayRequest::Park(tag, nonce), key, _)) if router.nonces.insert(nonce) => {
            circuit::keep_alive(&socket);
            router.sweep();
            router.gone.remove(&tag);
            router.parked.entry(tag).or_default().push((socket, key));
        }
        _ => {}
    }
}
