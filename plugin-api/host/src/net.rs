//! Wraps the tables of a net plugin.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use anyccl_plugin_api::abi::{
    self, Address, Completion, Credentials, DeviceRange, Greeting, PortProperties, Wakeup,
};

use crate::plugin::{Plugin, with_host};
use crate::{Error, ErrorKind, Result};

/// An open network, with at least one port.
#[derive(Debug)]
pub struct NetContext {
    /// The plugin that it belongs to.
    pub plugin: Plugin,
    /// Its ports, best first.
    pub ports: Vec<PortProperties>,
    table: &'static abi::NetTable,
    handle: Handle,
}

/// Takes connections at one port.
#[derive(Debug)]
pub struct Listener {
    net: Arc<NetContext>,
    handle: Handle,
}

/// One direction between two ranks. No method blocks.
#[derive(Debug)]
pub struct Connection {
    net: Arc<NetContext>,
    handle: Handle,
}

/// Registered memory. It must be dropped after its connection, unless that
/// [takes regions](Connection::takes_regions) and has nothing pending in it.
#[derive(Debug)]
pub struct Region {
    net: Arc<NetContext>,
    handle: Handle,
}

#[derive(Debug)]
struct Handle(*mut c_void);

// SAFETY: the ABI lets any thread use a handle. Those that only one may use at a time are only
// used through `&mut`.
unsafe impl Send for Handle {}
// SAFETY: through `&` only a context's handle is used, which the ABI lets threads share, or a
// region's, which is only passed along.
unsafe impl Sync for Handle {}

impl Plugin {
    /// Opens its network with these options.
    pub fn open_net(&self, options: &BTreeMap<String, String>) -> Result<NetContext> {
        let name = &self.name;
        let wrong = || Error::argument(format_args!("plugin {name} is not a transport"));
        let table = self.net().ok_or_else(wrong)?;
        // SAFETY: the host table outlives the call, and `out` is writable.
        let open = |host: &_| self.get(|out| unsafe { (table.open)(host, out) });
        let mut net = NetContext {
            handle: Handle(with_host(options, open)?),
            plugin: self.clone(),
            ports: Vec::new(),
            table,
        };
        let handle = net.handle.0;
        // SAFETY: the context is open, and `out` is writable.
        for port in 0..self.get(|out| unsafe { (table.port_count)(handle, out) })? {
            // SAFETY: the context is open, `out` is writable, and the port exists.
            let port = self.get(|out| unsafe { (table.port_properties)(handle, port, out) });
            net.ports.push(port?);
        }
        if net.ports.is_empty() || net.capabilities().is_empty() {
            let message = format!("plugin {name} has no port, or no way to move data");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(net)
    }
}

impl NetContext {
    /// Whether its connections map memory into both ends.
    pub fn maps(&self) -> bool {
        !self.table.mapping.is_null()
    }

    /// The names of its optional tables.
    pub fn capabilities(&self) -> Vec<&'static str> {
        let messages = (!self.table.messages.is_null()).then_some("messages");
        let mapping = self.maps().then_some("mapping");
        let direct = self.direct().map(|_| "direct");
        messages.into_iter().chain(mapping).chain(direct).collect()
    }

    /// Whether a port's pumped links may keep their rings in device memory.
    pub fn is_direct(&self, port: u32) -> bool {
        let claims = self.ports[port as usize].flags & abi::PORT_IS_DIRECT != 0;
        claims && self.direct().is_some() && !self.maps()
    }

    /// Whether it has the extension `paths`.
    pub fn has_paths(&self) -> bool {
        self.plugin.extension::<abi::PathTable>().is_some() && !self.maps()
    }

    /// Listens at a port. Peers connect to the address.
    pub fn listen(
        self: &Arc<Self>,
        port: u32,
        credentials: &Credentials,
    ) -> Result<(Listener, Address)> {
        let mut address = Address { bytes: [0; _] };
        // SAFETY: the context is open, and both pointers are writable.
        let listen = |out| unsafe {
            (self.table.listen)(self.handle.0, port, credentials, &mut address, out)
        };
        let handle = Handle(self.plugin.get(listen)?);
        let net = self.clone();
        Ok((Listener { net, handle }, address))
    }

    /// Starts a connection, whose `greeting` the listener is given.
    pub fn connect(
        self: &Arc<Self>,
        port: u32,
        credentials: &Credentials,
        address: &Address,
        greeting: &Greeting,
    ) -> Result<Connection> {
        // SAFETY: the context is open, and `out` is writable.
        let connect = |out| unsafe {
            (self.table.connect)(self.handle.0, port, credentials, address, greeting, out)
        };
        let handle = Handle(self.plugin.get(connect)?);
        let net = self.clone();
        Ok(Connection { net, handle })
    }

    fn paths(&self) -> Result<&'static abi::PathTable> {
        let lack = || format!("plugin {} lacks the extension `paths`", self.plugin.name);
        (self.plugin.extension()).ok_or_else(|| Error::new(ErrorKind::Unsupported, lack()))
    }

    fn direct(&self) -> Option<&'static abi::DirectTable> {
        // SAFETY: the ABI promises null or a static table.
        unsafe { self.table.direct.as_ref() }.filter(|_| !self.table.messages.is_null())
    }

    fn messages(&self) -> &'static abi::MessageTable {
        // SAFETY: the ABI promises null or a static table.
        let table = unsafe { self.table.messages.as_ref() };
        table.expect("a transport that does not map has messages, as checked when it opened")
    }
}

impl Listener {
    /// An address that leads here through `port`, with these `PATH_*` flags.
    pub fn address_at(&mut self, port: u32, flags: u32) -> Result<Address> {
        let (net, table) = (&self.net, self.net.paths()?);
        let mut address = Address { bytes: [0; _] };
        // SAFETY: the listener is live and borrowed exclusively, and the address is writable.
        let status =
            unsafe { (table.address_at)(net.handle.0, self.handle.0, port, flags, &mut address) };
        net.plugin.check(status).map(|()| address)
    }

    /// The next connection that has arrived, with its greeting.
    pub fn accept(&mut self) -> Result<Option<(Connection, Greeting)>> {
        let net = &self.net;
        let mut greeting = Greeting { bytes: [0; _] };
        let mut out = null_mut();
        // SAFETY: the listener is live, and both pointers are writable.
        let status =
            unsafe { (net.table.accept)(net.handle.0, self.handle.0, &mut greeting, &mut out) };
        Ok(net.plugin.poll(status)?.then(|| {
            let net = net.clone();
            let handle = Handle(out);
            (Connection { net, handle }, greeting)
        }))
    }
}

/// Calls an entry of a table with the context and the connection. `false` means "would block".
macro_rules! call {
    ($this:expr, $table:expr, $entry:ident($($argument:expr),*)) => {{
        let table = $table;
        let net = &$this.net;
        // SAFETY: the connection is live and borrowed exclusively, and the enclosing method's
        // types and contract supply what the table asks of the other arguments.
        net.plugin.poll(unsafe { (table.$entry)(net.handle.0, $this.handle.0, $($argument),*) })
    }};
}

impl Connection {
    /// Whether the connection can be used yet.
    pub fn is_established(&mut self) -> Result<bool> {
        call!(self, self.net.table, established())
    }

    /// Has it move to another address of the same listener.
    pub fn steer(&mut self, address: &Address) -> Result<()> {
        call!(self, self.net.paths()?, steer(address)).map(drop)
    }

    /// The way that it takes.
    pub fn describe(&mut self) -> Result<abi::PathProperties> {
        let mut properties = abi::PathProperties::default();
        call!(self, self.net.paths()?, describe(&mut properties)).map(|_| properties)
    }

    /// The name of the port by which the connecting end leaves, if the plugin tells.
    pub fn port_name(&mut self) -> Option<String> {
        let port = self.net.has_paths().then(|| self.describe().ok())??.port;
        Some(self.net.ports.get(port as usize)?.name.to_string())
    }

    /// The bytes that the connecting end has sent again, if the plugin tells.
    pub fn resent_bytes(&mut self) -> Option<u64> {
        let table = self.net.plugin.extension::<abi::ResendTable>()?;
        let mut bytes = 0;
        (call!(self, table, resent_bytes(&mut bytes)).ok()?).then_some(bytes)
    }

    /// The address of the mapping, which lives as long as the connection.
    pub fn map(&mut self, bytes: u64) -> Result<Option<u64>> {
        // SAFETY: the ABI promises null or a static table.
        let table = unsafe { self.net.table.mapping.as_ref() };
        let table = table.expect("only a transport that maps is asked to");
        let mut memory = null_mut();
        Ok(call!(self, table, map(bytes, &mut memory))?.then_some(memory as u64))
    }

    /// Whether `send` can do without a region.
    pub fn takes_unregistered(&self) -> bool {
        self.net.messages().takes_unregistered != 0
    }

    /// Whether regions may come and go while it is in use.
    pub fn takes_regions(&self) -> bool {
        self.net.plugin.extension::<abi::RegionTable>().is_some()
    }

    /// Registers host memory.
    ///
    /// # Safety
    ///
    /// It must stay valid until the region is dropped.
    pub unsafe fn register(&mut self, address: u64, bytes: u64) -> Result<Region> {
        let mut out = null_mut();
        let table = self.net.messages();
        call!(self, table, register_memory(address as _, bytes, &mut out))?;
        Ok(self.region(out))
    }

    /// Registers device memory.
    ///
    /// # Safety
    ///
    /// It must stay valid until the region is dropped.
    pub unsafe fn register_device(&mut self, range: &DeviceRange) -> Result<Region> {
        let table = self.net.direct().expect("only a direct port is asked to");
        let mut out = null_mut();
        if !call!(self, table, register_device(range, &mut out))? {
            let message = format!("plugin {} would block", self.net.plugin.name);
            return Err(Error::new(ErrorKind::Internal, message));
        }
        Ok(self.region(out))
    }

    /// Whether its flushes can use memory that is [lent](Self::lend).
    pub fn takes_fence(&self) -> bool {
        self.net.plugin.extension::<abi::FenceTable>().is_some()
    }

    /// Lends its flushes some device memory.
    ///
    /// # Safety
    ///
    /// It must stay valid until the connection is dropped.
    pub unsafe fn lend(&mut self, range: &DeviceRange) -> Result<()> {
        let table = self.net.plugin.extension::<abi::FenceTable>();
        call!(
            self,
            table.expect("only one that takes it is asked to"),
            lend(range)
        )
        .map(drop)
    }

    /// Returns whether the device now sees all that has arrived.
    ///
    /// # Safety
    ///
    /// The range must be the last message that has arrived, in `region`.
    pub unsafe fn flush(&mut self, address: u64, bytes: u64, region: &Region) -> Result<bool> {
        let table = self.net.direct().expect("it has registered device memory");
        call!(self, table, flush(address as _, bytes, region.handle.0))
    }

    /// Starts a send. Returns false if there is no room for it now.
    ///
    /// # Safety
    ///
    /// The memory must stay valid, and be left alone, until this completes or the connection is
    /// dropped.
    pub unsafe fn send(
        &mut self,
        address: u64,
        bytes: u64,
        region: Option<&Region>,
        tag: u64,
    ) -> Result<bool> {
        let region = region.map_or(null_mut(), |region| region.handle.0);
        let table = self.net.messages();
        call!(self, table, isend(address as _, bytes, region, tag))
    }

    /// Posts a receive. Returns false if there is no room for it now.
    ///
    /// # Safety
    ///
    /// The memory must stay valid, and be left alone, until this completes or the connection is
    /// dropped.
    pub unsafe fn receive(&mut self, address: u64, capacity: u64, region: &Region) -> Result<bool> {
        let table = self.net.messages();
        call!(self, table, irecv(address as _, capacity, region.handle.0))
    }

    /// Moves data, and returns the sends or receives that have completed, in order.
    pub fn test<'a>(&mut self, completions: &'a mut [Completion]) -> Result<&'a [Completion]> {
        let capacity = completions.len();
        let mut count = 0;
        let table = self.net.messages();
        call!(
            self,
            table,
            test(completions.as_mut_ptr(), capacity, &mut count)
        )?;
        Ok(&completions[..count.min(capacity)])
    }

    /// Whether all that was sent has left this host.
    pub fn is_drained(&mut self) -> Result<bool> {
        call!(self, self.net.messages(), drained())
    }

    /// What to sleep on, unless the connection must be polled.
    pub fn wakeup(&mut self) -> Option<Wakeup> {
        let mut wakeup = Wakeup::POLLED;
        call!(self, self.net.messages(), wakeup(&mut wakeup)).ok()?;
        Some(wakeup).filter(|wakeup| wakeup.descriptor >= 0)
    }

    fn region(&self, handle: *mut c_void) -> Region {
        let net = self.net.clone();
        let handle = Handle(handle);
        Region { net, handle }
    }
}

impl Drop for NetContext {
    fn drop(&mut self) {
        // SAFETY: every listener, connection and region keeps the context alive, so none is left.
        unsafe { (self.table.close)(self.handle.0) }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // SAFETY: the listener is live, and never used again.
        unsafe { (self.net.table.unlisten)(self.net.handle.0, self.handle.0) }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // SAFETY: the connection is live, and never used again.
        unsafe { (self.net.table.disconnect)(self.net.handle.0, self.handle.0) }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the region is live, and never used again.
        unsafe { (self.net.messages().deregister_memory)(self.net.handle.0, self.handle.0) }
    }
}
