use std::fmt;

use crate::abi::{self, Status};

/// The result of a plugin's function.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure, with the text that the user will read.
#[derive(Clone, PartialEq, Eq)]
pub struct Error {
    /// The code that crosses the ABI.
    pub status: Status,
    /// What failed, and what to try.
    pub message: String,
}

impl Error {
    /// An argument or option is wrong.
    pub fn invalid(message: impl fmt::Display) -> Self {
        Self::new(abi::STATUS_INVALID, message)
    }

    /// The plugin does not do this.
    pub fn unsupported(message: impl fmt::Display) -> Self {
        Self::new(abi::STATUS_UNSUPPORTED, message)
    }

    /// The driver, library or hardware is absent.
    pub fn unavailable(message: impl fmt::Display) -> Self {
        Self::new(abi::STATUS_UNAVAILABLE, message)
    }

    /// The other end closed the connection, or cannot be reached.
    pub fn peer_lost(message: impl fmt::Display) -> Self {
        Self::new(abi::STATUS_PEER_LOST, message)
    }

    /// The operating system or the device's runtime reported an error.
    pub fn failed(message: impl fmt::Display) -> Self {
        Self::new(abi::STATUS_FAILED, message)
    }

    /// A failure with any status.
    pub fn new(status: Status, message: impl fmt::Display) -> Self {
        let message = message.to_string();
        Self { status, message }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// As readable as `Display`, since this is what a failed `unwrap` shows.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.message, self.status)
    }
}

/// The name of its constant.
impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            abi::STATUS_OK => "STATUS_OK",
            abi::STATUS_WOULD_BLOCK => "STATUS_WOULD_BLOCK",
            abi::STATUS_INVALID => "STATUS_INVALID",
            abi::STATUS_UNSUPPORTED => "STATUS_UNSUPPORTED",
            abi::STATUS_UNAVAILABLE => "STATUS_UNAVAILABLE",
            abi::STATUS_PEER_LOST => "STATUS_PEER_LOST",
            abi::STATUS_FAILED => "STATUS_FAILED",
            abi::STATUS_INTERNAL => "STATUS_INTERNAL",
            Status(code) => return write!(f, "the unknown status {code}"),
        })
    }
}

impl std::error::Error for Error {}
