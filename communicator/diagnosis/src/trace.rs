//! Recent calls in Chrome's trace format, which Perfetto opens. A rank is a process there, and each
//! of its communicators a thread.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::{Chunks, Error, Recorder};

/// The moment at which a trace is taken.
#[derive(Clone, Copy)]
pub struct Moment {
    /// By the clock of the journal.
    pub now: Instant,
    /// The same as the time since 1970, on which the clocks of different hosts agree.
    pub date: Duration,
    /// How far the rank's links have come.
    pub chunks: Chunks,
}

/// Returns the events of the groups after `traced`, and advances that to the last group. `name` is
/// the one that the program has given the communicator.
pub fn trace_events(
    recorder: &Recorder,
    name: Option<&str>,
    failure: Option<&Error>,
    traced: &mut u64,
    Moment { now, date, chunks }: Moment,
) -> Vec<Value> {
    let Recorder { members, calls, .. } = recorder;
    let age = |at| now.saturating_duration_since(at);
    let micros = |at| date.saturating_sub(age(at)).as_micros() as u64;
    // Perfetto takes zero for the idle task.
    let process = u64::from(members.name_of(members.rank).0) + 1;
    let thread = recorder.token as u32 >> 1 | 1;
    // Where the ranks have no numbers in the whole job, those of several processes share one.
    let own = members.describe(members.rank);
    let title = match name {
        Some(name) => format!("communicator {} ({name}), {own}", recorder.name),
        None => format!("communicator {}, {own}", recorder.name),
    };
    let name = |kind, name| {
        json!({
            "ph": "M", "name": kind, "pid": process, "tid": thread, "args": {"name": name},
        })
    };
    let mut events = vec![name("process_name", own), name("thread_name", title)];
    let journal = calls.journal();
    let last = journal.groups;
    let unfinished = recorder.unfinished(&journal, chunks);
    let entries = journal.entries.clone();
    drop(journal);
    let mut timeline = recorder.timeline.lock().clone();
    timeline.look(chunks, now);
    for entry in entries.iter().filter(|entry| entry.group > *traced) {
        let is_open = entry.group == last && calls.is_open();
        let is_finished = !is_open && unfinished.is_none_or(|(first, _)| entry.group < first);
        let (start, end, clock) = match timeline.span(entry.group) {
            Some(span) => {
                let [start, end] = [span.start, span.end].map(|time| time.unwrap_or(now));
                (start, end, Some("device"))
            }
            None if !is_finished => (entry.at, now, Some("host")),
            None if entry.took.is_zero() => (entry.at, entry.at, None),
            None => (entry.at, entry.at + entry.took, Some("host")),
        };
        events.push(json!({
            "ph": "X", "name": entry.to_string(), "pid": process, "tid": thread,
            "ts": micros(start), "dur": micros(end).saturating_sub(micros(start)),
            "args": {
                "number": entry.prefix.count, "group": entry.group, "returned": !is_open,
                "finished": is_finished, "clock": clock, "called_at": micros(entry.at),
            },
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
