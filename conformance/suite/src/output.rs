//! Standard output for reports.

use std::io::{self, ErrorKind, Write};

/// Standard output, whose reader may leave early, as `head` does. The rest is then dropped, and the
/// command ends as it would have.
pub struct Output;

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        unless_closed(io::stdout().write(bytes), bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        unless_closed(io::stdout().flush(), ())
    }
}

fn unless_closed<T>(result: io::Result<T>, success: T) -> io::Result<T> {
    match result {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(success),
        result => result,
    }
}
