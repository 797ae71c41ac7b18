//! Starts named threads.

use std::thread::{Builder, JoinHandle};

use crate::{Error, Result};

pub(crate) fn spawn<T: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    Builder::new()
        .name(name.into())
        .spawn(body)
        .map_err(Error::no_thread)
}
