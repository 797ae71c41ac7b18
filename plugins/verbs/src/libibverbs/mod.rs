//! Owned handles over `ibverbs-sys`.

mod event;
mod queue;

use std::ffi::{CStr, c_int};
use std::io;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::sync::Arc;

use anyccl_process::Process;
use ibverbs_sys as sys;
use sys::ibv_access_flags as Flags;

use crate::adapter::{Access, Adapter, Event, Gid, Memory, PortState, Queue, Registration};

/// Opens every device that speaks InfiniBand's transport, or says why it does not open.
pub(crate) fn adapters() -> Vec<Result<Box<dyn Adapter>, String>> {
    // SAFETY: neither takes an argument. The second fails, and changes nothing, if another library
    // has registered memory without it; then that library has decided for the process.
    unsafe {
        if sys::ibv_is_fork_initialized() == sys::IBV_FORK_DISABLED {
            sys::ibv_fork_init();
        }
    }
    let mut count = 0;
    // SAFETY: `count` is writable.
    let list = unsafe { sys::ibv_get_device_list(&mut count) };
    if list.is_null() {
        return Vec::new();
    }
    // SAFETY: the list has `count` devices. Those that are open outlive it.
    unsafe {
        let devices = std::slice::from_raw_parts(list, count as usize).iter();
        let adapters = devices.map(|&device| open(device)).collect();
        sys::ibv_free_device_list(list);
        adapters
    }
}

/// # Safety
///
/// `device` must be from a live device list.
unsafe fn open(device: *mut sys::ibv_device) -> Result<Box<dyn Adapter>, String> {
    // SAFETY: the list keeps `device` alive, its names are terminated, and each new handle goes to
    // an `Owned`.
    unsafe {
        let text = |text: &[_]| CStr::from_ptr(text.as_ptr()).to_string_lossy().into_owned();
        let name = text(&(*device).name);
        let folder = text(&(*device).ibdev_path);
        if (*device).transport_type != sys::IBV_TRANSPORT_IB {
            return Err(format!("{name} is neither InfiniBand nor RoCE"));
        }
        let failed = |error| format!("{name} does not open ({error}): check /dev/infiniband");
        let context = sys::ibv_open_device(device);
        let context = Owned::new(context, sys::ibv_close_device).map_err(failed)?;
        event::never_block(&context).map_err(failed)?;
        let domain = sys::ibv_alloc_pd(context.get());
        let domain = Owned::new(domain, sys::ibv_dealloc_pd).map_err(failed)?;
        let mut attributes = sys::ibv_device_attr::default();
        check(sys::ibv_query_device(context.get(), &mut attributes)).map_err(failed)?;
        Ok(Box::new(Device {
            name,
            folder,
            port_count: attributes.phys_port_cnt,
            domain: Arc::new(Domain { domain, context }),
        }))
    }
}

struct Device {
    name: String,
    folder: String,
    port_count: u8,
    domain: Arc<Domain>,
}

/// Here and below, fields are freed in their order.
struct Domain {
    domain: Owned<sys::ibv_pd>,
    context: Owned<sys::ibv_context>,
}

struct Region {
    region: Owned<sys::ibv_mr>,
    _domain: Arc<Domain>,
}

impl Device {
    fn attributes(&self, port: u8) -> io::Result<sys::ibv_port_attr> {
        let mut attributes = sys::ibv_port_attr::default();
        let out = (&raw mut attributes).cast();
        // SAFETY: the context is open. The function fills in a prefix of the structure.
        check(unsafe { sys::ibv_query_port(self.domain.context.get(), port, out) })?;
        Ok(attributes)
    }
}

impl Adapter for Device {
    fn name(&self) -> &str {
        &self.name
    }

    fn pci_folder(&self) -> Option<PathBuf> {
        let device = Path::new(&self.folder).join("device");
        let bus = device.join("subsystem").canonicalize().ok()?;
        device.canonicalize().ok().filter(|_| bus.ends_with("pci"))
    }

    fn port_count(&self) -> u8 {
        self.port_count
    }

    fn port(&self, port: u8) -> io::Result<PortState> {
        const GRH_REQUIRED: u8 = 1;
        let attributes = self.attributes(port)?;
        // This form of the query gives any rate above NDR's as that.
        let rate = std::fs::read_to_string(format!("{}/ports/{port}/rate", self.folder));
        let by_sysfs = parse_rate(&rate.unwrap_or_default()).unwrap_or(0);
        Ok(PortState {
            is_active: attributes.state == sys::ibv_port_state::IBV_PORT_ACTIVE,
            is_ethernet: u32::from(attributes.link_layer) == sys::IBV_LINK_LAYER_ETHERNET,
            needs_gid: attributes.flags & GRH_REQUIRED != 0,
            lid: attributes.lid,
            mtu: 128 << attributes.active_mtu.clamp(1, 5),
            longest: attributes.max_msg_sz,
            speed: speed(attributes.active_speed, attributes.active_width).max(by_sysfs),
        })
    }

    fn gids(&self, port: u8) -> io::Result<Vec<Gid>> {
        let mut room = 0;
        for port in 1..=self.port_count {
            room += self.attributes(port)?.gid_tbl_len.max(1) as usize;
        }
        let mut table = vec![sys::ibv_gid_entry::default(); room];
        let context = self.domain.context.get();
        let size = size_of::<sys::ibv_gid_entry>();
        // SAFETY: the context is open, and the table has that many entries of that size.
        let count =
            unsafe { sys::_ibv_query_gid_table(context, table.as_mut_ptr(), room, 0, size) };
        check(count.min(0) as c_int)?;
        table.truncate(count as usize);
        table.retain(|entry| entry.port_num == u32::from(port));
        let gid = |entry: &sys::ibv_gid_entry| Gid {
            index: entry.gid_index,
            // SAFETY: both variants are 16 plain bytes.
            bytes: unsafe { entry.gid.raw },
            is_roce_v2: entry.gid_type == sys::IBV_GID_TYPE_ROCE_V2,
        };
        Ok(table.iter().map(gid).collect())
    }

    fn event(&self) -> Option<Event> {
        event::next(&self.domain.context)
    }

    unsafe fn register(&self, memory: Memory, access: Access) -> io::Result<Box<dyn Registration>> {
        let written = Flags::IBV_ACCESS_LOCAL_WRITE | Flags::IBV_ACCESS_REMOTE_WRITE;
        let Flags(flags) = match access {
            Access::Source => Flags(0),
            Access::Target => written,
            Access::DeviceTarget => written | Flags::IBV_ACCESS_REMOTE_READ,
        };
        // A device that has no relaxed ordering ignores the flag.
        let flags = flags | (u32::from(memory.is_relaxed) * Flags::IBV_ACCESS_RELAXED_ORDERING.0);
        let domain = self.domain.domain.get();
        let address = memory.address;
        let bytes = memory.bytes as usize;
        // SAFETY: the domain is live, and the caller answers for the memory.
        let region = unsafe {
            let region = match memory.dma_buf {
                Some((file, offset)) => {
                    sys::ibv_reg_dmabuf_mr(domain, offset, bytes, address, file, flags as c_int)
                }
                None => sys::ibv_reg_mr_iova2(domain, address as _, bytes, address, flags),
            };
            Owned::new(region, sys::ibv_dereg_mr)
        }?;
        let _domain = self.domain.clone();
        Ok(Box::new(Region { region, _domain }))
    }

    fn queue(
        &self,
        port: u8,
        pkey: u16,
        requests: u32,
        receives: u32,
    ) -> io::Result<Box<dyn Queue>> {
        let pair = queue::Pair::new(self.domain.clone(), port, pkey, requests, receives)?;
        Ok(Box::new(pair))
    }
}

impl Registration for Region {
    fn local_key(&self) -> u32 {
        // SAFETY: the region is live.
        unsafe { (*self.region.get()).lkey }
    }

    fn remote_key(&self) -> u32 {
        // SAFETY: the region is live.
        unsafe { (*self.region.get()).rkey }
    }
}

/// One of libibverbs' objects, and the function that frees it.
struct Owned<T> {
    pointer: NonNull<T>,
    free: unsafe extern "C" fn(*mut T) -> c_int,
    owner: Process,
}

// SAFETY: libibverbs lets any thread use any of its objects, several at once.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: libibverbs locks its objects itself, and the pointer never changes.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// # Safety
    ///
    /// `pointer` must be a new object that `free` frees, or null with the reason in `errno`.
    unsafe fn new(
        pointer: *mut T,
        free: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        Ok(Self {
            pointer: NonNull::new(pointer).ok_or_else(io::Error::last_os_error)?,
            free,
            owner: Process::current(),
        })
    }

    fn get(&self) -> *mut T {
        self.pointer.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.owner.is_current() {
            // SAFETY: it is live, what depends on it has been freed, and it is not used again.
            unsafe { (self.free)(self.get()) };
        }
    }
}

/// Most calls return an error's number, some its negative, and some -1 with `errno`.
fn check(result: c_int) -> io::Result<()> {
    match result {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        code => Err(io::Error::from_raw_os_error(code.abs())),
    }
}

/// Bytes a second, from the codes for a link's signalling rate and width.
fn speed(rate: u8, width: u8) -> u64 {
    let megabits = match rate {
        2 => 5_000,
        4 | 8 => 10_000,
        16 => 14_000,
        32 => 25_000,
        64 => 50_000,
        128 => 100_000,
        _ => 2_500,
    };
    let factor = match width {
        2 => 4,
        4 => 8,
        8 => 12,
        16 => 2,
        _ => 1,
    };
    megabits * factor * 125_000
}

/// Bytes a second, from text such as `800 Gb/sec (4X XDR)`.
fn parse_rate(text: &str) -> Option<u64> {
    let gigabits: f64 = text.split_once(" Gb/sec")?.0.parse().ok()?;
    Some((gigabits * 125e6) as u64)
}

#[cfg(test)]
mod tests {
    #[test]
    fn sysfs_gives_the_rates_that_have_no_code() {
        let rates = ["800 Gb/sec (4X XDR)\n", "2.5 Gb/sec (1X SDR)\n", ""].map(super::parse_rate);
        assert_eq!(rates, [Some(100_000_000_000), Some(312_500_000), None]);
    }

    #[test]
    fn speed_codes_give_the_rates_that_links_are_sold_at() {
        // EDR, HDR100, HDR, NDR and 25 Gb/s Ethernet.
        let codes = [(32, 2), (64, 16), (64, 2), (128, 2), (32, 1)];
        let gigabits = codes.map(|(rate, width)| super::speed(rate, width) / 125_000_000);
        assert_eq!(gigabits, [100, 100, 200, 400, 25]);
    }
}
