//! Recent calls in Chrome's trace format, which Perfetto opens. A rank is a process there, and each
//! of its communicators a thread.

use std::fs::OpenOptions;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::{Instant, SystemTime};

use serde_json::{Value, json};

use crate::communicator::Condition;

/// All that the journal has.
pub(crate) fn trace(condition: &Condition) -> String {
    Value::from(events(condition, 0).0).to_string()
}

/// Adds what the file does not have yet. It stays one JSON array, however many ranks write to it.
pub(crate) fn append_trace(condition: &Condition, path: &str) -> io::Result<()> {
    const END: &[u8] = b"\n]\n";
    let traced = condition.calls.journal().traced;
    let (events, last) = events(condition, traced);
    condition.calls.journal().traced = last;
    let mut options = OpenOptions::new();
    let file = options
        .create(true)
        .truncate(false)
        .read(true)
        .write(true)
        .open(path)?;
    file.lock()?;
    let (length, mut end) = (file.metadata()?.len(), [0; END.len()]);
    let at = length.saturating_sub(END.len() as u64);
    if length > 0 && (file.read_exact_at(&mut end, at).is_err() || end != END) {
        return Err(io::Error::other("it holds something else"));
    }
    let events: Vec<_> = events.iter().map(Value::to_string).collect();
    let text = [if length == 0 { "[\n" } else { ",\n" }, &events.join(",\n")].concat();
    file.write_all_at(&[text.as_bytes(), END].concat(), at)
}

/// The events of the groups after `traced`, and the last group.
fn events(condition: &Condition, traced: u64) -> (Vec<Value>, u64) {
    let (now, date) = (
        Instant::now(),
        SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
    );
    // Hosts' clocks agree only on the date.
    let micros = |at: Instant| {
        date.saturating_sub(now.saturating_duration_since(at))
            .as_micros() as u64
    };
    // Perfetto takes zero for the idle task.
    let (process, thread) = (condition.rank.0 + 1, condition.token as u32 >> 1 | 1);
    let name = |kind, name| {
        json!({
            "ph": "M", "name": kind, "pid": process, "tid": thread, "args": {"name": name},
        })
    };
    let mut events = vec![
        name("process_name", condition.describe(condition.rank)),
        name("thread_name", format!("communicator {}", condition.name)),
    ];
    let (entries, last) = {
        let journal = condition.calls.journal();
        (journal.entries.clone(), journal.last_group())
    };
    events.extend(
        entries
            .iter()
            .filter(|entry| entry.group > traced)
            .map(|entry| {
                let is_open = entry.group == last && condition.calls.is_open();
                let took = if is_open {
                    now.saturating_duration_since(entry.at)
                } else {
                    entry.took
                };
                json!({
                    "ph": "X", "name": entry.to_string(), "pid": process, "tid": thread,
                    "ts": micros(entry.at), "dur": took.as_micros() as u64,
                    "args": {"number": entry.number, "group": entry.group, "returned": !is_open},
                })
            }),
    );
    if let Some(error) = condition.failure() {
        events.push(json!({
            "ph": "i", "s": "t", "name": "stopped", "pid": process, "tid": thread,
            "ts": micros(now), "args": {"why": error.to_string()},
        }));
    }
    (events, last)
}
