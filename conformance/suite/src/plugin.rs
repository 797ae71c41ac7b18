//! The plugin's file and root table, and the rules that must hold before any other is checked.

use std::ffi::{CStr, CString, c_char};
use std::mem::{MaybeUninit, offset_of};
use std::path::Path;
use std::sync::OnceLock;

use abi_stable::StableAbi;
use abi_stable::abi_stability::abi_checking::check_layout_compatibility;
use abi_stable::type_layout::TypeLayout;
use anyccl_plugin_api::abi::*;
use anyccl_plugin_api::{Device, Error, Host, Result};
use anyhow::Context;
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::child::calling;
use crate::device::PluginFile;
use crate::net::Network;
use crate::options::options;
use crate::rule::{Group, Kind, Outcome, rules};

rules! { File;
    1 Plain(exports_its_entry) "The file loads, and its entry gives a device or a net of a level that was asked for.";
    2 Plain(has_the_released_layout) "A plugin that exports its layout has the released one.";
    3 Plain(fills_its_tables) "No function of a table is null, and each capability has those that it builds on.";
    4 Plain(opens) "The device or net opens, or `STATUS_UNAVAILABLE` says why it cannot.";
    5 Plain(declines_unknown_extensions) "A plugin that exports an entry for extensions gives null for a name or a version that it does not know.";
}

/// A plugin's file, which is never unloaded.
pub(crate) struct Loaded {
    pub name: String,
    pub root: &'static Plugin,
    library: Library,
}

type Entry = unsafe extern "C" fn(u32) -> *const Plugin;

static SUBJECT: OnceLock<Loaded> = OnceLock::new();

/// The plugin under test.
pub(crate) fn subject() -> &'static Loaded {
    SUBJECT.get_or_init(|| Loaded::new(options().file.as_ref().expect("a file")))
}

/// What it is, once it has loaded.
pub(crate) fn kind() -> Option<Kind> {
    SUBJECT.get().map(|plugin| match plugin.root.net.is_null() {
        true => Kind::Device,
        false => Kind::Net,
    })
}

/// The options that the user has given it.
pub(crate) fn host() -> Host {
    let all = options().of_plugin(&subject().name);
    (all.iter()).fold(Host::default(), |host, (name, value)| {
        host.with(name, value)
    })
}

pub(crate) fn name_of(file: &Path) -> anyhow::Result<&str> {
    let name = file.file_name().and_then(|name| name.to_str());
    let name = name.and_then(|name| name.strip_prefix("libanyccl_")?.strip_suffix(".so"));
    let name =
        name.with_context(|| format!("{} is not named libanyccl_NAME.so", file.display()))?;
    anyhow::ensure!(
        name == name.to_lowercase(),
        "the plugin's name {name:?} has capitals, but ANYCCL_TRANSPORTS is read in lower case; \
         name it {:?}, in its file and in its entry",
        name.to_lowercase()
    );
    Ok(name)
}

/// Why a group's rules do not apply, if the plugin does not claim its capability.
pub(crate) fn lacks(group: Group) -> Option<String> {
    let root = subject().root;
    let is_null = match group {
        Group::Fused => table(root.device).fused.is_null(),
        Group::Ipc => table(root.device).ipc.is_null(),
        Group::DmaBuf => table(root.device).dma_buf.is_null(),
        Group::Graphs => table(root.device).graphs.is_null(),
        Group::Vendor => table(root.device).vendor.is_null(),
        Group::Messages => table(root.net).messages.is_null(),
        Group::Mapping => table(root.net).mapping.is_null(),
        Group::Direct => table(root.net).direct.is_null(),
        _ => false,
    };
    is_null.then(|| format!("it has no `{}` table", group.name()))
}

/// Skips the rule unless the device claims a `FEATURE_*` bit.
pub(crate) fn require_feature(feature: u64, name: &str) {
    let features = subject().extension::<FeatureTable>();
    if features.is_none_or(|features| features.flags & feature == 0) {
        crate::rule::skip(format_args!("it does not claim `{name}`"));
    }
}

pub(crate) fn table<T>(pointer: *const T) -> &'static T {
    // SAFETY: the ABI promises null or a static table.
    unsafe { pointer.as_ref() }.expect("a table that the plugin lacks")
}

/// Lends `open` a host table, whose texts are spoiled afterwards.
pub(crate) fn with_host<T>(host: &Host, open: impl FnOnce(&HostTable) -> T) -> T {
    unsafe extern "C" fn log(_level: u32, message: *const c_char) {
        // SAFETY: the ABI promises terminated text.
        eprintln!("{}", unsafe { CStr::from_ptr(message) }.to_string_lossy());
    }
    let terminated = |text| CString::new(text).unwrap().into_bytes_with_nul();
    let texts = host
        .settings()
        .map(|(name, value)| [name, value].map(terminated));
    let mut texts: Vec<_> = texts.collect();
    let settings = texts.iter().map(|[name, value]| Setting {
        name: name.as_ptr().cast(),
        value: value.as_ptr().cast(),
    });
    let settings: Vec<_> = settings.collect();
    let value = open(&HostTable {
        log,
        settings: settings.as_ptr(),
        setting_count: settings.len(),
    });
    texts.iter_mut().flatten().for_each(|text| text.fill(0));
    std::hint::black_box(texts);
    value
}

/// A `Text`, which must be terminated UTF-8.
pub(crate) fn read_text(what: &str, text: &Text) -> String {
    let read = CStr::from_bytes_until_nul(&text.bytes).map(CStr::to_str);
    match read {
        Ok(Ok(text)) => text.to_owned(),
        _ => panic!("{what} is not terminated UTF-8: {text:?}"),
    }
}

/// Fails, naming each of the texts that is empty and each of the numbers that is zero.
pub(crate) fn assert_given(owner: &str, texts: &[(&str, &Text)], numbers: &[(&str, u64)]) {
    let empty = texts
        .iter()
        .filter(|(name, text)| read_text(&format!("`{name}` of {owner}"), text).is_empty());
    let empty = empty.map(|(name, _)| format!("`{name}` must not be empty"));
    let zero = numbers.iter().filter(|(_, number)| *number == 0);
    let zero = zero.map(|(name, _)| format!("`{name}` must not be zero"));
    let missing = Vec::from_iter(empty.chain(zero)).join(", and ");
    assert!(
        missing.is_empty(),
        "in the properties of {owner}, {missing}"
    );
}

impl Loaded {
    pub fn new(file: &Path) -> Self {
        let name = name_of(file).unwrap().to_owned();
        // The loader would search for a name without a slash.
        let file = std::path::absolute(file).unwrap();
        // SAFETY: the user has asked for this file's code to run.
        let load = || unsafe { Library::open(Some(&file), RTLD_NOW | RTLD_LOCAL) };
        let library = calling("initialisers", load);
        let library = library.unwrap_or_else(|error| panic!("it does not load: {error}"));
        let entry: Option<Entry> = symbol(&library, "plugin", &name);
        let missing = || {
            panic!(
                "it does not export anyccl_plugin_{}",
                name.replace('-', "_")
            )
        };
        let entry = entry.unwrap_or_else(missing);
        // SAFETY: the entry takes any level, and gives null or a static table.
        let root = calling("entry", || unsafe { entry(ABI_LEVEL).as_ref() });
        let root = root.unwrap_or_else(|| panic!("it has no tables of level {ABI_LEVEL}"));
        let level = root.level;
        assert!(
            (1..=ABI_LEVEL).contains(&level),
            "it was asked for level {ABI_LEVEL}, and gave level {level}"
        );
        let is_one = root.device.is_null() != root.net.is_null();
        assert!(is_one, "it must be either a device or a net");
        Self {
            name,
            root,
            library,
        }
    }

    pub fn extension<T: Extension>(&self) -> Option<&'static T> {
        let entry = symbol(&self.library, "extension", &self.name)?;
        // SAFETY: the entry is the plugin's own, which is never unloaded.
        calling("extension", || unsafe { T::find(entry) })
    }

    /// Makes a call, for which `false` means "would block".
    pub fn poll(&self, name: &'static str, call: impl FnOnce() -> Status) -> Result<bool> {
        let status = match calling(name, call) {
            STATUS_OK => return Ok(true),
            STATUS_WOULD_BLOCK => return Ok(false),
            status => status,
        };
        // SAFETY: the ABI promises terminated text after a failure.
        let text = calling("last_error", || unsafe {
            let text = (self.root.last_error)();
            (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
        });
        let text = text.filter(|text| !text.is_empty());
        let silent = || panic!("`{name}` failed with {status:?}, and `last_error` gives no reason");
        let text = text.unwrap_or_else(silent);
        Err(Error::new(status, format_args!("`{name}`: {text}")))
    }

    /// Makes a call that may not say "would block", and that stores its value through a pointer.
    pub fn get<T>(&self, name: &'static str, call: impl FnOnce(*mut T) -> Status) -> Result<T> {
        let mut value = MaybeUninit::zeroed();
        let done = self.poll(name, || call(value.as_mut_ptr()))?;
        assert!(done, "`{name}` returned STATUS_WOULD_BLOCK");
        // SAFETY: the ABI's values are plain data, for which zeros will do too.
        Ok(unsafe { value.assume_init() })
    }
}

fn symbol<T: Copy>(library: &Library, kind: &str, name: &str) -> Option<T> {
    let symbol = format!("anyccl_{kind}_{}", name.replace('-', "_"));
    // SAFETY: the callers name the type that the ABI fixes for the symbol.
    Some(*unsafe { library.get::<T>(symbol.as_bytes()) }.ok()?)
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
        assert!(table.is_null(), "it gave version {version} of {name:?}");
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
    filled(
        root,
        offset_of!(Plugin, last_error),
        offset_of!(Plugin, device),
    );
    filled(root.device, 0, offset_of!(DeviceTable, vendor));
    filled(root.net, 0, offset_of!(NetTable, messages));
    if kind() == Some(Kind::Device) {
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
    let opened = match kind() {
        Some(Kind::Device) => PluginFile::count().and_then(|count| {
            exists("device", options().device, count)?;
            PluginFile::open(&host(), options().device).map(drop)
        }),
        _ => Network::open_with(crate::wait::limit(), &[])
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
