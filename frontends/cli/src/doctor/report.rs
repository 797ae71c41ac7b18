//! What doctor prints.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use anyccl_plans::networks_json;
use anyccl_suite::Output;
use serde_json::{Value, json};

use super::compare::Facts;
use super::finding::{Finding, Severity};
use super::network::Network;
use super::probe::Path;

/// With more ranks than this, only the JSON lists each rank and pair.
const MOST_LISTED: usize = 8;

#[derive(Default)]
pub struct Report {
    ranks: Vec<Facts>,
    paths: Vec<Path>,
    pub network: Network,
    pub findings: Vec<Finding>,
}

impl Report {
    /// Findings that several ranks or hosts made alike become one.
    pub fn new(
        ranks: Vec<Facts>,
        mut paths: Vec<Path>,
        network: Network,
        all: Vec<Finding>,
    ) -> Self {
        let mut merged = BTreeMap::<_, BTreeSet<_>>::new();
        for mut each in all {
            let hosts = std::mem::take(&mut each.hosts);
            merged.entry(each).or_default().extend(hosts);
        }
        let findings = merged.into_iter().map(|(finding, hosts)| Finding {
            hosts: hosts.into_iter().collect(),
            ..finding
        });
        paths.sort_by_key(|path| (path.from, path.to));
        Self {
            ranks,
            paths,
            network,
            findings: findings.collect(),
        }
    }

    pub fn problems(&self) -> usize {
        let findings = self.findings.iter();
        findings.filter(|f| f.severity == Severity::Problem).count()
    }

    pub fn print(&self, as_json: bool) -> io::Result<()> {
        let mut out = Output;
        if as_json {
            return writeln!(out, "{:#}", self.json());
        }
        if self.ranks.len() <= MOST_LISTED {
            self.print_each(&mut out)?;
        }
        if !self.ranks.is_empty() {
            self.print_summary(&mut out)?;
        }
        self.network.print(&mut out)?;
        self.print_findings(&mut out)?;
        let problems = self.problems();
        let all = self.findings.len();
        writeln!(out, "Problems: {problems}. Warnings: {}.", all - problems)
    }

    pub fn print_findings(&self, out: &mut impl Write) -> io::Result<()> {
        self.findings.iter().try_for_each(|finding| {
            let Finding { what, fix, .. } = finding;
            let on = if finding.hosts.is_empty() { "" } else { " on " };
            let title = format!("{:?}{on}{}", finding.severity, finding.hosts.join(", "));
            let text = format!("{title}: {what}\n  Fix: {fix}\n\n");
            // It is written in one piece, since other ranks may be writing too.
            out.write_all(text.as_bytes())
        })
    }

    fn print_each(&self, out: &mut impl Write) -> io::Result<()> {
        let limit = |limit: Option<u64>| limit.map_or("unlimited".into(), |n| n.to_string());
        for (rank, facts) in self.ranks.iter().enumerate() {
            writeln!(
                out,
                "rank {rank} on {}: {}; transports {}; open files {}; locked bytes {}",
                facts.host,
                facts.device,
                facts.transports.join(","),
                limit(facts.limits.open_files),
                limit(facts.limits.locked_bytes),
            )?;
        }
        if !self.paths.is_empty() {
            writeln!(out, "\nfrom   to  transport          speed      latency")?;
        }
        for path in &self.paths {
            write!(out, "{:4} {:4}  ", path.from, path.to)?;
            let transport = &path.transport;
            let speed = rate(path.speed);
            let latency = path.latency_us;
            match path.error {
                Some(_) => writeln!(out, "failed")?,
                None => writeln!(out, "{transport:10} {speed:>13} {latency:9.1} us")?,
            }
        }
        Ok(())
    }

    fn print_summary(&self, out: &mut impl Write) -> io::Result<()> {
        let ranks = self.ranks.len();
        let (tried, all) = self.pairs();
        writeln!(out, "\nRanks: {ranks}. Pairs tried: {tried} of {all}.")?;
        let mut speeds = BTreeMap::<_, Vec<f64>>::new();
        for path in self.paths.iter().filter(|path| path.error.is_none()) {
            speeds.entry(&path.transport).or_default().push(path.speed);
        }
        for (transport, mut speeds) in speeds {
            speeds.sort_by(f64::total_cmp);
            let last = speeds.len() - 1;
            let [least, middle, most] = [0, speeds.len() / 2, last].map(|at| rate(speeds[at]));
            writeln!(out, "{transport}: from {least} to {most}, median {middle}")?;
        }
        writeln!(out)
    }

    fn json(&self) -> Value {
        let ranks = self.ranks.iter().map(|facts| {
            json!({
                "host": facts.host,
                "device": facts.device,
                "transports": facts.transports,
                "limits": facts.limits,
            })
        });
        let paths = self.paths.iter().map(|path| match &path.error {
            Some(error) => json!({"from": path.from, "to": path.to, "error": error}),
            None => json!(path),
        });
        let (tried, all) = self.pairs();
        json!({
            "ok": self.problems() == 0,
            "findings": self.findings,
            "ranks": ranks.collect::<Value>(),
            "members": self.network.members,
            "networks": networks_json(&self.network.graph),
            "pairs": all,
            "pairs_tried": tried,
            "paths": paths.collect::<Value>(),
        })
    }

    /// How many were tried, and how many there are.
    fn pairs(&self) -> (usize, usize) {
        let ranks = self.ranks.len();
        (self.paths.len() / 2, ranks * ranks.saturating_sub(1) / 2)
    }
}

/// Of an even number of values, the upper of the middle two.
pub fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(0.0)
}

pub fn rate(bytes_a_second: f64) -> String {
    match bytes_a_second {
        1e9.. => format!("{:.2} GB/s", bytes_a_second / 1e9),
        _ => format!("{:.2} MB/s", bytes_a_second / 1e6),
    }
}
