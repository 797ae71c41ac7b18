//! Any bytes as what another process sends: frames, control messages, a listener's address and an id.

#![no_main]

use anyccl::UniqueId;
use anyccl_socket::{Cipher, Endpoint, Frames};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    frames(bytes);
    anyccl::parse_control_message(bytes);
    if let Ok(endpoint) = Endpoint::from_bytes(bytes) {
        let again = Endpoint::from_bytes(&endpoint.to_bytes::<128>()).unwrap();
        assert!(endpoint.addresses.contains(&again.addresses[0]));
        assert_eq!((again.id, again.port), (endpoint.id, endpoint.port));
    }
    let padded = std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0));
    if let Ok(id) = UniqueId::from_bytes(&padded) {
        assert_eq!(UniqueId::from_bytes(&id.to_bytes()), Ok(id));
    }
});

/// The bytes survive as a message, and are no message when they follow it without the key.
fn frames(bytes: &[u8]) {
    let ends = Cipher::pair().unwrap();
    let [mut writer, mut reader] = ends.map(|cipher| Frames::new(cipher, bytes.len()));
    let mut wire = [&writer.write(bytes), bytes].concat();
    assert_eq!(reader.read(&mut wire), Ok(Some(bytes.to_vec())));
    assert!(!matches!(reader.read(&mut wire), Ok(Some(_))));
}
