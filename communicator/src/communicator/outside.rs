//! Waits for a late rank that a front end makes by its own means, as for a unique id in a store.

use std::time::Duration;

use crate::{Error, ErrorKind, Result, Runtime};

impl Runtime {
    /// Treats such a wait as a call's: it warns once, and fails after the timeout. `who` is such as
    /// "rank 3", and `awaited` such as "rank 0 to make its first call".
    pub fn check_wait(
        &self,
        who: &str,
        awaited: &str,
        waited: Duration,
        has_warned: &mut bool,
    ) -> Result<()> {
        let settings = self.settings();
        let text = format_args!("{who} has waited {waited:.1?} for {awaited}");
        if settings.timeout.is_some_and(|timeout| waited > timeout) {
            let origin = &settings.timeout_origin;
            let message = format!("{text}, which is longer than {origin} allows");
            return Err(Error::new(ErrorKind::Timeout, message));
        }
        if waited > settings.warn_after && !std::mem::replace(has_warned, true) {
            tracing::warn!("{text}, and goes on waiting");
        }
        Ok(())
    }
}
