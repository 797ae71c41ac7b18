//! Routes that are slow to find, or do not exist.

use anyccl_plugin_api::Net;

use crate::fabric::Fabric;
use crate::failover::{await_use, cut, senders_in_use, with_spares};
use crate::link::{CREDENTIALS, GREETING, Link, open, until};
use crate::nic::{Nic, gid};

fn nic(number: u8, subnet: u8) -> Nic {
    let address = format!("198.18.{subnet}.{}", number + 1);
    Nic::roce(number).with(|nic| nic.gids = vec![gid(3, &address, true)])
}

#[test]
fn a_route_that_times_out_is_tried_again() {
    for nic in [0, 3] {
        let mut link = with_spares(|fabric| fabric.lock().nics[nic].slow_routes = 5);
        assert_eq!(senders_in_use(&mut link), [true, false, false]);
    }
}

#[test]
fn a_route_that_always_times_out_is_given_up() {
    let link = with_spares(|fabric| fabric.lock().nics[1].slow_routes = 1000);
    assert_eq!(link.fabric.lock().nics[1].slow_routes, 997);

    let silent = Nic::roce(0).with(|nic| nic.slow_routes = u32::MAX);
    let options = [("patience", "2")];
    let mut link = Link::<true>::new(vec![silent], vec![Nic::roce(1)], &options);
    let error = link.sender.wait().unwrap_err();
    assert!(error.message.contains("no route"), "{error}");
}

#[test]
fn a_route_that_blocks_holds_up_neither_its_caller_nor_other_connections() {
    let fabric = Fabric::default();
    let blocked = |number| Nic::roce(number).with(|nic| nic.blocks_routes = true);
    let [from, to] = [0, 1].map(|n| open::<true>(&fabric, vec![blocked(n)], &[]).unwrap());
    let (mut listener, address) = to.listen(0, &CREDENTIALS).unwrap();
    let mut first = from.connect(0, &CREDENTIALS, &address, &GREETING).unwrap();
    let has_both_queues = || fabric.lock().queues.len() == 2;
    until(|| Ok((!from.established(&mut first)? && has_both_queues()).then_some(()))).unwrap();
    fabric.lock().nics[0].blocks_routes = false;
    until(|| Ok(from.established(&mut first)?.then_some(()))).unwrap();

    // The receiver's route still blocks, and it answers another caller.
    let mut second = from.connect(0, &CREDENTIALS, &address, &GREETING).unwrap();
    until(|| Ok(from.established(&mut second)?.then_some(()))).unwrap();
    assert!(to.accept(&mut listener).unwrap().is_none());
    fabric.lock().nics[1].blocks_routes = false;
    for _ in 0..2 {
        until(|| to.accept(&mut listener)).unwrap();
    }
}

#[test]
fn any_two_bundles_meet_where_ports_are_not_routed_to_each_other() {
    let nic = |host: u8, port: u8| {
        Nic::roce(8 * host + port).with(|nic| {
            nic.gids = vec![gid(3, &format!("198.18.{port}.{}", host + 1), true)];
            nic.pci_folder = Some(format!("/pci0000:0{port}/0000:0{port}:00.0").into());
            nic.is_isolated = true;
        })
    };
    // Bundle 0 is the whole host, and each other one a NIC's port.
    // Without spares of their own, two such bundles have no subnet in common.
    let pairs = [[8, 1], [1, 8], [2, 1], [5, 0], [0, 5]].into_iter();
    for (ports, spares) in pairs.flat_map(|ports| [(ports, "0"), (ports, "2")]) {
        let options = [("spares", spares)];
        let fabric = Fabric::default();
        let nics = |host| (0..8).map(|port| nic(host, port)).collect();
        let nets = [0, 1].map(|host| open::<true>(&fabric, nics(host), &options).unwrap());
        let mut link = Link::at(fabric, nets, ports);
        link.transfer(&[8, 1 << 20]).unwrap();
    }
}

#[test]
fn a_path_between_subnets_is_used_only_once_a_probe_has_passed() {
    let (from, mut to) = (vec![nic(0, 0), nic(1, 1)], vec![nic(2, 0), nic(3, 2)]);
    to[1].blocks_routes = true;
    let mut link = Link::<true>::new(from, to, &[]);
    assert_eq!(senders_in_use(&mut link), [true, false, false]);
    link.fabric.lock().nics[3].blocks_routes = false;
    await_use(&mut link, 1);
}

#[test]
fn a_path_between_subnets_takes_over_from_one_that_never_worked() {
    let (from, to) = (vec![nic(0, 0), nic(1, 1)], vec![nic(2, 0), nic(3, 2)]);
    let mut link = Link::<true>::new(from, to, &[]);
    cut(&link, 0, 0, false);
    link.transfer(&[8, 1 << 20]).unwrap();
}
