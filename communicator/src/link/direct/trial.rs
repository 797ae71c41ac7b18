//! Tries GPUDirect on one GPU and NIC, over a connection of the port to itself.
//!
//! Random bytes go from the host through the NIC into the GPU, are copied by the GPU, and come back
//! through the NIC. A bus that misroutes such traffic loses it or changes it, often with no error.

use std::time::Duration;

use anyccl_host::{Connection, Error, ErrorKind, Region, Result};
use anyccl_plugin_api::abi::Completion;
use anyccl_process::{Backoff, Instant};
use anyccl_scheduler::Direction;

use super::Placer;
use crate::Device;
use crate::link::Port;

/// Enough to be spread over all of a port's NICs.
const BYTES: u64 = 64 << 10;
const PATIENCE: Duration = Duration::from_secs(5);

/// The sending end, and the receiving one.
type Ends = [Connection; 2];

pub(super) fn run(device: &Device, port: &Port) -> Result<()> {
    let period = anyccl_socket::random::<251>()?.into_iter();
    let sent = Vec::from_iter(period.cycle().take(BYTES as usize));
    let mut returned = vec![0; sent.len()];
    let (out, back) = (sent.as_ptr() as u64, returned.as_mut_ptr() as u64);
    // Declared first, so that they are dropped after the connections.
    let (source, target, outgoing, incoming);
    let mut ends = connect(port)?;
    let mut placer = Placer::default();
    source = placer.ring(device, &mut ends[0], Direction::Produce, BYTES)?;
    target = placer.ring(device, &mut ends[1], Direction::Consume, BYTES)?;
    let (from, to) = (
        source.block.allocation.device,
        target.block.allocation.device,
    );
    // SAFETY: each range has `BYTES`, lies in the region that it comes with, and outlives both that
    // and the connections.
    unsafe {
        outgoing = ends[0].register(out, BYTES)?;
        incoming = ends[1].register(back, BYTES)?;
        carry(&mut ends, (out, &outgoing), (to, &target.region))?;
        until("a flush", || ends[1].flush(to, BYTES, &target.region))?;
        (target.fence)();
        device.transfer(from, to, BYTES)?;
        (source.fence)();
        carry(&mut ends, (from, &source.region), (back, &incoming))?;
    }
    match returned == sent {
        true => Ok(()),
        false => Err(Error::new(
            ErrorKind::System,
            "the bytes came back changed; check the PCIe switches' ACS, and the IOMMU",
        )),
    }
}

fn connect(port: &Port) -> Result<Ends> {
    let (mut listener, address) = port.net.listen(port.index, &port.credentials)?;
    let (mut sender, mut receiver) = (port.probe(&address)?, None);
    until("a connection to itself", || {
        receiver = receiver.take().or(listener.accept()?);
        Ok(sender.is_established()? && receiver.is_some())
    })?;
    Ok([sender, receiver.expect("the wait has ended").0])
}

/// # Safety
///
/// Each address must have `BYTES` in its region, which outlive the connections.
unsafe fn carry(ends: &mut Ends, from: (u64, &Region), to: (u64, &Region)) -> Result<()> {
    // SAFETY: the memory outlives the connections.
    unsafe {
        until("a receive", || ends[1].receive(to.0, BYTES, to.1))?;
        until("a send", || ends[0].send(from.0, BYTES, Some(from.1), 0))?;
    }
    let mut completed = 0;
    until("a message", || {
        for end in &mut *ends {
            completed += end.test(&mut [Completion::default()])?.len();
        }
        Ok(completed == ends.len())
    })
}

fn until(what: &str, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    let (start, mut backoff) = (Instant::now(), Backoff::default());
    while !is_done()? {
        if start.elapsed() > PATIENCE {
            return Err(Error::new(
                ErrorKind::Timeout,
                format_args!("{what} has timed out"),
            ));
        }
        backoff.pause();
    }
    Ok(())
}
