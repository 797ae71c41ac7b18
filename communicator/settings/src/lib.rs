//! anyccl's settings, read once and checked: variables, `nccl.conf`, the JSON file, and what
//! launchers tell a rank. `table.rs` declares every setting.

mod address;
mod file;
pub mod json;
mod launch;
mod load;
mod nccl;
mod options;
mod report;
mod rule;
mod schema;
mod setting;
mod sources;
mod spelling;
mod syntax;
mod table;
mod text_file;

pub use address::{literal, split_address};
pub use launch::{Environment, Launch};
pub use load::{expand, host_name};
pub use report::{OptionReport, SettingReport, shared_settings};
pub use rule::{is_plugin_name, new_rule, parse_rule};
pub use syntax::{Hidden, NameFilter, parse_bytes, parse_switch};
pub use table::{Preference, Settings, VendorMode};
pub use text_file::{MOST_BYTES, decode, read_small_file};
