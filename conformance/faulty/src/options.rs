//! The `options` tables of the base `plain`, and of the faults in it.

use std::ffi::{c_char, c_void};

use anyccl_plugin_api::abi::{OPTION_PATH, OptionTable, ROLE_RDMA};
use anyccl_plugin_api::export::extension::{offer, options};
use anyccl_plugin_api::{Options, PluginOption};

use crate::Fault::*;

macro_rules! table {
    ($options:expr, $roles:expr) => {{
        struct Declared;
        impl Options for Declared {
            const OPTIONS: &[PluginOption] = &$options;
            const ROLES: u32 = $roles;
        }
        &const { options::<Declared>() }
    }};
}

/// What the base declares.
pub const SOUND: &[PluginOption] = &[
    PluginOption::new(c"kernels", OPTION_PATH, c"The emulated kernels"),
    PluginOption::choice(c"annex", c"true,false", c"Whether they use annexes"),
];

/// The table that replaces the base's, if it is asked for and has the fault.
///
/// # Safety
///
/// `name` must be terminated.
pub unsafe fn faulty(name: *const c_char, version: u32) -> Option<*const c_void> {
    let table: &OptionTable = if misnames_an_option.is_on() {
        table!([PluginOption::integer(c"Queue-Depth", c"Badly named")], 0)
    } else if claims_a_nets_role.is_on() {
        table!([], ROLE_RDMA)
    } else if ignores_an_option.is_on() {
        table!([PluginOption::integer(c"depth", c"Never read")], 0)
    } else {
        return None;
    };
    // SAFETY: this function demands a terminated name too.
    unsafe { offer(table, name, version) }
}
