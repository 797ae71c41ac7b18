//! A job whose ranks do what a test tells them, one line at a time, and answer `ok` or an error.

use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use anyccl::{Call, Cancel, Collective, Communicator, Error, Group, Op, Rank, Result, Runtime};
use rustix::process::{Pid, Resource, Signal, getrlimit, kill_process, setrlimit};
use tempfile::NamedTempFile;

use crate::hosts::{Tools, UNSHARE};
use crate::network::Network;
use crate::process::{Ranks, hear, join_on_cpu, say};
use crate::round::Fault;
use crate::{ROLE, again};

pub struct Job {
    ranks: Ranks,
    log: NamedTempFile,
}

/// Runs a test whose ranks share this host.
pub fn on_loopback(test: impl FnOnce()) {
    match env::var(ROLE)
        .ok()
        .as_deref()
        .and_then(|role| role.split_once('/'))
    {
        Some((rank, size)) => obey(Rank(rank.parse().unwrap()), size.parse().unwrap()),
        None => test(),
    }
}

/// Runs a test in a network of its own.
pub fn on_hosts(hosts: usize, test: impl FnOnce(Network)) {
    if env::var_os(ROLE).is_some() {
        return on_loopback(|| test(Network::new(hosts)));
    }
    if Tools::find().allow(Fault::Cut) {
        let output = again(&UNSHARE).env(ROLE, "referee").output().unwrap();
        let passed = String::from_utf8_lossy(&output.stdout).contains("1 passed");
        assert!(passed, "{}", String::from_utf8_lossy(&output.stderr));
    }
}

impl Job {
    /// Returns once all have joined. `place` may move a rank to a host.
    pub fn start(
        size: usize,
        variables: &[(&str, &str)],
        place: impl Fn(&mut Command, usize),
    ) -> Self {
        let log = NamedTempFile::new().unwrap();
        let ranks = Ranks::start((0..size).map(|rank| {
            let mut command = again(&[]);
            command.env(ROLE, format!("{rank}/{size}"));
            command
                .env("NCCL_SOCKET_IFNAME", "lo")
                .env("ANYCCL_DEBUG_FILE", log.path());
            place(command.envs(variables.iter().copied()), rank);
            command
        }));
        ranks.hear_all();
        Self { ranks, log }
    }

    pub fn tell(&mut self, ranks: &[usize], order: &str) {
        ranks.iter().for_each(|&rank| self.ranks.tell(rank, order));
    }

    /// The next answers, of as many ranks.
    pub fn answers(&self, count: usize) -> Vec<String> {
        let lines = std::iter::repeat_with(|| self.ranks.hear().1);
        lines.flatten().take(count).collect()
    }

    pub fn ask(&mut self, rank: usize, order: &str) -> String {
        self.tell(&[rank], order);
        self.answers(1).remove(0)
    }

    /// Has these ranks obey, and requires `words` in each answer.
    #[track_caller]
    pub fn expect(&mut self, ranks: &[usize], order: &str, words: &str) {
        self.tell(ranks, order);
        self.expect_answers(ranks.len(), words);
    }

    #[track_caller]
    pub fn expect_answers(&self, count: usize, words: &str) {
        let answers = self.answers(count);
        let are_right = answers.iter().all(|answer| {
            answer.starts_with("ok") == words.starts_with("ok") && answer.contains(words)
        });
        assert!(are_right, "{answers:#?}\n{}", self.log());
    }

    pub fn signal(&self, ranks: &[usize], signal: Signal) {
        for &rank in ranks {
            kill_process(Pid::from_child(&self.ranks.children[rank]), signal).unwrap();
        }
    }

    pub fn await_exit(&mut self, rank: usize) {
        self.ranks.children[rank].wait().unwrap();
    }

    /// Waits until a rank has at most so many descriptors, and MiB of anonymous memory.
    pub fn await_at_most(&self, rank: usize, descriptors: usize, memory: usize) {
        let own = format!("/proc/{}", self.ranks.children[rank].id());
        let mut used = (0, 0);
        let has_come = (0..1200).any(|_| {
            thread::sleep(Duration::from_millis(100));
            let status = fs::read_to_string(format!("{own}/status")).unwrap();
            let mut words = status
                .split_whitespace()
                .skip_while(|&word| word != "RssAnon:");
            let kib: usize = words.nth(1).unwrap().parse().unwrap();
            used = (self.descriptors(rank), kib >> 10);
            used.0 <= descriptors && used.1 <= memory
        });
        assert!(has_come, "it keeps {used:?}");
    }

    pub fn descriptors(&self, rank: usize) -> usize {
        let folder = format!("/proc/{}/fd", self.ranks.children[rank].id());
        fs::read_dir(folder).unwrap().count()
    }

    /// Waits until a rank has neither opened nor closed a descriptor for three seconds.
    pub fn await_steady_descriptors(&self, rank: usize) {
        let has_come = (0..40).any(|_| {
            let before = self.descriptors(rank);
            thread::sleep(Duration::from_secs(3));
            self.descriptors(rank) == before
        });
        assert!(has_come, "they keep changing");
    }

    pub fn await_warning(&self, words: &str) {
        let has_come = (0..6000).any(|_| {
            thread::sleep(Duration::from_millis(20));
            self.log().contains(words)
        });
        assert!(has_come, "{}", self.log());
    }

    fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }
}

fn obey(rank: Rank, size: u32) {
    let mut comm = Some(join_on_cpu(&Runtime::from_env().unwrap(), rank, size));
    say("joined");
    let mut copies = Vec::new();
    let mut hoard = Vec::new();
    while let Some(line) = hear() {
        let outcome = match *Vec::from_iter(line.split(' ')) {
            ["copy", count] => (0..count.parse().unwrap()).try_fold(String::new(), |_, _: u32| {
                let original = comm.as_ref().unwrap();
                copies.push(original.split(Some(0), 0, &Cancel::default())?);
                Ok(String::new())
            }),
            ["take-all-descriptors"] => {
                let mut limit = getrlimit(Resource::Nofile);
                limit.current = Some(1024);
                setrlimit(Resource::Nofile, limit).unwrap();
                hoard.extend(std::iter::from_fn(|| fs::File::open("/dev/null").ok()));
                Ok(String::new())
            }
            ["free-descriptors"] => {
                hoard.clear();
                Ok(String::new())
            }
            ["last", ref order @ ..] => {
                let mut last = copies.pop().unwrap();
                perform(&mut last, order)
            }
            // The answer is that of the copies, unless they differ in more than who has noticed.
            ["each", ref order @ ..] => {
                let answers = copies.iter_mut().map(|copy| perform(copy, order));
                let mut answers = Vec::from_iter(answers);
                let cause = |error: &Error| error.to_string().rsplit(": ").next().map(String::from);
                answers.dedup_by_key(|answer| answer.as_ref().cloned().map_err(cause));
                match answers.len() {
                    1 => answers.remove(0),
                    count => Err(Error::usage(format_args!("{count} different answers"))),
                }
            }
            ref order => perform(&mut comm, order),
        };
        match outcome {
            Ok(answer) => say(format_args!("ok {answer}")),
            Err(error) => say(error),
        }
    }
    std::process::exit(1);
}

fn perform(slot: &mut Option<Communicator>, order: &[&str]) -> Result<String> {
    let comm = slot.as_ref().unwrap();
    match *order {
        ["sum"] => {
            let mut data = vec![1u32; 1000];
            comm.all_reduce(&mut data, Op::Sum)?;
            assert_eq!(data, vec![comm.size(); 1000]);
        }
        // From rank 0, which leaves as soon as its stream is done if it is told how.
        ["broadcast", count, ref then @ ..] => {
            let sent = Vec::from_iter(0..count.parse::<u32>().unwrap());
            let mut data = Vec::from_iter(
                sent.iter()
                    .map(|&value| value * u32::from(comm.rank() == Rank(0))),
            );
            let call = Call::in_place(Collective::Broadcast(Rank(0)), &mut data);
            if then.is_empty() {
                comm.run(call).and_then(|()| comm.check())?;
                assert!(data == sent);
                return Ok(String::new());
            }
            let stream = comm.device().stream()?;
            let mut group = Group::new();
            // SAFETY: the stream and the buffer outlive the wait that follows.
            unsafe {
                group
                    .add_on(comm, call, stream.raw())
                    .and_then(|()| group.enqueue())
            }?;
            stream.synchronize()?;
            return perform(slot, then);
        }
        ["large-sum"] => {
            let mut data = Vec::from_iter(0..1u32 << 18);
            comm.all_reduce(&mut data, Op::Sum)?;
            assert!(data.into_iter().eq((0..1 << 18).map(|i| i * comm.size())));
        }
        ["destroy"] => *slot = None,
        ["give-up"] => {
            comm.abort();
            *slot = None;
        }
        ["await-exit", rank] => loop {
            comm.check_present(Rank(rank.parse().unwrap()))?;
            thread::sleep(Duration::from_millis(20));
        },
        ["check"] => comm.check()?,
        ["finish"] => comm.finish()?,
        ["await-failure"] => loop {
            comm.check()?;
            thread::sleep(Duration::from_millis(20));
        },
        ["lost"] => {
            return Ok(format!(
                "{:?}",
                Vec::from_iter(comm.lost_ranks().iter().map(|r| r.0))
            ));
        }
        ["shrink"] => {
            comm.revoke();
            *slot = Some(comm.shrink(&comm.lost_ranks(), &Cancel::default())?);
        }
        ["abort"] => {
            comm.abort();
            *slot = None;
            std::process::exit(0);
        }
        ["fail-and-exit"] => {
            comm.fail("the loss is not a number");
            std::process::exit(1);
        }
        ["exit", status] => std::process::exit(status.parse().unwrap()),
        // SAFETY: it takes no pointer.
        ["_exit"] => unsafe { libc::_exit(0) },
        _ => panic!("there is no order {order:?}"),
    }
    Ok(String::new())
}
