//! Counters in Prometheus's text format.

use std::fmt::Write;

use crate::escape::is_control;
use crate::{Counters, Path, State};

/// The metrics of these ranks. Each has the communicator and the rank among its labels, so the
/// texts of different processes can be served together.
pub fn prometheus(ranks: &[Counters]) -> String {
    let mut text = String::new();
    for Metric { name, help, values } in METRICS {
        let kind = match name.ends_with("_total") {
            true => "counter",
            false => "gauge",
        };
        let _ = writeln!(text, "# HELP anyccl_{name} {help}");
        let _ = writeln!(text, "# TYPE anyccl_{name} {kind}");
        for rank in ranks {
            // Prometheus sets `job` itself.
            let own = [
                ("communicator", rank.communicator.clone()),
                ("rank", rank.rank.to_string()),
                ("job_name", rank.job.clone().unwrap_or_default()),
            ];
            for (labels, value) in values(rank) {
                let labels = own.iter().chain(&labels);
                let labels = labels.map(|(name, value)| format!("{name}=\"{}\"", escape(value)));
                let labels = Vec::from_iter(labels).join(",");
                let _ = writeln!(text, "anyccl_{name}{{{labels}}} {value}");
            }
        }
    }
    text
}

struct Metric {
    name: &'static str,
    help: &'static str,
    values: fn(&Counters) -> Vec<Sample>,
}

/// Further labels, and a value.
type Sample = (Vec<(&'static str, String)>, f64);

const METRICS: [Metric; 10] = [
    Metric {
        name: "rank_info",
        help: "Where a rank of a communicator runs.",
        values: |rank| {
            let labels = vec![
                ("name", rank.name.clone().unwrap_or_default()),
                ("size", rank.size.to_string()),
                ("job_rank", rank.job_rank.to_string()),
                ("host", rank.host.clone()),
                ("pid", rank.pid.to_string()),
                ("device", rank.device.clone()),
            ];
            vec![(labels, 1.0)]
        },
    },
    Metric {
        name: "rank_state",
        help: "One for the state that the rank is in.",
        values: |rank| {
            use State::*;
            let sample = |state: State| {
                let labels = vec![("state", state.name().into())];
                (labels, f64::from(state == rank.state))
            };
            let states = [Idle, Queued, Running, Waiting, Suspended, Failed, Left];
            states.map(sample).into()
        },
    },
    Metric {
        name: "calls_total",
        help: "The calls that the rank has made. A group counts as one.",
        values: |rank| only(rank.calls as f64),
    },
    Metric {
        name: "still_seconds",
        help: "For how long the rank has neither made a call nor moved data.",
        values: |rank| only(rank.still_seconds),
    },
    Metric {
        name: "wait_seconds_total",
        help: "The time that the rank has waited for any peer.",
        values: |rank| only(rank.wait_seconds),
    },
    Metric {
        name: "peer_wait_seconds_total",
        help: "The time that the rank has waited for one peer.",
        values: |rank| {
            let waits = rank.waits.iter();
            (waits.map(|wait| (vec![("peer", wait.peer.to_string())], wait.seconds))).collect()
        },
    },
    Metric {
        name: "sent_bytes_total",
        help: "The bytes that the rank's calls put into links.",
        values: |rank| only(rank.bytes_sent as f64),
    },
    Metric {
        name: "received_bytes_total",
        help: "The bytes that the rank's calls take from links.",
        values: |rank| only(rank.bytes_received as f64),
    },
    Metric {
        name: "path_sent_bytes_total",
        help: "The bytes that the rank's calls put into the links of one path.",
        values: |rank| of_paths(rank, |path| path.bytes_sent),
    },
    Metric {
        name: "path_resent_bytes_total",
        help: "The bytes that the transport has sent again on one path.",
        values: |rank| of_paths(rank, |path| path.bytes_resent),
    },
];

fn only(value: f64) -> Vec<Sample> {
    vec![(Vec::new(), value)]
}

fn of_paths(rank: &Counters, value: fn(&Path) -> u64) -> Vec<Sample> {
    let sample = |path: &Path| {
        let labels = vec![
            ("peer", path.peer.to_string()),
            ("transport", path.transport.clone()),
            ("port", path.port.clone().unwrap_or_default()),
        ];
        (labels, value(path) as f64)
    };
    rank.paths.iter().map(sample).collect()
}

/// The format has escapes for three characters. Other control characters are spelt out.
fn escape(value: &str) -> String {
    let mut result = String::with_capacity(value.len());
    for character in value.chars() {
        match character {
            '\\' | '"' | '\n' => result.extend(character.escape_default()),
            _ if is_control(character) => _ = write!(result, "\\{}", character.escape_default()),
            _ => result.push(character),
        }
    }
    result
}
