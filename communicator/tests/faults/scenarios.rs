//! Faults that a healthy job, or its healthy part, must outlast.

use std::thread::sleep;
use std::time::Duration;

use rustix::process::Signal;

use crate::network::Network;
use crate::script::{Job, on_hosts, on_loopback};

const SILENCE: [(&str, &str); 1] = [("ANYCCL_SILENCE_TIMEOUT", "4")];
/// Longer than that, and than what a rank gives one that has left.
const BEYOND_SILENCE: Duration = Duration::from_secs(6);
const BEYOND_GRACE: Duration = Duration::from_millis(2500);

/// Rank `r` runs on host `hosts[r]`.
fn start(network: &Network, hosts: &[usize], variables: &[(&str, &str)]) -> Job {
    Job::start(hosts.len(), variables, |command, rank| {
        network.place(command, hosts[rank])
    })
}

#[test]
fn a_host_that_comes_back_too_late_accuses_no_one_and_the_others_shrink() {
    on_hosts(4, |network| {
        let mut job = start(&network, &[0, 1, 1, 2, 3], &SILENCE);
        let all = [0, 1, 2, 3, 4];
        let cut = [1, 2];
        let others = [0, 3, 4];
        job.expect(&all, "sum", "ok");
        network.set_cut(1, true);
        job.expect(
            &cut,
            "await-failure",
            "cut off from most of the other ranks",
        );
        job.expect(&others, "sum", "on host h1");
        network.set_cut(1, false);
        // Time for what it could not say to arrive.
        sleep(BEYOND_SILENCE);
        job.expect(&others, "lost", "ok [1, 2]");
        job.expect(&others, "shrink", "ok");
        job.expect(&others, "sum", "ok");
    });
}

#[test]
fn resets_and_refusals_end_no_job_but_a_death_still_does() {
    on_hosts(3, |network| {
        let mut job = start(&network, &[0, 1, 2], &[("ANYCCL_SILENCE_TIMEOUT", "0")]);
        // First while links are made, and then while they are used.
        for _ in 0..2 {
            network.set_rejected(1, true);
            job.tell(&[0, 1, 2], "sum");
            sleep(BEYOND_GRACE);
            network.set_rejected(1, false);
            job.expect_answers(3, "ok");
        }
        sleep(BEYOND_GRACE);
        job.signal(&[1], Signal::KILL);
        job.expect(&[0, 2], "await-failure", "rank 1 on host h1 died");
    });
}

#[test]
fn a_stopped_rank_is_named_and_waited_for_while_its_host_answers() {
    on_hosts(2, |network| {
        let mut job = start(&network, &[0, 0, 1], &SILENCE);
        job.signal(&[2], Signal::STOP);
        job.tell(&[0, 1, 2], "sum");
        job.await_warning("rank 2 on host h1 has been stopped");
        sleep(BEYOND_SILENCE);
        job.signal(&[2], Signal::CONT);
        job.expect_answers(3, "ok");

        job.signal(&[2], Signal::STOP);
        network.set_cut(1, true);
        job.expect(
            &[0, 1],
            "await-failure",
            "rank 2 on host h1 has been silent",
        );
    });
}

#[test]
fn a_job_that_is_stopped_as_a_whole_while_it_makes_links_goes_on() {
    on_hosts(2, |network| {
        let mut job = start(&network, &[0, 1], &[("ANYCCL_SILENCE_TIMEOUT", "5")]);
        network.set_rejected(1, true);
        job.tell(&[0, 1], "sum");
        sleep(Duration::from_millis(300));
        job.signal(&[0, 1], Signal::STOP);
        sleep(BEYOND_SILENCE);
        job.signal(&[0, 1], Signal::CONT);
        sleep(Duration::from_millis(200));
        network.set_rejected(1, false);
        job.expect_answers(2, "ok");
    });
}

#[test]
fn a_broadcast_outlasts_a_root_that_exits_without_destroying() {
    on_loopback(|| {
        let cases = [("shm", "exit 0"), ("tcp", "exit 0"), ("shm", "_exit")];
        let mut jobs = cases.map(|(transport, end)| {
            let mut job = Job::start(3, &[("ANYCCL_TRANSPORTS", transport)], |_, _| ());
            job.tell(&[0], &format!("broadcast 100 {end}"));
            job.await_exit(0);
            job
        });
        sleep(BEYOND_GRACE);
        jobs[0].expect(&[1, 2], "check", "ok");
        for job in &mut jobs {
            job.expect(&[1, 2], "broadcast 100", "ok");
            job.expect(&[1, 2], "broadcast 100", "rank 0 on host");
        }
    });
}

#[test]
fn a_rank_that_exits_with_an_error_fails_those_that_do_not_need_it() {
    on_loopback(|| {
        let mut job = Job::start(2, &[], |_, _| ());
        job.tell(&[1], "exit 1");
        job.expect(&[0], "await-failure", "died");
    });
}

#[test]
fn a_rank_that_exits_at_once_on_a_failure_still_tells_the_others_why() {
    on_loopback(|| {
        for _ in 0..5 {
            let mut job = Job::start(3, &[], |_, _| ());
            job.tell(&[1], "fail-and-exit");
            job.expect(&[0, 2], "await-failure", "the loss is not a number");
        }
    });
}

#[test]
fn a_rank_that_has_sent_to_one_that_died_does_not_finish_well() {
    on_loopback(|| {
        let mut job = Job::start(2, &[("ANYCCL_TRANSPORTS", "tcp")], |_, _| ());
        job.expect(&[0], "broadcast 100", "ok");
        job.signal(&[1], Signal::KILL);
        while job.ask(0, "lost") != "ok [1]" {
            sleep(Duration::from_millis(20));
        }
        sleep(BEYOND_GRACE);
        job.expect(&[0], "finish", "rank 1 on host");
    });
}

#[test]
fn a_finished_call_crosses_a_slow_network_after_an_exit_or_an_abort() {
    on_hosts(2, |network| {
        for end in ["exit 0", "abort"] {
            let mut job = start(&network, &[0, 1], &[("ANYCCL_CHUNK_BYTES", "64K")]);
            network.set_rate(0, "2mbit");
            job.tell(&[0], &format!("broadcast 100000 {end}"));
            job.expect(&[1], "broadcast 100000", "ok");
            job.await_exit(0);
        }
    });
}

#[test]
fn a_rank_that_cannot_listen_in_a_split_tells_the_others_why() {
    on_hosts(3, |network| {
        let settings = [("ANYCCL_TRANSPORTS", "tcp")];
        let mut job = Job::start(3, &settings, |rank, host| {
            network.place(rank, host);
            // Two are the parent's, and the third goes to the child's control plane.
            if host == 1 {
                rank.env("ANYCCL_PORT_RANGE", "20000-20002");
            }
        });
        job.expect(&[0, 1, 2], "copy 1", "widen ANYCCL_PORT_RANGE");
        job.expect(&[0, 1, 2], "sum", "ok");
    });
}
