//! What ranks tell each other of themselves, and how one differs from the rest.

use std::collections::{BTreeMap, BTreeSet};

use anyccl::planner::Policy;
use anyccl::{Device, Runtime, shared_settings};
use serde::{Deserialize, Serialize};

use super::finding::Finding;
use super::host::Limits;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Facts {
    pub host: String,
    /// Tells running kernels apart.
    pub boot: String,
    pub version: String,
    pub plugin: String,
    pub device: String,
    pub transports: Vec<String>,
    /// Whether `ANYCCL_LINK_SPEEDS` is set, in which case a slow port is expected.
    pub declares_speeds: bool,
    pub policy: Policy,
    pub limits: Limits,
}

impl Facts {
    pub fn of(runtime: &Runtime, device: &Device) -> Self {
        let settings = runtime.settings();
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
        Self {
            host: settings.host().to_owned(),
            boot: boot.unwrap_or_default().trim().to_owned(),
            version: env!("CARGO_PKG_VERSION").into(),
            plugin: device.plugin().to_owned(),
            device: device.to_string(),
            transports: runtime.transport_names().unwrap_or_default(),
            declares_speeds: !settings.value_of("ANYCCL_LINK_SPEEDS").is_empty(),
            policy: settings.policy(),
            limits: Limits::here(),
        }
    }
}

/// How rank `own` differs from most. Only it knows where its values came from.
pub fn differences(runtime: &Runtime, all: &[Facts], own: usize) -> Vec<Finding> {
    let own = &all[own];
    let mut findings = Vec::new();
    let host = &own.host;
    let report = runtime.settings().report();
    let shared: Vec<_> = all.iter().map(|f| shared_settings(&f.policy)).collect();
    for (index, (name, value)) in shared_settings(&own.policy).iter().enumerate() {
        let (first, usual) = commonest(shared.iter().map(|each| &each[index].1));
        if value != usual {
            let setting = report.iter().find(|setting| setting.name == *name);
            let origin = setting.map_or("", |s| &s.origin);
            let other = &all[first].host;
            let what = format!("{name} is {value:?} ({origin}), but {usual:?} on host {other}");
            let fix = "give all ranks the same value; until then, these cannot join the others";
            findings.push(Finding::problem(host, what, fix));
        }
    }
    let (_, usual) = commonest(all.iter().map(|each| &each.version));
    if own.version != *usual {
        let what = format!("it runs anyccl {}, and most run {usual}", own.version);
        let fix = "install one release everywhere";
        findings.push(Finding::problem(host, what, fix));
    }
    if all.iter().any(|it| it.host == *host && it.boot != own.boot) {
        let what = "several machines have this name";
        let fix = "give each machine its own host name, or ANYCCL_HOSTID";
        findings.push(Finding::problem(host, what, fix));
    }
    let mut offered = BTreeMap::new();
    for transport in all.iter().flat_map(|f| BTreeSet::from_iter(&f.transports)) {
        *offered.entry(transport).or_insert(0) += 1;
    }
    for (transport, count) in offered {
        if !own.transports.contains(transport) && 2 * count >= all.len() {
            let why = runtime.why_unused(transport).unwrap_or_default();
            let what = format!("it lacks {transport}, which {count} other ranks have: {why}");
            let fix = "set it up like the others; until then its pairs take another transport";
            findings.push(Finding::warning(host, what, fix));
        }
    }
    findings
}

/// The value that most have, with the place of the first that has it. A tie goes to the earliest.
fn commonest<'a>(values: impl Iterator<Item = &'a String>) -> (usize, &'a String) {
    let mut counts = BTreeMap::new();
    for (place, value) in values.enumerate() {
        counts.entry(value).or_insert((place, 0)).1 += 1;
    }
    let most = counts
        .into_iter()
        .max_by_key(|&(_, (place, count))| (count, !place));
    let (value, (place, _)) = most.expect("there is at least one rank");
    (place, value)
}
