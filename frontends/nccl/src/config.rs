//! NCCL's versioned structs. Each starts with its size and grows at the end from release to
//! release, so only the bytes that the caller has are read or written.

use std::ffi::{CStr, c_char, c_int, c_uint};

use anyccl::abi::Event;
use anyccl::{Call, Error, Result};

/// A C caller's pointer to some release's form of `T`, or null. As with the pointers in
/// `argument`, only a C caller can make one that is not null.
#[repr(transparent)]
pub struct Versioned<T>(*mut T);

/// The fields that this library knows of a versioned struct.
///
/// # Safety
///
/// The type must be `repr(C)`, start with a [`Header`], and be valid for any bits.
pub unsafe trait Layout: Default {
    const MAGIC: c_uint = 0xcafe_beef;
    const INITIALIZER: &str;
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Header {
    size: usize,
    magic: c_uint,
    version: c_uint,
}

impl<T: Layout> Versioned<T> {
    pub const NULL: Self = Self(std::ptr::null_mut());

    /// Gives `None` for null. Fields that the caller's release lacks are zero.
    pub fn read(&self) -> Result<Option<T>> {
        if self.0.is_null() {
            return Ok(None);
        }
        let (bytes, mut value) = (self.shared_bytes()?, T::default());
        // SAFETY: both structs have that many bytes, and `Layout` allows any bits.
        unsafe { std::ptr::copy(self.0.cast::<u8>(), (&raw mut value).cast(), bytes) };
        Ok(Some(value))
    }

    /// Fills the fields that follow the header.
    pub fn write(&self, value: &T) -> Result<()> {
        let (start, end) = (size_of::<Header>(), self.shared_bytes()?);
        // SAFETY: both structs have `end` bytes, of which the header is the first `start`.
        unsafe {
            let from = std::ptr::from_ref(value).cast::<u8>().add(start);
            std::ptr::copy(from, self.0.cast::<u8>().add(start), end - start);
        }
        Ok(())
    }

    /// Fails if `write` would.
    pub fn check(&self) -> Result<()> {
        self.shared_bytes().map(drop)
    }

    fn shared_bytes(&self) -> Result<usize> {
        // SAFETY: every release's struct starts with the header.
        match unsafe { self.0.cast::<Header>().as_ref() } {
            Some(header) if header.magic == T::MAGIC && header.size >= size_of::<Header>() => {
                Ok(header.size.min(size_of::<T>()))
            }
            _ => Err(Error::argument(format!(
                "pass a struct that was set to {}",
                T::INITIALIZER
            ))),
        }
    }
}

/// The start of `ncclConfig_t`. The other fields tune NCCL's own kernels and transports.
#[repr(C)]
#[derive(Default)]
pub struct CommConfig {
    header: Header,
    blocking: c_int,
    tuning: [c_int; 7],
    /// `commName`, a C string or null.
    name: usize,
}

// SAFETY: integers after a header.
unsafe impl Layout for CommConfig {
    const INITIALIZER: &str = "NCCL_CONFIG_INITIALIZER";
}

impl Versioned<CommConfig> {
    pub fn name(&self) -> Result<Option<String>> {
        let name = self
            .read()?
            .map(|config| config.name)
            .filter(|&name| name != 0);
        // SAFETY: in `nccl.h`, a name that is not null is a C string.
        let name = name.map(|name| unsafe { CStr::from_ptr(name as _) });
        Ok(name.map(|name| name.to_string_lossy().into()))
    }

    /// Whether the communicator is to block, or `None` without a config.
    pub fn blocking(&self) -> Result<Option<bool>> {
        let blocking = |config: CommConfig| match config.blocking {
            0 => Ok(false),
            1 | c_int::MIN => Ok(true),
            other => Err(Error::argument(format!(
                "config.blocking must be 0 or 1, not {other}"
            ))),
        };
        self.read()?.map(blocking).transpose()
    }
}

/// `ncclCollConfig_t`.
#[repr(C)]
#[derive(Default)]
pub struct CallConfig {
    header: Header,
    extensions: usize,
    block_counts: [c_int; 4],
    algorithms: usize,
    force_algorithms: c_int,
    block_policy: c_int,
    profiler_tag: u64,
    launch_event: usize,
}

// SAFETY: integers after a header.
unsafe impl Layout for CallConfig {
    const INITIALIZER: &str = "NCCL_COLLCONFIG_INITIALIZER";
}

impl CallConfig {
    /// Passes on the choice of algorithms. The other fields tune NCCL's own kernels.
    pub fn narrow<'a>(&self, call: Call<'a>) -> Call<'a> {
        if self.algorithms == 0 {
            return call;
        }
        // SAFETY: the field is a C string.
        match unsafe { CStr::from_ptr(self.algorithms as *const c_char) }.to_string_lossy() {
            list if list.is_empty() => call,
            list => call.with_algorithms(&list, self.force_algorithms != 0),
        }
    }

    pub fn launch_event(&self) -> Option<Event> {
        (self.launch_event != 0).then_some(Event(self.launch_event))
    }
}

/// `ncclEncryptionConfig_t`.
#[repr(C)]
#[derive(Default)]
pub struct Encryption {
    header: Header,
    pub mode: c_int,
    pub key: usize,
}

// SAFETY: integers after a header.
unsafe impl Layout for Encryption {
    const INITIALIZER: &str = "NCCL_ENCRYPTION_CONFIG_INITIALIZER";
}

/// `ncclSimInfo_t`.
#[repr(C)]
#[derive(Default)]
pub struct Simulation {
    pub header: Header,
    pub microseconds: f32,
}

// SAFETY: a number after a header.
unsafe impl Layout for Simulation {
    const MAGIC: c_uint = 0x7468_5283;
    const INITIALIZER: &str = "NCCL_SIM_INFO_INITIALIZER";
}

/// `ncclCommProperties_t`.
#[repr(C)]
#[derive(Default)]
pub struct Properties {
    pub header: Header,
    pub rank: c_int,
    pub size: c_int,
    pub device: c_int,
    pub nvml_device: c_int,
    /// These and `later` say what the device-side calls can do. Zero means "nothing" in every field.
    pub device_side: [u32; 3],
    /// `hostRmaSupport` is the first byte.
    pub one_sided: [u8; 4],
    pub later: [u64; 13],
}

// SAFETY: integers after a header.
unsafe impl Layout for Properties {
    const INITIALIZER: &str = "NCCL_COMM_PROPERTIES_INITIALIZER";
}
