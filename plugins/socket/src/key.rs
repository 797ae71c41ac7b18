use std::fmt;

use anyccl_plugin_api::Result;
use ring::hmac;
use rustix::rand::{GetRandomFlags, getrandom};
use zeroize::Zeroize;

use crate::explain;

/// A secret. It is never sent; connections prove that they have it. Dropping it zeroes it.
#[derive(Clone)]
pub struct Key(pub [u8; 32]);

impl Key {
    /// A key that nobody can guess.
    pub fn random() -> Result<Self> {
        random().map(Self)
    }

    /// Another key, which says nothing about this one: HMAC-SHA-256 of the other arguments.
    pub fn derive(&self, purpose: &str, details: &[&[u8]]) -> Self {
        let tag = hmac::sign(&self.for_hmac(), &message(purpose, details));
        Self(tag.as_ref().try_into().expect("SHA-256 gives 32 bytes"))
    }

    /// Whether `proof` is `derive(purpose, details)`, compared in constant time.
    pub fn verifies(&self, purpose: &str, details: &[&[u8]], proof: &[u8]) -> bool {
        hmac::verify(&self.for_hmac(), &message(purpose, details), proof).is_ok()
    }

    fn for_hmac(&self) -> hmac::Key {
        hmac::Key::new(hmac::HMAC_SHA256, &self.0)
    }
}

impl Drop for Key {
    fn drop(&mut self) {
        self.0.zeroize();
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(hidden)")
    }
}

/// Bytes that nobody can guess.
pub fn random<const N: usize>() -> Result<[u8; N]> {
    // The kernel fills a request this short whole.
    const { assert!(N <= 256) };
    let mut bytes = [0; N];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes[..], GetRandomFlags::empty()))
        .map_err(|error| explain("cannot get random bytes", error))?;
    Ok(bytes)
}

/// The lengths keep different lists of parts from running together alike.
fn message(purpose: &str, details: &[&[u8]]) -> Vec<u8> {
    let mut message = Vec::new();
    for part in [purpose.as_bytes()].iter().chain(details) {
        message.extend((part.len() as u64).to_le_bytes());
        message.extend(*part);
    }
    message
}
