//! GPUDirect. The fabric refuses to inline device memory, and a processor would fault on it.

use std::ptr::NonNull;

use anyccl_plugin_api::abi::{DeviceRange, STATUS_INVALID};
use anyccl_plugin_api::{Direct, Fence, Messages, Result};
use anyccl_verbs::Region;

use crate::fabric::{Cut, DEVICE};
use crate::failover::{cut, senders_in_use, with_spares, with_spares_within};
use crate::link::{End, Link, pattern, until};
use crate::nic::{Nic, gid};

/// Registers the end's memory once more, as if it were a device's.
fn register(end: &mut End<true>, dma_buf: i32) -> Result<Region> {
    let range = DeviceRange {
        address: end.memory.as_ptr() as u64 | DEVICE,
        bytes: end.memory.len() as u64,
        offset: 4096,
        dma_buf,
    };
    // SAFETY: the memory outlives the connection.
    unsafe { (end.net).register_device(end.connection.as_mut().unwrap(), &range) }
}

fn on_device(end: &mut End<true>, bytes: usize) -> NonNull<[u8]> {
    NonNull::from(&mut end.memory[..bytes]).map_addr(|address| address | DEVICE as usize)
}

/// Moves a message from device to device. `meanwhile` comes between its completion and the flush.
fn transfer(link: &mut Link, bytes: usize, meanwhile: impl FnOnce(&mut Link)) -> Result<()> {
    let Link {
        sender, receiver, ..
    } = link;
    let source = register(sender, -1)?;
    let target = register(receiver, 5)?;
    let message = pattern(bytes, bytes);
    sender.memory[..bytes].copy_from_slice(&message);
    let from = on_device(sender, bytes);
    let to = on_device(receiver, bytes);
    // SAFETY: the memory outlives the connections.
    unsafe {
        (sender.net).isend(sender.connection.as_mut().unwrap(), from, Some(&source), 0)?;
        (receiver.net).irecv(receiver.connection.as_mut().unwrap(), to, Some(&target))?;
    }
    receiver.test()?;
    sender.wait()?;
    receiver.wait()?;
    assert!(
        receiver.memory[..bytes] != message,
        "it shows before a flush"
    );
    meanwhile(link);
    let End {
        net,
        connection,
        memory,
        ..
    } = &mut link.receiver;
    // SAFETY: the message lies in `target`, whose memory the link keeps.
    let mut flush = || unsafe { net.flush(connection.as_mut().unwrap(), to, &target) };
    until(|| Ok(flush()?.then_some(())))?;
    assert!(memory[..bytes] == message);
    Ok(())
}

#[test]
fn a_flush_reads_through_every_nic_that_wrote() {
    let mut link = Link::of(&[100], &[100, 100, 100]);
    for bytes in [8, 1 << 20, 100, 70_000] {
        transfer(&mut link, bytes, |_| ()).unwrap();
    }
}

#[test]
fn a_flush_writes_in_strict_order_to_memory_that_it_was_lent() {
    let mut link = Link::of(&[100], &[100, 100]);
    (link.fabric.lock().nics.iter_mut()).for_each(|nic| nic.flushes_by_write = true);
    let end = &mut link.receiver;
    let range = DeviceRange {
        address: end.memory[2 << 20..].as_ptr() as u64 | DEVICE,
        bytes: 4096,
        offset: 0,
        dma_buf: -1,
    };
    // SAFETY: the memory outlives the connection.
    unsafe { end.net.lend(end.connection.as_mut().unwrap(), &range) }.unwrap();
    for bytes in [8, 1 << 20] {
        transfer(&mut link, bytes, |_| ()).unwrap();
    }
}

#[test]
fn a_spare_beyond_the_level_gets_no_device_memory() {
    for (level, expected) in [("", 2), ("PXB", 2), ("3", 6)] {
        let mut link = with_spares_within(level, |_| ());
        transfer(&mut link, 70_000, |link| {
            let regions = link.fabric.lock().regions.clone();
            let on_device = regions.values().filter(|each| each.1.address & DEVICE != 0);
            assert_eq!(on_device.count(), expected, "{level}");
        })
        .unwrap();
    }
}

#[test]
fn the_last_message_can_be_flushed_after_its_sender_has_left() {
    let leave = |link: &mut Link| {
        link.sender.connection = None;
        link.receiver.wait().unwrap_err();
    };
    transfer(&mut Link::of(&[100], &[100]), 8, leave).unwrap();
}

#[test]
fn a_flush_that_no_port_can_do_is_an_error() {
    let (after, loses_only_the_ack) = (0, false);
    let cut = |link: &mut Link| {
        link.fabric.lock().nics[1].cut = Some(Cut {
            after,
            loses_only_the_ack,
        })
    };
    let error = transfer(&mut Link::of(&[100], &[100]), 8, cut).unwrap_err();
    assert!(error.message.contains("no port can flush"), "{error}");
}

#[test]
fn a_dma_buf_reaches_the_nic_with_its_offset() {
    let mut link = Link::of(&[100], &[100]);
    let _regions = [5, 6].map(|dma_buf| register(&mut link.sender, dma_buf).unwrap());
    let regions = link.fabric.lock().regions.clone();
    let dma_bufs = regions.values().filter_map(|(_, memory, _)| memory.dma_buf);
    assert_eq!(Vec::from_iter(dma_bufs), [(5, 4096), (6, 4096)]);
}

#[test]
fn a_refusal_by_one_port_leaves_nothing_behind_and_the_connection_usable() {
    let old = Nic::roce(2).with(|nic| (nic.takes_dma_bufs, nic.takes_peer_memory) = (false, false));
    let mut link = Link::new(vec![Nic::roce(0)], vec![Nic::roce(1), old], &[]);
    let before = link.fabric.lock().regions.len();
    for (dma_buf, words) in [(5, "of a dma-buf"), (-1, "peer-memory driver")] {
        let error = register(&mut link.receiver, dma_buf).err().unwrap().message;
        assert!(
            error.starts_with("nic2:1") && error.contains(words),
            "{error}"
        );
    }
    assert_eq!(link.fabric.lock().regions.len(), before);
    link.transfer(&[8, 1 << 20]).unwrap();
}

#[test]
fn a_spare_that_refuses_device_memory_loses_only_its_own_paths() {
    let refuse = |link: &Link, nic: usize| {
        let nic = &mut link.fabric.lock().nics[nic];
        (nic.takes_dma_bufs, nic.takes_peer_memory) = (false, false);
    };
    for (nic, refuses_a_flush) in [(1, false), (4, false), (4, true)] {
        let mut link = with_spares(|_| ());
        match refuses_a_flush {
            true => link.fabric.lock().nics[nic].makes_queues = false,
            false => refuse(&link, nic),
        }
        transfer(&mut link, 70_000, |_| ()).unwrap();
        cut(&link, 0, 0, false);
        assert_eq!(senders_in_use(&mut link), [false, false, true]);
    }

    // But not for a later buffer, which is refused instead.
    let mut link = with_spares(|_| ());
    transfer(&mut link, 70_000, |_| ()).unwrap();
    refuse(&link, 1);
    assert!(register(&mut link.sender, 5).is_err());
    cut(&link, 0, 0, false);
    assert_eq!(senders_in_use(&mut link), [false, true, false]);

    // The last path is worth more than GPUDirect.
    let mut link = with_spares(|_| ());
    cut(&link, 0, 0, false);
    assert_eq!(senders_in_use(&mut link), [false, true, false]);
    [1, 2].into_iter().for_each(|nic| refuse(&link, nic));
    assert!(register(&mut link.sender, 5).is_err());
    link.transfer(&[8]).unwrap();
}

#[test]
fn ends_that_only_far_ports_join_both_keep_their_paths_and_refuse_device_memory() {
    let fabric = crate::fabric::Fabric::default();
    let nets = [0, 2].map(|first| {
        let nics = [first, first + 1].map(|number| {
            Nic::roce(number).with(|nic| {
                nic.pci_folder = Some(format!("/pci0000:0{number}/0000:0{number}:00.0").into());
                nic.gids = vec![gid(3, &format!("10.0.{}.{}", number % 2, number + 1), true)];
                nic.is_isolated = true;
            })
        });
        crate::link::open(&fabric, nics.into(), &[]).unwrap()
    });
    let mut link = Link::at(fabric, nets, [1, 2]);
    for end in [&mut link.sender, &mut link.receiver] {
        let error = register(end, 5).err().unwrap();
        assert_eq!(error.status, STATUS_INVALID, "{error}");
    }
    link.transfer(&[8, 1 << 20]).unwrap();
}
