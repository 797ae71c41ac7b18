//! The plugin by itself, on a connection from one device to another.

use std::os::fd::AsRawFd;
use std::ptr::NonNull;

use anyccl_plugin_api::abi::{Credentials, DeviceRange, Greeting, STATUS_UNAVAILABLE};
use anyccl_plugin_api::{Direct, Host, Messages, Net, Result};
use anyccl_verbs::{Connection, Region, Roce};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

struct End {
    connection: Connection,
    memory: Vec<u8>,
    net: Roce,
}

fn open(device: &str) -> Result<Roce> {
    crate::tree();
    let host = Host::default().with("interfaces", "lo=127.0.0.1");
    Roce::open(&host.with("hca", device))
}

fn connect(bytes: usize) -> [End; 2] {
    let [from, to] = ["rxe0", "rxe1"].map(|device| open(device).unwrap());
    let key = Credentials::default();
    let greeting = Greeting { bytes: [0; _] };
    let (mut listener, address) = to.listen(0, &key).unwrap();
    let mut sending = from.connect(0, &key, &address, &greeting).unwrap();
    until(|| from.established(&mut sending).unwrap().then_some(()));
    let (receiving, _) = until(|| to.accept(&mut listener).unwrap());
    [(from, sending), (to, receiving)].map(|(net, connection)| End {
        connection,
        memory: vec![0; bytes],
        net,
    })
}

/// The guest's own time limit ends a hang.
fn until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    loop {
        match attempt() {
            Some(value) => return value,
            None => std::thread::sleep(std::time::Duration::from_millis(1)),
        }
    }
}

impl End {
    fn all(&mut self) -> NonNull<[u8]> {
        (&mut self.memory[..]).into()
    }

    fn register(&mut self) -> Result<Region> {
        let memory = self.all();
        // SAFETY: every test drops its regions before its ends.
        unsafe { self.net.register_memory(&mut self.connection, memory) }
    }

    /// Host memory stands in for a device's.
    fn register_device(&mut self, dma_buf: i32) -> Result<Region> {
        let range = DeviceRange {
            address: self.memory.as_ptr() as u64,
            bytes: self.memory.len() as u64,
            offset: 0,
            dma_buf,
        };
        // SAFETY: `self.memory` outlives the connection and its regions.
        unsafe { self.net.register_device(&mut self.connection, &range) }
    }
}

/// Sends all of one end's memory to the other's.
fn transfer(ends: &mut [End; 2], [source, target]: &[Region; 2], seed: u8) {
    let [from, to] = ends;
    let period: Vec<_> = (0..251).map(|at: u8| at.wrapping_add(seed)).collect();
    (from.memory.chunks_mut(251)).for_each(|part| part.copy_from_slice(&period[..part.len()]));
    let (message, buffer) = (from.all(), to.all());
    // SAFETY: both complete below.
    unsafe {
        assert_eq!(
            from.net
                .isend(&mut from.connection, message, Some(source), 3),
            Ok(true)
        );
        assert_eq!(
            to.net.irecv(&mut to.connection, buffer, Some(target)),
            Ok(true)
        );
    }
    let mut completed = 0;
    until(|| {
        for End {
            net, connection, ..
        } in [&mut *from, &mut *to]
        {
            completed += net.test(connection, &mut [Default::default()]).unwrap();
        }
        (completed == 2).then_some(())
    });
    assert!(from.memory == to.memory);
}

#[test]
#[ignore = "runs in the guest"]
fn a_message_may_be_longer_than_the_ports_limit_of_8_mib() {
    let mut ends = connect(9 << 20);
    let regions = ends.each_mut().map(|end| end.register().unwrap());
    transfer(&mut ends, &regions, 1);
}

#[test]
#[ignore = "runs in the guest"]
fn after_a_refused_dma_buf_the_address_is_registered_and_flushed() {
    let mut ends = connect(100_000);
    let file = tempfile::tempfile_in("/dev/shm").unwrap();
    let refusal = ends[1].register_device(file.as_raw_fd()).err().unwrap();
    assert!(refusal.message.contains("dma-buf"), "{refusal}");
    let regions = ends.each_mut().map(|end| end.register_device(-1).unwrap());
    for seed in [1, 2] {
        transfer(&mut ends, &regions, seed);
        let message = ends[1].all();
        let to = &mut ends[1];
        // SAFETY: the message lies in the region.
        let mut flush = || unsafe { to.net.flush(&mut to.connection, message, &regions[1]) };
        until(|| flush().unwrap().then_some(()));
    }
}

#[test]
#[ignore = "runs in the guest"]
fn a_forked_child_that_keeps_or_frees_its_copy_does_the_parent_no_harm() {
    let mut ends = connect(100_000);
    let regions = ends.each_mut().map(|end| end.register().unwrap());
    transfer(&mut ends, &regions, 1);
    for (frees, seed) in [(false, 2), (true, 3)] {
        let mut status = -1;
        // SAFETY: the child only frees or sleeps, and never returns.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                while !frees && libc::pause() != 0 {}
                drop((regions, ends));
                libc::_exit(0);
            }
            if !frees {
                // The parent writes to pages that the child still shares.
                transfer(&mut ends, &regions, seed + 10);
                libc::kill(child, libc::SIGKILL);
            }
            libc::waitpid(child, &mut status, 0);
        }
        assert_eq!(status, if frees { 0 } else { libc::SIGKILL });
        transfer(&mut ends, &regions, seed);
    }
}

#[test]
#[ignore = "runs in the guest"]
fn a_low_memlock_limit_gives_the_limit_the_need_and_the_fix() {
    let limit =
        |current, maximum| setrlimit(Resource::Memlock, Rlimit { current, maximum }).unwrap();
    // A capability is the thread's own.
    let unprivileged = |check: fn()| {
        let checked = std::thread::spawn(move || {
            let mut sets = capabilities(None).unwrap();
            sets.effective.remove(CapabilitySet::IPC_LOCK);
            set_capabilities(None, sets).unwrap();
            check();
        });
        let checked = checked.join();
        limit(None, None);
        checked.unwrap();
    };

    limit(Some(1 << 20), Some(1 << 20));
    open("rxe0").expect("root is not held to the limit");
    unprivileged(|| {
        let error = open("rxe0").err().unwrap();
        assert_eq!(error.status, STATUS_UNAVAILABLE);
        for words in ["is 1024 KiB", "at least 65536 KiB", "ulimit -l unlimited"] {
            assert!(error.message.contains(words), "{error}");
        }
    });

    // The plugin raises a soft limit by itself.
    limit(Some(1 << 20), Some(64 << 20));
    unprivileged(|| {
        let error = connect(100 << 20)[0].register().err().unwrap();
        for words in ["is 65536 KiB", "at least 102", "ulimit -l unlimited"] {
            assert!(error.message.contains(words), "{error}");
        }
    });
}
