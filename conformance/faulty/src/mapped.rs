//! The `shm` net with faults.

use std::ptr::NonNull;

use anyccl_plugin_api::abi::{Address, Credentials, Greeting, PortProperties};
use anyccl_plugin_api::{Host, Mapping, Net, Result, export_net};
use anyccl_shm::Shm;

use crate::Fault::*;

export_net!("mapped", Mapped, mapping);

struct Mapped(Shm);

type Listener = <Shm as Net>::Listener;
type Connection = <Shm as Net>::Connection;

impl Net for Mapped {
    type Listener = Listener;
    type Connection = Connection;

    fn open(host: &Host) -> Result<Self> {
        Shm::open(host).map(Self)
    }

    fn ports(&self) -> &[PortProperties] {
        self.0.ports()
    }

    fn listen(&self, port: usize, credentials: &Credentials) -> Result<(Listener, Address)> {
        self.0.listen(port, credentials)
    }

    fn connect(
        &self,
        port: usize,
        key: &Credentials,
        to: &Address,
        hello: &Greeting,
    ) -> Result<Connection> {
        self.0.connect(port, key, to, hello)
    }

    fn established(&self, connection: &mut Connection) -> Result<bool> {
        self.0.established(connection)
    }

    fn accept(&self, listener: &mut Listener) -> Result<Option<(Connection, Greeting)>> {
        self.0.accept(listener)
    }
}

impl Mapping for Mapped {
    fn map(&self, connection: &mut Connection, bytes: usize) -> Result<Option<NonNull<u8>>> {
        if unshared_mapping.is_on() {
            let layout = std::alloc::Layout::from_size_align(bytes, 1 << 16).unwrap();
            // SAFETY: a mapping is not empty.
            return Ok(NonNull::new(unsafe { std::alloc::alloc_zeroed(layout) }));
        }
        let memory = self.0.map(connection, bytes)?;
        if let Some(memory) = memory.filter(|_| dirty_mapping.is_on()) {
            // SAFETY: the byte lies in the mapping.
            unsafe { memory.add(bytes - 1).write(1) };
        }
        Ok(memory)
    }
}
