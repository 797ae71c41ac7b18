//! `anyccl doctor`: finds what is wrong with a host or a cluster, and says how to fix it.
//!
//! Each rank checks its own host. The ranks then connect with plain settings, so that those whose
//! settings differ can still compare them. Each pair is measured on a communicator of its own, so
//! that one that fails leaves the others working.

mod analysis;
mod compare;
mod finding;
mod host;
mod network;
mod probe;
mod report;
mod rounds;
mod tree;

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyccl::{Communicator, Device, Launch, Rank, Runtime, Settings, UniqueId};
use anyccl_suite::Output;
use anyhow::{Context, Result, anyhow, ensure};
use clap::value_parser;
use compare::Facts;
use finding::Finding;
use report::Report;
use rounds::Rounds;
use tree::Tree;

use crate::launch::{Placement, children};

#[derive(Clone, clap::Args)]
pub struct Arguments {
    /// Start this many ranks here [default: be one rank of a launcher, else one for each GPU, and
    /// at least 2]
    #[arg(short = 'n', long, value_parser = value_parser!(u32).range(1..=1024))]
    ranks: Option<u32>,
    /// A device for each rank, or one for all [default: ANYCCL_DEVICE, else a GPU, else cpu]
    #[arg(long, value_delimiter = ',')]
    devices: Vec<String>,
    /// The most rounds of pairs to measure. About as many as there are ranks cover every pair
    #[arg(long, default_value_t = 128)]
    rounds: usize,
    /// How many times slower than similar hosts a host must be to count as slow
    #[arg(long, default_value_t = 2.5, value_name = "FACTOR")]
    slow: f64,
    /// Seconds to wait for the other ranks. A pair gets a sixth of it for each step
    #[arg(long, default_value_t = 60, value_parser = value_parser!(u32).range(1..=86400))]
    timeout: u32,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Draw the measured network in Graphviz's language, and print findings to standard error
    #[arg(long, conflicts_with = "json")]
    dot: bool,
    #[arg(long, hide = true)]
    child_rank: Option<u32>,
}

const CANNOT_MEET: &str = "start doctor on every rank, and read what an absent one printed; give all \
    ranks the same key file or ANYCCL_SECRET, and ANYCCL_ENCRYPT; set NCCL_SOCKET_IFNAME to an interface that \
    every host reaches; open the firewall for the rendezvous port and ANYCCL_PORT_RANGE";
const WRONG_SETTING: &str = "correct what the message names; `anyccl info` shows what a rank gets";

pub fn main(arguments: &Arguments) -> Result<()> {
    ensure!(arguments.slow > 1.0, "--slow must be more than 1");
    let launcher = arguments.ranks.is_none().then(Launch::detect);
    let launcher = launcher.transpose()?.flatten();
    let rank = (launcher.as_ref().map(|launcher| launcher.rank.0)).or(arguments.child_rank);

    let mut report = Report::default();
    let outcome = match start(arguments, launcher, &mut report) {
        Ok(outcome) => outcome,
        Err(finding) => {
            report.findings.push(finding);
            // Rank 0 may never get this finding. The parent of local ranks shows one rank's error.
            match rank {
                None | Some(0) if !arguments.dot => report.print(arguments.json)?,
                _ => report.print_findings(&mut io::stderr())?,
            }
            Err(anyhow!("the checks could not be finished"))
        }
    };
    outcome.or_else(|error| children::fail(arguments.child_rank, &error))
}

/// Gives the program's outcome, or else the finding that stopped the checks.
fn start(
    arguments: &Arguments,
    launcher: Option<Launch>,
    report: &mut Report,
) -> Result<Result<()>, Finding> {
    let node = anyccl_settings::host_name();
    let timeout = arguments.timeout();
    let runtime = within(timeout, || Ok(Runtime::from_env()?));
    let runtime = runtime.map_err(cannot(&node, "read the settings", WRONG_SETTING))?;
    let settings: Settings = runtime.settings().for_probe(timeout);
    let host = settings.host();
    let plain = runtime.with_settings(settings.with_only("tcp"));
    let no_id = cannot(host, "find a rendezvous address", WRONG_SETTING);

    let asked = arguments.devices.clone();
    let shared = runtime.clone();
    let devices = within(timeout, move || Ok(host::devices(&shared, asked)));
    let (devices, gpus) = devices.map_err(cannot(host, "count the GPUs", host::STUCK_DRIVER))?;
    let ranks = arguments.ranks.unwrap_or(gpus.max(2));
    let (rank, ranks, local_rank, id) = match (launcher, arguments.child_rank) {
        (Some(launch), _) => {
            let id = runtime.id_for(&launch);
            let id = id.map_err(|error| no_id(error.into()))?;
            (launch.rank, launch.size, launch.local_rank, id)
        }
        (None, Some(rank)) => (Rank(rank), ranks, rank, children::begin().map_err(no_id)?),
        (None, None) => {
            let id = plain.unique_id().map_err(|error| no_id(error.into()))?;
            return Ok(children::run(ranks, id));
        }
    };

    let shared = runtime.clone();
    let checked = within(timeout, move || {
        let device = Placement::new(&shared, &devices, ranks)
            .and_then(|placement| placement.choose(rank, local_rank))
            .and_then(|choice| Ok(shared.device(&choice.plugin, choice.ordinal)?));
        host::check(&shared, device, ranks)
    });
    let (device, findings) = checked.map_err(cannot(host, "check itself", host::STUCK_DRIVER))?;
    report.findings = findings;

    let tree = connect(&plain, id, rank, ranks, timeout);
    let tree = tree.map_err(|error| {
        let interfaces = runtime.interfaces().unwrap_or_default();
        if interfaces.starts_with("lo=") {
            let what = "it uses only the loopback interface, which other hosts cannot reach";
            let fix = "if there are other hosts, name a real interface in NCCL_SOCKET_IFNAME";
            report.findings.push(Finding::warning(host, what, fix));
        }
        let what = format_args!("the ranks cannot meet, as seen from {host} ({interfaces})");
        no_connection(what, &error)
    })?;
    let problems = examine(arguments, &runtime, &device, &tree, report);
    let problems = problems.map_err(|error| no_connection("the ranks lost touch", &error))?;
    // Of local ranks, only the one that has printed the report fails.
    Ok(match problems {
        1.. if rank == Rank(0) || arguments.child_rank.is_none() => {
            Err(anyhow!("problems found: {problems}"))
        }
        _ => Ok(()),
    })
}

fn connect(plain: &Runtime, id: UniqueId, rank: Rank, ranks: u32, limit: Duration) -> Result<Tree> {
    let plain = plain.clone();
    // The library's own timeout comes first, and can say who is absent.
    within(4 * limit + Duration::from_secs(10), move || {
        let device = plain.device("cpu", 0)?;
        Ok(Tree(Communicator::join(&plain, &device, &id, rank, ranks)?))
    })
}

/// Compares the ranks and measures their pairs. Rank 0 prints, and all get the number of problems.
fn examine(
    arguments: &Arguments,
    runtime: &Runtime,
    device: &Device,
    tree: &Tree,
    report: &mut Report,
) -> Result<usize> {
    let facts = tree.share(Facts::of(runtime, device))?;
    let differences = compare::differences(runtime, &facts, tree.0.rank().index());
    report.findings.extend(differences);

    let rounds = Rounds::new(facts.iter().map(|each| each.host.as_str()));
    let count = rounds.count().min(arguments.rounds);
    let prober = probe::Prober::new(runtime, device, arguments.timeout() / 6);
    let own = prober.run(tree, &facts, (0..count).map(|round| rounds.pairs(round)))?;

    // A pair that has failed is a finding already, and would only make this wait.
    let has_failed = own.iter().any(|path| path.error.is_some())
        || facts.iter().any(|each| each.policy != facts[0].policy);
    let mut network = network::Network::default();
    if !tree.share(has_failed)?.contains(&true) {
        match network::measure(runtime, device, tree, arguments.timeout())? {
            Ok(found) => network = found,
            Err(error) => report.findings.push(no_connection(
                "the ranks cannot all join one communicator",
                &error,
            )),
        }
    }

    let mut problems = None;
    if let Some(all) = tree.gather((report.findings.clone(), own))? {
        let (findings, paths): (Vec<_>, Vec<_>) = all.into_iter().unzip();
        let mut findings = findings.concat();
        let paths = paths.concat();
        findings.extend(analysis::findings(&facts, &paths, arguments.slow));
        let whole = Report::new(facts, paths, network, findings);
        // A launcher may end all ranks as soon as one has failed, so this comes first.
        if arguments.dot {
            whole.print_findings(&mut io::stderr())?;
            if !whole.network.members.is_empty() {
                write!(Output, "{}", whole.network.drawing()?)?;
            }
        } else {
            whole.print(arguments.json)?;
        }
        Output.flush()?;
        problems = Some(whole.problems());
    }
    tree.broadcast(problems)
}

impl Arguments {
    fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout.into())
    }
}

fn cannot(host: &str, action: &str, fix: &str) -> impl FnOnce(anyhow::Error) -> Finding {
    move |error| Finding::problem(host, format!("it cannot {action}: {error:#}"), fix)
}

/// The rank that notices this may not be the one at fault, so only the library's error names hosts.
fn no_connection(what: impl Display, error: &anyhow::Error) -> Finding {
    Finding {
        hosts: Vec::new(),
        ..Finding::problem("", format!("{what}: {error:#}"), CANNOT_MEET)
    }
}

/// Runs `work` on a thread, which is left behind if it takes longer than `limit`.
fn within<T: Send + 'static>(
    limit: Duration,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, result) = mpsc::channel();
    let builder = thread::Builder::new().stack_size(8 << 20);
    let started = builder.spawn(move || drop(sender.send(work())));
    started.map_err(anyccl::Error::no_thread)?;
    let result = result.recv_timeout(limit).ok();
    result.with_context(|| format!("no answer within {limit:.0?}"))?
}
