//! What the user asks for.

use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use anyccl_plugin_api::abi::MAX_MESSAGE_BYTES;

use crate::outcome::Kind;

/// Set in a child process.
pub(crate) static OPTIONS: OnceLock<Options> = OnceLock::new();

/// The arguments of `anyccl conform`.
#[derive(Clone, Debug, clap::Args)]
#[command(
    after_help = "Exit status: 0 if it conforms, 1 if it breaks a rule, 2 for wrong \
                        arguments, and 3 if nothing could be checked on this host."
)]
pub struct Options {
    /// The plugin, a file named libanyccl_NAME.so
    #[arg(value_name = "PLUGIN_FILE", required_unless_present = "list")]
    pub(crate) file: Option<PathBuf>,
    /// Print the rules, and run nothing
    #[arg(long)]
    pub(crate) list: bool,
    /// Check only these groups or rules, such as `messages,net.3`
    #[arg(long, value_delimiter = ',')]
    pub(crate) rules: Vec<String>,
    /// Leave out these groups or rules
    #[arg(long, value_delimiter = ',', value_name = "RULES")]
    pub(crate) skip: Vec<String>,
    /// An option for the plugin; may be repeated
    #[arg(short, long = "option", value_name = "NAME=VALUE", value_parser = pair)]
    options: Vec<(String, String)>,
    /// The ordinal of a device plugin's device
    #[arg(long, default_value_t = 0, value_name = "N")]
    pub(crate) device: u32,
    /// The number of a net plugin's port, which both ends use
    #[arg(long, default_value_t = 0, value_name = "N")]
    pub(crate) port: u32,
    /// The one IP interface that may be used
    #[arg(long, default_value = "lo=127.0.0.1", value_name = "NAME=ADDRESS", value_parser = pair)]
    pub(crate) interface: (String, String),
    /// A device plugin whose memory a net plugin's `direct` table gets [default: host memory]
    #[arg(long, value_name = "PLUGIN_FILE")]
    pub(crate) memory_of: Option<PathBuf>,
    /// Multiplies every deadline: 30 s for one wait, and 120 s for a rule
    #[arg(long, default_value_t = 1.0, value_name = "FACTOR", value_parser = factor)]
    time_scale: f64,
    /// The size that counts as huge, 1M or more; a lower one reduces other large sizes too, and the verdict says so [default: 4097M for a device, 1G for a net]
    #[arg(long, value_name = "BYTES", value_parser = size)]
    huge: Option<usize>,
    /// Stop at the first rule that fails
    #[arg(long)]
    pub(crate) fail_fast: bool,
    /// Give every rule a new process, instead of only those that follow a failure
    #[arg(long)]
    pub(crate) isolate: bool,
    /// Print JSON
    #[arg(long)]
    pub(crate) json: bool,
    /// Also write a JUnit report to this file
    #[arg(long, value_name = "FILE")]
    pub(crate) junit: Option<PathBuf>,
}

impl Options {
    /// The size of the few checks that go past 32 bits, or to a net's longest message.
    pub(crate) fn huge(&self, kind: Kind) -> usize {
        self.huge.unwrap_or(full_size(kind))
    }

    /// The size of the device's checks that are repeated, and that compare every byte.
    pub(crate) fn large(&self) -> usize {
        self.huge(Kind::Device).min(128 << 20) / 16 * 16
    }

    pub(crate) fn reduces_sizes(&self, kind: Kind) -> bool {
        self.huge(kind) < full_size(kind)
    }

    pub(crate) fn seconds(&self, seconds: f64) -> Duration {
        Duration::from_secs_f64(seconds * self.time_scale)
    }

    /// The options of the plugin of that name: its variables, and over them the arguments.
    pub(crate) fn of_plugin(&self, name: &str) -> Vec<(String, String)> {
        let prefix = variable_prefix(name);
        let variables = std::env::vars_os().filter_map(|(variable, value)| {
            let option = variable.to_str()?.strip_prefix(&prefix)?.to_owned();
            Some((option, value.into_string().ok().filter(|v| !v.is_empty())?))
        });
        let all = variables.chain(self.options.iter().cloned());
        let all = all.map(|(name, value)| (name.to_lowercase(), value));
        Vec::from_iter(std::collections::BTreeMap::from_iter(all))
    }
}

fn full_size(kind: Kind) -> usize {
    match kind {
        Kind::Device => 4097 << 20,
        Kind::Net => MAX_MESSAGE_BYTES as usize,
    }
}

pub(crate) fn options() -> &'static Options {
    OPTIONS.get().expect("rules run in a child process")
}

/// What the variables that hold a plugin's options start with.
pub(crate) fn variable_prefix(plugin: &str) -> String {
    format!("ANYCCL_{}_", plugin.to_uppercase().replace('-', "_"))
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    let pair = text.split_once('=').filter(|(name, _)| !name.is_empty());
    let (name, value) = pair.ok_or("it takes a name, `=` and a value")?;
    Ok((name.to_owned(), value.to_owned()))
}

fn factor(text: &str) -> Result<f64, &'static str> {
    let factor = text.parse().ok().filter(|f| (0.001..=1000.0).contains(f));
    factor.ok_or("it takes a number from 0.001 to 1000")
}

fn size(text: &str) -> Result<usize, String> {
    match anyccl::parse_bytes(text).map_err(|error| error.to_string())? {
        bytes @ 0x10_0000..=0x100_0000_0000 => Ok(bytes as usize),
        _ => Err("it takes a size from 1M to 1024G".into()),
    }
}
