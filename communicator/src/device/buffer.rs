use std::marker::PhantomData;

use anyccl_scheduler::Block;

use super::Device;
use crate::{Element, Error, Result};

/// Elements in a device's memory.
pub struct Buffer<T> {
    /// Always there, until the buffer is dropped.
    block: Option<Block>,
    len: usize,
    device: Device,
    element: PhantomData<T>,
}

impl Device {
    /// Allocates `len` zeroed elements.
    pub fn alloc<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        let bytes = (len as u64).checked_mul(T::DATA_TYPE.bytes());
        let bytes =
            bytes.ok_or_else(|| Error::argument(format_args!("{len} is too many elements")))?;
        let mut buffer = Buffer {
            block: Some(self.arena().alloc_buffer(bytes)?),
            len,
            device: self.clone(),
            element: PhantomData,
        };
        // A few zeros from the host, which then double on the device.
        let zeros = vec![T::zeroed(); len.min(1 << 16)];
        buffer.write(0, &zeros)?;
        let start = buffer.address();
        let mut done = size_of_val(&zeros[..]) as u64;
        while done < bytes {
            let more = done.min(bytes - done);
            // SAFETY: both ranges lie in the buffer, one after the other.
            unsafe { self.transfer(start + done, start, more) }?;
            done += more;
        }
        Ok(buffer)
    }
}

impl<T: Element> Buffer<T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device that holds it.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The device address of the first element.
    pub fn address(&self) -> u64 {
        self.block
            .as_ref()
            .map_or(0, |block| block.allocation.device)
    }

    /// Copies `data` in, from element `at` on, and waits for the copy.
    pub fn write(&mut self, at: usize, data: &[T]) -> Result<()> {
        let to = self.locate(at, data.len())?;
        let from = data.as_ptr() as u64;
        // SAFETY: `locate` has checked the range, and the slice is other memory.
        unsafe { self.device.transfer(to, from, size_of_val(data) as u64) }
    }

    /// Fills `out`, from element `at` on, and waits for the copy.
    pub fn read(&self, at: usize, out: &mut [T]) -> Result<()> {
        let from = self.locate(at, out.len())?;
        let to = out.as_mut_ptr() as u64;
        // SAFETY: `locate` has checked the range, and any bits are a valid element.
        unsafe { self.device.transfer(to, from, size_of_val(out) as u64) }
    }

    /// Another owner of its memory.
    pub(crate) fn block(&self) -> Block {
        let block = self.block.as_ref().expect("it is not dropped");
        block.part(0, block.allocation.bytes)
    }

    fn locate(&self, at: usize, count: usize) -> Result<u64> {
        if at.checked_add(count).is_none_or(|end| end > self.len) {
            return Err(Error::argument(format_args!(
                "{count} elements from {at} on do not fit in a buffer of {}",
                self.len
            )));
        }
        Ok(self.address() + at as u64 * T::DATA_TYPE.bytes())
    }
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        self.block = None;
        self.device.arena().collect();
    }
}
