//! Finds plugins and checks them.

mod loader;

use anyccl_host::Plugin;
pub(crate) use loader::Catalogue;
