//! Each version of NCCL's interface moves data, and a plugin that cannot be used says why.
//! `anyccl conform` checks the rest, in the tests of the command.

#[path = "../../socket/tests/firewall/mod.rs"]
mod firewall;
mod plugin;

use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::time::{Duration, Instant};

use anyccl_nccl_net::{Connection, NcclNet};
use anyccl_plugin_api::abi::*;
use anyccl_plugin_api::{Direct, Error, Host, Messages, Net, Result};
use tempfile::TempDir;

#[test]
fn every_version_carries_tags_and_payloads_in_order() {
    for version in 6..=12 {
        let net = Built::new(&[version], &[]).open().unwrap();
        let port = net.ports()[0];
        let speed = u64::from(version) * 125_000_000;
        assert_eq!((port.speed, port.latency_ns), (speed, 4000));
        assert_eq!(format!("{} {}", port.domain, port.name), "Test unix0");

        let mut sent = pattern(1 << 20);
        let mut received = vec![0; 1 << 20];
        let [mut from, mut to] = connect(&net).unwrap();
        let regions = [(&mut from, &mut sent), (&mut to, &mut received)];
        // SAFETY: the memory outlives the connections.
        let [out, into] = regions.map(|(end, data)| unsafe { net.register_memory(end, all(data)) });
        let out = out.unwrap();
        let into = into.unwrap();
        let mut expected = Vec::new();
        let mut at = 0;
        for (bytes, tag) in [(700_000, u64::MAX), (0, 1 << 40), (1, 0), (96, 5)] {
            let message = all(&mut sent[at..][..bytes]);
            let buffer = all(&mut received[at..]);
            // SAFETY: the memory is left alone until all has completed.
            unsafe {
                assert_eq!(net.isend(&mut from, message, Some(&out), tag), Ok(true));
                assert_eq!(net.irecv(&mut to, buffer, Some(&into)), Ok(true));
            }
            at += bytes;
            let bytes = bytes as u64;
            expected.push(Completion { tag, bytes });
        }
        let completed = complete(&net, [&mut from, &mut to], 4).unwrap();
        assert_eq!(completed, [expected.clone(), expected]);
        assert!(sent[..at] == received[..at], "version {version}");

        let longest = if version <= 8 {
            1 << 30
        } else {
            (version as usize) << 24
        };
        let huge = NonNull::slice_from_raw_parts(NonNull::dangling(), longest + 1);
        // SAFETY: it is refused before it is read.
        let refused = unsafe { net.isend(&mut from, huge, Some(&out), 0) };
        assert_fails(refused, STATUS_INVALID, &format!("takes {longest};"));
        // Both orders of release.
        drop((out, from, to, into));
    }
}

#[test]
fn a_connection_outlasts_resets_of_its_socket_while_it_is_made_and_afterwards() {
    let net = Built::new(&[12], &[]).open().unwrap();
    let credentials = Credentials::default();
    let greeting = Greeting { bytes: [7; _] };
    let (mut listener, address) = net.listen(0, &credentials).unwrap();
    let (done, is_done) = std::sync::mpsc::channel();
    let (address, relay) = firewall::before(&address, move || is_done.try_recv().is_ok());
    let (mut from, mut to) = (
        net.connect(0, &credentials, &address, &greeting).unwrap(),
        None,
    );
    eventually(|| {
        to = to.take().or(net.accept(&mut listener)?);
        net.established(&mut from)
    })
    .unwrap();
    done.send(()).unwrap();
    relay.join().unwrap();

    let mut to = to.unwrap().0;
    let mut sent = pattern(100);
    let mut received = vec![0; 100];
    let message = all(&mut sent);
    let buffer = all(&mut received);
    // SAFETY: the memory outlives the connections, and is left alone until all has completed.
    unsafe {
        let out = net.register_memory(&mut from, message).unwrap();
        let into = net.register_memory(&mut to, buffer).unwrap();
        assert_eq!(net.irecv(&mut to, buffer, Some(&into)), Ok(true));
        // Longer than a peer that has gone is waited for.
        for _ in 0..70 {
            assert_eq!(net.test(&mut to, &mut [Completion::default()]), Ok(0));
            std::thread::sleep(Duration::from_millis(12));
        }
        assert_eq!(net.isend(&mut from, message, Some(&out), 0), Ok(true));
        complete(&net, [&mut from, &mut to], 1).unwrap();
    }
    assert_eq!(sent, received);
}

#[test]
fn device_memory_holds_a_message_only_after_a_flush() {
    let (net, file) = (
        Built::new(&[12], &[]).open().unwrap(),
        tempfile::tempfile().unwrap(),
    );
    assert_eq!(net.ports()[0].flags, PORT_IS_DIRECT);
    for dma_buf in [file.as_raw_fd(), -1] {
        let mut sent = pattern(5000);
        let mut received = vec![0; 5000];
        let message = all(&mut sent);
        let buffer = all(&mut received);
        let [mut from, mut to] = connect(&net).unwrap();
        // SAFETY: the memory outlives the connections, and is read only between operations.
        unsafe {
            let out = net
                .register_device(&mut from, &range(message, dma_buf))
                .unwrap();
            let into = net
                .register_device(&mut to, &range(buffer, dma_buf))
                .unwrap();
            net.isend(&mut from, message, Some(&out), 0).unwrap();
            net.irecv(&mut to, buffer, Some(&into)).unwrap();
            complete(&net, [&mut from, &mut to], 1).unwrap();
            assert_eq!(net.flush(&mut to, buffer, &into), Ok(false));
            assert!(buffer.as_ref() == [0; 5000]);
            eventually(|| net.flush(&mut to, buffer, &into)).unwrap();
            assert!(buffer.as_ref() == message.as_ref());
        }
    }
}

#[test]
fn only_the_kinds_of_memory_that_the_plugin_claims_reach_it() {
    let kinds = [
        ("-DMEMORY=1", 0, -1, "address"),
        ("-DMEMORY=3", PORT_IS_DIRECT, 0, "dma-buf"),
    ];
    for (memory, flags, dma_buf, words) in kinds {
        let net = Built::new(&[9], &[memory]).open().unwrap();
        assert_eq!(net.ports()[0].flags, flags);
        let ([mut from, _to], mut data) = (connect(&net).unwrap(), [0; 8]);
        // SAFETY: it is refused.
        let refused = unsafe { net.register_device(&mut from, &range(all(&mut data), dma_buf)) };
        assert_fails(refused, STATUS_UNSUPPORTED, words);
    }
}

#[test]
fn the_newest_version_of_the_first_usable_file_is_started_once() {
    let (broken, good) = (
        Built::new(&[8], &["-DFAULT=\"init\""]),
        Built::new(&[8, 11, 9], &[]),
    );
    let list = format!("absent,{},{}", broken.path(), good.path());
    // The plugins abort if they are started again.
    for _ in 0..2 {
        assert_eq!(open(&list).unwrap().ports()[0].speed, 11 * 125_000_000);
    }
}

#[test]
fn a_plugin_that_cannot_be_used_is_skipped_with_the_reason() {
    let reasons = [
        (open("NONE"), "NCCL_NET_PLUGIN is none"),
        (open("absent"), "libnccl-net-absent.so: cannot open"),
        (open("absent"), "librccl-net-absent.so: cannot open"),
        (open(""), "librccl-net.so: cannot open"),
        (
            Built::new(&[8], &["-DncclNetPlugin_v8=ncclNetPlugin_v5"]).open(),
            "exports none of ncclNetPlugin_v6 to",
        ),
        (
            Built::new(&[10], &["-DDEVICE_TYPE=1"]).open(),
            "NCCL's own kernels",
        ),
    ];
    for (opened, words) in reasons {
        assert_fails(opened, STATUS_UNAVAILABLE, words);
    }
}

#[test]
fn a_failed_start_quotes_its_cause_among_the_other_warnings() {
    let harmless = r#"after it warned "no GDRCopy, which is harmless", then"#;
    let failed = "init failed with ncclSystemError (2)";
    for (fault, expected) in [
        (
            "no fabric",
            format!(r#"{failed}, {harmless} "no fabric is up", then "init failed";"#),
        ),
        (
            "no device",
            format!(r#"it has no device, {harmless} "no device is up";"#),
        ),
    ] {
        let built = Built::new(&[12], &[&format!("-DFAULT=\"{fault}\"")]);
        let error = open(&format!("absent,{}", built.path())).err().unwrap();
        assert!(!error.message.contains("absent"), "{error}");
        assert_fails::<()>(Err(error), STATUS_UNAVAILABLE, &expected);
    }
}

#[test]
fn a_failure_of_the_plugin_reaches_the_sender_with_its_warning() {
    let deaf = Built::new(&[11], &["-DFAULT=\"start_listening\""])
        .open()
        .unwrap();
    let words = r#"(2), after it warned "start_listening has fault 7""#;
    assert_fails(connect(&deaf), STATUS_FAILED, words);

    let mute = Built::new(&[11], &["-DFAULT=\"isend\""]).open().unwrap();
    let [mut from, mut to] = connect(&mute).unwrap();
    // SAFETY: the message is empty.
    unsafe { mute.isend(&mut from, all(&mut []), None, 0) }.unwrap();
    for _ in 0..2 {
        let failed = complete(&mute, [&mut from, &mut to], 1);
        assert_fails(failed, STATUS_FAILED, "isend has fault 7");
    }
}

struct Built(TempDir);

impl Built {
    fn new(versions: &[u32], flags: &[&str]) -> Self {
        let built = Self(tempfile::tempdir().unwrap());
        plugin::build(built.path().as_ref(), versions, flags);
        built
    }

    fn path(&self) -> String {
        format!("{}/libnccl-net.so", self.0.path().display())
    }

    fn open(&self) -> Result<NcclNet> {
        open(&self.path())
    }
}

fn open(library: &str) -> Result<NcclNet> {
    let host = Host::default().with("interfaces", "lo=127.0.0.1");
    NcclNet::open(&host.with("library", library))
}

fn connect(net: &NcclNet) -> Result<[Connection; 2]> {
    let credentials = Credentials::default();
    let greeting = Greeting { bytes: [7; _] };
    let (mut listener, address) = net.listen(0, &credentials)?;
    let mut from = net.connect(0, &credentials, &address, &greeting)?;
    let mut to = None;
    eventually(|| {
        to = to.take().or(net.accept(&mut listener)?);
        net.established(&mut from)
    })?;
    let (to, received) = to.unwrap();
    assert_eq!(received, greeting);
    Ok([from, to])
}

fn complete(
    net: &NcclNet,
    mut ends: [&mut Connection; 2],
    count: usize,
) -> Result<[Vec<Completion>; 2]> {
    let mut completed = [Vec::new(), Vec::new()];
    eventually(|| {
        for (end, completed) in ends.iter_mut().zip(&mut completed) {
            let mut batch = [Completion::default(); 3];
            let count = net.test(end, &mut batch)?;
            completed.extend(&batch[..count]);
        }
        Ok(completed.iter().all(|each| each.len() >= count))
    })?;
    Ok(completed)
}

fn eventually(mut step: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !step()? {
        assert!(start.elapsed() < Duration::from_secs(60), "it hangs");
        std::thread::sleep(Duration::from_micros(50));
    }
    Ok(())
}

fn pattern(bytes: usize) -> Vec<u8> {
    (0..bytes).map(|index| (index % 251 + 1) as u8).collect()
}

fn all(data: &mut [u8]) -> NonNull<[u8]> {
    data.into()
}

fn range(memory: NonNull<[u8]>, dma_buf: i32) -> DeviceRange {
    DeviceRange {
        address: memory.as_ptr().expose_provenance() as u64,
        bytes: memory.len() as u64,
        offset: 0,
        dma_buf,
    }
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, status: Status, words: &str) {
    let error: Error = result.err().expect("an error");
    assert!(
        error.status == status && error.message.contains(words),
        "{error:?}"
    );
}
