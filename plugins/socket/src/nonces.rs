//! Stands in for X25519 in the handshakes of a job that does not encrypt.
//!
//! The key exchange buys only forward secrecy, which such a job has no use for, and it makes a
//! connection nearly four times as dear to open. Here an ephemeral "public key" is a random nonce,
//! and the shared secret is zero. Noise's `psk` patterns mix both ephemerals into the keys, so each
//! session still has fresh keys that only holders of the pre-shared key can compute.

use snow::Error;
use snow::params::{CipherChoice, DHChoice, HashChoice};
use snow::resolvers::CryptoResolver;
use snow::types::{Cipher, Dh, Hash, Random};

#[derive(Default)]
pub(crate) struct Nonces([u8; 32]);

impl Dh for Nonces {
    fn name(&self) -> &'static str {
        "NULL"
    }

    fn pub_len(&self) -> usize {
        self.0.len()
    }

    fn priv_len(&self) -> usize {
        self.0.len()
    }

    fn set(&mut self, nonce: &[u8]) {
        self.0.copy_from_slice(nonce);
    }

    fn generate(&mut self, random: &mut dyn Random) -> Result<(), Error> {
        random.try_fill_bytes(&mut self.0)
    }

    fn pubkey(&self) -> &[u8] {
        &self.0
    }

    fn privkey(&self) -> &[u8] {
        &self.0
    }

    fn dh(&self, _: &[u8], shared: &mut [u8]) -> Result<(), Error> {
        shared.fill(0);
        Ok(())
    }
}

impl CryptoResolver for Nonces {
    fn resolve_dh(&self, _: &DHChoice) -> Option<Box<dyn Dh>> {
        Some(Box::new(Self::default()))
    }

    fn resolve_rng(&self) -> Option<Box<dyn Random>> {
        None
    }

    fn resolve_hash(&self, _: &HashChoice) -> Option<Box<dyn Hash>> {
        None
    }

    fn resolve_cipher(&self, _: &CipherChoice) -> Option<Box<dyn Cipher>> {
        None
    }
}
