//! The metrics file. Each process has its own, so that none can overwrite or hold up another. It has
//! a thread of its own too, since a file system may hang.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use anyccl_process::{Instant, PerProcess};
use anyccl_status::{Counters, printable, prometheus};

use super::ranks::RANKS;
use super::readings;
use super::worker::{Alarm, Worker};
use crate::Result;
use crate::communicator::Condition;

static WRITER: PerProcess<Weak<Worker>> = PerProcess::new();
/// Held while files are written, since a new writer may start before the last has ended.
static FILES: PerProcess<Files> = PerProcess::new();
/// The last counters of ranks that have ended, with their files' settings, oldest first.
static ENDED: PerProcess<VecDeque<(Instant, String, Counters)>> = PerProcess::new();

#[derive(Default)]
struct Files {
    /// Tells this process from one with the same number in another container.
    tag: Option<u32>,
    /// The settings whose files have been written.
    patterns: BTreeSet<String>,
    has_warned: bool,
}

const PERIOD: Duration = Duration::from_secs(5);
/// For so long a rank that has ended stays in its file, and a file that nobody writes in its folder.
const KEPT_FOR: Duration = Duration::from_secs(60);
const MOST_ENDED: usize = 256;

pub(super) fn start() -> Result<Arc<Worker>> {
    Worker::shared(&WRITER, "anyccl-metrics", run)
}

/// Keeps a rank's last counters for the scrapes to come.
pub(super) fn note_end(rank: &Condition) {
    if let Some(pattern) = &rank.members.settings.metrics_file {
        let counters = readings::counters(rank);
        let mut ended = ENDED.lock();
        ended.push_back((Instant::now(), pattern.clone(), counters));
        if ended.len() > MOST_ENDED {
            ended.pop_front();
        }
    }
}

fn run(alarm: &Alarm) {
    while !alarm.is_stopping() {
        write_all();
        alarm.sleep(PERIOD, None);
    }
    write_all();
}

fn write_all() {
    let files = &mut *FILES.lock();
    let random = || anyccl_socket::random().map_or(0, u32::from_le_bytes);
    let tag = *files.tag.get_or_insert_with(random);
    let mut all = read_ranks();
    files.patterns.extend(all.keys().cloned());
    for pattern in &files.patterns {
        let path = anyccl_settings::expand(pattern);
        let text = prometheus(&all.remove(pattern).unwrap_or_default());
        if let Err(error) = replace(Path::new(&path), tag, &text)
            && !std::mem::replace(&mut files.has_warned, true)
        {
            let problem = printable(&format!("{path}: {error}"));
            tracing::warn!("cannot write ANYCCL_METRICS_FILE, {problem}");
        }
    }
}

/// By the setting of their file.
fn read_ranks() -> BTreeMap<String, Vec<Counters>> {
    let mut all = BTreeMap::<_, Vec<_>>::new();
    // Held to the end, so that no rank is read both as running and as ended.
    let ranks = RANKS.lock();
    for rank in &ranks.running {
        if let Some(pattern) = rank.members.settings.metrics_file.clone() {
            (all.entry(pattern).or_default()).push(readings::counters(rank));
        }
    }
    let mut ended = ENDED.lock();
    ended.retain(|(at, ..)| at.elapsed() < KEPT_FOR);
    for (_, pattern, counters) in ended.iter().cloned() {
        all.entry(pattern).or_default().push(counters);
    }
    all
}

/// For the `path` `STEM.EXTENSION`, it writes `STEM.PID-TAG.EXTENSION`.
fn replace(path: &Path, tag: u32, text: &str) -> io::Result<()> {
    let stem = path.file_stem().filter(|_| !path.is_dir());
    let stem = stem.ok_or_else(|| io::Error::other("it must name a file, such as anyccl.prom"))?;
    let stem = stem.to_string_lossy();
    let extension = path.extension().unwrap_or("prom".as_ref()).display();
    let name = format!("{stem}.{}-{tag:08x}.{extension}", std::process::id());
    let folder = path.parent().filter(|folder| *folder != Path::new(""));
    let folder = folder.unwrap_or(Path::new("."));
    // The collector runs as another user, and passes over a file with another extension.
    let mut file = tempfile::Builder::new()
        .prefix(&name)
        .suffix(".tmp")
        .permissions(Permissions::from_mode(0o644))
        .tempfile_in(folder)?;
    file.write_all(text.as_bytes())?;
    let now = file.persist(folder.join(name))?.metadata()?.modified()?;
    // The file is written, whether or not the folder can be listed.
    let _ = remove_stale(folder, &stem, &extension.to_string(), now);
    Ok(())
}

/// Removes what ended processes have left. `now` is by the file system's clock.
fn remove_stale(folder: &Path, stem: &str, extension: &str, now: SystemTime) -> io::Result<()> {
    for entry in fs::read_dir(folder)?.flatten() {
        let is_stale = || {
            let modified = entry.metadata().and_then(|facts| facts.modified());
            modified.is_ok_and(|modified| modified + KEPT_FOR < now)
        };
        if is_ours(&entry.file_name().to_string_lossy(), stem, extension) && is_stale() {
            // Another process may have been first, or it may be another user's.
            let _ = fs::remove_file(entry.path());
        }
    }
    Ok(())
}

fn is_ours(name: &str, stem: &str, extension: &str) -> bool {
    let check = || {
        let rest = name.strip_prefix(stem)?.strip_prefix('.')?;
        let (pid, rest) = rest.split_once('-')?;
        let (tag, rest) = rest.split_once('.')?;
        let rest = rest.strip_prefix(extension)?;
        let is_tag = tag.len() == 8 && u32::from_str_radix(tag, 16).is_ok();
        Some(pid.parse::<u32>().is_ok() && is_tag && (rest.is_empty() || rest.ends_with(".tmp")))
    };
    check() == Some(true)
}
