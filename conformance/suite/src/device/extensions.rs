//! Checks of the tables `addresses`, `bus` and `float8`.

use anyccl_conformance::reference::{self, fnuz};
use anyccl_plugin_api::abi::{
    AddressTable, BusTable, DataType, FLOAT8_FNUZ, FLOAT8_OCP, Float8Table, MemoryKind,
    OPERAND_WIDE, PEER_LINK_FABRIC, PEER_LINK_NONE,
};
use anyccl_plugin_api::{Device, Ipc};

use super::case::sum;
use super::life::next_device;
use super::rig::{DEFAULT, Rig};
use super::{PluginFile, open, tables};
use crate::calling::calling;
use crate::compare::{assert_bits, list};
use crate::plugin::{require_table, subject};
use crate::rule::rules;
use crate::usage::libraries;

rules! { Extensions;
    1 Fresh(tells_device_memory_from_the_hosts) "With `addresses`, only a device's own memory is called so, and asking loads no runtime.";
    2 Plain(converts_in_its_native_format) "With `float8`, a context widens and rounds 8-bit floats in the format that it names, and other contexts keep OCP's.";
    3 Device(describes_its_bus) "With `bus`, `peer_link` agrees with `reaches`, and a flush register can be written.";
}

/// The bits of an 8-bit float for a value, and the value of some bits.
type Format = (fn(DataType, f64) -> u64, fn(DataType, u64) -> f64);

const OCP: Format = (reference::encode, reference::decode);

fn tells_device_memory_from_the_hosts() {
    let table = require_table::<AddressTable>();
    // SAFETY: it takes any address.
    let answer = |address| unsafe { (table.is_device_memory)(address) };
    let ask = |address| calling("is_device_memory", || answer(address)) != 0;
    let before = libraries();
    let ordinary = [0u8; 8];
    let ordinary = ordinary.as_ptr() as u64;
    assert!(!ask(ordinary), "ordinary memory is called a device's");
    let loaded = &libraries() - &before;
    assert!(loaded.is_empty(), "asking has loaded {}", list(&loaded));

    let device = open();
    let rig = Rig::new(&device);
    let [own, pinned] = [MemoryKind::Device, MemoryKind::Host].map(|kind| rig.alloc(kind, 5000));
    for address in [0, ordinary, pinned.host] {
        assert!(!ask(address), "{address:#x} is called a device's");
    }
    // The thread that asks need not have used the device.
    let is_found = || own.host != 0 || ask(own.device) && ask(own.device + 4999);
    let is_found = std::thread::scope(|scope| scope.spawn(is_found).join().unwrap());
    assert!(
        is_found,
        "device memory at {:#x} is not called a device's",
        own.device
    );
}

fn describes_its_bus(device: &PluginFile) {
    let table = require_table::<BusTable>();
    let others = [Some(open()), next_device()].into_iter().flatten();
    let ids = others.map(|other| other.properties().unwrap().id);
    for id in ids.chain(["GPU-of-another-host".into()]) {
        // SAFETY: the context is open, and `out` is writable.
        let link = subject().get("peer_link", |out| unsafe {
            (table.peer_link)(device.context(), &id, out)
        });
        let link = link.expect("peer_link");
        let reaches = !tables().ipc.is_null() && device.reaches(&id).unwrap();
        assert!(
            link <= PEER_LINK_FABRIC && (link != PEER_LINK_NONE) == reaches,
            "`peer_link` gives {link} for {id}, and `reaches` {reaches}"
        );
    }
    // SAFETY: the context is open, and `out` is writable.
    let bus = subject().get("describe", |out| unsafe {
        (table.describe)(device.context(), out)
    });
    let register = bus.expect("describe").flush_register as *mut u32;
    assert!(register.is_aligned(), "the flush register is misaligned");
    if !register.is_null() {
        // SAFETY: the plugin promises it, and the rule has a process of its own.
        calling("flush register", || unsafe { register.write_volatile(1) });
    }
}

fn converts_in_its_native_format() {
    let table = require_table::<Float8Table>();
    let (native, other) = (open(), open());
    // SAFETY: the context is open and has had no work, and `out` is writable.
    let format = subject().get("use_native", |out| unsafe {
        (table.use_native)(native.context(), out)
    });
    let format: Format = match format.expect("use_native") {
        FLOAT8_OCP => OCP,
        FLOAT8_FNUZ => (fnuz::encode, fnuz::decode),
        unknown => panic!("{unknown} is no `FLOAT8_*` format"),
    };
    for data_type in [DataType::F8E4M3, DataType::F8E5M2] {
        check_conversions(&native, data_type, format);
        check_conversions(&other, data_type, OCP);
    }
}

fn check_conversions(device: &PluginFile, data_type: DataType, (encode, decode): Format) {
    let codes: Vec<u8> = (0..=u8::MAX).collect();
    let values = codes.iter().map(|&code| decode(data_type, code.into()));
    let values: Vec<_> = values.collect();
    let widened = convert(device, data_type, &codes, (0, OPERAND_WIDE));
    for (code, found) in widened.as_chunks().0.iter().enumerate() {
        let expected = reference::encode(DataType::F32, values[code]) as u32;
        let found = u32::from_ne_bytes(*found);
        assert_bits(
            format_args!("the result of widening the {} {code:#x}", data_type.name()),
            found,
            expected,
        );
    }

    let midpoints = values.windows(2).map(|pair| (pair[0] + pair[1]) / 2.0);
    let points = midpoints.chain(values.iter().copied()).map(|v| v as f32);
    let points = points.chain([-0.0, -1e-9, 1e9, f32::NEG_INFINITY]);
    let points: Vec<_> = points
        .flat_map(|v| [v.next_down(), v, v.next_up()])
        .collect();
    let wide: Vec<_> = points.iter().flat_map(|v| v.to_ne_bytes()).collect();
    let rounded = convert(device, data_type, &wide, (OPERAND_WIDE, 0));
    for (value, found) in points.into_iter().zip(rounded) {
        let expected = encode(data_type, value.into()) as u8;
        assert_bits(
            format_args!("the result of rounding {value:e} to {}", data_type.name()),
            found,
            expected,
        );
    }
}

/// Reduces one source into a destination of the other width.
fn convert(device: &PluginFile, data_type: DataType, input: &[u8], flags: (u32, u32)) -> Vec<u8> {
    let width = |flags| reference::operand_type(data_type, flags).bytes() as usize;
    let count = input.len() / width(flags.0);
    let rig = Rig::new(device);
    let [from, to] = [flags.0, flags.1].map(|flags| rig.memory(count * width(flags)));
    rig.upload(from, input);
    let mut work = sum(count, &[from], to);
    work.arithmetic.data_type = data_type;
    (work.sources[0].flags, work.destinations[0].flags) = flags;
    // SAFETY: the rig owns both operands.
    unsafe { device.reduce(DEFAULT, &work) }.expect("reduce");
    rig.download(to, count * width(flags.1))
}
