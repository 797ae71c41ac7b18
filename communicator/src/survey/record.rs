//! Keeps the sites that a network was taken to have, from run to run.
//!
//! Sites decide the order of additions, and are found by comparing rates with a threshold. Near it,
//! noise would decide. So where the readings differ, each host notes the sites that were taken, and
//! later surveys take the same for as long as those lie between two of their readings.

use std::collections::BTreeMap;
use std::fs::DirBuilder;
use std::io::{self, Write};
use std::iter::zip;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyccl_socket::Key;

use super::infer::{Readings, Sites};
use super::networks::{Host, Ports};

const IN_HOME: &str = ".anyccl/sites";
/// A busy host can halve the rates of one look. Each flow's best counts, so more looks mend that.
const LOOKS_TO_FIND_SITES: u32 = 2;
const LOOKS_TO_OVERRULE_A_NOTE: u32 = 4;

/// The number of each port's site, in the order of the names of hosts and ports.
pub(super) type Note = Vec<usize>;

/// A host's file for one network.
pub(super) struct Record {
    /// In the order of a note.
    ports: Ports,
    path: Option<PathBuf>,
    /// What the file is to hold.
    verdict: Option<Note>,
    /// How often every flow must have been timed before the verdict stands.
    pub looks_needed: u32,
}

impl Record {
    pub fn new(home: Option<&Path>, hosts: &[Host], network: &Ports) -> Self {
        let name = |&(host, port): &(usize, usize)| [&hosts[host].name, &hosts[host].ports[port].0];
        let mut ports = network.clone();
        ports.sort_by_key(name);
        let names = Vec::from_iter(ports.iter().flat_map(name).map(String::as_bytes));
        let digest = Key([0; 32]).derive("sites", &names).0;
        let file = format!("{:016x}", u64::from_be_bytes(digest.as_chunks().0[0]));
        Self {
            ports,
            path: home.map(|home| home.join(IN_HOME).join(file)),
            verdict: None,
            looks_needed: 1,
        }
    }

    /// What an earlier survey noted, unless that is damaged.
    pub fn read(&self) -> Option<Note> {
        let bytes = anyccl_settings::read_small_file(self.path.as_ref()?).ok()?;
        let note: Note = serde_json::from_slice(&bytes).ok()?;
        (note.len() == self.ports.len()).then_some(note)
    }

    /// Takes the sites, given what the first host that has a note has `noted`.
    pub fn settle(&mut self, readings: &Readings, noted: Option<&Note>) -> Sites {
        let readings = readings.each_ref().map(|sites| {
            let site = |port| sites.iter().position(|site| site.contains(port));
            Note::from_iter(self.ports.iter().map(|port| site(port).unwrap_or(0)))
        });
        let is_between = |note: &&Note| {
            readings.iter().any(|finer| divides(finer, note))
                && readings.iter().any(|coarser| divides(note, coarser))
        };
        let taken = noted.filter(is_between).unwrap_or(&readings[0]);
        let is_doubtful = readings.iter().any(|other| other != taken);
        self.verdict = (is_doubtful || noted.is_some()).then(|| taken.clone());
        self.looks_needed = match noted {
            Some(note) if note != taken => LOOKS_TO_OVERRULE_A_NOTE,
            None if is_doubtful => LOOKS_TO_FIND_SITES,
            _ if taken.iter().any(|&site| site > 0) => LOOKS_TO_FIND_SITES,
            _ => 1,
        };

        let mut sites = BTreeMap::<_, Ports>::new();
        zip(taken, &self.ports).for_each(|(site, &port)| sites.entry(site).or_default().push(port));
        let mut sites = Sites::from_iter(sites.into_values());
        sites.iter_mut().for_each(|site| site.sort_unstable());
        sites.sort_unstable();
        if sites.len() > 1 { sites } else { Sites::new() }
    }

    /// Notes the sites, once the ranks plan by them.
    pub fn write(&self) {
        if let (Some(path), Some(note)) = (&self.path, &self.verdict)
            && self.read() != self.verdict
            && let Err(error) = replace(path, note)
        {
            let path = path.display();
            tracing::info!(target: "INIT", "cannot note the network's sites in {path}: {error}");
        }
    }
}

/// Whether every site of `finer` lies within one of `coarser`.
fn divides(finer: &Note, coarser: &Note) -> bool {
    let mut homes = BTreeMap::new();
    zip(finer, coarser).all(|(site, home)| *homes.entry(site).or_insert(home) == home)
}

/// Hosts may share the folder, and none sees half a file.
fn replace(path: &Path, note: &Note) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&serde_json::to_vec(note)?)?;
    file.persist(path)?;
    Ok(())
}
