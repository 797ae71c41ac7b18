use std::ffi::{CStr, c_char, c_void};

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
/// low 16 bits are all ones those are open, and else its low 5 bits if those are. A consumer
/// compares tags without the bits that are open in either. A producer takes the `complement` of its
/// tag with the open bits cleared. Only given with `FEATURE_OPEN_PLACES`.
pub const END_OPEN_PLACES: u32 = 8;

/// After a wrong tag or a spoiled link at this end, the executor reports `mismatch` but does not
/// set `abort`, and the launch does not end until the core has. So later work in the stream never
/// sees the failed call's output. Only given with `FEATURE_HOLDS`.
pub const END_HOLDS: u32 = 16;

/// The bits of a tag that are open, as `END_OPEN_PLACES` defines them.
pub const fn open_bits(tag: u64) -> u64 {
    let (place, minor) = (0xffff << 32, 0x1f << 32);
    if tag & minor != minor {
        0
    } else if tag & place == place {
        place
    } else {
        minor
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
