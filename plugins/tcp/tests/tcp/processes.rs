//! What the plugin costs a process. Each test runs itself again as a child.

use std::os::fd::AsRawFd;
use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use anyccl_plugin_api::Net;
use anyccl_socket::Private;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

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
fn a_child_forked_at_the_limit_gets_no_file_and_its_own_child_loses_none() {
    alone(&[], || {
        let files = [(); 2].map(|()| Private::make(|| fs::File::open("/dev/zero")).unwrap());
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
        let (child, mut status) = (unsafe { libc::fork() }, 0);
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
        // SAFETY: as above.
        unsafe {
            libc::kill(child, libc::SIGCONT);
            libc::waitpid(child, &mut status, 0);
        }
        assert_eq!(status, 0);
    });
}

#[test]
fn a_connection_moves_to_another_address_when_its_own_goes_silent() {
    let namespace = ["unshare", "--map-root-user", "--net"];
    let run = |command: &str| {
        let path = format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap_or_default());
        let status = Command::new("sh")
            .args(["-ec", command])
            .env("PATH", path)
            .status();
        status.is_ok_and(|status| status.success())
    };
    if !run(&format!("{} ip link set lo up", namespace.join(" "))) {
        assert!(env::var_os("CI").is_none(), "CI cannot make namespaces");
        return eprintln!("skipped: this needs user namespaces and iproute2");
    }
    alone(&namespace, || {
        assert!(run(
            "ip link set lo up; ip address add 192.0.2.1 dev lo; ip address add 192.0.2.2 dev lo"
        ));
        let (tcp, mut sender, mut receiver) = pair("a=192.0.2.1,b=192.0.2.2");
        stream(&tcp, &mut sender, &mut receiver, [8, 9 << 20], |_| ());
        assert!(run("ip address del 192.0.2.1/32 dev lo"));
        stream(&tcp, &mut sender, &mut receiver, [8, 9 << 20, 8], |_| ());
    });
}

/// Lowers the limit on descriptors to 32, and takes all that are left.
fn hoard() -> Vec<fs::File> {
    let limit = Rlimit {
        current: Some(32),
        ..getrlimit(Resource::Nofile)
    };
    setrlimit(Resource::Nofile, limit).unwrap();
    Vec::from_iter(std::iter::from_fn(|| fs::File::open("/dev/null").ok()))
}

fn holds_in_child(check: impl FnOnce() -> bool) -> bool {
    let mut status = -1;
    // SAFETY: the checks make only system calls, and `status` is writable.
    unsafe {
        match libc::fork() {
            0 => libc::_exit((!check()).into()),
            child => libc::waitpid(child, &mut status, 0),
        };
    }
    status == 0
}

fn entries(folder: &str) -> Vec<std::path::PathBuf> {
    let entries = fs::read_dir(format!("/proc/self/{folder}")).unwrap();
    entries.map(|entry| entry.unwrap().path()).collect()
}

/// Runs the body in a process of its own, under the `wrapper` command.
fn alone(wrapper: &[&str], body: impl FnOnce()) {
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
