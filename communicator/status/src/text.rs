//! A status for people: first whom the ranks wait for, then the ranks, then their paths. Ranks have
//! their numbers in the whole job, as in errors.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fmt::{self, Formatter};

use crate::{
    Communicator, Counters, Evidence, Job, RankStatus, State, Status, Straggler, printable,
};

/// Displays a status.
pub struct Text<'a>(pub &'a Status, pub Detail);

/// How much of a large job is shown.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    /// The communicators, ranks and paths that say the most.
    Brief,
    /// All of them.
    All,
}

const MOST_COMMUNICATORS: usize = 4;
const MOST_STRAGGLERS: usize = 4;
const MOST_RANKS: usize = 12;
const MOST_PATHS: usize = 6;

impl fmt::Display for Text<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self(status, detail) = *self;
        let mut lines = Lines(Vec::new(), detail);
        for job in &status.jobs {
            lines.job(job);
        }
        for each in &status.joining {
            let job = each.job.as_ref().map(|name| format!(" of job {name:?}"));
            lines.0.push(format!(
                "Rank {} of {}{} (process {} on host {}) has waited {} for the others to join.",
                each.rank,
                each.size,
                job.unwrap_or_default(),
                each.pid,
                each.host,
                time(each.seconds),
            ));
        }
        lines.0.extend(status.problems.iter().cloned());
        if lines.0.is_empty() {
            return writeln!(f, "No anyccl job of this user is running on this host.");
        }
        lines.0.pop_if(|line| line.is_empty());
        (lines.0.iter()).try_for_each(|line| writeln!(f, "{}", printable(line)))
    }
}

struct Lines(Vec<String>, Detail);

impl Lines {
    fn job(&mut self, job: &Job) {
        let ranks = job.communicators.iter().flat_map(|each| &each.ranks);
        let hosts = BTreeSet::from_iter(ranks.filter_map(RankStatus::host));
        let name = job.name.as_ref().map(|name| format!(" {name:?}"));
        self.0.push(format!(
            "Job{}: {} on {}",
            name.unwrap_or_default(),
            count(job.communicators.len(), "communicator"),
            count(hosts.len(), "host"),
        ));
        let shown = self.limit(job.communicators.len(), MOST_COMMUNICATORS);
        for communicator in &job.communicators[..shown] {
            self.0.push(String::new());
            self.communicator(communicator);
        }
        self.left_out(job.communicators.len() - shown, "communicator");
        self.0.push(String::new());
    }

    fn communicator(&mut self, communicator: &Communicator) {
        let name = communicator.name.as_ref().map(|name| format!(" {name:?}"));
        self.0.push(format!(
            "Communicator {}{}: {}",
            communicator.id,
            name.unwrap_or_default(),
            census(communicator),
        ));
        let stragglers = &communicator.stragglers;
        let shown = self.limit(stragglers.len(), MOST_STRAGGLERS);
        for straggler in &stragglers[..shown] {
            self.0.extend(verdict(communicator, straggler));
        }
        self.left_out(stragglers.len() - shown, "straggler");
        if communicator.stalled && stragglers.is_empty() {
            let line =
                "  The ranks wait for each other: their calls differ, or data is not arriving.";
            self.0.push(line.into());
        }
        let mut failures = communicator.answered().filter_map(|r| r.failure.as_ref());
        (self.0).extend(failures.next().map(|error| format!("  Failed: {error}")));
        self.ranks(communicator);
        self.paths(communicator);
    }

    fn ranks(&mut self, communicator: &Communicator) {
        let shown = self.limit(communicator.ranks.len(), MOST_RANKS);
        let mut ranks = Vec::from_iter((0..).zip(&communicator.ranks));
        let is_cut = shown < ranks.len();
        ranks.sort_by_cached_key(|&(number, rank)| {
            let place = (communicator.stragglers.iter()).position(|each| each.rank == number);
            let share = rank.counters().filter(|_| is_cut);
            (
                place.unwrap_or(usize::MAX),
                rank.counters().is_some() || rank.state() == State::Left,
                share.map(|rank| (rank.wait_share * 100.0) as u32),
            )
        });
        let rows = (ranks[..shown].iter()).map(|(_, rank)| row(communicator, rank));
        let heading = "RANK HOST PID DEVICE TRANSPORT WAITS SENT RATE RESENT NOW";
        self.table(heading, rows.collect());
        self.left_out(ranks.len() - shown, "rank");
    }

    fn paths(&mut self, communicator: &Communicator) {
        let paths = (communicator.answered()).flat_map(|r| r.paths.iter().map(move |p| (r, p)));
        let mut paths = Vec::from_iter(paths);
        let shown = self.limit(paths.len(), MOST_PATHS);
        if shown < paths.len() {
            paths.sort_by_key(|(_, path)| path.order());
        } else {
            paths.sort_by_key(|(rank, path)| (rank.rank, path.peer));
        }
        let rows = paths[..shown].iter().map(|(rank, path)| {
            vec![
                format!("{} -> {}", rank.job_rank, job_rank(communicator, path.peer)),
                path.transport.clone(),
                path.port.clone().unwrap_or("-".into()),
                bytes(path.bytes_sent as f64),
                bytes(path.bytes_per_second) + "/s",
                bytes(path.bytes_resent as f64),
            ]
        });
        self.table("PATH TRANSPORT PORT SENT RATE RESENT", rows.collect());
        self.left_out(paths.len() - shown, "path");
    }

    fn table(&mut self, heading: &str, mut rows: Vec<Vec<String>>) {
        if rows.is_empty() {
            return;
        }
        rows.insert(0, heading.split(' ').map(String::from).collect());
        // Before they are measured.
        (rows.iter_mut().flatten()).for_each(|cell| *cell = printable(cell));
        let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
        let widths = Vec::from_iter((0..rows[0].len()).filter_map(width));
        self.0.push(String::new());
        for row in &rows {
            let pad = |(cell, width): (&String, &usize)| {
                format!("  {cell}{}", " ".repeat(width - cell.chars().count()))
            };
            let line = String::from_iter(row.iter().zip(&widths).map(pad));
            self.0.push(line.trim_end().into());
        }
    }

    fn limit(&self, all: usize, most: usize) -> usize {
        match self.1 {
            Detail::Brief => all.min(most),
            Detail::All => all,
        }
    }

    fn left_out(&mut self, number: usize, noun: &str) {
        if number > 0 {
            let more = count(number, &format!("more {noun}"));
            self.0.push(format!("  and {more}, which --all shows"));
        }
    }
}

/// Such as `8 ranks (7 waiting, 1 idle)`.
fn census(communicator: &Communicator) -> String {
    let mut states = Vec::from_iter(communicator.ranks.iter().map(|rank| rank.state().name()));
    states.sort();
    let mut runs = Vec::from_iter(states.chunk_by(|a, b| a == b));
    runs.sort_by_key(|run| Reverse(run.len()));
    let words = |run: &&[&str]| format!("{} {}", run.len(), run[0].replace('_', " "));
    let runs = Vec::from_iter(runs.iter().map(words)).join(", ");
    format!("{} ({runs})", count(states.len(), "rank"))
}

fn verdict(communicator: &Communicator, straggler: &Straggler) -> Option<String> {
    let rank = communicator.ranks.get(straggler.rank as usize)?;
    let host = rank.host().map(|host| format!(" on host {host}"));
    let who = format!("rank {}{}", rank.job_rank(), host.unwrap_or_default());
    let why = match (&straggler.waits_in, straggler.evidence, rank.counters()) {
        (Some(other), ..) => format!("it waits in communicator {other}"),
        (_, Evidence::FewerCalls, Some(own)) => {
            let most = communicator
                .answered()
                .filter_map(|r| r.collectives)
                .max()?;
            let made = count(own.collectives? as usize, "collective");
            format!("it has made {made}, and others {most}")
        }
        (_, Evidence::WaitShare, Some(own)) => {
            let waits = communicator.answered().flat_map(|rank| &rank.waits);
            let waits = waits.filter(|wait| wait.peer == straggler.rank);
            let most = waits.fold(0.0, |most, wait| wait.share.max(most));
            let (most, own) = (percent(most), percent(own.wait_share));
            format!("a peer waits for it {most} of the time, and it waits {own}")
        }
        _ => now(communicator, rank),
    };
    Some(format!("  Waiting for {who}: {why}"))
}

fn row(communicator: &Communicator, rank: &RankStatus) -> Vec<String> {
    let unknown = || String::from("-");
    let mut row = vec![
        rank.job_rank().to_string(),
        rank.host().map_or_else(unknown, String::from),
    ];
    match rank {
        RankStatus::Answered(own) => {
            let vendor = own.uses_vendor.then_some("vendor");
            let transports = own.transports.iter().map(String::as_str).chain(vendor);
            let transports = Some(Vec::from_iter(transports).join(","));
            row.extend([
                own.pid.to_string(),
                own.device.clone(),
                (transports.filter(|all| !all.is_empty())).unwrap_or_else(unknown),
                percent(own.wait_share),
                bytes(own.bytes_sent as f64),
                bytes(own.bytes_per_second) + "/s",
                bytes(own.bytes_resent as f64),
            ]);
        }
        RankStatus::Absent { member, .. } => {
            row.extend([unknown(), member.device.clone().unwrap_or_else(unknown)]);
            row.extend(std::iter::repeat_with(unknown).take(5));
        }
    }
    row.push(now(communicator, rank));
    row
}

/// What a rank is doing.
fn now(communicator: &Communicator, rank: &RankStatus) -> String {
    let state = rank.state().name().replace('_', " ");
    let own = match rank {
        RankStatus::Answered(own) => own,
        RankStatus::Absent { member, .. } => return member.failure.clone().unwrap_or(state),
    };
    let still = time(own.still_seconds);
    match (own.state, &own.call) {
        (State::Waiting, call) => {
            let call = call.as_ref().map(|call| format!(" in {call}"));
            let peers = awaited(communicator, own);
            format!("waiting {still} for {peers}{}", call.unwrap_or_default())
        }
        (State::Idle, None) => format!("no call yet, for {still}"),
        (State::Idle, Some(call)) => format!("no call for {still}, since {call}"),
        (State::Queued, Some(call)) => format!("its stream has not come to {call}, for {still}"),
        (State::Running, Some(call)) => format!("running {call}"),
        _ => state,
    }
}

fn awaited(communicator: &Communicator, own: &Counters) -> String {
    let name = |&peer| job_rank(communicator, peer).to_string();
    let first = Vec::from_iter(own.awaits.iter().take(3).map(name)).join(", ");
    match own.awaits.len() {
        1 => format!("rank {first}"),
        0..=3 => format!("ranks {first}"),
        all => format!("ranks {first} and {} more", all - 3),
    }
}

fn job_rank(communicator: &Communicator, rank: u32) -> u32 {
    (communicator.ranks.get(rank as usize)).map_or(rank, RankStatus::job_rank)
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}

fn time(seconds: f64) -> String {
    match seconds {
        ..10.0 => format!("{seconds:.1} s"),
        ..600.0 => format!("{seconds:.0} s"),
        _ => format!("{:.0} min", seconds / 60.0),
    }
}

fn bytes(mut amount: f64) -> String {
    let mut unit = "B";
    for larger in ["kB", "MB", "GB", "TB", "PB"] {
        if amount >= 999.5 {
            (amount, unit) = (amount / 1000.0, larger);
        }
    }
    let decimals = usize::from(amount < 99.95 && unit != "B");
    format!("{amount:.decimals$} {unit}")
}
