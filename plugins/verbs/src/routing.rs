//! Connects a connection's queue pairs, on a short-lived thread.
//!
//! On RoCE the kernel resolves the peer's MAC address within that call, which blocks for about a
//! second and then times out if ARP is slow, as when a large job starts.

use std::sync::mpsc::{self, RecvTimeoutError, TryRecvError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyccl_plugin_api::{Error, Result};
use anyccl_process::Process;
use anyccl_socket::{Instant, Waker};

use crate::adapter::Route;
use crate::path::{Path, PathAddress};

/// A connection that has its working paths waits no longer than this for a spare one.
const TRIES_FOR_A_SPARE: u32 = 3;
const PAUSE: Duration = Duration::from_millis(50);

pub(crate) struct Routing {
    paths: mpsc::Receiver<Vec<Path>>,
    /// Dropping the first stops the second.
    thread: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
    owner: Process,
}

impl Routing {
    /// `routes` has an entry for each path. `waker` is woken once [`finish`](Self::finish) has the
    /// paths.
    pub fn start(
        mut paths: Vec<Path>,
        routes: Vec<(Route, PathAddress)>,
        patience: Duration,
        waker: Option<Waker>,
    ) -> Result<Self> {
        let (result, connected) = mpsc::channel();
        let (cancel, wanted) = mpsc::channel();
        let thread = thread::Builder::new().name("anyccl-route".into());
        let thread = thread.spawn(move || {
            connect(&mut paths, &routes, patience, &wanted);
            let _ = result.send(paths);
            if let Some(waker) = waker {
                waker.wake();
            }
        });
        let thread = thread.map_err(anyccl_socket::explain_thread)?;
        Ok(Self {
            paths: connected,
            thread: Some((cancel, thread)),
            owner: Process::current(),
        })
    }

    /// Returns the paths once each is connected or has a problem.
    pub fn finish(&mut self) -> Result<Option<Vec<Path>>> {
        match self.paths.try_recv() {
            Ok(paths) => Ok(Some(paths)),
            Err(TryRecvError::Empty) => Ok(None),
            Err(_) => Err(Error::failed("the thread that connects queues has died")),
        }
    }
}

impl Drop for Routing {
    /// The thread must not outlive the plugin's code.
    fn drop(&mut self) {
        match self.thread.take() {
            Some((cancel, thread)) if self.owner.is_current() => {
                drop(cancel);
                let _ = thread.join();
            }
            inherited => std::mem::forget(inherited),
        }
    }
}

fn connect(
    paths: &mut [Path],
    routes: &[(Route, PathAddress)],
    patience: Duration,
    wanted: &mpsc::Receiver<()>,
) {
    let start = Instant::now();
    let mut due = Vec::from_iter(0..paths.len());
    for tries in 1.. {
        due.retain(|&index| {
            let (route, address) = &routes[index];
            wanted.try_recv() == Err(TryRecvError::Empty) && paths[index].connect(route, *address)
        });
        let is_needed = due.iter().any(|&index| !paths[index].pairing.is_spare)
            || !paths.iter().any(Path::is_usable);
        if due.is_empty()
            || !is_needed && tries >= TRIES_FOR_A_SPARE
            || start.elapsed() >= patience
            || wanted.recv_timeout(PAUSE) != Err(RecvTimeoutError::Timeout)
        {
            return;
        }
    }
}
