use anyccl_plugin_api::{Error, Result};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, Tag, UnboundKey};

use crate::Key;

/// The size of the tag that follows each record.
pub const TAG_BYTES: usize = 16;

/// AES-GCM's margin shrinks with the bytes under one key, so both ends move on to the next key
/// well before the limit that TLS 1.3 sets.
const BYTES_PER_KEY: u64 = 1 << 36;

/// One direction of a session: AES-256-GCM over numbered records. A record that is changed,
/// repeated, left out or moved does not open.
#[derive(Debug)]
pub struct Cipher {
    key: Key,
    aead: LessSafeKey,
    records: u64,
    bytes: u64,
}

impl Cipher {
    /// No other cipher may seal with `key`.
    pub fn new(key: Key) -> Self {
        let aead = UnboundKey::new(&AES_256_GCM, &key.0).expect("a key has 256 bits");
        Self {
            key,
            aead: LessSafeKey::new(aead),
            records: 0,
            bytes: 0,
        }
    }

    /// Encrypts `hidden` in place, and gives a tag that covers it and `plain`.
    ///
    /// # Panics
    ///
    /// If a record has 64 GiB or more.
    pub fn seal(&mut self, plain: &[u8], hidden: &mut [u8]) -> [u8; TAG_BYTES] {
        let nonce = self.next(plain.len() + hidden.len());
        let tag = (self.aead).seal_in_place_separate_tag(nonce, Aad::from(plain), hidden);
        let tag = tag.expect("a record is shorter than 64 GiB");
        tag.as_ref().try_into().expect("GCM's tag has 16 bytes")
    }

    /// Undoes the other end's [`seal`](Self::seal). After an error `hidden` holds nothing of use.
    pub fn open(&mut self, plain: &[u8], hidden: &mut [u8], tag: [u8; TAG_BYTES]) -> Result<()> {
        let (nonce, plain) = (self.next(plain.len() + hidden.len()), Aad::from(plain));
        let opened =
            (self.aead).open_in_place_separate_tag(nonce, plain, Tag::from(tag), hidden, 0..);
        opened
            .map(drop)
            .map_err(|_| Error::peer_lost("a message was damaged or forged on its way"))
    }

    fn next(&mut self, bytes: usize) -> Nonce {
        if self.bytes >= BYTES_PER_KEY {
            *self = Self::new(self.key.derive("next", &[]));
        }
        let mut nonce = [0; 12];
        nonce[..8].copy_from_slice(&self.records.to_le_bytes());
        self.records += 1;
        self.bytes += (bytes + TAG_BYTES) as u64;
        Nonce::assume_unique_for_key(nonce)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ends_change_keys_at_the_same_record() {
        let [mut sealer, mut opener] = [(); 2].map(|()| Cipher::new(Key([1; _])));
        (sealer.bytes, opener.bytes) = (BYTES_PER_KEY - 1, BYTES_PER_KEY - 1);
        for _ in 0..3 {
            let mut record = *b"gradient";
            let tag = sealer.seal(b"header", &mut record);
            assert_ne!(&record, b"gradient");
            opener.open(b"header", &mut record, tag).unwrap();
            assert_eq!(&record, b"gradient");
        }
        assert_ne!(sealer.key.0, [1; _]);
    }
}
