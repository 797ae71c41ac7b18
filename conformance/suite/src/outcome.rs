//! How a rule ends.

use serde::{Deserialize, Serialize};

/// What the plugin has turned out to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Kind {
    Device,
    Net,
}

/// How a rule ended, and why.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Outcome {
    Passed,
    Failed(String),
    Skipped(String),
    /// The plugin cannot run on this host.
    Unavailable(String),
}

/// The advice of each rule that is skipped for its size, by which the verdict knows of it.
pub(crate) const LOWER_HUGE: &str = "lower --huge";

/// Ends the running rule as skipped.
pub(crate) fn skip(reason: impl ToString) -> ! {
    std::panic::resume_unwind(Box::new(Outcome::Skipped(reason.to_string())))
}
