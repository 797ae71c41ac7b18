//! Sleeps on descriptors that their owners may close at any time, which no `BorrowedFd` may name.

use std::os::fd::RawFd;
use std::time::Duration;

/// Sleeps until a descriptor has one of its `POLL*` events, for at most `time`. Returns for each
/// whether it is worth a look. A closed one is, and a negative one is left out.
pub fn sleep_on(wakeups: impl IntoIterator<Item = (RawFd, i16)>, time: Duration) -> Vec<bool> {
    let entry = |(fd, events)| libc::pollfd {
        fd,
        events,
        revents: 0,
    };
    let mut all = Vec::from_iter(wakeups.into_iter().map(entry));
    let time = libc::timespec {
        tv_sec: time.as_secs().try_into().unwrap_or(libc::time_t::MAX),
        tv_nsec: time.subsec_nanos().into(),
    };
    // SAFETY: the array has that many entries, and `ppoll` takes any number as a descriptor. An
    // interruption is only an early wake-up.
    unsafe { libc::ppoll(all.as_mut_ptr(), all.len() as _, &time, std::ptr::null()) };
    all.iter().map(|each| each.revents != 0).collect()
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn a_descriptor_that_is_not_open_ends_the_sleep() {
        let (quiet, _writer) = std::io::pipe().unwrap();
        let wakeups = [quiet.as_raw_fd(), -1, RawFd::MAX].map(|each| (each, libc::POLLIN));
        assert_eq!(sleep_on(wakeups, Duration::MAX), [false, false, true]);
    }
}
