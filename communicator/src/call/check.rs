//! Checks a call's ranks and buffers.

use std::ops::Range;

use anyccl_host::{DeviceSlice, Error, Result};
use anyccl_planner::Rank;
use anyccl_scheduler::overlap;

use super::{Buffers, Call, Collective, Extent};
use crate::device::Device;

/// As much of a call's buffers as it uses on one rank.
pub(super) struct Checked {
    pub input: DeviceSlice,
    pub output: DeviceSlice,
    /// The elements in a block.
    pub count: u64,
}

/// No buffer has this many bytes, or elements.
const TOO_LARGE: u64 = 1 << 60;

impl Call<'_> {
    /// Checks the call for `rank` among `size` ranks. It must have run before its borrows end.
    pub(super) fn check(&self, device: &Device, rank: Rank, size: u32) -> Result<Checked> {
        if let Some(named) = self.collective.named_rank().filter(|named| named.0 >= size) {
            return Err(Error::argument(format_args!(
                "there is no {named} among {size} ranks"
            )));
        }
        let width = self.data_type.bytes();
        let (inputs, outputs) = self.collective.blocks(rank, size);
        let ([input, output], count) = match self.buffers {
            Buffers::Raw { addresses, count } => (addresses, count),
            Buffers::Apart { input, output } => {
                let mut sides = [(input, inputs), (output, outputs)].into_iter();
                let count = sides.find_map(|(side, blocks)| side?.len.checked_div(blocks));
                let address = |side: Option<Extent>| side.map_or(0, |extent| extent.address);
                ([input, output].map(address), count.unwrap_or(0))
            }
            Buffers::InPlace(data) => {
                let blocks = inputs.max(outputs).max(1);
                let count = data.len / blocks;
                let address = |side| match side == 1 && blocks > 1 {
                    true => data.address + u64::from(rank.0) * count * width,
                    false => data.address,
                };
                ([inputs, outputs].map(address), count)
            }
        };
        let (read, written) = match &self.collective {
            Collective::AllToAllV { sends, receives } => {
                check_apart(receives)?;
                (reach(sends, size)?, reach(receives, size)?)
            }
            _ => (count.saturating_mul(inputs), count.saturating_mul(outputs)),
        };
        let slice = |name, address: u64, len: u64| {
            let bytes = len.saturating_mul(width);
            let problem = match address.checked_add(bytes).filter(|_| bytes < TOO_LARGE) {
                None => "too large to exist",
                Some(1..) if address == 0 => "null",
                // SAFETY: `Call::raw` asks this of its addresses. Other buffers are borrowed, and
                // their slices are returned only if they are large enough and on the device.
                Some(_) => return Ok(unsafe { DeviceSlice::new(address, bytes) }),
            };
            Err(Error::argument(format_args!("the {name} is {problem}")))
        };
        let checked = Checked {
            input: slice("input", input, read)?,
            output: slice("output", output, written)?,
            count,
        };

        let is_exact = !matches!(self.collective, Collective::AllToAllV { .. });
        let check = |name, extent: Option<Extent>, needed: u64| {
            let len = extent.map_or(0, |extent| extent.len);
            if len < needed || is_exact && len > needed {
                return Err(Error::argument(format_args!(
                    "the {name} has {len} elements, but this call among {size} ranks needs {needed}"
                )));
            }
            let home = extent.and_then(|extent| extent.device);
            let is_on_host = device.is_host() && home.is_none_or(Device::is_host);
            if needed > 0 && home != Some(device) && !is_on_host {
                return Err(Error::argument(format_args!(
                    "the {name} is not in the memory of {device}; use Device::alloc"
                )));
            }
            Ok(())
        };
        match self.buffers {
            Buffers::Raw { .. } => {}
            Buffers::InPlace(data) => check("buffer", Some(data), read.max(written))?,
            Buffers::Apart { input, output } => {
                check("input", input.filter(|_| inputs > 0), read)?;
                check("output", output.filter(|_| outputs > 0), written)?;
            }
        }
        Ok(checked)
    }
}

impl Checked {
    pub fn is_apart(&self) -> bool {
        !overlap(&self.input.range(), &self.output.range())
    }

    /// Whether the buffers are the same, or the smaller is this rank's block of the larger.
    pub fn is_in_place(&self, rank: Rank) -> bool {
        let (small, large) = match self.input.bytes() < self.output.bytes() {
            true => (self.input, self.output),
            false => (self.output, self.input),
        };
        let own = u64::from(rank.0).wrapping_mul(small.bytes());
        let is_block = small.address() == large.address().wrapping_add(own);
        small == large || small.bytes() < large.bytes() && is_block
    }
}

/// How many elements a buffer needs to hold one range for each rank.
fn reach(ranges: &[Range<u64>], size: u32) -> Result<u64> {
    let is_sound = |range: &Range<u64>| range.start <= range.end && range.end < TOO_LARGE;
    if ranges.len() != size as usize || !ranges.iter().all(is_sound) {
        return Err(Error::argument(format_args!(
            "an all-to-all among {size} ranks needs a forward range for each, not {ranges:?}"
        )));
    }
    let used = ranges.iter().filter(|range| !range.is_empty());
    Ok(used.map(|range| range.end).max().unwrap_or(0))
}

fn check_apart(receives: &[Range<u64>]) -> Result<()> {
    let mut used = Vec::from_iter(receives.iter().filter(|range| !range.is_empty()));
    used.sort_by_key(|range| range.start);
    if used.windows(2).any(|pair| overlap(pair[0], pair[1])) {
        let message = format!("the ranges {receives:?} to receive overlap");
        return Err(Error::argument(message));
    }
    Ok(())
}
