use std::fmt::Display;

use serde::{Deserialize, Serialize};

/// Something wrong, where, and what to do.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Finding {
    pub severity: Severity,
    pub hosts: Vec<String>,
    pub what: String,
    pub fix: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// A job would fail, or be held back.
    Problem,
    /// It may be intended, or a fluke of the measurement.
    Warning,
}

impl Finding {
    pub fn problem(host: &str, what: impl Display, fix: impl Display) -> Self {
        Self {
            severity: Severity::Problem,
            hosts: vec![host.to_owned()],
            what: what.to_string(),
            fix: fix.to_string(),
        }
    }

    pub fn warning(host: &str, what: impl Display, fix: impl Display) -> Self {
        Self::problem(host, what, fix).only_warning_if(true)
    }

    pub fn only_warning_if(mut self, is_mild: bool) -> Self {
        if is_mild {
            self.severity = Severity::Warning;
        }
        self
    }

    /// Names a second host.
    pub fn and(mut self, host: &str) -> Self {
        self.hosts.push(host.to_owned());
        self.hosts.dedup();
        self
    }
}
