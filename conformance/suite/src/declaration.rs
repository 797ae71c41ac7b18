//! Checks of the table `options`.

use std::collections::BTreeSet;

use anyccl_host::{Declaration, DeclaredOption};
use anyccl_plugin_api::abi::*;
use anyccl_plugin_api::{Device, Result};

use crate::compare::list;
use crate::device::{self, PluginFile};
use crate::net::Network;
use crate::options::options;
use crate::plugin::{host, is_net, require_table, subject};
use crate::rule::rules;

rules! { Options;
    1 Plain(declares_well_formed_options) "Each declared option has its own lower-case name, a known kind and a description, choices only if it is a choice, and no variable but one of NCCL's.";
    2 Plain(claims_roles_of_its_kind) "Aliases and roles suit the kind of plugin, and a default device is the host.";
    3 Plain(refuses_wrong_values) "`open` gives `STATUS_INVALID` if an integer or a choice is set to another word.";
}

/// What every net plugin gets from anyccl itself.
const RESERVED: [&str; 4] = ["interfaces", "port_range", "patience", "stop_patience"];

fn declaration() -> Declaration {
    let table = require_table::<OptionTable>();
    let has_entries = table.option_count == 0 || !table.options.is_null();
    assert!(has_entries, "it counts options, but `options` is null");
    // SAFETY: the ABI demands valid pointers. If they are not, this child process crashes, which
    // fails the rule.
    unsafe { Declaration::read(&subject().name, table) }
}

fn declares_well_formed_options() {
    let mut names = BTreeSet::new();
    for option in declaration().options.unwrap_or_default() {
        let DeclaredOption { name, variable, .. } = &option;
        let require = |holds: bool, fault: &str| assert!(holds, "the option `{name}` {fault}");
        let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
        require(
            !name.is_empty() && name.chars().all(is_word) && *name == name.to_lowercase(),
            "must be named with lower-case letters, digits and `_`",
        );
        // Keys of the settings file are compared without their underscores.
        require(names.insert(name.replace('_', "")), "is declared twice");
        require(
            !is_net() || !RESERVED.contains(&name.as_str()),
            "is one that anyccl sets itself",
        );
        require(option.kind <= OPTION_LIBRARY, "has no `OPTION_*` kind");
        require(
            option.description.lines().count() == 1,
            "needs a description of one line",
        );
        require(
            (option.kind == OPTION_CHOICE) != option.choices.is_empty(),
            "must have choices exactly if it is an `OPTION_CHOICE`",
        );
        require(
            variable.is_empty() || variable.starts_with("NCCL_") && variable.chars().all(is_word),
            "must name a variable that starts with `NCCL_`, or none",
        );
    }
}

fn claims_roles_of_its_kind() {
    let Declaration { aliases, roles, .. } = declaration();
    let is_default = roles & ROLE_DEFAULT_DEVICE != 0;
    if is_net() {
        assert!(!is_default, "a net claims `ROLE_DEFAULT_DEVICE`");
        let both = ROLE_RDMA | ROLE_LAST_RESORT;
        return assert!(roles & both != both, "RDMA cannot be the last resort");
    }
    let of_nets = ROLE_RDMA | ROLE_LAST_RESORT | ROLE_NCCL_ADAPTER;
    assert!(roles & of_nets == 0, "a device claims the role of a net");
    assert!(
        aliases.is_empty(),
        "a device has the aliases {}",
        list(&aliases)
    );
    if is_default {
        let flags = device::open().properties().expect("properties").flags;
        let is_host = flags & DEVICE_IS_HOST != 0;
        assert!(is_host, "the default device lacks `DEVICE_IS_HOST`");
    }
}

fn refuses_wrong_values() {
    const WRONG: &str = "no-such-value";
    for DeclaredOption { name, kind, .. } in declaration().options.unwrap_or_default() {
        // The user's own value would win over this one.
        let is_given = host().settings().any(|(given, _)| given == name);
        if !is_given && [OPTION_INTEGER, OPTION_CHOICE].contains(&kind) {
            let status = open_with(&name, WRONG).map_or_else(|error| error.status, |()| STATUS_OK);
            assert!(
                status == STATUS_INVALID,
                "with {name}={WRONG}, `open` gave {status}"
            );
        }
    }
}

fn open_with(name: &str, value: &str) -> Result<()> {
    if is_net() {
        return Network::open_with(crate::wait::limit(), &[(name, value)]).map(drop);
    }
    PluginFile::open(&host().with(name, value), options().device).map(drop)
}
