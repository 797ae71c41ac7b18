//! The trace file, to which ranks add their recent calls.

use std::fs::OpenOptions;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::{Instant, SystemTime};

use anyccl_diagnosis::{Recorder, trace_events};
use parking_lot::Mutex;
use serde_json::Value;

use crate::Error;

/// It stays one JSON array, however many ranks write to it.
pub(super) struct TraceFile {
    path: String,
    /// The last group that it has of this rank.
    traced: Mutex<u64>,
}

impl TraceFile {
    pub fn new(pattern: &str) -> Self {
        Self {
            path: anyccl_settings::expand(pattern),
            traced: Mutex::new(0),
        }
    }

    /// Adds the calls that it does not have yet.
    pub fn append(&self, recorder: &Recorder, failure: Option<&Error>) {
        let events = events(recorder, failure, &mut self.traced.lock());
        if let Err(error) = self.write(&events) {
            tracing::warn!("cannot add to the trace file {}: {error}", self.path);
        }
    }

    fn write(&self, events: &[Value]) -> io::Result<()> {
        const END: &[u8] = b"\n]\n";
        let mut options = OpenOptions::new();
        options.create(true).truncate(false).read(true).write(true);
        let file = options.open(&self.path)?;
        file.lock()?;
        let length = file.metadata()?.len();
        let at = length.saturating_sub(END.len() as u64);
        let mut end = [0; END.len()];
        if length > 0 && (file.read_exact_at(&mut end, at).is_err() || end != END) {
            return Err(io::Error::other("it holds something else"));
        }
        let events = Vec::from_iter(events.iter().map(Value::to_string));
        let text = [if length == 0 { "[\n" } else { ",\n" }, &events.join(",\n")].concat();
        file.write_all_at(&[text.as_bytes(), END].concat(), at)
    }
}

/// As [`trace_events`], at this moment.
pub(super) fn events(recorder: &Recorder, failure: Option<&Error>, traced: &mut u64) -> Vec<Value> {
    let date = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    trace_events(recorder, failure, traced, Instant::now(), date)
}
