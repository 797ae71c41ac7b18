//! The logic of a status, on ranks and networks that are made up.

mod flood;
mod formats;
mod meter;
mod stragglers;

use anyccl_status::{Counters, PeerWait, Report, State, Status};

/// The ranks of a communicator, each idle in a process of its own.
fn ranks(id: &str, size: u32) -> Vec<Counters> {
    let rank = |rank| Counters {
        communicator: id.into(),
        size,
        rank,
        job_rank: rank,
        host: format!("host{}", rank / 8),
        pid: 100 + rank,
        device: "cpu:0".into(),
        still_seconds: 5.0,
        collectives: Some(9),
        ..Counters::default()
    };
    (0..size).map(rank).collect()
}

fn stall(rank: &mut Counters, peer: u32) {
    (rank.state, rank.awaits) = (State::Waiting, vec![peer]);
}

/// Has it waited for that part of the last minute.
fn wait(rank: &mut Counters, peer: u32, share: f64) {
    let seconds = 60.0 * share;
    rank.wait_share = share;
    rank.waits = vec![PeerWait {
        peer,
        seconds,
        share,
    }];
}

/// With a report for each process.
fn status(mut ranks: Vec<Counters>) -> Status {
    ranks.sort_by_key(|rank| rank.pid);
    let report = |ranks: &[Counters]| Report {
        ranks: ranks.to_vec(),
        ..Report::default()
    };
    let processes = ranks.chunk_by(|a, b| a.pid == b.pid);
    Status::new(processes.map(report), Vec::new())
}
