//! What the plugin costs a process, and leaves behind. Each test runs itself again as a child.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::{env, fs};

use anyccl_conformance::program::skip;
use anyccl_plugin_api::abi::{Address, Greeting, Text};
use anyccl_plugin_api::{Host, Mapping, Net, Result};
use anyccl_shm::{Connection, Shm};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const CHILD: &str = "TEST_SHM_CHILD";
const GREETING: Greeting = Greeting { bytes: [1; _] };
const BYTES: usize = 1 << 20;

#[test]
fn a_killed_process_leaves_nothing_but_the_memory_that_it_shared() {
    let shm = Shm::open(&Host::default()).unwrap();
    let (mut listener, address) = shm.listen(0, &Default::default()).unwrap();
    if let Ok(parent) = env::var(CHILD) {
        let bytes = Text::from(parent.as_str()).bytes;
        let mut connection = shm
            .connect(0, &Default::default(), &Address { bytes }, &GREETING)
            .unwrap();
        let memory = shm.map(&mut connection, BYTES).unwrap().unwrap();
        // SAFETY: the mapping has `BYTES` bytes, and the parent has not taken it yet.
        unsafe { memory.write_bytes(42, BYTES) };
        eprintln!("{}", name(&address));
        // Waits to be killed, but does not outlive the parent.
        return drop(std::io::stdin().read_line(&mut String::new()));
    }
    let mut child = run_as_child(&name(&address));
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
    let childs_listener = lines.next().unwrap().unwrap();
    let is_listening = || {
        let sockets = fs::read("/proc/net/unix").unwrap();
        String::from_utf8_lossy(&sockets).contains(&childs_listener)
    };
    assert!(is_listening(), "{childs_listener}");
    let maps = fs::read_to_string(format!("/proc/{}/maps", child.id())).unwrap();
    child.kill().unwrap();
    child.wait().unwrap();

    assert!(!is_listening());
    assert!(
        maps.contains("/memfd:anyccl-link") && !maps.contains("/dev/shm"),
        "{maps}"
    );
    for entry in fs::read_dir("/dev/shm").into_iter().flatten() {
        let file = entry.unwrap().file_name();
        assert!(!file.to_string_lossy().contains("anyccl-"), "{file:?}");
    }
    let (mut connection, _) = shm.accept(&mut listener).unwrap().unwrap();
    let memory = shm.map(&mut connection, BYTES).unwrap().unwrap();
    // SAFETY: the mapping has `BYTES` bytes, and its only other user is dead.
    assert_eq!(unsafe { memory.add(BYTES - 1).read() }, 42);
}

#[test]
fn links_hold_no_descriptors_and_free_their_memory() {
    alone(|| {
        lower(Resource::Nofile, 16);
        let links: Vec<_> = (0..2000).map(|_| link(|| ()).unwrap()).collect();
        let mappings = || {
            let maps = fs::read_to_string("/proc/self/maps").unwrap();
            maps.matches("anyccl-link").count()
        };
        assert_eq!(mappings(), 4000);
        drop(links);
        assert_eq!(mappings(), 0);
    });
}

#[test]
fn an_exhausted_limit_is_named_with_its_fix() {
    alone(|| {
        lower(Resource::Nofile, 16);
        let hoard = || Vec::from_iter(std::iter::from_fn(|| fs::File::open("/dev/null").ok()));
        let shm = Shm::open(&Host::default()).unwrap();
        let at_receiving = link(hoard).unwrap_err();
        let files = hoard();
        for error in [
            at_receiving,
            shm.listen(0, &Default::default()).unwrap_err(),
        ] {
            let advice = "limit of 16 open descriptors is reached; raise it with `ulimit -n`";
            assert!(error.message.contains(advice), "{error}");
        }
        drop(files);
        lower(Resource::Fsize, 4096);
        let error = link(|| ()).unwrap_err();
        assert!(error.message.contains("`ulimit -f`"), "{error}");
    });
}

#[test]
fn a_listener_whose_owner_is_late_holds_up_no_link() {
    alone(|| {
        // Root has no such limit, and any other user shares the count with the other tests.
        // SAFETY: these calls take no pointers.
        if unsafe { libc::geteuid() != 0 || libc::setuid(65534) != 0 } {
            return skip("only root can become a user with a count of its own");
        }
        lower(Resource::Nofile, 16);
        let shm = Shm::open(&Host::default()).unwrap();
        let (mut listener, address) = shm.listen(0, &Default::default()).unwrap();
        let dial = || shm.connect(0, &Default::default(), &address, &GREETING);
        // By then the idle listener has gone to sleep.
        std::thread::sleep(std::time::Duration::from_millis(250));
        for number in 0..40 {
            let mut caller = dial().unwrap();
            let memory = loop {
                match shm.map(&mut caller, BYTES).unwrap() {
                    Some(memory) => break memory,
                    None => std::thread::sleep(std::time::Duration::from_millis(5)),
                }
            };
            // SAFETY: the mapping is live and not empty.
            unsafe { memory.write(number) };
        }
        for number in 0..40 {
            let (mut late, _) = shm.accept(&mut listener).unwrap().unwrap();
            let memory = shm.map(&mut late, BYTES).unwrap().unwrap();
            // SAFETY: the mapping is live and not empty.
            assert_eq!(unsafe { memory.read() }, number);
        }
    });
}

#[test]
fn a_forked_child_has_neither_the_sockets_nor_the_memory() {
    alone(|| {
        let shm = Shm::open(&Host::default()).unwrap();
        let (listener, address) = shm.listen(0, &Default::default()).unwrap();
        let mut ends = link(|| ()).unwrap();
        let memory = shm.map(&mut ends[0], BYTES).unwrap().unwrap();
        // SAFETY: the mapping is live. The child makes only system calls, and frees memory.
        unsafe {
            memory.write(7);
            let (child, mut status) = (libc::fork(), 0);
            if child == 0 {
                let seen = memory.replace(9);
                libc::raise(libc::SIGSTOP);
                drop((listener, ends));
                libc::_exit(seen.into());
            }
            libc::waitpid(child, &mut status, libc::WUNTRACED);
            drop(listener);
            let caller = shm.connect(0, &Default::default(), &address, &GREETING);
            let is_refused = shm.established(&mut caller.unwrap()).is_err();
            libc::kill(child, libc::SIGCONT);
            libc::waitpid(child, &mut status, 0);
            assert_eq!((is_refused, status, memory.read_volatile()), (true, 0, 7));
        }
    });
}

/// Makes and maps both ends, holding what `meanwhile` gives while the accepting end maps.
fn link<T>(meanwhile: impl FnOnce() -> T) -> Result<[Connection; 2]> {
    let shm = Shm::open(&Host::default())?;
    let (mut listener, address) = shm.listen(0, &Default::default())?;
    let mut connecting = shm.connect(0, &Default::default(), &address, &GREETING)?;
    assert!(shm.map(&mut connecting, BYTES)?.is_some());
    let (mut accepting, _) = shm.accept(&mut listener)?.unwrap();
    let _held = meanwhile();
    assert!(shm.map(&mut accepting, BYTES)?.is_some());
    Ok([connecting, accepting])
}

fn name(address: &Address) -> String {
    Text {
        bytes: address.bytes,
    }
    .to_string()
}

fn lower(resource: Resource, limit: u64) {
    let current = Some(limit);
    setrlimit(
        resource,
        Rlimit {
            current,
            ..getrlimit(resource)
        },
    )
    .unwrap();
}

/// Runs the body in a process of its own.
fn alone(body: impl FnOnce()) {
    if env::var_os(CHILD).is_some() {
        return body();
    }
    let output = run_as_child("").wait_with_output().unwrap();
    let passed = String::from_utf8_lossy(&output.stdout).contains("1 passed");
    assert!(passed, "{}", String::from_utf8_lossy(&output.stderr));
}

fn run_as_child(argument: &str) -> Child {
    let test = std::thread::current();
    Command::new(env::current_exe().unwrap())
        .args(["--exact", test.name().unwrap(), "--nocapture"])
        .env(CHILD, argument)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap()
}
