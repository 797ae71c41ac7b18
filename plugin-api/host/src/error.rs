use std::fmt::Display;
use std::thread::{Builder, JoinHandle};

use anyccl_plugin_api::abi;
use serde::{Deserialize, Serialize};

/// The result of anyccl's functions.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure: what kind it is, and text that says what failed, where, and what to try.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// What a caller can do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ErrorKind {
    /// An argument or setting is wrong. Nothing was done.
    InvalidArgument,
    /// The calls do not fit together, on this rank or between ranks.
    InvalidUsage,
    /// Neither anyccl nor the plugin does this.
    Unsupported,
    /// The operating system or the network failed.
    System,
    /// The device's runtime failed.
    Device,
    /// Another rank failed, left or died.
    Remote,
    /// Start-up or a call took longer than the timeout.
    Timeout,
    /// This rank aborted the communicator, or cancelled its start-up.
    Aborted,
    /// A fault in anyccl or a plugin.
    Internal,
}

impl Error {
    /// An error of any kind.
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        let message = message.to_string();
        Self { kind, message }
    }

    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Says why a thread could not start, and which limit to raise.
    pub fn no_thread(cause: std::io::Error) -> Self {
        Self::new(ErrorKind::System, anyccl_process::explain_thread(cause))
    }

    #[doc(hidden)]
    pub fn argument(message: impl Display) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    #[doc(hidden)]
    pub fn usage(message: impl Display) -> Self {
        Self::new(ErrorKind::InvalidUsage, message)
    }

    #[doc(hidden)]
    pub fn remote(message: impl Display) -> Self {
        Self::new(ErrorKind::Remote, message)
    }

    #[doc(hidden)]
    pub fn system(action: impl Display, cause: impl Display) -> Self {
        Self::new(ErrorKind::System, format_args!("cannot {action}: {cause}"))
    }

    /// The same failure, as the other ranks of the communicator get it.
    #[doc(hidden)]
    pub fn for_peers(&self) -> Self {
        match self.kind {
            // A mistake that ranks make together is the same kind of error on all of them.
            ErrorKind::InvalidUsage | ErrorKind::Timeout => self.clone(),
            _ => Self::remote(self),
        }
    }

    /// Puts where or during what it happened in front of the text.
    #[doc(hidden)]
    pub fn within(self, context: impl Display) -> Self {
        Self::new(self.kind, format_args!("{context}: {}", self.message))
    }
}

impl From<anyccl_plugin_api::Error> for Error {
    /// For the errors of sockets.
    fn from(error: anyccl_plugin_api::Error) -> Self {
        let kind = match error.status {
            abi::STATUS_INVALID => ErrorKind::InvalidArgument,
            abi::STATUS_PEER_LOST => ErrorKind::Remote,
            _ => ErrorKind::System,
        };
        Self::new(kind, error)
    }
}

/// Starts a named thread. The error says which limit to raise.
pub fn spawn<T: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    let started = Builder::new().name(name.into()).spawn(body);
    started.map_err(Error::no_thread)
}
