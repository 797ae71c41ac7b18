//! What a plugin declares in its `options` table.

use std::ffi::c_char;

use anyccl_plugin_api::abi::{OptionEntry, OptionTable};

use crate::plugin::{Plugin, text};

/// A copy of a plugin's [`OptionTable`].
#[derive(Clone, Debug, Default)]
pub struct Declaration {
    /// The plugin's name.
    pub name: String,
    /// `None` if it has no table, and so may take any option.
    pub options: Option<Vec<DeclaredOption>>,
    /// Its other names.
    pub aliases: Vec<String>,
    /// `ROLE_*` bits.
    pub roles: u32,
}

/// A copy of an [`OptionEntry`], in which null has become empty.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "the fields are those of `OptionEntry`")]
pub struct DeclaredOption {
    pub name: String,
    pub kind: u32,
    pub description: String,
    pub choices: Vec<String>,
    pub variable: String,
}

impl From<&str> for Declaration {
    /// That of a plugin of this name which has no table.
    fn from(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            ..Self::default()
        }
    }
}

impl Declaration {
    /// Copies the table of the plugin `name`.
    ///
    /// # Safety
    ///
    /// The table's pointers must be valid, as the ABI demands of a plugin.
    pub unsafe fn read(name: &str, table: &OptionTable) -> Self {
        // SAFETY: it is only given the table's text, which is null or static and terminated.
        let copy = |pointer: *const c_char| unsafe { text(pointer) };
        let list = |pointer| -> Vec<String> {
            let all = copy(pointer);
            let items = all.split(',').map(str::trim);
            items.filter(|s| !s.is_empty()).map(str::to_owned).collect()
        };
        let entries: &[OptionEntry] = match table.options.is_null() {
            true => &[],
            // SAFETY: a table's `options` point to `option_count` static entries.
            false => unsafe { std::slice::from_raw_parts(table.options, table.option_count) },
        };
        let options = entries.iter().map(|entry| DeclaredOption {
            name: copy(entry.name),
            kind: entry.kind,
            description: copy(entry.description),
            choices: list(entry.choices),
            variable: copy(entry.variable),
        });
        Self {
            name: name.to_owned(),
            options: Some(options.collect()),
            aliases: list(table.aliases),
            roles: table.roles,
        }
    }
}

impl Plugin {
    /// Its options, aliases and roles.
    pub fn declaration(&self) -> Declaration {
        match self.extension() {
            // SAFETY: `Plugin::new` was promised a plugin that keeps the ABI's contracts.
            Some(table) => unsafe { Declaration::read(&self.name, table) },
            None => self.name.as_str().into(),
        }
    }

    /// Whether it has declared a `ROLE_*` bit.
    pub fn has_role(&self, role: u32) -> bool {
        let table = self.extension::<OptionTable>();
        table.is_some_and(|table| table.roles & role != 0)
    }
}
