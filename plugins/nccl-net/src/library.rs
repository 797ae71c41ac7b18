//! A started NCCL plugin, behind one set of calls for all of its versions.

use std::ffi::{CStr, c_char, c_int};
use std::ptr::null_mut;
use std::time::Duration;

use anyccl_plugin_api::abi::{DeviceRange, STATUS_FAILED, STATUS_INVALID, STATUS_PEER_LOST};
use anyccl_plugin_api::{Error, Result};
use parking_lot::Mutex;

use crate::log::{RECENT, logger, take_warnings};
use crate::tables::*;

pub struct Library {
    pub name: String,
    pub version: u32,
    pub nics: Vec<Nic>,
    table: Pointer,
    context: Pointer,
    /// The plugin may keep its address.
    config: *mut Config,
}

// SAFETY: the pointers never change, and NCCL too calls a plugin from several threads.
unsafe impl Send for Library {}
// SAFETY: calls through a shared library take the lock of their NIC, and no field changes after
// `start`.
unsafe impl Sync for Library {}

/// One of the plugin's devices.
pub struct Nic {
    pub index: c_int,
    pub name: String,
    pub pci_path: String,
    pub megabits: c_int,
    pub latency_us: f32,
    /// `PTR_*` bits.
    pub memory_kinds: c_int,
    /// The most bytes in a message.
    pub longest: usize,
    /// The most requests that a connection holds. Half are left for flushes.
    pub requests: usize,
    /// Held during every call for this NIC. NCCL moves all of a rank's data on one thread, and
    /// plugins share state between connections on the strength of that.
    pub lock: Mutex<()>,
}

/// Where a listener can be reached. A plugin may keep the state of a `connect` in it.
#[repr(C, align(16))]
pub struct Handle(pub [u8; HANDLE_BYTES]);

/// Registered memory, as a transfer names it.
#[derive(Clone, Copy)]
pub struct Span {
    pub data: Pointer,
    pub bytes: usize,
    pub region: Pointer,
}

/// Calls an entry, of the table of that version or else one that all versions have alike.
macro_rules! call {
    ($this:ident, $entry:ident($($argument:expr),*)) => {
        call!($this as V8, $entry($($argument),*))
    };
    ($this:ident as $version:ty, $entry:ident($($argument:expr),*)) => {
        // SAFETY: the entry has this type in the plugin's version, and the enclosing method's
        // contract supplies what NCCL's interface asks of the arguments.
        check(stringify!($entry), unsafe {
            (*$this.table.cast::<$version>()).$entry.map(|entry| entry($($argument),*))
        })
    };
}

/// The caller of an `unsafe` method promises that its listeners, connections, regions and requests
/// are live ones of this plugin, that it holds the lock of their NIC, and that memory stays valid
/// while the plugin has it. A null result means "try again".
impl Library {
    /// # Safety
    ///
    /// `table` must be that of `version`, and not have been started.
    pub unsafe fn start(version: u32, table: Pointer) -> Result<Self> {
        let config = Box::into_raw(Box::new(Config { traffic_class: -1 }));
        let mut this = Self {
            // SAFETY: every table starts with its name.
            name: unsafe { text((*table.cast::<V8>()).name) },
            version,
            nics: Vec::new(),
            table,
            context: null_mut(),
            config,
        };
        take_warnings(Duration::ZERO);
        match version {
            ..=9 => call!(this, init(logger)),
            10 => call!(this as V10, init(logger, no_profiler)),
            _ => call!(
                this as V11,
                init(&mut this.context, 0, config, logger, no_profiler)
            ),
        }?;
        let mut count = 0;
        call!(this, devices(&mut count))?;
        for index in 0..count {
            let limit = |bytes: usize| Some(bytes).filter(|&bytes| bytes > 0);
            let nic = match version {
                ..=7 => this.nic(index, |_: &Properties7| None),
                8 => this.nic(index, |_: &Properties8| None),
                9 | 10 => this.nic(index, |p: &Properties9| limit(p.tail.max_p2p_bytes)),
                11 => this.nic(index, |p: &Properties11| limit(p.tail.max_p2p_bytes)),
                _ => this.nic(index, |p: &Properties12| limit(p.tail.max_p2p_bytes)),
            };
            this.nics.push(nic?);
        }
        if this.nics.is_empty() {
            let warnings = take_warnings(Duration::MAX);
            return Err(Error::unavailable(format!("it has no device{warnings}")));
        }
        // What it warned of was no failure, and must not explain a later one.
        take_warnings(Duration::ZERO);
        Ok(this)
    }

    pub unsafe fn listen(&self, nic: c_int, handle: &mut Handle) -> Result<Pointer> {
        let handle = handle.0.as_mut_ptr().cast();
        let mut out = null_mut();
        match self.version {
            ..=10 => call!(self, listen(nic, handle, &mut out)),
            _ => call!(self as V11, listen(self.context, nic, handle, &mut out)),
        }?;
        match out.is_null() {
            true => Err(Error::failed("the NCCL plugin's listen gave no listener")),
            false => Ok(out),
        }
    }

    pub unsafe fn connect(&self, nic: c_int, handle: &mut Handle) -> Result<Pointer> {
        let handle = handle.0.as_mut_ptr().cast();
        let mut out = null_mut();
        let mut offload = null_mut();
        let sender = &raw mut out;
        let offload = &raw mut offload;
        match self.version {
            6 => call!(self as V6, connect(nic, handle, sender)),
            7..=9 => call!(self, connect(nic, handle, sender, offload)),
            10 => call!(
                self as V10,
                connect(nic, self.config, handle, sender, offload)
            ),
            _ => call!(
                self as V11,
                connect(self.context, nic, handle, sender, offload)
            ),
        }?;
        Ok(out)
    }

    pub unsafe fn accept(&self, listener: Pointer) -> Result<Pointer> {
        let mut out = null_mut();
        let mut offload = null_mut();
        match self.version {
            6 => call!(self as V6, accept(listener, &mut out)),
            _ => call!(self, accept(listener, &mut out, &mut offload)),
        }?;
        Ok(out)
    }

    /// The region of a plugin that needs none may be null.
    pub unsafe fn register(&self, comm: Pointer, data: Pointer, bytes: usize) -> Result<Pointer> {
        self.register_by_address(comm, data, bytes, PTR_HOST)
    }

    pub unsafe fn register_device(&self, comm: Pointer, range: &DeviceRange) -> Result<Pointer> {
        let data = range.address as Pointer;
        let bytes = range.bytes as usize;
        let mut out = null_mut();
        let offset = range.offset;
        let file = range.dma_buf;
        match file {
            ..0 => return self.register_by_address(comm, data, bytes, PTR_CUDA),
            _ => call!(
                self,
                reg_mr_dma_buf(comm, data, bytes, PTR_CUDA, offset, file, &mut out)
            ),
        }?;
        Ok(out)
    }

    pub unsafe fn deregister(&self, comm: Pointer, region: Pointer) -> Result<()> {
        call!(self, dereg_mr(comm, region))
    }

    /// NCCL's tag only picks a buffer of a grouped receive, and none is grouped.
    pub unsafe fn send(&self, comm: Pointer, span: Span) -> Result<Pointer> {
        let Span { data, bytes, .. } = span;
        let region = span.region;
        let mut out = null_mut();
        match self.version {
            ..=8 => call!(self, isend(comm, data, bytes as c_int, 0, region, &mut out)),
            9 => call!(self as V9, isend(comm, data, bytes, 0, region, &mut out)),
            _ => call!(
                self as V10,
                isend(comm, data, bytes, 0, region, null_mut(), &mut out)
            ),
        }?;
        Ok(out)
    }

    pub unsafe fn receive(&self, comm: Pointer, mut span: Span) -> Result<Pointer> {
        let data = &raw mut span.data;
        let bytes = &raw mut span.bytes;
        let region = &raw mut span.region;
        let mut short = span.bytes as c_int;
        let mut tag = 0;
        let mut event = null_mut();
        // Any other value would say that the completion is not needed.
        let mut out = null_mut();
        match self.version {
            ..=8 => call!(
                self,
                irecv(comm, 1, data, &mut short, &mut tag, region, &mut out)
            ),
            9 => call!(
                self as V9,
                irecv(comm, 1, data, bytes, &mut tag, region, &mut out)
            ),
            _ => call!(
                self as V10,
                irecv(comm, 1, data, bytes, &mut tag, region, &mut event, &mut out)
            ),
        }?;
        Ok(out)
    }

    /// Here a null request means that there is nothing to wait for.
    pub unsafe fn flush(&self, comm: Pointer, mut span: Span) -> Result<Pointer> {
        let mut bytes = span.bytes as c_int;
        let mut out = null_mut();
        let Span { data, region, .. } = &mut span;
        call!(self, iflush(comm, 1, data, &mut bytes, region, &mut out))?;
        Ok(out)
    }

    /// The length of a request that is done, which frees it.
    pub unsafe fn test(&self, request: Pointer) -> Result<Option<u64>> {
        let (mut done, mut bytes) = (0, 0);
        call!(self, test(request, &mut done, &mut bytes))?;
        Ok((done != 0).then_some(bytes as u64))
    }

    /// Follows a receive that is done.
    pub unsafe fn consumed(&self, comm: Pointer, request: Pointer) -> Result<()> {
        // SAFETY: all versions from 7 on have this entry alike.
        let entry = || unsafe { (*self.table.cast::<V8>()).irecv_consumed };
        match (self.version >= 7).then(entry).flatten() {
            Some(_) => call!(self, irecv_consumed(comm, 1, request)),
            None => Ok(()),
        }
    }

    pub unsafe fn close(&self, comm: Pointer, sends: bool) -> Result<()> {
        match sends {
            true => call!(self, close_send(comm)),
            false => call!(self, close_recv(comm)),
        }
    }

    pub unsafe fn unlisten(&self, listener: Pointer) -> Result<()> {
        call!(self, close_listen(listener))
    }

    /// Only for the `unsafe` methods above, whose callers answer for the arguments.
    fn register_by_address(
        &self,
        comm: Pointer,
        data: Pointer,
        bytes: usize,
        kind: c_int,
    ) -> Result<Pointer> {
        let mut out = null_mut();
        match (self.version, c_int::try_from(bytes)) {
            (8.., _) => call!(self, reg_mr(comm, data, bytes, kind, &mut out)),
            (_, Ok(bytes)) => call!(self as V7, reg_mr(comm, data, bytes, kind, &mut out)),
            _ => Err(Error::invalid(
                "this version of NCCL's interface registers less than 2 GiB",
            )),
        }?;
        Ok(out)
    }

    /// The type of `limit` must be that of the plugin's version.
    fn nic<Flags, Tail>(
        &self,
        index: c_int,
        limit: impl Fn(&Properties<Flags, Tail>) -> Option<usize>,
    ) -> Result<Nic> {
        // SAFETY: it holds only numbers and pointers.
        let mut found: Properties<Flags, Tail> = unsafe { std::mem::zeroed() };
        call!(self, get_properties(index, (&raw mut found).cast()))?;
        if found.net_device_type != DEVICE_HOST {
            let message = "it leaves part of each receive to NCCL's own kernels";
            return Err(Error::unavailable(message));
        }
        // SAFETY: both are null or terminated.
        let [name, pci_path] = [found.name, found.pci_path].map(|field| unsafe { text(field) });
        Ok(Nic {
            index,
            name,
            pci_path,
            megabits: found.speed,
            latency_us: found.latency,
            memory_kinds: found.ptr_support,
            // `test` gives a length as an `int`.
            longest: limit(&found).unwrap_or(1 << 30).min(c_int::MAX as usize),
            requests: if self.version == 6 { 8 } else { MAX_REQUESTS },
            lock: Mutex::new(()),
        })
    }
}

#[inline]
fn check(entry: &str, code: Option<Code>) -> Result<()> {
    match code {
        Some(0) => Ok(()),
        code => Err(failure(entry, code)),
    }
}

#[cold]
fn failure(entry: &str, code: Option<Code>) -> Error {
    let Some(code) = code else {
        return Error::unsupported(format_args!("the NCCL plugin has no {entry}"));
    };
    let (status, name) = match code {
        1 => (STATUS_FAILED, "ncclUnhandledCudaError"),
        2 => (STATUS_FAILED, "ncclSystemError"),
        3 => (STATUS_FAILED, "ncclInternalError"),
        4 => (STATUS_INVALID, "ncclInvalidArgument"),
        5 => (STATUS_INVALID, "ncclInvalidUsage"),
        6 => (STATUS_PEER_LOST, "ncclRemoteError"),
        _ => (STATUS_FAILED, "an unknown code"),
    };
    // A start can take long, and all warnings since it began are its own.
    let is_start = matches!(entry, "init" | "devices" | "get_properties");
    let warnings = take_warnings(if is_start { Duration::MAX } else { RECENT });
    let message = format!("the NCCL plugin's {entry} failed with {name} ({code}){warnings}");
    Error::new(status, message)
}

extern "C" fn no_profiler(_: *mut Pointer, _: c_int, _: Pointer, _: i64, _: Pointer) -> Code {
    0
}

/// # Safety
///
/// `text` must be null or terminated.
unsafe fn text(text: *const c_char) -> String {
    // SAFETY: the pointer is not null, so it is terminated text, which is copied at once.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) });
    text.unwrap_or_default().to_string_lossy().into_owned()
}
