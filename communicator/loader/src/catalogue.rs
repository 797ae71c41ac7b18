//! Finds plugins, and loads the ones that pass their checks.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use abi_stable::StableAbi;
use abi_stable::abi_stability::abi_checking::check_layout_compatibility;
use abi_stable::type_layout::TypeLayout;
use anyccl_plugin_api::{Builtin, abi};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::{folders, library};
use anyccl_host::{Declaration, Error, ErrorKind, Plugin, Result};

/// Every plugin that can be found, by name. Each is loaded when it is first wanted.
#[derive(Debug)]
pub struct Catalogue {
    folders: Vec<PathBuf>,
    /// The candidates for each name, best first. The first that loads is the plugin.
    entries: BTreeMap<String, Vec<Candidate>>,
    /// Libraries whose names are not those of plugins.
    misnamed: Vec<PathBuf>,
}

#[derive(Debug)]
struct Candidate {
    origin: Origin,
    root: OnceLock<Result<Tables, String>>,
}

/// A plugin's root table, and the entry for its extensions if it has one.
type Tables = (&'static abi::Plugin, Option<abi::ExtensionEntry>);

#[derive(Debug)]
enum Origin {
    File(PathBuf),
    Builtin(&'static Builtin),
}

impl Catalogue {
    /// Looks in `first`, then in the folders of installed plugins, then among the built-ins.
    pub fn search(first: &[PathBuf]) -> Self {
        let mut folders = first.to_vec();
        for folder in folders::installed() {
            if !folders.contains(&folder) {
                folders.push(folder);
            }
        }
        let mut found = Vec::new();
        let mut misnamed = Vec::new();
        let listings = folders.iter().filter_map(|folder| folder.read_dir().ok());
        for entry in listings.flatten().flatten() {
            let file = entry.file_name().to_string_lossy().into_owned();
            let name = file.strip_prefix("libanyccl_");
            match name.and_then(|name| name.strip_suffix(".so")) {
                Some(name) => found.push((name.to_owned(), Origin::File(entry.path()))),
                None if file.contains(".so") => misnamed.push(entry.path()),
                None => {}
            }
        }
        found.extend(Builtin::all().map(|b| (b.name.to_owned(), Origin::Builtin(b))));
        let mut entries = BTreeMap::<_, Vec<_>>::new();
        for (name, origin) in found {
            let root = OnceLock::new();
            let candidates = entries.entry(name).or_default();
            candidates.push(Candidate { origin, root });
        }
        Self {
            folders,
            entries,
            misnamed,
        }
    }

    /// The names of all plugins, whether or not they load.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    /// The plugins that load.
    pub fn loaded(&self) -> impl Iterator<Item = Plugin> {
        self.names().filter_map(|name| self.get(name).ok())
    }

    /// A plugin's file, or `built in`.
    pub fn origin(&self, name: &str) -> String {
        let chosen = self.choose(name);
        chosen.map(Candidate::describe).unwrap_or_default()
    }

    /// Loads a plugin, if it is not loaded yet.
    pub fn get(&self, name: &str) -> Result<Plugin> {
        let Some(chosen) = self.choose(name) else {
            return Err(Error::argument(format_args!(
                "unknown plugin {name:?}: there is no libanyccl_{name}.so; {}",
                self.describe()
            )));
        };
        let (root, extensions) = chosen.load(name).map_err(|reason| {
            let message = format!("cannot use plugin {name} ({}): {reason}", chosen.describe());
            Error::new(ErrorKind::Unsupported, message)
        })?;
        // SAFETY: `load` has checked the level and the layouts, and never unloads the library.
        Ok(unsafe { Plugin::new(name.to_owned(), root, extensions) })
    }

    /// What a plugin declares. It is nothing if the plugin does not load.
    pub fn declaration(&self, name: &str) -> Declaration {
        self.get(name)
            .map_or(name.into(), |plugin| plugin.declaration())
    }

    /// Says which plugins there are and where they were looked for.
    pub fn describe(&self) -> String {
        format!(
            "the plugins are [{}], and their folders are {:?}; ANYCCL_PLUGIN_PATH adds folders",
            Vec::from_iter(self.names()).join(", "),
            self.folders,
        )
    }

    /// The files that fail their checks, and why. One that a working plugin hides is never tried.
    pub fn skipped_files(&self) -> Vec<(PathBuf, String)> {
        let misnamed = self.misnamed.iter();
        let misnamed =
            misnamed.map(|path| (path.clone(), "its name is not libanyccl_NAME.so".into()));
        let mut skipped: Vec<_> = misnamed.collect();
        for (name, candidates) in &self.entries {
            skipped.extend(candidates.iter().map_while(|each| match &each.origin {
                Origin::File(path) => Some((path.clone(), each.load(name).err()?)),
                Origin::Builtin(_) => None,
            }));
        }
        skipped.sort();
        skipped
    }

    /// The first candidate that loads, or else the first.
    fn choose(&self, name: &str) -> Option<&Candidate> {
        let candidates = self.entries.get(name)?;
        let loads = candidates.iter().find(|each| each.load(name).is_ok());
        loads.or(candidates.first())
    }
}

impl Candidate {
    fn describe(&self) -> String {
        match &self.origin {
            Origin::File(path) => path.display().to_string(),
            Origin::Builtin(_) => "built in".into(),
        }
    }

    fn load(&self, name: &str) -> Result<Tables, String> {
        let load = || {
            let root = match &self.origin {
                Origin::File(path) => load_file(name, path),
                Origin::Builtin(builtin) => check_root((builtin.entry)(abi::ABI_LEVEL))
                    .map(|root| (root, Some(builtin.extension))),
            };
            root.inspect_err(|reason| {
                let origin = self.describe();
                tracing::info!(target: "INIT", "cannot use plugin {name} ({origin}): {reason}");
            })
        };
        // Loading is not done inside the cell, on which a child that is forked meanwhile would
        // hang.
        let root = self.root.get().cloned().unwrap_or_else(load);
        self.root.get_or_init(|| root).clone()
    }
}

fn load_file(name: &str, path: &Path) -> Result<Tables, String> {
    type Entry = unsafe extern "C" fn(u32) -> *const abi::Plugin;
    type Layout = unsafe extern "C" fn(u32) -> &'static TypeLayout;

    let symbol = |kind| format!("anyccl_{kind}_{}", name.replace('-', "_"));
    library::check(path, &symbol("plugin"))?;
    // SAFETY: loading runs the file's code, which whoever put it in a plugin folder trusts.
    let library = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) };
    // Never unloaded: its tables and threads may be in use until the process ends.
    let library = Box::leak(Box::new(library.map_err(|error| error.to_string())?));

    // SAFETY: the ABI fixes the type that goes with each of these names.
    let (entry, layout, extensions) = unsafe {
        (
            library.get::<Entry>(symbol("plugin").as_bytes()),
            library.get::<Layout>(symbol("layout").as_bytes()),
            library.get::<abi::ExtensionEntry>(symbol("extension").as_bytes()),
        )
    };
    let entry = entry.map_err(|_| format!("it does not export {}", symbol("plugin")))?;
    // SAFETY: the entry point takes any level.
    let root = check_root(unsafe { entry(abi::ABI_LEVEL) })?;
    // A plugin in C has no layout to check.
    if let Ok(layout) = layout {
        // SAFETY: the plugin has just said that it knows this level.
        check_layout(unsafe { layout(root.level) })?;
    }
    Ok((root, extensions.ok().map(|entry| *entry)))
}

fn check_layout(layout: &'static TypeLayout) -> Result<(), String> {
    check_layout_compatibility(abi::Plugin::LAYOUT, layout).map_err(|difference| {
        tracing::trace!(target: "INIT", "a plugin's layout differs: {difference}");
        "the layout of its tables is not this release's; rebuild it against a released \
         anyccl-plugin-api (NCCL_DEBUG=TRACE shows the difference)"
            .into()
    })
}

fn check_root(root: *const abi::Plugin) -> Result<&'static abi::Plugin, String> {
    let ours = abi::ABI_LEVEL;
    // SAFETY: the ABI promises null or a static table, and every level starts with the first.
    let root = unsafe { root.as_ref() };
    let root = root.ok_or(format!("it needs an ABI level above this release's {ours}"))?;
    if !(1..=ours).contains(&root.level) {
        let level = root.level;
        return Err(format!(
            "it has ABI level {level}, and this release has {ours}"
        ));
    }
    if root.device.is_null() == root.net.is_null() {
        return Err("it must be either a device or a network".into());
    }
    Ok(root)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_with_other_fields_is_refused() {
        #[repr(C)]
        #[derive(StableAbi)]
        struct Plugin {
            level: u64,
        }
        assert!(
            check_layout(Plugin::LAYOUT)
                .unwrap_err()
                .contains("rebuild")
        );
        assert_eq!(check_layout(abi::Plugin::LAYOUT), Ok(()));
    }
}
