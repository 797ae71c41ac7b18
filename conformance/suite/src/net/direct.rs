//! Messages that leave from, and arrive in, a device's memory.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;

use anyccl_plugin_api::abi::{DeviceRange, FENCE_BYTES, FenceTable, PORT_IS_DIRECT};
use anyccl_plugin_api::{Device, DmaBuf, Host, Result};

use super::Network;
use super::flow::{Flow, POISON, Script};
use super::table::{Connection, Handle};
use crate::compare::{assert_bits, assert_elements, assert_is};
use crate::device::{self, PluginFile, Rig};
use crate::options::options;
use crate::outcome::skip;
use crate::pages::{Pages, pattern};
use crate::plugin::require_table;
use crate::rule::rules;
use crate::wait::eventually;

rules! { Direct;
    1 Net(a_refusal_leaves_the_connection_usable) "A `register_device` that fails leaves the connection usable.";
    2 Net(|net| messages_use_device_memory(net, false)) "Messages pass from and to device memory, whichever kind the other end has, and the device sees them after `flush`.";
    3 Net(|net| messages_use_device_memory(net, true)) "With `fence`, that still holds once memory is lent, and no byte beside that changes.";
}

const BYTES: usize = 1 << 20;
/// The part of the receiver's memory that is lent. No message goes there.
const LENT: Range<usize> = 3 << 18..(3 << 18) + FENCE_BYTES as usize;

fn a_refusal_leaves_the_connection_usable(net: &Network) {
    let memory = Pages::new(BYTES);
    let no_dma_buf = File::open("/dev/null").unwrap();
    let (_listener, mut from, mut to) = net.pair();
    let range = range(memory.address(), 0, no_dma_buf.as_raw_fd());
    for connection in [&mut from, &mut to] {
        // SAFETY: the memory outlives the connection.
        drop(unsafe { connection.register_device(&range) });
    }
    Flow::new(from, to, &Script::of(&[8, 70_000], 6)).finish();
}

fn messages_use_device_memory(net: &Network, lends: bool) {
    if lends {
        require_table::<FenceTable>();
    }
    if net.port(options().port).flags & PORT_IS_DIRECT == 0 {
        skip("the port does not claim PORT_IS_DIRECT");
    }
    let device = options().memory_of.as_ref().map(|file| {
        PluginFile::load(file);
        let opened = PluginFile::open(&Host::default(), options().device);
        opened.unwrap_or_else(|error| skip(format!("--memory-of has no device: {error}")))
    });
    let exports = device.is_some() && !device::tables().dma_buf.is_null();
    let rig = device.as_ref().map(Rig::new);

    for on_device in [[true, true], [true, false], [false, true]] {
        let [mut source, mut target] = on_device.map(|is_direct| match &rig {
            Some(rig) if is_direct => Memory::Device(rig, rig.memory(BYTES)),
            _ => Memory::Host(Pages::new(BYTES)),
        });
        let (_listener, mut from, mut to) = net.pair();
        let exporter = device.as_ref().filter(|_| exports);
        let sent = source.register(&mut from, on_device[0], exporter);
        let received = target.register(&mut to, on_device[1], exporter);
        let lends = lends && on_device[1];
        if lends {
            // SAFETY: the memory outlives the connection.
            target.offer(LENT, exporter, |range| unsafe { to.lend(range) });
        }
        let data = pattern(BYTES, 0);
        let mut expected = vec![POISON; BYTES];
        source.write(&data);
        target.write(&expected);

        for (tag, offset, bytes) in [(1, 0, 1), (2, 67, 4097), (3, 8192, 700_001)] {
            let [out, into] = [&source, &target].map(|memory| memory.address() + offset as u64);
            // SAFETY: the memory outlives the connections, and is left alone meanwhile.
            unsafe {
                assert!(
                    to.receive(into, bytes, received).unwrap(),
                    "`irecv` took nothing"
                );
                assert!(
                    from.send(out, bytes, sent, tag).unwrap(),
                    "`isend` took nothing"
                );
            }
            let mut completions = Vec::new();
            eventually("the send and the receive complete", || {
                completions.extend([from.test(1).unwrap(), to.test(1).unwrap()].concat());
                completions.len() >= 2
            });
            let length = bytes as u64;
            assert_is("the number of completions", completions.len(), 2);
            for completion in completions {
                assert_bits("a completion's tag", completion.tag, tag);
                assert_is("a completion's length", completion.bytes, length);
            }
            eventually("`flush` is done", || {
                let is_quiet = from.test(1).unwrap().is_empty() && to.test(1).unwrap().is_empty();
                assert!(is_quiet, "a message completed that was never posted");
                // SAFETY: that is the last message in the region.
                !on_device[1] || unsafe { to.flush(into, bytes, received) }.unwrap()
            });
            expected[offset..][..bytes].copy_from_slice(&data[offset..][..bytes]);
            let mut found = target.read();
            if lends {
                found[LENT].fill(POISON);
            }
            let [from, to] = on_device.map(|is_on| if is_on { "device" } else { "host" });
            let what = format_args!("{bytes} bytes arrived wrong, from {from} to {to} memory");
            assert_elements(what, &found, &expected);
        }
    }
}

/// Without a device plugin, host memory stands in for a device's, as it does on `cpu`.
enum Memory<'a, 'b> {
    Host(Pages),
    Device(&'a Rig<'b>, u64),
}

impl Memory<'_, '_> {
    fn address(&self) -> u64 {
        match self {
            Self::Host(pages) => pages.address(),
            Self::Device(_, address) => *address,
        }
    }

    fn write(&mut self, data: &[u8]) {
        match self {
            Self::Host(pages) => pages.part(0, BYTES).copy_from_slice(data),
            Self::Device(rig, address) => rig.upload(*address, data),
        }
    }

    fn read(&mut self) -> Vec<u8> {
        match self {
            Self::Host(pages) => pages.part(0, BYTES).to_vec(),
            Self::Device(rig, address) => rig.download(*address, BYTES),
        }
    }

    fn register(
        &self,
        connection: &mut Connection,
        is_direct: bool,
        exporter: Option<&PluginFile>,
    ) -> Handle {
        let address = self.address();
        if !is_direct {
            // SAFETY: the memory outlives the connection.
            return unsafe { connection.register(address, BYTES) }.unwrap();
        }
        // SAFETY: the range is memory that outlives the connection.
        self.offer(0..BYTES, exporter, |range| unsafe {
            connection.register_device(range)
        })
    }

    /// Tries the ways that the core does, in its order.
    fn offer<T>(
        &self,
        part: Range<usize>,
        exporter: Option<&PluginFile>,
        mut take: impl FnMut(&DeviceRange) -> Result<T>,
    ) -> T {
        let (address, bytes) = (self.address() + part.start as u64, part.len() as u64);
        let exported = exporter.and_then(|device| device.export(address, bytes).ok());
        let mut take = |offset, dma_buf| {
            take(&DeviceRange {
                bytes,
                ..range(address, offset, dma_buf)
            })
        };
        let by_dma_buf = exported.and_then(|(file, offset)| take(offset, file.as_raw_fd()).ok());
        let registered = by_dma_buf.map_or_else(|| take(0, -1), Ok);
        let refusal = "it refuses this memory; --memory-of names a device";
        registered.unwrap_or_else(|error| skip(format!("{refusal}: {error}")))
    }
}

fn range(address: u64, offset: u64, dma_buf: i32) -> DeviceRange {
    DeviceRange {
        address,
        bytes: BYTES as u64,
        offset,
        dma_buf,
    }
}
