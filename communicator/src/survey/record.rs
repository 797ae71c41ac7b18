//! Keeps the sites that a network was taken to have, from run to run.
//!
//! Sites decide the order of additions, and are found by comparing rates with a threshold. Near it,
//! noise would decide. So where the readings differ, each host notes a digest of the one that was
//! taken, and later surveys take the same for as long as it is among their readings.

use std::collections::BTreeSet;
use std::fs::DirBuilder;
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyccl_socket::Key;

use super::infer::{Readings, Sites};
use super::networks::{Host, Ports};

const IN_HOME: &str = ".anyccl/sites";

/// A host's file for one network.
pub(super) struct Record<'a> {
    hosts: &'a [Host],
    path: Option<PathBuf>,
}

impl<'a> Record<'a> {
    pub fn new(home: Option<&Path>, hosts: &'a [Host], network: &Ports) -> Self {
        let name = digest(hosts, std::slice::from_ref(network));
        let path = home.map(|home| home.join(IN_HOME).join(name));
        Self { hosts, path }
    }

    /// What an earlier survey noted.
    pub fn read(&self) -> Option<String> {
        let bytes = anyccl_settings::read_small_file(self.path.as_ref()?).ok()?;
        String::from_utf8(bytes).ok().filter(|text| text.len() == 8)
    }

    /// Takes a reading, given what the first host that has a note has `noted`.
    pub fn settle(&self, readings: &Readings, noted: Option<&String>) -> Sites {
        let is_noted = |sites: &&Sites| Some(&digest(self.hosts, sites)) == noted;
        let sites = readings.iter().find(is_noted).unwrap_or(&readings[0]);
        let text = digest(self.hosts, sites);
        if (noted.is_some() || readings.iter().any(|other| other != sites))
            && let Some(path) = &self.path
            && self.read().as_ref() != Some(&text)
            && let Err(error) = write(path, &text)
        {
            let path = path.display();
            tracing::info!(target: "INIT", "cannot note the network's sites in {path}: {error}");
        }
        sites.clone()
    }
}

/// It depends on neither the order of the hosts nor that of the groups.
fn digest(hosts: &[Host], groups: &[Ports]) -> String {
    let name = |&(host, port): &(usize, usize)| (&hosts[host].name, &hosts[host].ports[port].0);
    let groups = groups
        .iter()
        .map(|ports| BTreeSet::from_iter(ports.iter().map(name)));
    let text = serde_json::json!(BTreeSet::from_iter(groups)).to_string();
    let [a, b, c, d, ..] = Key([0; 32]).derive("sites", &[text.as_bytes()]).0;
    format!("{:08x}", u32::from_be_bytes([a, b, c, d]))
}

/// Hosts may share the folder, and none sees half a file.
fn write(path: &Path, text: &str) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(text.as_bytes())?;
    file.persist(path)?;
    Ok(())
}
