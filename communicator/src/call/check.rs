//! Checks a call's ranks and buffers.

use std::ops::Range;

use anyccl_host::{DeviceSlice, Error, Result};
use anyccl_planner::{DataType, Rank};

use super::collective::Collective;
use super::part::overlap;

/// One rank's call, which has passed its checks.
pub struct Request<'a> {
    pub(super) collective: &'a Collective,
    pub(super) data_type: DataType,
    /// The elements in a block.
    pub(super) count: u64,
    pub(super) rank: Rank,
    pub(super) size: u32,
    /// As much of the input as the call uses.
    pub input: DeviceSlice,
    /// As much of the output as the call uses.
    pub output: DeviceSlice,
    /// A list of algorithms to choose from, and whether one of them is required.
    pub algorithms: Option<&'a (String, bool)>,
}

/// No buffer has this many bytes, or elements.
const TOO_LARGE: u64 = 1 << 60;

impl<'a> Request<'a> {
    /// Checks a call that `rank` makes among `size` ranks, on blocks of `count` elements at the
    /// device addresses `[input, output]`.
    ///
    /// # Safety
    ///
    /// If the call is submitted, what it uses of both buffers must be reachable from the rank's
    /// device, and be left alone, until it has run.
    #[inline]
    pub unsafe fn new(
        collective: &'a Collective,
        data_type: DataType,
        [input, output]: [u64; 2],
        count: u64,
        rank: Rank,
        size: u32,
    ) -> Result<Self> {
        if let Some(named) = collective.named_rank().filter(|named| named.0 >= size) {
            return Err(Error::argument(format_args!(
                "there is no {named} among {size} ranks"
            )));
        }
        let (inputs, outputs) = collective.blocks(rank, size);
        let (input_len, output_len) = match collective {
            Collective::AllToAllV { sends, receives } => {
                check_apart(receives)?;
                (reach(sends, size)?, reach(receives, size)?)
            }
            _ => (count.saturating_mul(inputs), count.saturating_mul(outputs)),
        };
        let slice = |name, address: u64, len: u64| {
            let bytes = len.saturating_mul(data_type.bytes());
            let problem = match address.checked_add(bytes).filter(|_| bytes < TOO_LARGE) {
                None => "too large to exist",
                Some(1..) if address == 0 => "null",
                // SAFETY: this is the part of a buffer that the call uses, which the contract of
                // this function keeps valid until the call has run.
                Some(_) => return Ok(unsafe { DeviceSlice::new(address, bytes) }),
            };
            Err(Error::argument(format_args!("the {name} is {problem}")))
        };
        Ok(Self {
            collective,
            data_type,
            count,
            rank,
            size,
            input: slice("input", input, input_len)?,
            output: slice("output", output, output_len)?,
            algorithms: None,
        })
    }

    #[inline]
    pub(super) fn is_apart(&self) -> bool {
        !overlap(&self.input.range(), &self.output.range())
    }

    /// Whether the buffers are the same, or the smaller is this rank's block of the larger.
    #[inline]
    pub(super) fn is_in_place(&self) -> bool {
        let (small, large) = match self.input.bytes() < self.output.bytes() {
            true => (self.input, self.output),
            false => (self.output, self.input),
        };
        let own = u64::from(self.rank.0).wrapping_mul(small.bytes());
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
