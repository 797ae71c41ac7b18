//! The plugin's file and root table.

use std::ffi::{CStr, CString, c_char};
use std::mem::MaybeUninit;
use std::path::Path;
use std::sync::OnceLock;

use anyccl_plugin_api::abi::*;
use anyccl_plugin_api::{Error, Host, Result};
use anyhow::Context;
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::calling::calling;
use crate::options::options;
use crate::outcome::{Kind, skip};

/// A plugin's file, which is never unloaded.
pub(crate) struct Loaded {
    pub name: String,
    pub root: &'static Plugin,
    pub library: Library,
}

pub(crate) type Entry = unsafe extern "C" fn(u32) -> *const Plugin;

static SUBJECT: OnceLock<Loaded> = OnceLock::new();

/// The plugin under test.
pub(crate) fn subject() -> &'static Loaded {
    SUBJECT.get_or_init(|| Loaded::new(options().file.as_ref().expect("a file")))
}

/// What it is, once it has loaded.
pub(crate) fn kind() -> Option<Kind> {
    SUBJECT.get().map(|_| match is_net() {
        true => Kind::Net,
        false => Kind::Device,
    })
}

pub(crate) fn is_net() -> bool {
    !subject().root.net.is_null()
}

/// The options that the user has given it.
pub(crate) fn host() -> Host {
    let all = options().of_plugin(&subject().name).into_iter();
    all.fold(Host::default(), |host, (k, v)| host.with(&k, &v))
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

/// Skips the rule unless the device claims a `FEATURE_*` bit.
pub(crate) fn require_feature(feature: u64, name: &str) {
    let features = subject().extension::<FeatureTable>();
    if features.is_none_or(|features| features.flags & feature == 0) {
        skip(format_args!("it does not claim `{name}`"));
    }
}

/// Skips the rule unless the plugin offers the table.
pub(crate) fn require_table<T: Extension>() -> &'static T {
    let lacks = || skip(format!("it has no `{}` table", T::NAME.to_string_lossy()));
    subject().extension().unwrap_or_else(lacks)
}

pub(crate) fn table<T>(pointer: *const T) -> &'static T {
    // SAFETY: the ABI promises null or a static table.
    unsafe { pointer.as_ref() }.expect("a table that the plugin lacks")
}

/// Lends `open` a host table, whose texts are overwritten afterwards.
pub(crate) fn with_host<T>(host: &Host, open: impl FnOnce(&HostTable) -> T) -> T {
    unsafe extern "C" fn log(_level: u32, message: *const c_char) {
        // SAFETY: the ABI promises terminated text.
        eprintln!("{}", unsafe { CStr::from_ptr(message) }.to_string_lossy());
    }
    let terminated = |text| CString::new(text).unwrap().into_bytes_with_nul();
    let mut texts = Vec::from_iter(host.settings().map(|(k, v)| [k, v].map(terminated)));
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
        _ => panic!("{what} is not terminated UTF-8"),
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
        let suffix = name.replace('-', "_");
        let entry = entry.unwrap_or_else(|| panic!("it does not export anyccl_plugin_{suffix}"));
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
        let silent = || panic!("`{name}` failed with {status}, and `last_error` gives no reason");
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

pub(crate) fn symbol<T: Copy>(library: &Library, kind: &str, name: &str) -> Option<T> {
    let symbol = format!("anyccl_{kind}_{}", name.replace('-', "_"));
    // SAFETY: the callers name the type that the ABI fixes for the symbol.
    Some(*unsafe { library.get::<T>(symbol.as_bytes()) }.ok()?)
}
