//! The trace file, to which ranks add their recent calls.

use std::fs::{OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant, SystemTime};

use anyccl_diagnosis::Moment;
use anyccl_process::Backoff;
use anyccl_scheduler::Links;
use anyccl_status::to_json;
use parking_lot::Mutex;
use serde_json::Value;

const LONGEST_WAIT: Duration = Duration::from_secs(10);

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

    /// Adds the calls that it does not have yet. `events` gives those after a group, and advances that.
    pub fn append(&self, events: impl FnOnce(&mut u64) -> Vec<Value>) {
        let events = events(&mut self.traced.lock());
        if let Err(error) = self.write(&events) {
            tracing::warn!("cannot add to the trace file {}: {error}", self.path);
        }
    }

    fn write(&self, events: &[Value]) -> io::Result<()> {
        const END: &[u8] = b"\n]\n";
        let mut options = OpenOptions::new();
        options.create(true).truncate(false).read(true).write(true);
        let file = options.open(&self.path)?;
        // The control thread of all communicators must not wait for a rank that is stopped.
        let mut backoff = Backoff::default();
        while let Err(error) = file.try_lock() {
            if backoff.waited() > LONGEST_WAIT || matches!(error, TryLockError::Error(_)) {
                return Err(error.into());
            }
            backoff.pause();
        }
        let length = file.metadata()?.len();
        let at = length.saturating_sub(END.len() as u64);
        let mut end = [0; END.len()];
        if length > 0 && (file.read_exact_at(&mut end, at).is_err() || end != END) {
            return Err(io::Error::other("it holds something else"));
        }
        let events = Vec::from_iter(events.iter().map(to_json));
        let text = [if length == 0 { "[\n" } else { ",\n" }, &events.join(",\n")].concat();
        file.write_all_at(&[text.as_bytes(), END].concat(), at)
    }
}

/// The present one.
pub(super) fn moment(links: &Links) -> Moment {
    Moment {
        chunks: links.chunks(),
        now: Instant::now(),
        date: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
    }
}
