//! Many idle communicators, which give up their sockets and memory and still notice every fault.

use rustix::process::Signal;

use crate::script::{Job, on_hosts, on_loopback};

const ALL: [usize; 3] = [0, 1, 2];
const COPIES: usize = 48;
const SETTINGS: [(&str, &str); 4] = [
    // Otherwise glibc keeps freed memory, more or less by chance.
    ("MALLOC_MMAP_THRESHOLD_", "65536"),
    ("ANYCCL_TRANSPORTS", "tcp"),
    ("ANYCCL_TCP_IDLE_CONNECTIONS", "2"),
    ("ANYCCL_SILENCE_TIMEOUT", "8"),
];

/// The first 16 communicators keep two ports each. In use, each has a dozen sockets and over 2 MiB.
fn await_rest(job: &Job) {
    for rank in ALL {
        job.await_at_most(rank, 100, 60);
    }
}

#[test]
fn they_go_on_and_end_and_lose_no_rank() {
    on_loopback(|| {
        let mut job = Job::start(ALL.len(), &SETTINGS, |_, _| ());
        job.expect(&ALL, &format!("copy {COPIES}"), "ok");
        for _ in 0..2 {
            job.expect(&ALL, "each large-sum", "ok");
            await_rest(&job);
        }
        job.tell(&[2], "exit 0");
        job.await_exit(2);
        job.expect(&[1], "each destroy", "ok");
        job.expect(&[0], "each check", "ok");
        job.expect(&[0], "each lost", "ok [2]");
    });
}

#[test]
fn each_names_a_rank_that_has_died_on_another_host() {
    on_hosts(3, |network| {
        let mut job = Job::start(ALL.len(), &SETTINGS, |rank, host| network.place(rank, host));
        job.expect(&ALL, &format!("copy {COPIES}"), "ok");
        job.expect(&ALL, "each sum", "ok");
        await_rest(&job);
        job.signal(&[1], Signal::KILL);
        job.expect(&[0, 2], "each await-failure", "rank 1 on host h1 died");
    });
}

#[test]
fn a_rank_that_aborts_while_its_peers_are_stopped_is_not_taken_for_dead() {
    on_loopback(|| {
        let mut job = Job::start(ALL.len(), &SETTINGS, |_, _| ());
        job.expect(&ALL, "copy 24", "ok");
        job.expect(&ALL, "each sum", "ok");
        await_rest(&job);
        job.signal(&[0, 1], Signal::STOP);
        job.expect(&[2], "each give-up", "ok");
        job.signal(&[0, 1], Signal::CONT);
        job.expect(&[0, 1], "each await-exit 2", "aborted its communicator");
    });
}

#[test]
fn a_lack_of_descriptors_fails_only_the_one_that_needs_a_new_connection() {
    const CAUSE: &str = "its process has reached its limit of open descriptors";
    on_loopback(|| {
        let mut job = Job::start(ALL.len(), &SETTINGS, |_, _| ());
        job.expect(&ALL, &format!("copy {COPIES}"), "ok");
        await_rest(&job);
        // A socket that closed later would give its descriptor back.
        job.await_steady_descriptors(1);
        job.expect(&[1], "take-all-descriptors", "ok");
        job.expect(&[0], "last sum", CAUSE);
        // The control plane's shared port has then failed for over five seconds too.
        std::thread::sleep(std::time::Duration::from_secs(1));
        job.expect(&[1], "each check", "ok");
        job.expect(&[1], "free-descriptors", "ok");
        job.expect(&[1], "last await-failure", CAUSE);
        job.expect(&[2], "last await-failure", CAUSE);
        job.expect(&ALL, "each sum", "ok");
        job.expect(&ALL, "copy 1", "ok");
        job.expect(&ALL, "last sum", "ok");
    });
}

#[test]
#[ignore = "its 64 processes would starve the other tests; run it with `make test-scale`"]
fn those_split_from_a_large_one_rest_at_once_outlive_it_and_name_a_death() {
    const SIZE: usize = 64;
    on_loopback(|| {
        let all = Vec::from_iter(0..SIZE);
        let mut job = Job::start(SIZE, &[], |_, _| ());
        let alone = job.descriptors(1);
        job.expect(&all, "copy 2", "ok");
        // Each copy keeps its three listeners, and none of its eleven sockets.
        job.await_at_most(1, alone + 6, 60);
        job.expect(&all, "give-up", "ok");
        job.expect(&all, "each sum", "ok");
        // One copy now watches in the parent's place, and both ends may have dialled for that.
        job.await_at_most(1, alone + 3 + 11, 60);
        job.signal(&[SIZE - 1], Signal::KILL);
        job.expect(&all[..SIZE - 1], "each await-failure", "rank 63 on host");
    });
}
