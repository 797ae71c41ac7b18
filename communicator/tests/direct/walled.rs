//! A device whose memory the host cannot touch: the `cpu` device, behind addresses that fault.

use std::ffi::c_void;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU32;

use anyccl_cpu::Cpu;
use anyccl_plugin_api::abi::{
    Allocation, BUS_FLUSHES_BY_WRITE, BusProperties, DeviceProperties, Event, Flag, MemoryKind,
    PEER_LINK_NONE, Reduction, Stream, Text,
};
use anyccl_plugin_api::{Bus, Device, DmaBuf, Host, Result, export_device};

export_device!("walled", Walled, dma_buf; bus);

/// Set in every address of device memory, and in none that the host can use.
const WALL: u64 = 1 << 55;

/// Every device's flush register.
pub static REGISTER: AtomicU32 = AtomicU32::new(0);

struct Walled(Cpu);

macro_rules! forward {
    ($($(@$unsafe:tt)? fn $name:ident($($argument:ident: $type:ty),*) -> $value:ty;)*) => {$(
        $($unsafe)? fn $name(&self, $($argument: $type),*) -> Result<$value> {
            // SAFETY: these arguments are the inner device's own, and pass unchanged.
            $($unsafe)? { self.0.$name($($argument),*) }
        }
    )*};
}

impl Device for Walled {
    fn count() -> Result<u32> {
        Ok(1)
    }

    fn current() -> Option<u32> {
        None
    }

    fn open(host: &Host, ordinal: u32) -> Result<Self> {
        Cpu::open(host, ordinal).map(Self)
    }

    fn properties(&self) -> Result<DeviceProperties> {
        Ok(DeviceProperties {
            flags: 0,
            pci_address: "fffe:03:00.0".into(),
            ..self.0.properties()?
        })
    }

    fn alloc(&self, kind: MemoryKind, bytes: u64) -> Result<Allocation> {
        let mut allocation = self.0.alloc(kind, bytes)?;
        if kind == MemoryKind::Device {
            (allocation.device, allocation.host) = (allocation.device | WALL, 0);
        }
        Ok(allocation)
    }

    unsafe fn free(&self, kind: MemoryKind, allocation: &Allocation) -> Result<()> {
        crate::nic::note_free(allocation.device);
        let host = allocation.device & !WALL;
        // SAFETY: without the wall, this is the allocation that the inner device made.
        unsafe {
            self.0.free(
                kind,
                &Allocation {
                    host,
                    ..*allocation
                },
            )
        }
    }

    unsafe fn copy(&self, stream: Stream, to: u64, from: u64, bytes: u64) -> Result<()> {
        // SAFETY: without the wall, both are the inner device's addresses of the same ranges.
        unsafe { self.0.copy(stream, to & !WALL, from & !WALL, bytes) }
    }

    unsafe fn reduce(&self, stream: Stream, reduction: &Reduction) -> Result<()> {
        let mut reduction = *reduction;
        let spans = reduction.sources.iter_mut();
        spans
            .chain(&mut reduction.destinations)
            .for_each(|span| span.address &= !WALL);
        reduction.arithmetic.scale_address &= !WALL;
        // SAFETY: without the wall, every address is the inner device's for the same memory.
        unsafe { self.0.reduce(stream, &reduction) }
    }

    forward! {
        fn make_current() -> ();
        @unsafe fn map_host(host: *mut c_void, bytes: u64) -> u64;
        @unsafe fn unmap_host(host: *mut c_void) -> ();
        fn stream_create() -> Stream;
        @unsafe fn stream_destroy(stream: Stream) -> ();
        @unsafe fn stream_synchronize(stream: Stream) -> ();
        fn event_create() -> Event;
        @unsafe fn event_destroy(event: Event) -> ();
        @unsafe fn event_record(event: Event, stream: Stream) -> ();
        @unsafe fn event_query(event: Event) -> bool;
        @unsafe fn event_wait(event: Event, stream: Stream) -> ();
        @unsafe fn write_flags(stream: Stream, flags: &[Flag]) -> ();
        @unsafe fn wait_flags(stream: Stream, flags: &[Flag]) -> ();
    }
}

impl DmaBuf for Walled {
    /// Nothing reads it, so any descriptor will do.
    fn export(&self, _: u64, _: u64) -> Result<(OwnedFd, u64)> {
        Ok((tempfile::tempfile().unwrap().into(), 0))
    }
}

impl Bus for Walled {
    fn peer_link(&self, _: &Text) -> Result<u32> {
        Ok(PEER_LINK_NONE)
    }

    fn bus(&self) -> Result<BusProperties> {
        Ok(BusProperties {
            flags: BUS_FLUSHES_BY_WRITE,
            flush_register: REGISTER.as_ptr() as u64,
        })
    }
}
