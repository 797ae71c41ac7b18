//! A net plugin's tables, behind handles that release themselves.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::time::Duration;

use anyccl_plugin_api::Result;
use anyccl_plugin_api::abi::*;

use crate::calling::calling;
use crate::options::options;
use crate::pages::pattern;
use crate::plugin::{self, subject, table, with_host};

/// An open context, and the credentials that its listeners and connections get.
pub(crate) struct Network {
    context: Handle,
    pub credentials: Credentials,
}

pub(super) struct Listener<'a> {
    net: &'a Network,
    handle: Handle,
    pub address: Address,
}

/// Its regions are freed after it is disconnected. Their memory must outlive it.
pub(super) struct Connection<'a> {
    net: &'a Network,
    handle: Handle,
    regions: Vec<Handle>,
    is_established: bool,
    /// How many completions `test` has written in calls that failed.
    pub discarded: usize,
}

/// Whatever pointer the plugin has given.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub(super) struct Handle(*mut c_void);

// SAFETY: the ABI lets any thread use a handle, and `&mut` keeps it to one where it must.
unsafe impl Send for Handle {}
// SAFETY: a shared handle reaches only functions that the ABI allows from several threads at once.
unsafe impl Sync for Handle {}

pub(super) const NO_REGION: Handle = Handle(null_mut());

pub(super) fn net() -> &'static NetTable {
    table(subject().root.net)
}

pub(super) fn messages() -> &'static MessageTable {
    table(net().messages)
}

fn mapping() -> &'static MappingTable {
    table(net().mapping)
}

fn direct() -> &'static DirectTable {
    table(net().direct)
}

fn fence() -> &'static FenceTable {
    plugin::require_table()
}

fn resends() -> &'static ResendTable {
    plugin::require_table()
}

fn paths() -> &'static PathTable {
    plugin::require_table()
}

/// Calls a table's function with the handles of `$this`. `false` means "would block".
macro_rules! poll {
    ($this:ident, $table:ident.$name:ident($($argument:expr),*)) => {{
        let function = $table().$name;
        // SAFETY: the handles are live, and the enclosing method's types and contract supply what
        // the table asks of the other arguments.
        let call = || unsafe { function($this.net.context.0, $this.handle.0, $($argument),*) };
        subject().poll(stringify!($name), call)
    }};
}

/// Calls a table's function that stores a value through its last argument.
macro_rules! get {
    ($this:ident, $table:ident.$name:ident($($argument:expr),*)) => {
        get!($table.$name($this.net.context.0, $this.handle.0 $(, $argument)*))
    };
    ($table:ident.$name:ident($($argument:expr),*)) => {{
        let function = $table().$name;
        // SAFETY: as for `poll`, and `out` is writable.
        subject().get(stringify!($name), |out| unsafe { function($($argument,)* out) })
    }};
}

/// Lends a copy of a structure, and overwrites it after the call.
fn lend<T: Copy, R>(value: &T, call: impl FnOnce(*const T) -> R) -> R {
    let mut copy = *value;
    let result = call(&raw const copy);
    // SAFETY: the ABI's structures are plain data, and the copy is not read again.
    unsafe { (&raw mut copy).write_bytes(0xee, 1) };
    std::hint::black_box(&copy);
    result
}

impl Network {
    pub fn open() -> Self {
        Self::open_with(crate::wait::limit(), &[]).unwrap()
    }

    /// A context that soon gives up a connection that is cut.
    pub fn impatient() -> Self {
        let patience = options().seconds(2.0);
        Self::open_with(patience, &[]).unwrap()
    }

    /// The user's own options win.
    pub fn open_with(patience: Duration, more: &[(&str, &str)]) -> Result<Self> {
        let (name, address) = &options().interface;
        let interfaces = format!("{name}={address}");
        let patience = patience.as_secs_f64().ceil().to_string();
        let mut host = plugin::host();
        let usual = [("interfaces", &*interfaces), ("patience", &patience)];
        for (name, value) in usual.iter().chain(more) {
            if host.settings().all(|(given, _)| given != *name) {
                host = host.with(name, value);
            }
        }
        let mut key: [u8; KEY_BYTES] = pattern(KEY_BYTES, 200).try_into().unwrap();
        key.reverse();
        Ok(Self {
            context: Handle(with_host(&host, |host| get!(net.open(host)))?),
            credentials: Credentials { key, flags: 0 },
        })
    }

    pub fn port_count(&self) -> u32 {
        get!(net.port_count(self.context.0)).unwrap()
    }

    pub fn port(&self, port: u32) -> PortProperties {
        get!(net.port_properties(self.context.0, port)).unwrap()
    }

    pub(super) fn listen(&self) -> Listener<'_> {
        let mut address = Address { bytes: [0; _] };
        let port = options().port;
        let handle = lend(&self.credentials, |credentials| {
            get!(net.listen(self.context.0, port, credentials, &mut address))
        });
        Listener {
            net: self,
            handle: Handle(handle.unwrap()),
            address,
        }
    }

    pub(super) fn connect(&self, address: &Address, greeting: &Greeting) -> Result<Connection<'_>> {
        let context = self.context.0;
        let port = options().port;
        let connect = |key, to, hello| get!(net.connect(context, port, key, to, hello));
        let handle = lend(&self.credentials, |key| {
            lend(address, |to| {
                lend(greeting, |hello| connect(key, to, hello))
            })
        });
        Ok(Connection::new(self, handle?))
    }
}

impl<'a> Listener<'a> {
    pub fn address_at(&mut self, port: u32, flags: u32) -> Result<Address> {
        let mut address = Address { bytes: [0; _] };
        poll!(self, paths.address_at(port, flags, &mut address)).map(|_| address)
    }

    pub fn accept(&mut self) -> Result<Option<(Connection<'a>, Greeting)>> {
        let mut greeting = Greeting { bytes: [0; _] };
        let mut handle = null_mut();
        let accepted = poll!(self, net.accept(&mut greeting, &mut handle))?;
        Ok(accepted.then(|| (Connection::new(self.net, handle), greeting)))
    }
}

/// The caller of an `unsafe` method promises that the memory outlives the connection, and is left
/// alone while an operation on it is pending.
impl<'a> Connection<'a> {
    fn new(net: &'a Network, handle: *mut c_void) -> Self {
        Self {
            net,
            handle: Handle(handle),
            regions: Vec::new(),
            is_established: false,
            discarded: 0,
        }
    }

    /// Once the plugin has said yes, it is not asked again.
    pub fn established(&mut self) -> Result<bool> {
        self.is_established = self.is_established || poll!(self, net.established())?;
        Ok(self.is_established)
    }

    pub fn map(&mut self, bytes: usize) -> Result<Option<*mut u8>> {
        let mut memory = null_mut();
        let mapped = poll!(self, mapping.map(bytes as u64, &mut memory))?;
        Ok(mapped.then_some(memory.cast()))
    }

    pub unsafe fn register(&mut self, address: u64, bytes: usize) -> Result<Handle> {
        let region = get!(self, messages.register_memory(address as _, bytes as u64));
        let region = Handle(region?);
        self.regions.push(region);
        Ok(region)
    }

    pub unsafe fn register_device(&mut self, range: &DeviceRange) -> Result<Handle> {
        let register = |range| get!(self, direct.register_device(range));
        let region = Handle(lend(range, register)?);
        self.regions.push(region);
        Ok(region)
    }

    pub unsafe fn lend(&mut self, range: &DeviceRange) -> Result<()> {
        lend(range, |range| poll!(self, fence.lend(range))).map(drop)
    }

    /// Frees the newest region, in which nothing may be pending.
    pub fn deregister(&mut self) {
        let region = self.regions.pop().expect("a region");
        // SAFETY: the region is live, and the callers have nothing pending.
        let free = || unsafe { (messages().deregister_memory)(self.net.context.0, region.0) };
        calling("deregister_memory", free);
    }

    pub unsafe fn send(&mut self, at: u64, bytes: usize, region: Handle, tag: u64) -> Result<bool> {
        poll!(self, messages.isend(at as _, bytes as u64, region.0, tag))
    }

    pub unsafe fn receive(&mut self, at: u64, capacity: usize, region: Handle) -> Result<bool> {
        poll!(self, messages.irecv(at as _, capacity as u64, region.0))
    }

    pub unsafe fn flush(&mut self, at: u64, bytes: usize, region: Handle) -> Result<bool> {
        poll!(self, direct.flush(at as _, bytes as u64, region.0))
    }

    pub fn test(&mut self, capacity: usize) -> Result<Vec<Completion>> {
        let guard = Completion { tag: !0, bytes: !0 };
        let mut all = vec![guard; capacity + 64];
        let mut count = 0;
        let tested = poll!(self, messages.test(all.as_mut_ptr(), capacity, &mut count));
        tested
            .inspect_err(|_| self.discarded += all.iter().filter(|one| **one != guard).count())?;
        assert!(
            count <= capacity && all[capacity] == guard,
            "`test` reported more completions than its capacity of {capacity}"
        );
        all.truncate(count);
        Ok(all)
    }

    pub fn steer(&mut self, address: &Address) -> Result<()> {
        lend(address, |address| poll!(self, paths.steer(address))).map(drop)
    }

    pub fn describe(&mut self) -> Result<PathProperties> {
        get!(self, paths.describe())
    }

    pub fn resent_bytes(&mut self) -> Result<u64> {
        get!(self, resends.resent_bytes())
    }

    pub fn drained(&mut self) -> Result<bool> {
        poll!(self, messages.drained())
    }

    pub fn wakeup(&mut self) -> Result<Wakeup> {
        get!(self, messages.wakeup())
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        // SAFETY: its listeners and connections borrow it, so none is left.
        calling("close", || unsafe { (net().close)(self.context.0) });
    }
}

impl Drop for Listener<'_> {
    fn drop(&mut self) {
        let context = self.net.context.0;
        let listener = self.handle.0;
        // SAFETY: the listener is live, and not used again.
        calling("unlisten", || unsafe {
            (net().unlisten)(context, listener)
        });
    }
}

impl Drop for Connection<'_> {
    fn drop(&mut self) {
        let context = self.net.context.0;
        let connection = self.handle.0;
        // SAFETY: the connection is live, and not used again.
        calling("disconnect", || unsafe {
            (net().disconnect)(context, connection)
        });
        while !self.regions.is_empty() {
            self.deregister();
        }
    }
}
