//! Opening, describing and closing a device.

use anyccl_plugin_api::Device;
use anyccl_plugin_api::abi::{DEVICE_IS_HOST, DEVICE_IS_TIME_SLICED, MemoryKind};

use super::case::sum;
use super::rig::{DEFAULT, Rig};
use super::{PluginFile, open, tables};
use crate::compare::{assert_bits, assert_elements, assert_is, list};
use crate::options::options;
use crate::outcome::skip;
use crate::pages::pattern;
use crate::peer::Peer;
use crate::plugin::{assert_given, read_text};
use crate::rule::rules;
use crate::usage::libraries;

rules! { Device;
    1 Fresh(current_loads_nothing) "`current` loads no runtime, and names no device in a program that uses none.";
    2 Plain(contexts_come_and_go) "A device can be opened twice and opened again, and each context outlives the others.";
    3 Device(properties_describe_the_device) "A device has a name, an id, lanes, speeds, and only flags that the ABI defines.";
    4 Device(the_id_is_the_same_everywhere) "A device's id is the same in another process, and differs from the next device's.";
    5 Device(calls_leave_the_current_device) "Only `make_current` changes the thread's current device.";
    6 Device(a_host_device_works_at_once) "With `DEVICE_IS_HOST`, device memory is host memory, and `copy` and `reduce` on stream zero are done when they return.";
}

fn current_loads_nothing() {
    let before = libraries();
    assert_is("the current device", current(), "none".into());
    let loaded = &libraries() - &before;
    assert!(loaded.is_empty(), "`current` has loaded {}", list(&loaded));
}

fn current() -> String {
    PluginFile::current().map_or("none".into(), |ordinal| ordinal.to_string())
}

fn use_briefly(device: &PluginFile) {
    let rig = Rig::new(device);
    let data = pattern(1000, 0);
    let (stream, done) = (rig.stream(), rig.word());
    let [a, b] = [(); 2].map(|()| rig.memory(data.len()));
    rig.upload(a, &data);
    // SAFETY: the rig owns the stream and the memory.
    unsafe {
        device.copy(stream, b, a, data.len() as u64).unwrap();
        device.write_flags(stream, &[done.at(1)]).unwrap();
    }
    done.reaches(1, "a stream did not run");
    assert_elements("a copy", &rig.download(b, data.len()), &data);
}

fn contexts_come_and_go() {
    let (first, second) = (open(), open());
    use_briefly(&first);
    drop(first);
    use_briefly(&second);
    drop(second);
    use_briefly(&open());
}

fn properties_describe_the_device(device: &PluginFile) {
    let properties = device.properties().unwrap();
    read_text("its PCI address", &properties.pci_address);
    let texts = [("name", &properties.name), ("id", &properties.id)];
    let numbers = [
        ("lanes", properties.lanes.into()),
        ("lane_speed", properties.lane_speed),
        ("host_speed", properties.host_speed),
    ];
    assert_given("the device", &texts, &numbers);
    let unknown = properties.flags & !(DEVICE_IS_HOST | DEVICE_IS_TIME_SLICED);
    assert!(unknown == 0, "it has the unknown flags {unknown:#x}");
    let is_backed = properties.peer_speed == 0 || !tables().ipc.is_null();
    assert!(is_backed, "it has a `peer_speed`, and no `ipc` table");
}

fn the_id_is_the_same_everywhere(device: &PluginFile) {
    let id = |device: &PluginFile| device.properties().unwrap().id.to_string();
    let mut peer = Peer::start(|first| first.send(id(device).as_bytes()));
    let theirs = String::from_utf8(peer.receive()).unwrap();
    assert_is("another process has another id: it", theirs, id(device));
    if let Some(next) = next_device() {
        assert!(
            id(device) != id(&next),
            "two devices have the id {}",
            id(device)
        );
    }
}

/// Another device of the plugin, if there is one.
pub(super) fn next_device() -> Option<PluginFile> {
    let count = PluginFile::count().unwrap();
    let open = || PluginFile::open(&crate::plugin::host(), (options().device + 1) % count);
    (count > 1).then(|| open().unwrap())
}

fn calls_leave_the_current_device(device: &PluginFile) {
    let next = next_device();
    let on_a_new_thread = || {
        next.iter().for_each(|next| next.make_current().unwrap());
        let before = current();
        use_briefly(device);
        assert_is("a call changed the current device: it", current(), before);
        device.make_current().unwrap();
        // A plugin without a runtime has no current device.
        let now = PluginFile::current();
        let own = options().device;
        assert_is(
            "after `make_current`, the current device",
            now.unwrap_or(own),
            own,
        );
    };
    std::thread::scope(|scope| scope.spawn(on_a_new_thread).join().unwrap());
}

fn a_host_device_works_at_once(device: &PluginFile) {
    if device.properties().unwrap().flags & DEVICE_IS_HOST == 0 {
        skip("it does not claim DEVICE_IS_HOST");
    }
    let rig = Rig::new(device);
    let memory = rig.alloc(MemoryKind::Device, 8);
    assert_bits(
        "the host address of device memory",
        memory.host,
        memory.device,
    );
    let input = vec![21u64; 50_000];
    let mut sums = vec![0; 50_000];
    let mut copies = vec![0u64; 50_000];
    let from = input.as_ptr() as u64;
    let double = sum(input.len(), &[from, from], sums.as_mut_ptr() as u64);
    // SAFETY: the vectors outlive the rig's wait for the stream.
    unsafe { device.reduce(DEFAULT, &double) }.unwrap();
    assert_is(
        "`reduce` is not done: its last element",
        sums[49_999],
        42u64,
    );
    assert_elements("`reduce` is not done", &sums, &[42; 50_000]);
    let bytes = size_of_val(&input[..]) as u64;
    // SAFETY: the vectors outlive the rig's wait for the stream.
    unsafe { device.copy(DEFAULT, copies.as_mut_ptr() as u64, from, bytes) }.unwrap();
    assert_is("`copy` is not done: its last element", copies[49_999], 21);
    assert_elements("`copy` is not done", &copies, &input);
    drop(rig);
}
