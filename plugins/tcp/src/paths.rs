//! The extension `paths`. A path is an address of the receiver, since the routing table picks the
//! sender's port from that.

use std::net::IpAddr;

use anyccl_plugin_api::abi::{ADDRESS_BYTES, Address, NO_PORT, PATH_ONLY, PathProperties};
use anyccl_plugin_api::{Error, Paths, Result};
use anyccl_socket::{Endpoint, Spawned};

use crate::sender::Sender;
use crate::{Connection, End, Listener, Tcp};

/// What an [`Address`] holds: an endpoint, and in its last byte, the other fields.
#[derive(Clone, Debug)]
pub(crate) struct Destination {
    pub(crate) endpoint: Endpoint,
    /// How many of its first addresses belong to the port that the core wants.
    wanted: u8,
    pub(crate) may_be_relayed: bool,
}

const NO_RELAY: u8 = 0x80;

impl Destination {
    pub(crate) fn anywhere(endpoint: Endpoint) -> Self {
        Self {
            endpoint,
            wanted: 0,
            may_be_relayed: true,
        }
    }

    pub(crate) fn read(address: &Address) -> Result<Self> {
        let [endpoint @ .., last] = &address.bytes;
        Ok(Self {
            endpoint: Endpoint::from_bytes(endpoint)?,
            wanted: last & !NO_RELAY,
            may_be_relayed: last & NO_RELAY == 0,
        })
    }

    pub(crate) fn address(&self) -> Address {
        let mut bytes = [self.wanted | (NO_RELAY * u8::from(!self.may_be_relayed)); _];
        bytes[..ADDRESS_BYTES - 1]
            .copy_from_slice(&self.endpoint.to_bytes::<{ ADDRESS_BYTES - 1 }>());
        Address { bytes }
    }

    pub(crate) fn wanted(&self) -> Vec<IpAddr> {
        let addresses = self.endpoint.addresses.iter().copied();
        addresses.take(self.wanted.into()).collect()
    }
}

impl Paths for Tcp {
    fn address_at(&self, listener: &mut Listener, port: usize, flags: u32) -> Result<Address> {
        let interfaces = &self.networks[port].interfaces;
        let own = interfaces
            .iter()
            .filter(|each| each.name == interfaces[0].name);
        let own = Vec::from_iter(own.map(|each| each.address));
        let mut endpoint = listener.endpoint.clone();
        endpoint
            .addresses
            .sort_by_key(|address| !own.contains(address));
        let wanted = endpoint
            .addresses
            .iter()
            .filter(|a| own.contains(a))
            .count();
        if wanted == 0 {
            return Err(Error::unavailable(format!(
                "{} has lost its address",
                interfaces[0].name
            )));
        }
        let may_be_relayed = flags & PATH_ONLY == 0;
        endpoint
            .addresses
            .truncate(if may_be_relayed { usize::MAX } else { wanted });
        let destination = Destination {
            endpoint,
            wanted: wanted as u8,
            may_be_relayed,
        };
        Ok(destination.address())
    }

    fn steer(&self, connection: &mut Connection, address: &Address) -> Result<()> {
        let sender = sender(connection)?;
        sender.task.lock().steer(Destination::read(address)?)?;
        sender.waker.wake();
        Ok(())
    }

    fn describe(&self, connection: &mut Connection) -> Result<PathProperties> {
        let mut sender = sender(connection)?.task.lock();
        let Some(from) = sender.source() else {
            return Ok(PathProperties {
                port: NO_PORT,
                ..PathProperties::default()
            });
        };
        let interfaces = &self.networks[0].interfaces;
        let port = (interfaces.iter().find(|each| each.address == from)).and_then(|own| {
            (self.networks.iter()).position(|network| network.interfaces[0].name == own.name)
        });
        let mut path = PathProperties {
            port: port.map_or(NO_PORT, |port| port as u32),
            ..PathProperties::default()
        };
        if let Some(socket) = sender.direct_socket() {
            path.round_trip_ns = socket.round_trip().as_nanos().min(u32::MAX.into()) as u32;
            path.speed = socket.speed(from, self.ports[port.unwrap_or(0)].speed);
        }
        Ok(path)
    }
}

fn sender(connection: &Connection) -> Result<&Spawned<Sender>> {
    match &connection.0 {
        End::Sending(sender) => Ok(sender),
        End::Receiving { .. } => Err(Error::invalid(
            "the end that accepted has no choice of path",
        )),
    }
}
