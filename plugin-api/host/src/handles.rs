//! Streams and device addresses that are known to be valid.
//!
//! Making one is `unsafe`, and happens where a program's own handles enter anyccl, or where anyccl
//! makes a stream or allocates memory. Using one is then safe.

use std::ops::Range;

use anyccl_plugin_api::abi::{Flag, Stream};

/// A stream of the device that it is used with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LiveStream(Stream);

/// A range of memory that the device it is used with can reach. The default is empty.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DeviceSlice {
    address: u64,
    bytes: u64,
}

/// A word of host memory that the device can reach, and a value to write to it or to wait for.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct DeviceFlag(Flag);

impl LiveStream {
    /// The runtime's default stream, which always exists. On a host device it is the calling thread.
    pub const DEFAULT: Self = Self(Stream(0));

    /// Vouches for a handle.
    ///
    /// # Safety
    ///
    /// The result and its copies must be used only with the stream's device, and only while the
    /// stream exists.
    #[inline]
    pub unsafe fn new(raw: Stream) -> Self {
        Self(raw)
    }

    /// The runtime's own handle.
    #[inline]
    pub fn raw(self) -> Stream {
        self.0
    }
}

impl DeviceSlice {
    /// Vouches for a range of device addresses.
    ///
    /// # Safety
    ///
    /// The result and all that is cut from it must be given only to work of a device that can reach
    /// the range. The range must stay valid, and be used only in stream order, until that has run.
    #[inline]
    pub unsafe fn new(address: u64, bytes: u64) -> Self {
        Self { address, bytes }
    }

    /// The device address of its first byte.
    #[inline]
    pub fn address(self) -> u64 {
        self.address
    }

    /// Its length.
    #[inline]
    pub fn bytes(self) -> u64 {
        self.bytes
    }

    /// Its device addresses.
    #[inline]
    pub fn range(self) -> Range<u64> {
        self.address..self.address.saturating_add(self.bytes)
    }

    /// A part of it. It panics unless that lies within.
    #[inline]
    pub fn slice(self, offset: u64, bytes: u64) -> Self {
        assert!(offset <= self.bytes && bytes <= self.bytes - offset);
        let address = self.address + offset;
        Self { address, bytes }
    }

    /// A flag on this word of host memory. It panics unless the slice is one aligned word.
    #[inline]
    pub fn flag(self, value: u64) -> DeviceFlag {
        let address = self.address;
        assert!(self.bytes == 8 && address.is_multiple_of(8));
        DeviceFlag(Flag { address, value })
    }
}

#[cfg(test)]
mod tests {
    use std::panic::catch_unwind;

    use super::*;

    #[test]
    fn a_slice_cannot_be_cut_beyond_its_end() {
        // SAFETY: no device is given it.
        let whole = unsafe { DeviceSlice::new(4096, 100) };
        assert_eq!(whole.slice(60, 40).range(), 4156..4196);
        for (offset, bytes) in [(60, 41), (101, 0), (1, u64::MAX)] {
            assert!(catch_unwind(|| whole.slice(offset, bytes)).is_err());
        }
    }
}
