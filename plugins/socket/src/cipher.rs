//! Noise transport messages on a byte stream.
//!
//! A record is a length in 16 bits, its complement, and a Noise message with that many bytes of
//! plaintext. Without the complement, a damaged length could leave the receiver waiting for ever.

use anyccl_plugin_api::{Error, Result};
use snow::TransportState;

/// The size of the tag that ends each Noise message.
pub const TAG_BYTES: usize = 16;
/// How much longer a record is than its plaintext.
pub const RECORD_OVERHEAD: usize = HEADER_BYTES + TAG_BYTES;
/// The most plaintext in a record. Noise allows just under 64 KiB.
pub const MAX_PLAINTEXT: usize = 32 << 10;

const HEADER_BYTES: usize = 2 * size_of::<u16>();
/// AES-GCM's margin shrinks with the bytes under one key, so both ends rekey well before the limit
/// that TLS 1.3 sets.
const BYTES_PER_KEY: usize = 1 << 36;

/// Both directions of a session. A record that is changed, repeated, left out or moved does not
/// decrypt.
#[derive(Debug)]
pub struct Cipher {
    noise: TransportState,
    /// The bytes of the records under the current keys.
    sent: usize,
    received: usize,
}

impl Cipher {
    pub(crate) fn new(noise: TransportState) -> Self {
        Self {
            noise,
            sent: 0,
            received: 0,
        }
    }

    /// Writes a record at the start of `out`, and returns its size.
    ///
    /// # Panics
    ///
    /// If `plaintext` is longer than [`MAX_PLAINTEXT`], or `out` has no room for the record.
    pub fn encrypt(&mut self, plaintext: &[u8], out: &mut [u8]) -> usize {
        assert!(plaintext.len() <= MAX_PLAINTEXT);
        let (header, message) = out.split_at_mut(HEADER_BYTES);
        header.copy_from_slice(&header_of(plaintext.len() as u16));
        let written = self.noise.write_message(plaintext, message);
        let bytes = HEADER_BYTES + written.expect("there is room for the record");
        if is_key_used_up(&mut self.sent, bytes) {
            self.noise.rekey_outgoing();
        }
        bytes
    }

    /// The record of `plaintext`, which is at most [`MAX_PLAINTEXT`] long.
    pub fn encrypt_to_vec(&mut self, plaintext: &[u8]) -> Vec<u8> {
        let mut record = vec![0; plaintext.len() + RECORD_OVERHEAD];
        self.encrypt(plaintext, &mut record);
        record
    }

    /// Decrypts a whole record to the start of `out`, and returns the size of its plaintext.
    ///
    /// It saves a copy if `out` has [`TAG_BYTES`] to spare, which it then overwrites. After an
    /// error `out` holds nothing of use.
    pub fn decrypt(&mut self, record: &[u8], out: &mut [u8]) -> Result<usize> {
        if record_bytes(record)? != Some(record.len()) {
            return Err(damaged());
        }
        let read = self.noise.read_message(&record[HEADER_BYTES..], out);
        let bytes = read.map_err(|_| damaged())?;
        if is_key_used_up(&mut self.received, record.len()) {
            self.noise.rekey_incoming();
        }
        Ok(bytes)
    }
}

/// The size of the record at the start of `bytes`, once its header has come.
pub fn record_bytes(bytes: &[u8]) -> Result<Option<usize>> {
    let Some(&header @ [low, high, ..]) = bytes.first_chunk::<HEADER_BYTES>() else {
        return Ok(None);
    };
    let length = u16::from_le_bytes([low, high]);
    match header == header_of(length) && usize::from(length) <= MAX_PLAINTEXT {
        true => Ok(Some(usize::from(length) + RECORD_OVERHEAD)),
        false => Err(damaged()),
    }
}

fn header_of(length: u16) -> [u8; HEADER_BYTES] {
    (u32::from(!length) << 16 | u32::from(length)).to_le_bytes()
}

/// Counts a record, and starts the count again if the key must now change.
fn is_key_used_up(count: &mut usize, bytes: usize) -> bool {
    *count += bytes;
    let is_used_up = *count >= BYTES_PER_KEY;
    if is_used_up {
        *count = 0;
    }
    is_used_up
}

fn damaged() -> Error {
    Error::peer_lost("a message was damaged or forged on its way")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ends_change_keys_at_the_same_record() {
        for does_receiver_count in [true, false] {
            let [mut sender, mut receiver] = Cipher::pair().unwrap();
            sender.sent = BYTES_PER_KEY - 1;
            receiver.received = usize::from(does_receiver_count) * sender.sent;
            for index in 0..3 {
                let record = sender.encrypt_to_vec(b"gradient");
                assert!(!record.windows(8).any(|bytes| bytes == b"gradient"));
                let mut plaintext = [0; 8];
                let is_read = receiver.decrypt(&record, &mut plaintext).is_ok();
                assert_eq!(is_read, does_receiver_count || index == 0);
                assert_eq!(&plaintext == b"gradient", is_read);
            }
        }
    }

    #[test]
    fn a_length_is_bounded_before_its_record_comes() {
        assert!(record_bytes(&header_of(MAX_PLAINTEXT as u16 + 1)).is_err());
    }
}
