//! A child is forked while other threads are inside the library, and must not wait for them.

use std::os::unix::process::parent_id;
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{fs, thread};

use anyccl::{Runtime, Settings};
use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::process::{Pid, WaitOptions, waitpid};
use {anyccl_cpu as _, anyccl_shm as _};

fn runtime(variables: &[(&str, &str)]) -> Runtime {
    let base = [
        ("NCCL_SOCKET_IFNAME", "lo"),
        ("NCCL_DEBUG_FILE", "/dev/null"),
    ];
    Runtime::new(Settings::load_with(&[&base, variables].concat()).unwrap()).unwrap()
}

/// Whether `body` gave `true` in a forked child, which is ended if it hangs.
fn in_child(body: impl FnOnce() -> bool) -> bool {
    // SAFETY: the child runs only `body`, and leaves without returning to the test harness.
    let child = unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(30);
            libc::_exit((!body()).into());
        }
        child
    };
    let ended = waitpid(Pid::from_raw(child), WaitOptions::empty());
    ended.unwrap().unwrap().1.exit_status() == Some(0)
}

#[test]
fn a_child_opens_devices_and_transports_while_its_parent_is_opening_one() {
    let folder = tempfile::tempdir().unwrap();
    let pipe = folder.path().join("pipe");
    let source = folder.path().join("slow.c");
    mkfifoat(CWD, &pipe, Mode::RWXU).unwrap();
    // Opening it, in this process, lasts until the pipe is closed.
    let plugin = format!(
        r#"#include <fcntl.h>
        #include <unistd.h>
        #include "anyccl_plugin.h"
        static const char *why(void) {{ return "it is for one test"; }}
        static AnycclStatus wait(const AnycclHostTable *host, void **context) {{
            char byte;
            if (getppid() == {}) read(open({pipe:?}, O_RDONLY), &byte, 1);
            return ANYCCL_STATUS_UNAVAILABLE;
        }}
        static const AnycclNetTable net = {{.open = wait}};
        static const AnycclPlugin plugin = {{1, "1", why, NULL, &net}};
        const AnycclPlugin *anyccl_plugin_slow(uint32_t level) {{ return &plugin; }}"#,
        parent_id()
    );
    fs::write(&source, plugin).unwrap();
    let include = concat!("-I", env!("CARGO_MANIFEST_DIR"), "/../plugin-api/include");
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-w", include, "-o"]);
    compiler.args([folder.path().join("libanyccl_slow.so"), source]);
    assert!(compiler.status().unwrap().success());

    let runtime = runtime(&[
        ("ANYCCL_PLUGIN_PATH", folder.path().to_str().unwrap()),
        ("ANYCCL_TRANSPORTS", "slow,shm"),
    ]);
    thread::scope(|scope| {
        scope.spawn(|| runtime.transport_names());
        let _while_it_opens = fs::File::create(&pipe).unwrap();
        assert!(in_child(|| {
            let names = runtime.transport_names();
            runtime.device("cpu", 0).is_ok() && names == Ok(vec!["shm".into()])
        }));
    });
}

#[test]
fn a_child_logs_while_its_parent_does() {
    runtime(&[]);
    let is_over = AtomicBool::new(false);
    let log = || tracing::warn!("a line");
    // The first line from any place registers that place, under a lock of `tracing`'s own.
    log();
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                log();
            }
        });
        let all_ended = (0..100).all(|_| {
            in_child(|| {
                log();
                true
            })
        });
        is_over.store(true, Relaxed);
        assert!(all_ended);
    });
}
