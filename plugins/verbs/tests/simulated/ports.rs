//! What the plugin makes of its NICs and options.

use anyccl_plugin_api::Net;
use anyccl_plugin_api::abi::{PORT_IS_DIRECT, STATUS_INVALID, STATUS_UNAVAILABLE};
use anyccl_verbs::adapter::{Gid, Route};

use crate::fabric::Fabric;
use crate::link::{Link, connect, open};
use crate::nic::{Nic, gid};

/// The sender's route, once a message has taken it.
fn route<const IS_ETHERNET: bool>([from, to]: [Nic; 2], options: &[(&str, &str)]) -> Route {
    let mut link = Link::<IS_ETHERNET>::new(vec![from], vec![to], options);
    link.transfer(&[5000]).unwrap();
    let routes = link.fabric.lock().routes.clone();
    routes.into_iter().find(|&(nic, _)| nic == 0).unwrap().1
}

fn with_gids(gids: &[Gid]) -> Nic {
    Nic::roce(0).with(|nic| nic.gids = gids.into())
}

#[test]
fn infiniband_is_addressed_by_lid_and_by_gid_only_where_a_port_needs_it() {
    let [from, to] = [0, 1].map(Nic::infiniband);
    let plain = route::<false>([from.clone(), to.clone()], &[("gid_index", "3")]);
    assert_eq!((plain.lid, plain.global), (101, None));
    let gid = to.gids[0].bytes;
    let global = route::<false>([from, to.with(|nic| nic.needs_gid = true)], &[]);
    assert_eq!((global.lid, global.global), (101, Some((0, gid))));
}

#[test]
fn both_ends_take_the_smaller_mtu() {
    for [own, peer] in [[1024, 4096], [4096, 1024]] {
        let nic = |number, mtu| Nic::roce(number).with(|nic| nic.mtu = mtu);
        assert_eq!(route::<true>([nic(0, own), nic(1, peer)], &[]).mtu, 1024);
    }
}

#[test]
fn a_routable_v2_gid_is_found_in_a_sparse_table_unless_one_is_named() {
    let table = [
        gid(0, "fe80::1", false),
        gid(1, "fe80::1", true),
        gid(2, "::", true),
        gid(5, "169.254.0.1", true),
        gid(9, "2001:db8::1", true),
        gid(130, "192.0.2.1", false),
        gid(131, "192.0.2.1", true),
    ];
    let index = |gids: &[Gid], options| {
        let route = route::<true>([with_gids(gids), with_gids(gids)], options);
        route.global.unwrap().0
    };
    assert_eq!(index(&table, &[]), 131);
    assert_eq!(index(&table[..6], &[("gid_index", "-1")]), 9);
    assert_eq!(index(&table, &[("gid_index", "0")]), 0);
    assert_eq!(index(&table[..4], &[]), 5);
    assert_eq!(index(&table, &[("addr_family", "AF_INET6")]), 9);
    assert_eq!(index(&table, &[("addr_range", "169.254.0.7/16")]), 5);
    assert_eq!(index(&table, &[("addr_range", "169.254.0.0")]), 131);
    let outside = open::<true>(
        &Fabric::default(),
        vec![with_gids(&table)],
        &[("addr_range", "10.0.0.0/8")],
    );
    let error = outside.err().unwrap().message;
    assert!(
        error.contains("no RoCE v2 GID in NCCL_IB_ADDR_RANGE=10.0.0.0/8"),
        "{error}"
    );
}

#[test]
fn infiniband_subnets_are_joined_by_floating_lids() {
    let nic = |number: u8, subnet: u8| {
        let gids = [(0, 0), (1, 0x700 + u32::from(subnet))].map(|(index, floating)| {
            gid(
                index,
                &format!("fec0:0:{floating:x}:{subnet}::{number}"),
                false,
            )
        });
        Nic::infiniband(number).with(|nic| nic.gids = gids.into())
    };
    let across = route::<false>([nic(0, 1), nic(1, 2)], &[]);
    let to = nic(1, 2).gids[1].bytes;
    assert_eq!((across.lid, across.global), (0x702, Some((1, to))));
    let within = route::<false>([nic(0, 1), nic(1, 1)], &[]);
    assert_eq!((within.lid, within.global), (101, None));
}

#[test]
fn offers_may_have_a_traffic_class_of_their_own() {
    let options = [("tc", "96"), ("fifo_tc", "192")];
    let link = Link::<true>::new(vec![Nic::roce(0)], vec![Nic::roce(1)], &options);
    let routes = link.fabric.lock().routes.clone();
    let classes = routes
        .iter()
        .map(|(nic, route)| (*nic, route.traffic_class));
    assert_eq!(Vec::from_iter(classes), [(0, 96), (1, 192)]);
}

#[test]
fn both_ends_use_the_vendors_options_that_they_share() {
    let agreed = |offers: [_; 2], options| {
        let nic = |end: u8| vec![Nic::roce(end).with(|nic| nic.ece = offers[usize::from(end)])];
        let mut link = Link::<true>::new(nic(0), nic(1), options);
        link.transfer(&[5000]).unwrap();
        let fabric = link.fabric.lock();
        let pair = fabric.queues.values().next().unwrap();
        pair.ece.filter(|_| pair.has_set_ece)
    };
    let [one, other, foreign] = [[7, 0b011, 0], [7, 0b110, 0], [8, 1, 0]].map(Some);
    assert_eq!(agreed([one, other], &[]), Some([7, 0b010, 0]));
    assert_eq!(agreed([one, other], &[("ece_enable", "0")]), None);
    for offers in [[one, None], [None, one], [one, foreign]] {
        assert_eq!(agreed(offers, &[]), None);
    }
}

#[test]
fn relaxed_ordering_can_be_turned_off() {
    for (value, expected) in [("0", 0), ("2", 2)] {
        let options = [("pci_relaxed_ordering", value)];
        let link = Link::<true>::new(vec![Nic::roce(0)], vec![Nic::roce(1)], &options);
        let regions = link.fabric.lock().regions.clone();
        assert_eq!(
            regions.values().filter(|each| each.1.is_relaxed).count(),
            expected
        );
    }
}

#[test]
fn a_new_connection_follows_a_gid_that_has_moved() {
    let fabric = Fabric::default();
    let nets = [0, 1].map(|number| open(&fabric, vec![Nic::roce(number)], &[]).unwrap());
    fabric.lock().nics[0].gids[0].index = 7;
    Link::<true>::between(fabric, nets, 0)
        .transfer(&[8])
        .unwrap();
}

#[test]
fn nccls_options_reach_the_queue_pair() {
    let settings = |options| {
        let route = route::<true>([0, 1].map(Nic::roce), options);
        [
            route.timeout,
            route.retries,
            route.traffic_class,
            route.service_level,
        ]
    };
    assert_eq!(settings(&[("disable", "0"), ("tc", "-1")]), [20, 6, 0, 0]);
    let all = [
        ("timeout", "14"),
        ("retry_cnt", "3"),
        ("tc", "106"),
        ("sl", "5"),
    ];
    assert_eq!(settings(&all), [14, 3, 106, 5]);
    assert_eq!(settings(&[("retry_cnt", "13")])[1], 7);
}

#[test]
fn a_wrong_option_is_invalid() {
    let names = [
        "timeout",
        "retry_cnt",
        "tc",
        "sl",
        "gid_index",
        "hca",
        "spares",
        "pkey",
    ];
    for option in names
        .into_iter()
        .zip(["32", "-2", "256", "16", "x", "nic0:x", "8", "65536"])
    {
        let error = open::<true>(&Fabric::default(), vec![Nic::roce(0)], &[option]);
        let error = error.err().unwrap();
        assert!(
            error.status == STATUS_INVALID && error.message.contains(option.0),
            "{error}"
        );
    }
}

#[test]
fn the_hca_list_matches_by_prefix_or_exactly_and_may_exclude() {
    for (list, names) in [
        ("", "nic1:1+nic2:1+nic10:1"),
        ("nic1", "nic1:1+nic10:1"),
        ("=nic1,nic2:1", "nic1:1+nic2:1"),
        ("nic1:2,nic2", "nic2:1"),
        ("^nic1", "nic2:1"),
        ("^=nic1", "nic2:1+nic10:1"),
    ] {
        let nics = [1, 2, 10].map(Nic::roce).into();
        let net = open::<true>(&Fabric::default(), nics, &[("hca", list)]).unwrap();
        assert_eq!(net.ports()[0].name.to_string(), names, "{list}");
    }
}

#[test]
fn without_a_usable_port_the_plugin_says_what_is_wrong_with_each() {
    let refusal = |nics, options: &[_]| {
        let error = open::<true>(&Fabric::default(), nics, options)
            .err()
            .unwrap();
        assert_eq!(error.status, STATUS_UNAVAILABLE);
        error.message
    };
    assert!(refusal(vec![], &[]).contains("no RDMA device"));
    let nics = vec![
        with_gids(&[gid(1, "fe80::1", true), gid(2, "192.0.2.1", false)]),
        Nic::roce(1).with(|nic| nic.is_active = false),
        Nic::infiniband(2),
        Nic::roce(3).with(|nic| nic.makes_queues = false),
        Nic::roce(4),
    ];
    let all = refusal(nics.clone(), &[("hca", "^nic4")]);
    for reason in [
        "nic0:1 has no routable RoCE v2 GID",
        "nic1:1 is down",
        "nic2:1 is InfiniBand",
        "nic3:1 makes no reliable connection",
        "nic4:1 is ruled out by NCCL_IB_HCA=^nic4",
    ] {
        assert!(all.contains(reason), "{all}");
    }
    let absent = refusal(nics.clone(), &[("gid_index", "9")]);
    assert!(
        absent.contains("no GID 9") && absent.contains("[1, 2]"),
        "{absent}"
    );
    let net = open::<true>(&Fabric::default(), nics, &[]).unwrap();
    assert_eq!(net.ports()[0].name.to_string(), "nic4:1");
}

#[test]
fn hosts_of_different_subnets_have_different_domains_and_refuse_each_other() {
    let fabric = Fabric::default();
    let other = Nic::infiniband(1).with(|nic| nic.gids = vec![gid(0, "fec0::1", false)]);
    let nets = [Nic::infiniband(0), other].map(|nic| open::<false>(&fabric, vec![nic], &[]));
    let [from, to] = nets.map(Result::unwrap);
    assert_ne!(from.ports()[0].domain.bytes, to.ports()[0].domain.bytes);
    let error = connect([(&from, 0), (&to, 0)]).err().unwrap();
    assert!(error.message.contains("share no fabric"), "{error}");
}

#[test]
fn bundles_hold_the_ports_of_a_switch_a_node_and_the_host() {
    let sysfs = tempfile::tempdir().unwrap();
    let places = [
        (
            0,
            200,
            "pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:00.0/0000:13:00.0",
        ),
        (
            0,
            200,
            "pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:04.0/0000:14:00.0",
        ),
        (0, 200, "pci0000:40/0000:40:01.0/0000:41:00.0"),
        (1, 200, "pci0000:80/0000:80:01.0"),
        (1, 25, "pci0000:c0/0000:c0:01.0"),
    ];
    let nics = (0..).zip(places).map(|(number, (node, gigabits, path))| {
        let folder = sysfs.path().join(path);
        std::fs::create_dir_all(&folder).unwrap();
        std::fs::write(folder.join("numa_node"), format!("{node}\n")).unwrap();
        Nic::roce(number).with(|nic| (nic.gigabits, nic.pci_folder) = (gigabits, Some(folder)))
    });
    let net = open::<true>(&Fabric::default(), nics.collect(), &[]).unwrap();
    let ports = net.ports().iter().map(|port| {
        let gigabits = port.speed / 125_000_000;
        let is_direct = port.flags == PORT_IS_DIRECT;
        format!(
            "{} at {:?} {gigabits} {is_direct}",
            port.name, port.pci_address
        )
    });
    let expected = [
        r#"nic0:1+nic1:1+nic2:1+nic3:1 at "" 800 false"#,
        r#"nic0:1+nic1:1+nic2:1 at "0000:13:00.0" 600 false"#,
        r#"nic0:1+nic1:1 at "0000:13:00.0" 400 true"#,
        r#"nic2:1 at "0000:41:00.0" 200 true"#,
        r#"nic3:1 at "0000:80:01.0" 200 true"#,
        r#"nic4:1 at "0000:c0:01.0" 25 true"#,
    ];
    assert_eq!(Vec::from_iter(ports), expected);
}

#[test]
fn every_queue_is_in_the_partition_that_is_asked_for() {
    for (options, pkey) in [(&[][..], 0), (&[("pkey", "300")], 300)] {
        let [from, to] = [0, 1].map(|number| vec![Nic::infiniband(number)]);
        let link = Link::<false>::new(from, to, options);
        let keys = Vec::from_iter(link.fabric.lock().queues.values().map(|pair| pair.pkey));
        assert_eq!(keys, [pkey; 2]);
    }
}
