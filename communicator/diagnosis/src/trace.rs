//! Recent calls in Chrome's trace format, which Perfetto opens. A rank is a process there, and each
//! of its communicators a thread.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::{Error, Recorder};

/// Returns the events of the groups after `traced`, and advances that to the last group. `date` is
/// `now` as the time since 1970, on which the clocks of different hosts agree.
pub fn trace_events(
    recorder: &Recorder,
    failure: Option<&Error>,
    traced: &mut u64,
    now: Instant,
    date: Duration,
) -> Vec<Value> {
    let Recorder { members, calls, .. } = recorder;
    let age = |at| now.saturating_duration_since(at);
    let micros = |at| date.saturating_sub(age(at)).as_micros() as u64;
    // Perfetto takes zero for the idle task.
    let process = members.rank.0 + 1;
    let thread = recorder.token as u32 >> 1 | 1;
    let name = |kind, name| {
        json!({
            "ph": "M", "name": kind, "pid": process, "tid": thread, "args": {"name": name},
        })
    };
    let mut events = vec![
        name("process_name", members.describe(members.rank)),
        name("thread_name", format!("communicator {}", recorder.name)),
    ];
    let journal = calls.journal();
    let last = journal.groups;
    let entries = journal.entries.clone();
    drop(journal);
    for entry in entries.iter().filter(|entry| entry.group > *traced) {
        let is_open = entry.group == last && calls.is_open();
        let took = if is_open { age(entry.at) } else { entry.took };
        events.push(json!({
            "ph": "X", "name": entry.to_string(), "pid": process, "tid": thread,
            "ts": micros(entry.at), "dur": took.as_micros() as u64,
            "args": {"number": entry.prefix.count, "group": entry.group, "returned": !is_open},
        }));
    }
    *traced = last;
    events.extend(failure.map(|error| {
        json!({
            "ph": "i", "s": "t", "name": "stopped", "pid": process, "tid": thread,
            "ts": micros(now), "args": {"why": error.to_string()},
        })
    }));
    events
}
