//! What an `ncclComm_t` stands for.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyccl::nonblocking::AsyncComm;
use anyccl::{Error, Result};
use parking_lot::RwLock;

use crate::operator::Operators;

/// `ncclComm_t`: a key to look up, never a pointer to follow.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Handle(usize);

pub struct Entry {
    pub comm: Arc<AsyncComm>,
    pub operators: Operators,
}

static ENTRIES: RwLock<BTreeMap<Handle, Arc<Entry>>> = RwLock::new(BTreeMap::new());

impl Handle {
    pub const NULL: Self = Self(0);

    pub fn new(comm: Arc<AsyncComm>) -> Self {
        // A leaked byte's address is never used again, by this library or by any other.
        let handle = Self(Box::into_raw(Box::new(0_u8)) as usize);
        let operators = Operators::default();
        let mut entries = ENTRIES.write();
        entries.retain(|_, entry| !entry.comm.is_gone());
        entries.insert(handle, Arc::new(Entry { comm, operators }));
        handle
    }

    pub fn find(self) -> Result<Arc<Entry>> {
        let entry = ENTRIES.read().get(&self).cloned();
        let entry = entry.filter(|entry| !entry.comm.is_gone());
        entry.ok_or_else(|| match self {
            Self::NULL => Error::argument("comm is NULL"),
            Self(address) => Error::argument(format!(
                "{address:#x} is not a communicator: it was destroyed or aborted, or another \
                 library made it"
            )),
        })
    }
}
