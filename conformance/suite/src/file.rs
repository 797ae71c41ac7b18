//! The rules that must hold before any other is checked.

use std::mem::offset_of;

use abi_stable::StableAbi;
use abi_stable::abi_stability::abi_checking::check_layout_compatibility;
use abi_stable::type_layout::TypeLayout;
use anyccl_plugin_api::abi::*;
use anyccl_plugin_api::{Device, Error, Result};

use crate::calling::calling;
use crate::device::PluginFile;
use crate::net::Network;
use crate::options::options;
use crate::outcome::Outcome;
use crate::plugin::{Entry, host, is_net, subject, symbol, table};
use crate::rule::rules;

rules! { File;
    1 Plain(exports_its_entry) "The file loads, and its entry gives a device or a net of a level that was asked for.";
    2 Plain(has_the_released_layout) "A plugin that exports its layout has the released one.";
    3 Plain(fills_its_tables) "No function of a table is null, and each capability has those that it builds on.";
    4 Plain(opens) "The device or net opens, or `STATUS_UNAVAILABLE` says why it cannot.";
    5 Plain(declines_unknown_extensions) "A plugin that exports an entry for extensions gives null for a name or a version that it does not know.";
}

fn exports_its_entry() {
    let plugin = subject();
    let entry: Entry = symbol(&plugin.library, "plugin", &plugin.name).unwrap();
    // SAFETY: the entry takes any level.
    let [older, newer] = [0, u32::MAX].map(|level| calling("entry", || unsafe { entry(level) }));
    assert!(older.is_null(), "asked for level 0, it must give null");
    assert!(!newer.is_null(), "it gives a later core no tables");
    assert!(!plugin.root.version.is_null(), "its version is null");
}

fn declines_unknown_extensions() {
    let plugin = subject();
    let Some(entry) = symbol::<ExtensionEntry>(&plugin.library, "extension", &plugin.name) else {
        return;
    };
    for (name, version) in [(c"no-such-table", 1), (FeatureTable::NAME, u32::MAX)] {
        // SAFETY: the entry takes any name and version.
        let table = calling("extension", || unsafe { entry(name.as_ptr(), version) });
        assert!(
            table.is_null(),
            "it gave version {version} of `{}`",
            name.to_string_lossy()
        );
    }
}

fn has_the_released_layout() {
    type Layout = unsafe extern "C" fn(u32) -> &'static TypeLayout;
    let plugin = subject();
    let Some(layout) = symbol::<Layout>(&plugin.library, "layout", &plugin.name) else {
        return;
    };
    // SAFETY: the plugin has said that it knows this level.
    let layout = calling("layout", || unsafe { layout(plugin.root.level) });
    if let Err(difference) = check_layout_compatibility(Plugin::LAYOUT, layout) {
        // The rest of it repeats both layouts in full.
        let text = difference.to_string();
        let last = text.rsplit("Error:").next().unwrap_or_default();
        eprintln!("{}", Vec::from_iter(last.split_whitespace()).join(" "));
        panic!("its layout differs; rebuild it against a released anyccl-plugin-api");
    }
}

fn fills_its_tables() {
    /// Looks at the words of a table from one offset to another, if there is such a table.
    fn filled<T>(table: *const T, from: usize, to: usize) {
        let name = std::any::type_name::<T>().rsplit(':').next().unwrap();
        let offsets = (from..to.min(size_of::<T>())).step_by(size_of::<usize>());
        for offset in offsets.filter(|_| !table.is_null()) {
            // SAFETY: the word lies in the static table.
            let word = unsafe { table.byte_add(offset).cast::<usize>().read_volatile() };
            assert!(
                word != 0,
                "the function at byte {offset} of its {name} is null"
            );
        }
    }
    let (root, end) = (subject().root, usize::MAX);
    let functions = offset_of!(Plugin, last_error);
    filled(root, functions, offset_of!(Plugin, device));
    filled(root.device, 0, offset_of!(DeviceTable, vendor));
    filled(root.net, 0, offset_of!(NetTable, messages));
    if !is_net() {
        let device = table(root.device);
        filled(device.vendor, 0, end);
        filled(device.fused, 0, end);
        filled(device.ipc, 0, end);
        filled(device.dma_buf, 0, end);
        filled(device.graphs, 0, end);
        let is_sound = device.graphs.is_null() || !device.fused.is_null();
        return assert!(is_sound, "it has `graphs` without `fused`");
    }
    let net = table(root.net);
    filled(net.messages, offset_of!(MessageTable, register_memory), end);
    filled(net.mapping, 0, end);
    filled(net.direct, 0, end);
    if net.messages.is_null() {
        assert!(!net.mapping.is_null(), "it has no `messages` or `mapping`");
        assert!(net.direct.is_null(), "it has `direct` without `messages`");
    }
}

fn opens() {
    let opened = match is_net() {
        false => PluginFile::count().and_then(|count| {
            exists("device", options().device, count)?;
            PluginFile::open(&host(), options().device).map(drop)
        }),
        true => Network::open_with(crate::wait::limit(), &[])
            .and_then(|net| exists("port", options().port, net.port_count())),
    };
    match opened {
        Err(error) if error.status == STATUS_UNAVAILABLE => {
            std::panic::resume_unwind(Box::new(Outcome::Unavailable(error.message)))
        }
        Err(error) => panic!("{error}"),
        Ok(()) => {}
    }
}

fn exists(what: &str, index: u32, count: u32) -> Result<()> {
    assert!(count > 0, "it has no {what}, and does not say why");
    let missing = || Error::unavailable(format!("there is no {what} {index}, but only {count}"));
    (index < count).then_some(()).ok_or_else(missing)
}
