use std::ffi::{CStr, c_char, c_void};

use super::Status;

/// Gives an optional table that no level has, or null.
///
/// A plugin may export it as `anyccl_extension_NAME`. The core asks for each table by its name and
/// version, and does without one that it does not get. A table is static, starts with its own size
/// in bytes, and never changes once its version is released. It must not touch any hardware.
pub type ExtensionEntry = unsafe extern "C" fn(name: *const c_char, version: u32) -> *const c_void;

/// A table that is asked for through an [`ExtensionEntry`].
///
/// # Safety
///
/// The type must be `#[repr(C)]`, start with its size as a `usize`, and be the only one of its name
/// and version.
pub unsafe trait Extension: Sized + 'static {
    /// Its name.
    const NAME: &'static CStr;
    /// Its version.
    const VERSION: u32;

    /// Asks a plugin for it. One that is too short counts as absent.
    ///
    /// # Safety
    ///
    /// `entry` must keep the contract of its type.
    unsafe fn find(entry: ExtensionEntry) -> Option<&'static Self> {
        // SAFETY: the entry gives null or a static table that starts with its size.
        unsafe {
            let table = entry(Self::NAME.as_ptr(), Self::VERSION);
            let bytes = *table.cast::<usize>().as_ref()?;
            (bytes >= size_of::<Self>()).then(|| &*table.cast())
        }
    }
}

/// The extension `addresses`, version 1: lets a rank on the host refuse a device's memory.
#[repr(C)]
#[derive(Debug)]
pub struct AddressTable {
    /// The size of this table.
    pub bytes: usize,
    /// Gives one if the address is in the memory of any of the plugin's devices, whoever allocated
    /// it, and the host is not meant to use it. Else zero. It must not load or start the runtime.
    pub is_device_memory: unsafe extern "C" fn(address: u64) -> u32,
}

// SAFETY: it is `#[repr(C)]`, starts with its size, and has a name of its own.
unsafe impl Extension for AddressTable {
    const NAME: &'static CStr = c"addresses";
    const VERSION: u32 = 1;
}

/// The extension `float8`, version 1: the 8-bit floats of the device's vendor.
#[repr(C)]
#[derive(Debug)]
pub struct Float8Table {
    /// The size of this table.
    pub bytes: usize,
    /// Has `F8E4M3` and `F8E5M2` mean, for this context alone, what they do in the vendor's own
    /// collective library, and gives that `FLOAT8_*` format. It is called before any work.
    pub use_native: unsafe extern "C" fn(context: *mut c_void, format: *mut u32) -> Status,
}

// SAFETY: it is `#[repr(C)]`, starts with its size, and has a name of its own.
unsafe impl Extension for Float8Table {
    const NAME: &'static CStr = c"float8";
    const VERSION: u32 = 1;
}

/// The formats of level 1.
pub const FLOAT8_OCP: u32 = 0;
/// The exponents' biases are 8 and 16. There is no infinity and no negative zero, whose bits are
/// the only NaN. A result that rounds to zero is stored as zero, whatever its sign.
pub const FLOAT8_FNUZ: u32 = 1;

/// The extension `features`, version 1: what a device does beyond level 1.
#[repr(C)]
#[derive(Debug)]
pub struct FeatureTable {
    /// The size of this table.
    pub bytes: usize,
    /// `FEATURE_*` bits. The core ignores those that it does not know.
    pub flags: u64,
}

// SAFETY: see the definition above.
unsafe impl Extension for FeatureTable {
    const NAME: &'static CStr = c"features";
    const VERSION: u32 = 1;
}

/// The fused executor keeps the contract of `END_OPEN_PLACES`.
pub const FEATURE_OPEN_PLACES: u64 = 1;
/// The fused executor keeps the contract of `END_HOLDS`.
pub const FEATURE_HOLDS: u64 = 2;
/// With a `GraphTable`, `wait_flags` can be captured too.
pub const FEATURE_CAPTURES_WAITS: u64 = 4;

/// A signature ends in its call's place in the communicator's sequence, which may be open. If its
/// low 16 bits are all ones those are open, and else its low 15 bits if those are. A consumer
/// compares tags without the bits that are open in either. A producer takes the `complement` of its
/// tag with the open bits cleared. Only given with `FEATURE_OPEN_PLACES`.
pub const END_OPEN_PLACES: u32 = 8;

/// After a wrong tag or a poisoned link at this end, the executor reports `mismatch` but does not
/// set `abort`, and the launch does not end until the core has. So later work in the stream never
/// sees the failed call's output. Only given with `FEATURE_HOLDS`.
pub const END_HOLDS: u32 = 16;

/// The bits of a tag that are open, as `END_OPEN_PLACES` defines them.
pub const fn open_bits(tag: u64) -> u64 {
    let place = 0xffff << 32;
    let collectives = 0x7fff << 32;
    if tag & collectives == collectives {
        tag & place
    } else {
        0
    }
}

/// Whether a chunk with one of these tags is right for a consumer that expects the other.
pub const fn tags_match(one: u64, other: u64) -> bool {
    one == other || (one ^ other) & !(open_bits(one) | open_bits(other)) == 0
}

/// The lowest tag that matches `tag`, which is itself the highest that has no open bits of its own.
pub const fn lowest_match(tag: u64) -> u64 {
    tag & !open_bits(tag)
}
