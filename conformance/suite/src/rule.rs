//! The registry of rules.

use crate::device::{PluginFile, Rig, Runner};
use crate::fused::Arena;
use crate::net::Network;
use crate::outcome::Kind;

/// One numbered rule, and the case that checks it.
pub(crate) struct Rule {
    pub group: Group,
    pub number: u32,
    pub text: &'static str,
    pub check: Check,
}

inventory::collect!(Rule);

/// A case, by what it is given.
#[derive(Clone, Copy)]
pub(crate) enum Check {
    Plain(fn()),
    /// It starts in a process that has not called the plugin yet.
    Fresh(fn()),
    Device(fn(&PluginFile)),
    Rig(fn(&PluginFile, &Rig)),
    Reductions(fn(&mut Runner)),
    Arena(fn(&Arena)),
    Net(fn(&Network)),
}

/// The groups, in the order in which they run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Group {
    File,
    Options,
    Device,
    Memory,
    Reduce,
    Streams,
    Bounds,
    Fused,
    Ipc,
    DmaBuf,
    Graphs,
    Vendor,
    Extensions,
    Limits,
    Net,
    Messages,
    Mapping,
    Direct,
    Encrypts,
    Paths,
    Collectives,
}

/// Registers a group's rules, each as `NUMBER Check(function) "text";`.
macro_rules! rules {
    ($group:ident; $($number:literal $check:ident($function:expr) $text:literal;)*) => {$(
        inventory::submit!($crate::rule::Rule {
            group: $crate::rule::Group::$group,
            number: $number,
            text: $text,
            check: $crate::rule::Check::$check($function),
        });
    )*};
}
pub(crate) use rules;

impl Rule {
    pub fn all() -> Vec<&'static Self> {
        let mut all: Vec<_> = inventory::iter::<Self>.into_iter().collect();
        all.sort_by_key(|rule| (rule.group, rule.number));
        all
    }

    pub fn id(&self) -> String {
        format!("{}.{}", self.group.name(), self.number)
    }

    pub fn is_named(&self, name: &str) -> bool {
        name.eq_ignore_ascii_case(&self.group.name()) || name.eq_ignore_ascii_case(&self.id())
    }
}

impl Group {
    pub fn name(self) -> String {
        match self {
            Self::DmaBuf => "dma-buf".into(),
            _ => format!("{self:?}").to_lowercase(),
        }
    }

    pub fn applies_to(self, kind: Kind) -> bool {
        match self {
            Self::File | Self::Options | Self::Collectives => true,
            _ => (self >= Self::Net) == (kind == Kind::Net),
        }
    }
}
