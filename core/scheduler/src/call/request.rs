//! Checks a call's ranks and buffers.

use std::ops::Range;

use anyccl_planner::Rank;

use super::{Buffers, Call, Collective, Extent};
use crate::{Communicator, Error, Result};

/// A call's buffers on this rank. The lengths are in elements.
pub(super) struct Resolved {
    pub input: u64,
    input_len: u64,
    pub output: u64,
    output_len: u64,
    pub count: u64,
}

impl Call<'_> {
    pub(super) fn resolve(&self, comm: &Communicator) -> Result<Resolved> {
        let size = comm.size();
        if let Some(named) = self.collective.named_rank().filter(|named| named.0 >= size) {
            return Err(Error::argument(format_args!(
                "there is no {named} among {size} ranks"
            )));
        }
        let (rank, width) = (comm.rank(), self.data_type.bytes());
        let (input_blocks, output_blocks) = self.collective.blocks(rank, comm.size().into());
        let (input, output, count) = match self.buffers {
            Buffers::Raw {
                input,
                output,
                count,
            } => (input, output, count),
            Buffers::Apart { input, output } => {
                let address = |extent: Option<Extent>| extent.map_or(0, |extent| extent.address);
                let sides = [(input, input_blocks), (output, output_blocks)];
                let count = sides
                    .iter()
                    .find_map(|&(side, blocks)| side?.len.checked_div(blocks));
                (address(input), address(output), count.unwrap_or(0))
            }
            Buffers::InPlace(data) => {
                let blocks = input_blocks.max(output_blocks).max(1);
                let count = data.len / blocks;
                let own = data.address + u64::from(rank.0) * count * width;
                let place = |side| {
                    if side == 1 && blocks > 1 {
                        own
                    } else {
                        data.address
                    }
                };
                (place(input_blocks), place(output_blocks), count)
            }
        };
        let (input_len, output_len) = match &self.collective {
            Collective::AllToAllV { receives, .. } if overlap(receives) => {
                return Err(Error::argument(format_args!(
                    "the ranges {receives:?} to receive overlap"
                )));
            }
            Collective::AllToAllV { sends, receives } => (
                Some(reach(sends, comm.size())?),
                Some(reach(receives, comm.size())?),
            ),
            _ => (
                count.checked_mul(input_blocks),
                count.checked_mul(output_blocks),
            ),
        };
        let checked = |name, address: u64, len: Option<u64>| {
            let bytes = len.and_then(|len| len.checked_mul(width));
            let fits = bytes.is_some_and(|b| b < 1 << 60 && address.checked_add(b).is_some());
            match len.filter(|_| fits) {
                None => Err(Error::argument(format_args!(
                    "the {name} is too large to exist"
                ))),
                Some(1..) if address == 0 => {
                    Err(Error::argument(format_args!("the {name} is null")))
                }
                Some(len) => Ok(len),
            }
        };
        let resolved = Resolved {
            input_len: checked("input", input, input_len)?,
            output_len: checked("output", output, output_len)?,
            input,
            output,
            count,
        };

        let exact = !matches!(self.collective, Collective::AllToAllV { .. });
        let check = |name, extent, needed| check_extent(comm, name, extent, needed, exact);
        match self.buffers {
            Buffers::Raw { .. } => {}
            Buffers::InPlace(data) => {
                check(
                    "buffer",
                    Some(data),
                    resolved.input_len.max(resolved.output_len),
                )?;
            }
            Buffers::Apart { input, output } => {
                check(
                    "input",
                    input.filter(|_| input_blocks > 0),
                    resolved.input_len,
                )?;
                check(
                    "output",
                    output.filter(|_| output_blocks > 0),
                    resolved.output_len,
                )?;
            }
        }
        Ok(resolved)
    }
}

impl Resolved {
    pub fn is_apart(&self, width: u64) -> bool {
        let input = self.input..self.input + self.input_len * width;
        !super::overlap(
            &input,
            &(self.output..self.output + self.output_len * width),
        )
    }

    /// Plans are right for buffers that are apart or exactly in place, and for no others.
    pub fn suits_a_plan(&self, rank: Rank, width: u64) -> bool {
        let (input, output) = (self.input, self.output);
        let own = u64::from(rank.0) * self.count * width;
        let in_place = match self.input_len.cmp(&self.output_len) {
            std::cmp::Ordering::Equal => input == output,
            std::cmp::Ordering::Less => input == output.wrapping_add(own),
            std::cmp::Ordering::Greater => output == input.wrapping_add(own),
        };
        in_place || self.is_apart(width)
    }
}

impl Collective {
    fn named_rank(&self) -> Option<Rank> {
        use Collective::*;
        match *self {
            Reduce(_, rank)
            | Broadcast(rank)
            | Send(rank)
            | Receive(rank)
            | Gather(rank)
            | Scatter(rank) => Some(rank),
            _ => None,
        }
    }

    /// How many blocks the input and the output have on `rank`, of `n` ranks.
    fn blocks(&self, rank: Rank, n: u64) -> (u64, u64) {
        let on = |root, blocks| if root == rank { blocks } else { 0 };
        match *self {
            Self::AllReduce(_) => (1, 1),
            Self::Reduce(_, root) => (1, on(root, 1)),
            Self::ReduceScatter(_) => (n, 1),
            Self::AllGather => (1, n),
            Self::Broadcast(root) => (on(root, 1), 1),
            Self::Send(_) => (1, 0),
            Self::Receive(_) => (0, 1),
            Self::AllToAll | Self::AllToAllV { .. } => (n, n),
            Self::Gather(root) => (1, on(root, n)),
            Self::Scatter(root) => (on(root, n), 1),
            Self::Barrier => (0, 0),
        }
    }
}

/// How many elements a buffer needs to hold one range for each rank.
fn reach(ranges: &[Range<u64>], size: u32) -> Result<u64> {
    let sound = |range: &Range<u64>| range.start <= range.end && range.end < 1 << 60;
    if ranges.len() != size as usize || !ranges.iter().all(sound) {
        return Err(Error::argument(format_args!(
            "an all-to-all among {size} ranks needs a forward range for each, not {ranges:?}"
        )));
    }
    let ends = ranges
        .iter()
        .filter(|range| !range.is_empty())
        .map(|range| range.end);
    Ok(ends.max().unwrap_or(0))
}

fn overlap(ranges: &[Range<u64>]) -> bool {
    let mut used: Vec<_> = ranges.iter().filter(|range| !range.is_empty()).collect();
    used.sort_by_key(|range| range.start);
    used.windows(2).any(|pair| pair[0].end > pair[1].start)
}

fn check_extent(
    comm: &Communicator,
    name: &str,
    extent: Option<Extent>,
    needed: u64,
    exact: bool,
) -> Result<()> {
    let (len, device) = (extent.map_or(0, |extent| extent.len), comm.device());
    if len < needed || exact && len > needed {
        return Err(Error::argument(format_args!(
            "the {name} has {len} elements, but this call among {} ranks needs {needed}",
            comm.size()
        )));
    }
    let home = extent.and_then(|extent| extent.device);
    if needed > 0 && home != Some(device) && !(device.is_host() && home.is_none_or(|d| d.is_host()))
    {
        let message = format!("the {name} is not in the memory of {device}; use Device::alloc");
        return Err(Error::argument(message));
    }
    Ok(())
}
