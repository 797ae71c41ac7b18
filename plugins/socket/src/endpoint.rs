use std::fmt;
use std::net::{IpAddr, SocketAddr};

use anyccl_plugin_api::abi::Address;
use anyccl_plugin_api::{Error, Result};
use serde::{Deserialize, Serialize};

/// Where a [`Listener`](crate::Listener) can be reached.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    /// Tells the listener from another that has the same key, port and address on some other host.
    pub id: [u8; 8],
    /// The same on every address.
    pub port: u16,
    /// Best first. There is at least one.
    pub addresses: Vec<IpAddr>,
}

impl Endpoint {
    /// Its fields in `postcard`, then zeros. Addresses that do not fit are left out.
    pub fn to_bytes<const N: usize>(&self) -> [u8; N] {
        const { assert!(N >= 8 + 3 + 1 + 17, "room for one IPv6 address") };
        let mut bytes = [0; N];
        let mut addresses = Vec::new();
        for address in &self.addresses {
            addresses.push(address);
            let mut longer = [0; N];
            match postcard::to_slice(&(self.id, self.port, &addresses), &mut longer) {
                Ok(_) => bytes = longer,
                Err(_) => addresses.truncate(addresses.len() - 1),
            }
        }
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) gave.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        match postcard::from_bytes::<(_, _, Vec<_>)>(bytes) {
            Ok((id, port @ 1.., addresses)) if !addresses.is_empty() => Ok(Self {
                id,
                port,
                addresses,
            }),
            _ => Err(Error::invalid("this is not the address of a listener")),
        }
    }
}

impl From<&Endpoint> for Address {
    fn from(endpoint: &Endpoint) -> Self {
        let bytes = endpoint.to_bytes();
        Self { bytes }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let each = self.addresses.iter();
        let each = each.map(|&address| SocketAddr::new(address, self.port).to_string());
        f.write_str(&each.collect::<Vec<_>>().join(" or "))
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn an_endpoint_survives_being_bytes(
            id: [u8; 8], port in 1u16.., addresses in vec(any::<IpAddr>(), 1..=6),
        ) {
            let endpoint = Endpoint { id, port, addresses };
            prop_assert_eq!(Endpoint::from_bytes(&endpoint.to_bytes::<128>()), Ok(endpoint));
        }

        #[test]
        fn whatever_is_read_has_an_address_and_a_port(bytes in vec(0u8..18, 0..64)) {
            if let Ok(endpoint) = Endpoint::from_bytes(&bytes) {
                prop_assert!(endpoint.port != 0 && !endpoint.addresses.is_empty());
            }
        }
    }
}
