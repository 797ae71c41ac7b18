//! Runs joins, splits and the like side by side.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::thread;

use super::comm::{AsyncComm, Running};
use crate::{Error, ErrorKind, Result};

/// A join, split or finalize: something that blocks a thread until peers have done their part.
pub(super) struct BlockingWork {
    /// Those of one communicator run in order, and those of different ones side by side.
    pub comm: Arc<AsyncComm>,
    /// The communicator that it makes, which for a join is `comm` itself.
    pub makes: Option<Arc<AsyncComm>>,
    pub run: Box<Body>,
}

type Body = dyn FnOnce(&Running) -> Result<()> + Send;

/// Turns a panic into an error.
#[inline]
pub fn without_panic<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied());
        let text = format!("anyccl has a bug: {}", text.unwrap_or("a panic"));
        Err(Error::new(ErrorKind::Internal, text))
    })
}

/// One thread may hold several ranks of a communicator, so nothing may wait for another
/// communicator's turn. The first failure cancels the rest, and is the one reported.
pub(super) fn run_side_by_side(all: Vec<BlockingWork>, running: &Running) -> Result<()> {
    let mut queues: Vec<Vec<BlockingWork>> = Vec::new();
    for work in all {
        let same = |queue: &&mut Vec<BlockingWork>| Arc::ptr_eq(&queue[0].comm, &work.comm);
        match queues.iter_mut().find(same) {
            Some(queue) => queue.push(work),
            None => queues.push(vec![work]),
        }
    }
    let failure = OnceLock::new();
    let fail = |error| {
        failure.get_or_init(|| error);
        running.cancel.cancel();
    };
    let run = |queue: Vec<BlockingWork>| {
        without_panic(|| queue.into_iter().try_for_each(|each| (each.run)(running)))
            .unwrap_or_else(fail);
    };
    thread::scope(|scope| {
        let own = queues.pop();
        for queue in queues {
            if let Err(error) = named_thread().spawn_scoped(scope, || run(queue)) {
                fail(Error::no_thread(error));
            }
        }
        own.into_iter().for_each(run);
    });
    failure.into_inner().map_or(Ok(()), Err)
}

pub(super) fn named_thread() -> thread::Builder {
    thread::Builder::new().name("anyccl-group".into())
}
