//! Device memory that other devices, processes and drivers reach.

use std::fs::File;
use std::io::{Seek, SeekFrom};

use anyccl_plugin_api::abi::{
    IpcHandle, MemoryKind, MemoryProperties, RegistrationTable, STATUS_UNAVAILABLE,
    STATUS_UNSUPPORTED,
};
use anyccl_plugin_api::{Device, DmaBuf, Ipc};

use super::life::next_device;
use super::{PluginFile, Rig, open};
use crate::compare::{assert_elements, assert_is};
use crate::outcome::skip;
use crate::pages::pattern;
use crate::peer::Peer;
use crate::plugin::{require_table, subject};
use crate::rule::rules;

rules! { Ipc;
    1 Device(a_stranger_is_out_of_reach) "A device does not reach one that the host lacks.";
    2 Device(within_a_process) "Shared memory can be attached in the same process, and outlives its sharer's context.";
    3 Device(between_processes) "Shared memory can be attached twice in another process, and carries writes both ways.";
    4 Device(allocations_are_told_apart) "With `registration`, a range is identified only within one allocation of device memory, and a later one differs.";
    5 Device(an_allocation_is_exported) "With `registration`, another process finds an exported address at its offset.";
}

rules! { DmaBuf;
    1 Rig(a_dma_buf_holds_its_range) "An exported range lies within its dma-buf, at the same place in a page, and the descriptor is the caller's.";
}

const BYTES: usize = 4000;

fn a_stranger_is_out_of_reach(device: &PluginFile) {
    let reaches = device.reaches(&"GPU-of-another-host".into()).unwrap();
    assert!(!reaches, "it reaches a device of another host");
}

/// A device that reaches `owner`: itself in another context, or else the next one.
fn neighbour_of(owner: &PluginFile) -> PluginFile {
    let id = owner.properties().unwrap().id;
    let reaching = |device: PluginFile| device.reaches(&id).unwrap().then_some(device);
    let found = reaching(open()).or_else(|| reaching(next_device()?));
    found.unwrap_or_else(|| skip("neither this device nor the next one reaches it"))
}

fn write(device: &PluginFile, address: u64, seed: usize) {
    Rig::new(device).upload(address, &pattern(BYTES, seed));
}

#[track_caller]
fn assert_holds(device: &PluginFile, address: u64, seed: usize) {
    let found = Rig::new(device).download(address, BYTES);
    let what = "shared memory lacks what the other side wrote";
    assert_elements(what, &found, &pattern(BYTES, seed));
}

fn release(device: &PluginFile, address: u64) {
    // SAFETY: the rules wait for all of their work.
    unsafe { device.release(address) }.unwrap();
}

fn within_a_process(device: &PluginFile) {
    let peer = neighbour_of(device);
    let sharer = open();
    let (shared, handle) = sharer.share(BYTES as u64).unwrap();
    write(&sharer, shared, 1);
    let attached = peer.attach(&handle).unwrap();
    write(&sharer, shared, 2);
    release(&sharer, shared);
    drop(sharer);
    assert_holds(&peer, attached, 2);
    release(&peer, attached);
}

fn between_processes(device: &PluginFile) {
    let neighbour = neighbour_of(device);
    let mut peer = Peer::start(|first| {
        let bytes = first.receive_array();
        let [one, two] = [(); 2].map(|()| neighbour.attach(&IpcHandle { bytes }).unwrap());
        assert_holds(&neighbour, one, 1);
        write(&neighbour, one, 2);
        release(&neighbour, one);
        first.send(&[]);
        first.receive();
        assert_holds(&neighbour, two, 2);
        release(&neighbour, two);
    });
    let [(before, _), (shared, handle)] = [(); 2].map(|()| device.share(BYTES as u64).unwrap());
    write(device, shared, 1);
    peer.send(&handle.bytes);
    peer.receive();
    assert_holds(device, shared, 2);
    release(device, before);
    // This would overwrite the pages if they had gone with their neighbour.
    let (next, _) = device.share(BYTES as u64).unwrap();
    write(device, next, 3);
    peer.send(&[]);
    peer.finish();
    release(device, shared);
    release(device, next);
}

fn allocations_are_told_apart(device: &PluginFile) {
    let table: &RegistrationTable = require_table();
    let identify = |address, bytes| -> anyccl_plugin_api::Result<MemoryProperties> {
        // SAFETY: the context is open, and `out` is writable.
        subject().get("identify", |out| unsafe {
            (table.identify)(device.context(), address, bytes, out)
        })
    };
    let [first, second] = [(); 2].map(|()| {
        let rig = Rig::new(device);
        let (start, on_host) = (
            rig.memory(4 << 20),
            rig.alloc(MemoryKind::Host, BYTES).device,
        );
        let whole = identify(start, 4 << 20).unwrap();
        let is_same = identify(start + 70_001, 1).unwrap() == whole;
        assert!(
            is_same,
            "an allocation and a part of it have other properties"
        );
        for (address, bytes) in [(start + 1, 4 << 20), (on_host, 1), (8, 1)] {
            assert!(
                identify(address, bytes).is_err(),
                "{bytes} bytes at {address:#x} were taken"
            );
        }
        whole.allocation
    });
    assert!(first != second, "two allocations have the number {first}");
}

fn an_allocation_is_exported(device: &PluginFile) {
    let table: &RegistrationTable = require_table();
    let neighbour = neighbour_of(device);
    let mut peer = Peer::start(|first| {
        let bytes = first.receive_array();
        let attached = neighbour.attach(&IpcHandle { bytes }).unwrap();
        assert_holds(
            &neighbour,
            attached + u64::from_le_bytes(first.receive_array()),
            1,
        );
        release(&neighbour, attached);
    });
    let rig = Rig::new(device);
    // A runtime may cut small allocations out of one block.
    let address = [(); 2].map(|()| rig.memory(3 * BYTES))[1] + 1001;
    write(device, address, 1);
    let mut handle = IpcHandle { bytes: [0; _] };
    // SAFETY: the context is open, and both pointers are writable.
    let export =
        |out| unsafe { (table.export_memory)(device.context(), address, &mut handle, out) };
    let offset: u64 = subject().get("export_memory", export).unwrap();
    peer.send(&handle.bytes);
    peer.send(&offset.to_le_bytes());
    peer.finish();
}

fn a_dma_buf_holds_its_range(device: &PluginFile, rig: &Rig) {
    let start = rig.memory(4 << 20);
    for (address, bytes) in [(start, 4 << 20), (start + 70_001, 100_000)] {
        let (descriptor, offset) = match device.export(address, bytes) {
            Err(error) if matches!(error.status, STATUS_UNSUPPORTED | STATUS_UNAVAILABLE) => {
                skip(error)
            }
            exported => exported.unwrap(),
        };
        // Its size is all that a dma-buf is sure to tell the host.
        let size = File::from(descriptor).seek(SeekFrom::End(0)).unwrap();
        assert!(
            offset + bytes <= size,
            "{bytes} bytes at {offset} of {size}"
        );
        assert_is("the offset within a page", offset % 4096, address % 4096);
    }
}
