use crate::{Buffer, Device, Element};

/// Elements that a call can read: a slice, array or vector on a host device, or a [`Buffer`].
///
/// # Safety
///
/// `extent` must describe memory that stays valid, and that nobody else writes, while `self` is
/// borrowed.
pub unsafe trait Memory {
    /// The type of the elements.
    type Element: Element;

    /// Where the elements are.
    fn extent(&self) -> Extent<'_>;
}

/// Elements that a call can write.
///
/// # Safety
///
/// `extent_mut` must describe memory that stays valid, and that nobody else uses, while `self` is
/// borrowed.
pub unsafe trait MemoryMut: Memory {
    /// Where the elements are.
    fn extent_mut(&mut self) -> Extent<'_>;
}

/// Where elements lie.
#[derive(Clone, Copy, Debug)]
pub struct Extent<'a> {
    /// The address of the first.
    pub address: u64,
    /// How many there are.
    pub len: u64,
    /// The device whose memory it is, or nothing for ordinary host memory.
    pub device: Option<&'a Device>,
}

macro_rules! host_memory {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        // SAFETY: the elements are borrowed with `self`.
        unsafe impl<$($generics)*> Memory for $type {
            type Element = T;

            fn extent(&self) -> Extent<'_> {
                on_host(self.as_ptr() as u64, self.len())
            }
        }

        // SAFETY: the elements are borrowed exclusively with `self`.
        unsafe impl<$($generics)*> MemoryMut for $type {
            fn extent_mut(&mut self) -> Extent<'_> {
                on_host(self.as_mut_ptr() as u64, self.len())
            }
        }
    )*};
}
host_memory!([T: Element] [T], [T: Element] Vec<T>, [T: Element, const N: usize] [T; N]);

// SAFETY: a buffer owns its memory, and writes it only through `&mut`.
unsafe impl<T: Element> Memory for Buffer<T> {
    type Element = T;

    fn extent(&self) -> Extent<'_> {
        Extent {
            address: self.address(),
            len: self.len() as u64,
            device: Some(self.device()),
        }
    }
}

// SAFETY: a buffer owns its memory.
unsafe impl<T: Element> MemoryMut for Buffer<T> {
    fn extent_mut(&mut self) -> Extent<'_> {
        self.extent()
    }
}

fn on_host(address: u64, len: usize) -> Extent<'static> {
    Extent {
        address,
        len: len as u64,
        device: None,
    }
}
