//! C arguments. The pointer types here have no constructor: only a C caller makes one, and it
//! promises that a pointer which is not null leads to what `nccl.h` says. So their methods are safe.

use std::ffi::{CStr, c_char, c_int};

use anyccl::{DataType, Error, Rank, Result};

/// `ncclUniqueId`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Id(pub [u8; 128]);

/// A buffer's address, which this library never follows itself.
pub type Address = usize;

/// A pointer to values that the caller passes in.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct In<T>(*const T);

impl<T: Copy> In<T> {
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    pub fn address(self) -> u64 {
        self.0 as u64
    }

    /// Reads the first `count` values.
    ///
    /// # Safety
    ///
    /// `nccl.h` must promise that many.
    pub unsafe fn read(self, name: &str, count: usize) -> Result<Vec<T>> {
        refuse_null(name, self.0)?;
        // SAFETY: the pointer is not null, and the caller vouches for the count.
        let value = |index| unsafe { self.0.add(index).read_unaligned() };
        Ok((0..count).map(value).collect())
    }
}

impl In<c_char> {
    pub fn text(self, name: &str) -> Result<String> {
        refuse_null(name, self.0)?;
        // SAFETY: in `nccl.h`, a pointer to characters that is not null is a C string.
        Ok(unsafe { CStr::from_ptr(self.0) }.to_string_lossy().into())
    }
}

/// A pointer to where the caller wants a result.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    /// Fails if `set` would, for calls that should know before they start any work.
    pub fn check(&self, name: &str) -> Result<()> {
        refuse_null(name, self.0)
    }

    pub fn set(&self, name: &str, value: T) -> Result<()> {
        self.check(name)?;
        // SAFETY: the pointer is not null, so it leads to room for one value.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }

    /// The place `index` values further on.
    ///
    /// # Safety
    ///
    /// `nccl.h` must promise an array that long.
    pub unsafe fn at(&self, index: usize) -> Self {
        Self(self.0.wrapping_add(index))
    }
}

pub fn data_type(value: c_int) -> Result<DataType> {
    let known = usize::try_from(value).ok();
    let known = known.and_then(|index| DataType::ALL.get(index).copied());
    known.ok_or_else(|| Error::argument(format!("{value} is not an ncclDataType_t")))
}

pub fn rank(name: &str, value: c_int) -> Result<Rank> {
    natural(name, value).map(Rank)
}

pub fn natural(name: &str, value: c_int) -> Result<u32> {
    u32::try_from(value).map_err(|_| Error::argument(format!("{name} is negative ({value})")))
}

pub fn positive(name: &str, value: c_int) -> Result<u32> {
    match natural(name, value)? {
        0 => Err(Error::argument(format!("{name} must be at least 1"))),
        value => Ok(value),
    }
}

fn refuse_null<T>(name: &str, pointer: *const T) -> Result<()> {
    match pointer.is_null() {
        true => Err(Error::argument(format!("{name} is NULL"))),
        false => Ok(()),
    }
}
