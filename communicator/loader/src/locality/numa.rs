//! The host's NUMA nodes: their CPUs, and the distances between them.

use std::fs;
use std::ops::RangeInclusive;
use std::path::Path;

use super::distance::Distance;

/// What the kernel assumes between nodes when the firmware has no table.
const USUAL_REMOTE_DISTANCE: u32 = 20;

/// The online nodes, in order. Their numbers may have gaps.
#[derive(Debug)]
pub(super) struct Nodes(Vec<Node>);

#[derive(Debug)]
struct Node {
    number: usize,
    cpus: Vec<RangeInclusive<usize>>,
    /// To each online node, by position and not by number.
    distances: Vec<u32>,
}

impl Nodes {
    pub(super) fn read(sysfs: &Path) -> Self {
        let listing = fs::read_dir(sysfs.join("devices/system/node"));
        let entries = listing.into_iter().flatten().flatten();
        let mut nodes = Vec::from_iter(entries.filter_map(|entry| Node::read(&entry.path())));
        nodes.sort_by_key(|node| node.number);
        Self(nodes)
    }

    /// The nodes that have any of `cpus`.
    pub(super) fn holding(&self, cpus: &[usize]) -> impl Iterator<Item = usize> {
        let holds = |node: &&Node| {
            node.cpus
                .iter()
                .any(|range| cpus.iter().any(|cpu| range.contains(cpu)))
        };
        self.0.iter().filter(holds).map(|node| node.number)
    }

    pub(super) fn distance(&self, from: usize, to: usize) -> Distance {
        if from == to {
            return Distance::SameNumaNode;
        }
        let position = |number| self.0.iter().position(|node| node.number == number);
        let positions = position(from).zip(position(to));
        let listed = positions.and_then(|(from, to)| self.0[from].distances.get(to).copied());
        Distance::AcrossNumaNodes(listed.unwrap_or(USUAL_REMOTE_DISTANCE))
    }
}

impl Node {
    fn read(folder: &Path) -> Option<Self> {
        let number = folder.file_name()?.to_str()?.strip_prefix("node")?;
        let text = |name| fs::read_to_string(folder.join(name)).unwrap_or_default();
        let cpus = text("cpulist");
        let distances = text("distance");
        let distances = distances.split_whitespace().map(str::parse);
        Some(Self {
            number: number.parse().ok()?,
            cpus: cpus.trim().split(',').filter_map(parse_range).collect(),
            distances: distances.map_while(Result::ok).collect(),
        })
    }
}

/// Reads `4` or `4-7`.
fn parse_range(text: &str) -> Option<RangeInclusive<usize>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(first.parse().ok()?..=last.parse().ok()?)
}
