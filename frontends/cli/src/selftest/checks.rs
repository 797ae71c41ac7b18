//! The commands that cover a host's devices and transports.

use std::fmt;
use std::path::Path;

use anyccl::{Contents, PluginReport};
use clap::ValueEnum;

use crate::bench::GRAPH_PLUGINS;
use crate::names::Kind;

/// One run of this program.
pub struct Check {
    pub variables: Vec<(&'static str, &'static str)>,
    pub arguments: Vec<String>,
}

pub fn all(plugins: &[PluginReport], is_quick: bool) -> Vec<Check> {
    let mut checks = Vec::new();
    let mut gpus = Vec::new();
    let mut transports = Vec::new();
    for plugin in plugins {
        match &plugin.contents {
            Ok(Contents::Devices { devices, .. }) => {
                let own = (0..).zip(devices);
                let own = own.filter(|(_, device)| device.flags & anyccl::abi::DEVICE_IS_HOST == 0);
                gpus.extend(own.map(|(ordinal, _)| (plugin, ordinal)));
            }
            Ok(Contents::Ports { capabilities, .. }) => {
                transports.push((plugin, capabilities.contains(&"direct")));
            }
            Err(_) => {}
        }
    }

    // A host's GPUs of one vendor are alike, and the calls below use them all.
    let vendors = Vec::from_iter(gpus.iter().filter(|gpu| gpu.1 == 0).map(|gpu| gpu.0));
    let huge = if is_quick { "--huge 1M" } else { "" };
    let conform =
        |plugin: &PluginReport| Check::new(&format!("conform {huge}")).with([&plugin.origin]);
    let has_file = |plugin: &&PluginReport| Path::new(&plugin.origin).is_file();
    checks.extend(vendors.iter().copied().filter(has_file).map(conform));
    for (transport, is_direct) in transports.iter().filter(|each| has_file(&each.0)) {
        checks.push(conform(transport));
        for gpu in vendors.iter().filter(|_| *is_direct) {
            checks.push(conform(transport).with(["--rules", "direct", "--memory-of", &gpu.origin]));
        }
    }

    let mut ranks = Vec::from_iter(
        gpus.iter()
            .map(|(plugin, at)| format!("{}:{at}", plugin.name)),
    );
    if ranks.len() < 2 {
        ranks = vec![ranks.pop().unwrap_or("cpu".into()); 2];
    }
    let sizes = if is_quick { "8,1M" } else { "8,64K,1M,64M" };
    let bench = |ranks: &[String], vendor, words: &str| {
        let (count, devices) = (ranks.len(), ranks.join(","));
        let common = format!("-n {count} --devices {devices} --sizes {sizes} --iters 3");
        Check {
            variables: vec![("ANYCCL_VENDOR", vendor)],
            ..Check::new(&format!("bench {words} {common}"))
        }
    };
    let mixed = [&ranks[..], &["cpu".into()]].concat();
    let kinds = Kind::value_variants().iter();
    checks.extend(kinds.map(|kind| bench(&mixed, "off", &kind.to_string())));

    let mut calls = vec![
        "all-reduce -d f32,bf16",
        "all-reduce --register",
        "all-gather --register",
    ];
    if !gpus.is_empty()
        && vendors
            .iter()
            .all(|gpu| GRAPH_PLUGINS.contains(&&*gpu.name))
    {
        calls.push("all-reduce --graph");
    }
    for (transport, _) in &transports {
        for (call, how) in calls
            .iter()
            .flat_map(|call| [(call, ""), (call, "--threads")])
        {
            let words = format!("{call} --transports {} {how}", transport.name);
            checks.push(bench(&ranks, "off", &words));
        }
    }
    if gpus.len() > vendors.len() {
        checks.push(bench(&mixed, "always", "all-reduce"));
    }
    checks
}

impl Check {
    pub fn new(words: &str) -> Self {
        Self {
            variables: Vec::new(),
            arguments: words.split_whitespace().map(String::from).collect(),
        }
    }

    /// Adds arguments that may hold spaces.
    fn with(mut self, arguments: impl IntoIterator<Item = impl ToString>) -> Self {
        (self.arguments).extend(arguments.into_iter().map(|each| each.to_string()));
        self
    }
}

impl fmt::Display for Check {
    /// As a shell takes it.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, value) in &self.variables {
            write!(f, "{name}={value} ")?;
        }
        let words = shlex::try_join(self.arguments.iter().map(String::as_str));
        write!(f, "anyccl {}", words.map_err(|_| fmt::Error)?)
    }
}
