//! What can be wrong with a path that still takes connections.

use std::net::IpAddr;
use std::{fmt, io};

use anyccl_plugin_api::Error;
use serde::{Deserialize, Serialize};

/// The way from a sender's address to its receiver's.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Path {
    pub(crate) from: IpAddr,
    pub(crate) to: IpAddr,
}

/// Why a socket carries no more.
#[derive(Debug)]
pub(crate) enum Break {
    /// The other end closed it.
    Closed,
    Broken(io::Error),
    /// What came was not what the other end sent.
    Damaged,
}

/// Why data has to be sent again. Where several are seen, the last in this order is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub(crate) enum Fault {
    Breaks,
    Loss,
    Damage,
}

impl Fault {
    /// What both ends report, once sending again has not helped.
    pub(crate) fn error(self, path: Path) -> Error {
        Error::peer_lost(match self {
            Self::Breaks => {
                format!(
                    "{path} keeps breaking connections before they carry data; check its firewalls"
                )
            }
            Self::Loss => format!(
                "{path} takes connections, but the data sent on them never arrives; check that \
                 every switch and tunnel on it carries the interfaces' MTU, and check its firewalls"
            ),
            Self::Damage => format!(
                "{path} keeps damaging data; check its network cards, cables, switches and firewalls"
            ),
        })
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the path from {} to {}", self.from, self.to)
    }
}
