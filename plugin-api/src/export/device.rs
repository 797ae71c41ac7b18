//! The tables of a [`Device`].

use std::ffi::c_void;
use std::os::fd::IntoRawFd;
use std::ptr::null;
use std::slice::from_raw_parts;

use super::argument::{Argument, Out};
pub use super::vendor::vendor;
use super::{drop_handle, entry, give, into_handle, poll, run};
use crate::abi::*;
use crate::{Device, DmaBuf, Fused, Graphs, Host, Ipc};

/// The required table, with no capabilities.
pub const fn table<D: Device>() -> DeviceTable {
    DeviceTable {
        count: count::<D>,
        current: current::<D>,
        open: open::<D>,
        close: drop_handle::<D>,
        properties: entry!(D: Device, |device, out: Out<DeviceProperties>| {
            give(out, || device.properties())
        }),
        make_current: entry!(D: Device, |device| run(|| device.make_current())),
        alloc: entry!(D: Device, |device, kind: MemoryKind, bytes: u64, out: Out<Allocation>| {
            give(out, || device.alloc(kind, bytes))
        }),
        free: entry!(D: Device, |device, kind: MemoryKind, allocation: &Allocation| {
            // SAFETY: the core frees an allocation of this device once, after its last use.
            run(|| unsafe { device.free(kind, allocation) })
        }),
        map_host: entry!(D: Device, |device, host: *mut c_void, bytes: u64, out: Out<u64>| {
            // SAFETY: the core keeps the memory mapped until it calls `unmap_host`.
            give(out, || unsafe { device.map_host(host, bytes) })
        }),
        unmap_host: entry!(D: Device, |device, host: *mut c_void| {
            // SAFETY: `map_host` took this pointer, and no work uses the memory any more.
            run(|| unsafe { device.unmap_host(host) })
        }),
        stream_create: entry!(D: Device, |device, out: Out<Stream>| {
            give(out, || device.stream_create())
        }),
        stream_destroy: entry!(D: Device, |device, stream: Stream| {
            // SAFETY: the stream is from `stream_create`, and the core does not use it again.
            run(|| unsafe { device.stream_destroy(stream) })
        }),
        stream_synchronize: entry!(D: Device, |device, stream: Stream| {
            // SAFETY: the core passes only live streams of this device.
            run(|| unsafe { device.stream_synchronize(stream) })
        }),
        event_create: entry!(D: Device, |device, out: Out<Event>| {
            give(out, || device.event_create())
        }),
        event_destroy: entry!(D: Device, |device, event: Event| {
            // SAFETY: the event is from `event_create`, and the core does not use it again.
            run(|| unsafe { device.event_destroy(event) })
        }),
        event_record: entry!(D: Device, |device, event: Event, stream: Stream| {
            // SAFETY: the core passes only live events and streams of this device.
            run(|| unsafe { device.event_record(event, stream) })
        }),
        event_query: entry!(D: Device, |device, event: Event| {
            // SAFETY: the core passes only live events of this device.
            poll(|| unsafe { device.event_query(event) })
        }),
        event_wait: entry!(D: Device, |device, event: Event, stream: Stream| {
            // SAFETY: the core passes only live events and streams of this device.
            run(|| unsafe { device.event_wait(event, stream) })
        }),
        copy: entry!(D: Device, |device, stream: Stream, to: u64, from: u64, bytes: u64| {
            // SAFETY: the stream is live, and the core keeps both ranges until the copy has run.
            run(|| unsafe { device.copy(stream, to, from, bytes) })
        }),
        reduce: entry!(D: Device, |device, stream: Stream, reduction: &Reduction| {
            // SAFETY: the stream is live, and the core keeps the operands until the work has run.
            run(|| unsafe { device.reduce(stream, reduction) })
        }),
        write_flags: entry!(D: Device, |device, stream: Stream, flags: *const Flag, count: usize| {
            // SAFETY: `flags` has `count` entries, whose words outlive the work on a live stream.
            run(|| unsafe { device.write_flags(stream, from_raw_parts(flags, count)) })
        }),
        wait_flags: entry!(D: Device, |device, stream: Stream, flags: *const Flag, count: usize| {
            // SAFETY: `flags` has `count` entries, whose words outlive the work on a live stream.
            run(|| unsafe { device.wait_flags(stream, from_raw_parts(flags, count)) })
        }),
        vendor: null(),
        fused: null(),
        ipc: null(),
        dma_buf: null(),
        graphs: null(),
    }
}

/// The table of [`Fused`].
pub const fn fused<D: Fused>() -> FusedTable {
    FusedTable {
        launch: entry!(D: Fused, |device, stream: Stream, submission: &Submission| {
            // SAFETY: the stream is live, and the submission keeps the rules of its types.
            run(|| unsafe { device.launch(stream, submission) })
        }),
    }
}

/// The table of [`Ipc`].
pub const fn ipc<D: Ipc>() -> IpcTable {
    IpcTable {
        reaches: entry!(D: Ipc, |device, id: &Text, out: Out<u32>| {
            give(out, || device.reaches(id).map(u32::from))
        }),
        share: entry!(D: Ipc, |device, bytes: u64, out: Out<u64>, handle: Out<IpcHandle>| {
            give(out, || {
                let (address, shared) = device.share(bytes)?;
                handle.write(shared);
                Ok(address)
            })
        }),
        attach: entry!(D: Ipc, |device, handle: &IpcHandle, out: Out<u64>| {
            give(out, || device.attach(handle))
        }),
        release: entry!(D: Ipc, |device, address: u64| {
            // SAFETY: the core releases an address only once none of its work uses it.
            run(|| unsafe { device.release(address) })
        }),
    }
}

/// The table of [`DmaBuf`].
pub const fn dma_buf<D: DmaBuf>() -> DmaBufTable {
    DmaBufTable {
        export_range: entry!(D: DmaBuf, |device, at: u64, len: u64, out: Out<i32>, skip: Out<u64>| {
            give(out, || {
                let (descriptor, offset) = device.export(at, len)?;
                skip.write(offset);
                Ok(descriptor.into_raw_fd())
            })
        }),
    }
}

/// The table of [`Graphs`].
pub const fn graphs<D: Graphs>() -> GraphTable {
    GraphTable {
        capture_id: entry!(D: Graphs, |device, stream: Stream, out: Out<u64>| {
            // SAFETY: the core passes only live streams of this device.
            give(out, || unsafe { device.capture_id(stream) })
        }),
        retain: entry!(D: Graphs, |device, stream: Stream, release: Callback| {
            // SAFETY: the stream is live, and any thread may call `release` once.
            run(|| unsafe { device.retain(stream, release) })
        }),
        record_on_replay: entry!(D: Graphs, |device, event: Event, stream: Stream| {
            // SAFETY: the core passes only live events and streams of this device.
            run(|| unsafe { device.record_on_replay(event, stream) })
        }),
        wait_on_replay: entry!(D: Graphs, |device, event: Event, stream: Stream| {
            // SAFETY: the core passes only live events and streams of this device.
            run(|| unsafe { device.wait_on_replay(event, stream) })
        }),
    }
}

unsafe extern "C" fn count<D: Device>(out: *mut u32) -> Status {
    // SAFETY: the core passes a writable pointer.
    give(unsafe { Out::from_raw(out) }, D::count)
}

unsafe extern "C" fn current<D: Device>(out: *mut i32) -> Status {
    let none = || match D::is_loaded() {
        true => RUNTIME_LOADED,
        false => RUNTIME_UNUSED,
    };
    // SAFETY: the core passes a writable pointer.
    let out = unsafe { Out::from_raw(out) };
    give(out, || Ok(D::current().map_or_else(none, u32::cast_signed)))
}

unsafe extern "C" fn open<D: Device>(
    host: *const HostTable,
    ordinal: u32,
    out: *mut *mut c_void,
) -> Status {
    // SAFETY: the core passes a valid table and a writable pointer.
    let (host, out) = unsafe { (Host::from_table(&*host), Out::from_raw(out)) };
    give(out, || D::open(&host, ordinal).map(into_handle))
}
