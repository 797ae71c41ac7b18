//! What the plugin costs a process, and how it bears forks and stops.
//! Each test runs itself again as a child.

use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::parent_id;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use anyccl_plugin_api::abi::Credentials;
use anyccl_plugin_api::{Host, Messages, Net};
use anyccl_process::CloseOnFork;
use anyccl_tcp::Tcp;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::breaks::proxied_pair;
use crate::ends::*;

#[test]
fn one_thread_serves_all_sleeps_when_idle_and_ends_at_close() {
    alone(&[], || {
        let before = (entries("task").len(), entries("fd").len());
        let (tcp, mut sender, mut receiver) = pair("lo=127.0.0.1");
        let listeners = [(); 5].map(|()| tcp.listen(0, &PLAIN).unwrap());
        stream(&tcp, &mut sender, &mut receiver, [8, 9 << 20], |_| ());
        assert_eq!(entries("task").len(), before.0 + 1);
        let statuses = || {
            entries("task")
                .into_iter()
                .map(|task| fs::read_to_string(task.join("status")).unwrap())
        };
        let switches = || {
            let status = statuses()
                .find(|status| status.contains("anyccl-tcp"))
                .unwrap();
            let switches = status.lines().filter(|line| line.contains("ctxt_switches"));
            (
                switches.collect::<String>(),
                status.contains("S (sleeping)"),
            )
        };
        until(|| {
            let earlier = switches();
            thread::sleep(Duration::from_millis(1200));
            (earlier.1 && switches() == earlier).then_some(())
        });
        drop((sender, receiver, listeners, tcp));
        until(|| ((entries("task").len(), entries("fd").len()) == before).then_some(()));
    });
}

#[test]
fn many_listeners_share_a_port_and_keep_their_own_keys_and_lives() {
    alone(&[], || {
        let tcp = open("lo=127.0.0.1").unwrap();
        let keyed = |number| Credentials {
            key: [number; _],
            ..ENCRYPTED
        };
        let listen = |number| tcp.listen(0, &keyed(number)).unwrap();
        let first = Vec::from_iter((0..17).map(listen));
        let before = entries("fd").len();
        let mut more = Vec::from_iter((17..100).map(listen));
        assert_eq!(entries("fd").len(), before);

        let (closed, address) = more.pop().unwrap();
        drop(closed);
        let error = connect_with(&tcp, &keyed(99), &address).unwrap_err();
        assert!(error.message.contains("listener has closed"), "{error}");
        let error = connect_with(&tcp, &keyed(18), &more[0].1).unwrap_err();
        assert!(error.message.contains("another job"), "{error}");
        for (number, (listener, address)) in (17..).zip(&mut more) {
            let mut sender = connect_with(&tcp, &keyed(number), address).unwrap();
            let mut receiver = accept(&tcp, listener);
            stream(&tcp, &mut sender, &mut receiver, [number.into()], |_| ());
        }
        drop((first, more));
        until(|| (entries("fd").len() <= before - 17).then_some(()));
    });
}

#[test]
fn exhausted_descriptors_are_named_with_their_fix() {
    alone(&[], || {
        let (tcp, mut sender, mut receiver) = pair("lo=127.0.0.1");
        let (mut listener, address) = tcp.listen(0, &PLAIN).unwrap();
        let mut hoard = hoard();
        stream(&tcp, &mut sender, &mut receiver, [8], |_| ());
        let mut errors = vec![
            tcp.listen(0, &PLAIN).unwrap_err(),
            connect(&tcp, &address).unwrap_err(),
        ];
        hoard.pop();
        let _caller = tcp.connect(0, &PLAIN, &address, &GREETING).unwrap();
        errors.push(until(|| tcp.accept(&mut listener).err()));
        for error in errors {
            let advice = "limit of 32 open descriptors is reached; raise it with `ulimit -n`";
            assert!(error.message.contains(advice), "{error}");
        }
    });
}

#[test]
fn a_lasting_want_of_descriptors_fails_only_new_connections_and_only_while_it_lasts() {
    alone(&[], || {
        let host = Host::default().with("interfaces", "lo=127.0.0.1");
        let tcp = Tcp::open(&host.with("patience", "1")).unwrap();
        let mut listeners = Vec::from_iter((0..19).map(|_| tcp.listen(0, &PLAIN).unwrap()));
        // The first has a port of its own, and the other two share one.
        listeners.drain(1..17);
        let mut pairs = Vec::from_iter(listeners.iter_mut().map(|(listener, address)| {
            let mut sender = connect(&tcp, address).unwrap();
            let mut receiver = accept(&tcp, listener);
            stream(&tcp, &mut sender, &mut receiver, [8], |_| ());
            (sender, receiver)
        }));
        let (mut start, starter) = std::io::pipe().unwrap();
        let child = fork(|| {
            start.read_exact(&mut [0]).unwrap();
            let dial = |index: usize| tcp.connect(0, &PLAIN, &listeners[index].1, &GREETING);
            [0, 1].map(dial).into_iter().all(|sender| {
                let mut sender = sender.unwrap();
                let error = until(|| tcp.established(&mut sender).err());
                error
                    .message
                    .contains("its process has reached its limit of open descriptors")
            })
        });
        limit_descriptors(256);
        let hoard = take_all_descriptors();
        (&starter).write_all(&[0]).unwrap();
        assert!(has_held(child));
        for (sender, receiver) in &mut pairs {
            stream(&tcp, sender, receiver, [8], |_| ());
        }
        drop(hoard);
        for (listener, address) in &mut listeners {
            let mut sender = connect(&tcp, address).unwrap();
            let mut receiver = until(|| tcp.accept(listener).ok()?).0;
            stream(&tcp, &mut sender, &mut receiver, [9 << 20], |_| ());
        }
    });
}

#[test]
fn a_passing_want_of_descriptors_does_not_fail_a_connection() {
    alone(&[], || {
        let (tcp, mut sender, mut receiver) = pair("lo=127.0.0.1");
        let hoard = hoard();
        stream(&tcp, &mut sender, &mut receiver, [100_000; 10], |_| ());
        thread::sleep(Duration::from_millis(200));
        drop(hoard);
        stream(&tcp, &mut sender, &mut receiver, [9 << 20], |_| ());
    });
}

#[test]
fn many_senders_confirm_their_data_with_few_descriptors_to_spare() {
    alone(&[], || {
        let tcp = open("lo=127.0.0.1").unwrap();
        let (mut listener, address) = tcp.listen(0, &PLAIN).unwrap();
        let mut pairs = [(); 60].map(|()| {
            let mut sender = connect(&tcp, &address).unwrap();
            send_now(&tcp, &mut sender, b"small");
            (sender, accept(&tcp, &mut listener))
        });
        limit_descriptors(entries("fd").len() as u64 + 20);
        until(|| {
            let drained = pairs
                .each_mut()
                .map(|pair| tcp.drained(&mut pair.0).unwrap());
            (drained == [true; _]).then_some(())
        });
        for (_, receiver) in &mut pairs {
            assert_eq!(receive_now(&tcp, receiver, 5).unwrap(), b"small");
        }
    });
}

#[test]
fn a_child_forked_at_the_limit_gets_no_file_and_its_own_child_loses_none() {
    alone(&[], || {
        let files = [(); 2].map(|()| CloseOnFork::make(|| fs::File::open("/dev/zero")).unwrap());
        let numbers = files.each_ref().map(|file| file.as_raw_fd());
        // SAFETY: one byte is read into one byte.
        let read = |number| unsafe { libc::read(number, [0u8].as_mut_ptr().cast(), 1) };
        let own = fs::File::open("/dev/zero").unwrap();
        let _hoard = hoard();
        assert!(holds_in_child(|| {
            let are_withheld = numbers.map(read) == [0, 0];
            // SAFETY: the number's owner is not used again in this child.
            unsafe { libc::dup2(own.as_raw_fd(), numbers[1]) };
            are_withheld && holds_in_child(|| read(numbers[1]) == 1)
        }));
    });
}

#[test]
fn a_forked_child_does_no_harm_masks_no_leaving_and_may_connect_anew() {
    alone(&[], || {
        let (tcp, mut sender, mut receiver) = pair("lo=127.0.0.1");
        // SAFETY: the only other threads are the harness's, which waits, and the plugin's.
        let child = unsafe { libc::fork() };
        let mut status = 0;
        if child == 0 {
            let (mut listener, address) = tcp.listen(0, &PLAIN).unwrap();
            let own = (connect(&tcp, &address), accept(&tcp, &mut listener));
            // SAFETY: these calls take no pointers.
            unsafe {
                libc::raise(libc::SIGSTOP);
                drop((own, listener, sender, receiver, tcp));
                libc::_exit(0);
            }
        }
        // SAFETY: the child is this process's own, and `status` is writable.
        unsafe { libc::waitpid(child, &mut status, libc::WUNTRACED) };
        assert!(libc::WIFSTOPPED(status));
        stream(&tcp, &mut sender, &mut receiver, [8, 1 << 20], |_| ());
        drop(sender);
        assert_lost(receive_now(&tcp, &mut receiver, 1).unwrap_err());
        // SAFETY: the child is this process's own and has not been reaped, and `status` is
        // writable.
        unsafe {
            libc::kill(child, libc::SIGCONT);
            libc::waitpid(child, &mut status, 0);
        }
        assert_eq!(status, 0);
    });
}

#[test]
fn time_for_which_both_ends_are_stopped_during_a_break_does_not_count() {
    alone(&[], || {
        let (tcp, proxy, mut sender, mut receiver) = proxied_pair(&PLAIN, "3");
        let mut buffer = [0; 5];
        assert!(receive(&tcp, &mut receiver, &mut buffer).unwrap());
        proxy.path().is_cut = true;
        proxy.path().reset();
        until(|| (proxy.path().connections > 1).then_some(()));
        assert_eq!(test(&tcp, &mut receiver), Ok(vec![]));
        let script = "kill -STOP $PPID; sleep 8; kill -CONT $PPID";
        Command::new("sh").args(["-c", script]).status().unwrap();
        assert_eq!(test(&tcp, &mut receiver), Ok(vec![]));
        proxy.path().is_cut = false;
        send_now(&tcp, &mut sender, b"after");
        complete(&tcp, &mut receiver).unwrap();
        assert_eq!(&buffer, b"after");
    });
}

#[test]
fn a_receiver_that_is_stopped_for_many_times_the_patience_loses_nothing() {
    alone(&[], || {
        let host = Host::default().with("interfaces", "lo=127.0.0.1");
        let tcp = Tcp::open(&host.with("patience", "1")).unwrap();
        let (mut listener, address) = tcp.listen(0, &PLAIN).unwrap();
        let message = pattern(1, 12 << 20);
        let send_all = || {
            let mut sender = connect(&tcp, &address).unwrap();
            let script = format!("kill -STOP {0}; sleep 8; kill -CONT {0}", parent_id());
            let mut debugger = Command::new("sh").args(["-c", &script]).spawn().unwrap();
            send_now(&tcp, &mut sender, b"small");
            send_now(&tcp, &mut sender, &message);
            until(|| tcp.drained(&mut sender).unwrap().then_some(()));
            debugger.wait().unwrap().success()
        };
        let child = fork(send_all);
        let mut receiver = accept(&tcp, &mut listener);
        // This lasts until the stop has come, and so keeps the large message waiting.
        thread::sleep(Duration::from_secs(2));
        assert_eq!(receive_now(&tcp, &mut receiver, 5).unwrap(), b"small");
        assert!(receive_now(&tcp, &mut receiver, message.len()).unwrap() == message);
        assert!(has_held(child));
    });
}

/// Lowers the limit on descriptors to 32, and takes all that are left.
fn hoard() -> Vec<fs::File> {
    limit_descriptors(32);
    take_all_descriptors()
}

fn take_all_descriptors() -> Vec<fs::File> {
    Vec::from_iter(std::iter::from_fn(|| fs::File::open("/dev/null").ok()))
}

fn limit_descriptors(most: u64) {
    let limit = Rlimit {
        current: Some(most),
        ..getrlimit(Resource::Nofile)
    };
    setrlimit(Resource::Nofile, limit).unwrap();
}

fn holds_in_child(check: impl FnOnce() -> bool) -> bool {
    has_held(fork(check))
}

fn fork(check: impl FnOnce() -> bool) -> libc::pid_t {
    // SAFETY: the only other threads are the harness's, which waits, and the plugin's.
    match unsafe { libc::fork() } {
        0 => {
            let holds = catch_unwind(AssertUnwindSafe(check)).unwrap_or(false);
            // SAFETY: it takes no pointers.
            unsafe { libc::_exit((!holds).into()) }
        }
        child => child,
    }
}

fn has_held(child: libc::pid_t) -> bool {
    let mut status = -1;
    // SAFETY: `status` is writable.
    unsafe { libc::waitpid(child, &mut status, 0) };
    status == 0
}

pub fn entries(folder: &str) -> Vec<std::path::PathBuf> {
    let entries = fs::read_dir(format!("/proc/self/{folder}")).unwrap();
    entries.map(|entry| entry.unwrap().path()).collect()
}

/// Runs the body in a process of its own, under the `wrapper` command.
pub fn alone(wrapper: &[&str], body: impl FnOnce()) {
    const CHILD: &str = "TCP_TEST_CHILD";
    if env::var_os(CHILD).is_some() {
        return body();
    }
    let mut command = Command::new("env");
    command.args(wrapper).arg(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]);
    let output = command.env(CHILD, "").output().unwrap();
    let passed = String::from_utf8_lossy(&output.stdout).contains("1 passed");
    assert!(passed, "{}", String::from_utf8_lossy(&output.stderr));
}
