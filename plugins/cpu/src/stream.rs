//! A stream other than zero: a queue, and a thread that works through it.

use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;

use anyccl_plugin_api::{Error, Result};
use parking_lot::Mutex;

use crate::work::{Marker, Work};

/// The thread starts with the first work, and sleeps whenever there is none.
#[derive(Default)]
pub struct Queue(Mutex<Option<Worker>>);

struct Worker {
    sender: Sender<Work>,
    thread: JoinHandle<()>,
}

impl Queue {
    /// # Safety
    ///
    /// What [`Work::run`] asks must hold until the work has run.
    pub unsafe fn push(&self, works: impl IntoIterator<Item = Work>) -> Result<()> {
        let mut guard = self.0.lock();
        let worker = match &mut *guard {
            Some(worker) => worker,
            none => none.insert(Worker::start()?),
        };
        works.into_iter().try_for_each(|work| worker.send(work))
    }

    /// Marks the present end, unless there has never been any work.
    pub fn mark_end(&self) -> Result<Option<Marker>> {
        let Some(worker) = &*self.0.lock() else {
            return Ok(None);
        };
        let marker = Marker::default();
        worker.send(Work::SetMarker(marker.clone()))?;
        Ok(Some(marker))
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if let Some(Worker { sender, thread }) = self.0.get_mut().take() {
            drop(sender);
            // The panic hook has already reported any panic.
            let _ = thread.join();
        }
    }
}

impl Worker {
    fn start() -> Result<Self> {
        let (sender, receiver) = channel::<Work>();
        // SAFETY: only `push` sends work, and it requires addresses that stay valid until the work
        // has run.
        let serve = move || receiver.iter().for_each(|work| unsafe { work.run() });
        let builder = std::thread::Builder::new().name("anyccl-stream".to_owned());
        let thread = builder.spawn(serve).map_err(|error| {
            Error::failed(format!(
                "cannot start a cpu stream's thread: {error}; check the limit on processes"
            ))
        })?;
        Ok(Self { sender, thread })
    }

    fn send(&self, work: Work) -> Result<()> {
        let sent = self.sender.send(work);
        sent.map_err(|_| Error::failed("a cpu stream's thread has panicked"))
    }
}
