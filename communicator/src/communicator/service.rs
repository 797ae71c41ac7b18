//! The thread that drives a rank's one-sided calls. It starts when the rank or a peer first needs it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyccl_process::Backoff;
use parking_lot::Mutex;

use super::{Condition, Wait};
use crate::Result;
use crate::one_sided::{Engine, Peers};

/// How often a rank with nothing to do looks for its peers' puts, which wait for that only once
/// their pipe is full.
const IDLE_SLEEP: Duration = Duration::from_millis(10);

pub(crate) struct Service {
    pub condition: Arc<Condition>,
    /// Once the communicator has failed, taking this lock ends all use of the callers' buffers.
    pub engine: Mutex<Engine>,
    thread: Mutex<Option<JoinHandle<()>>>,
    /// These order nothing: the thread is unparked after they are set.
    was_woken: AtomicBool,
    is_stopping: AtomicBool,
}

impl Service {
    pub fn new(condition: &Arc<Condition>, peers: Peers) -> Arc<Self> {
        let engine = Engine::new(peers, condition.members.clone(), condition.state.clone());
        let service = Arc::new(Self {
            condition: condition.clone(),
            engine: Mutex::new(engine),
            thread: Mutex::default(),
            was_woken: AtomicBool::new(false),
            is_stopping: AtomicBool::new(false),
        });
        let this = Arc::downgrade(&service);
        condition.one_sided.listen(move |_| {
            // A failure reaches the peer like any other.
            this.upgrade().inspect(|service| drop(service.start()));
        });
        service
    }

    /// Starts the thread, or wakes it.
    pub fn start(self: &Arc<Self>) -> Result<()> {
        let mut thread = self.thread.lock();
        if thread.is_none() && !self.is_stopping.load(Relaxed) {
            let this = self.clone();
            let started = anyccl_host::spawn("anyccl-window", move || this.run());
            *thread = Some(started.map_err(|error| self.condition.fail(error))?);
        }
        drop(thread);
        self.wake();
        Ok(())
    }

    /// Wakes the thread, if there is one.
    pub fn wake(&self) {
        self.was_woken.store(true, Relaxed);
        (self.thread.lock().iter()).for_each(|each| each.thread().unpark());
    }

    /// Does what can be done now, and returns whether anything has moved. A blocked caller helps.
    pub fn advance(&self) -> Result<bool> {
        let mut engine = self.engine.lock();
        let outcome = self.condition.status().and_then(|()| {
            for (rank, message) in self.condition.one_sided.take_incoming() {
                engine.handle(rank, &message)?;
            }
            engine.advance()
        });
        for (rank, message) in engine.take_outbox() {
            self.condition.one_sided.send(rank, message);
        }
        outcome.map_err(|error| self.condition.fail(error))
    }

    /// Ends the thread for good. The communicator must have stopped.
    pub fn stop(&self) {
        self.is_stopping.store(true, Relaxed);
        self.wake();
        let thread = self.thread.lock().take();
        thread.into_iter().for_each(|each| drop(each.join()));
        self.engine.lock().stop();
    }

    fn run(&self) {
        let _ = self.serve();
        self.engine.lock().stop();
        while !self.condition.state.is_released() && !self.is_stopping.load(Relaxed) {
            thread::park_timeout(IDLE_SLEEP);
        }
        self.engine.lock().release();
    }

    /// Returns only with the communicator's failure.
    fn serve(&self) -> Result<()> {
        let mut backoff = Backoff::default();
        let mut wait = None;
        loop {
            let has_moved = self.advance()?;
            let engine = self.engine.lock();
            let (awaited, has_calls) = (engine.awaited(), engine.has_calls());
            let may_sleep = !has_calls && backoff.waited() > IDLE_SLEEP && !engine.has_graphs();
            drop(engine);
            let progress = awaited.as_ref().map(|awaited| awaited.progress);
            wait.take_if(|(last, _)| *last != progress);
            if let Some(awaited) = awaited {
                let (_, wait) = wait.get_or_insert_with(|| (progress, Wait::new(&self.condition)));
                wait.check(awaited.peers, awaited.purpose)?;
            }
            let was_woken = self.was_woken.swap(false, Relaxed);
            match may_sleep {
                _ if has_moved || was_woken => backoff.reset(),
                true => thread::park_timeout(IDLE_SLEEP),
                false => backoff.pause_with(thread::park_timeout),
            }
        }
    }
}
