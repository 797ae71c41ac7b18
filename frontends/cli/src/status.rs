//! `anyccl status`: the live jobs of this user on this host, across all of their ranks.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyccl::status::{Detail, Query, Status, Text, to_json};
use anyhow::{Context, Result, bail};

#[derive(clap::Args)]
pub struct Arguments {
    /// Print everything as one line of JSON
    #[arg(long)]
    json: bool,
    /// Ask again every second, until interrupted
    #[arg(long)]
    watch: bool,
    /// Show every communicator, rank and path of a large job
    #[arg(long)]
    all: bool,
    /// Ask only the job that has this process; may be repeated
    #[arg(long, value_name = "PID")]
    pid: Vec<u32>,
    /// Also save the recent calls of all ranks of the job, for Perfetto
    #[arg(long, value_name = "FILE", conflicts_with = "watch")]
    trace: Option<PathBuf>,
    /// How long the ranks time their calls before the trace is taken
    #[arg(long, value_name = "SECONDS", default_value = "1", requires = "trace", value_parser = seconds)]
    trace_for: Duration,
    /// How long ranks have to answer
    #[arg(long, value_name = "SECONDS", default_value = "0.7", value_parser = seconds)]
    timeout: Duration,
}

const PERIOD: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

pub fn main(arguments: &Arguments) -> Result<()> {
    let query = Query {
        processes: arguments.pid.clone(),
        timeout: arguments.timeout,
    };
    loop {
        let start = Instant::now();
        let status = query.status()?;
        let shown = io::stdout().write_all(format(arguments, &status).as_bytes());
        if let Some(file) = &arguments.trace {
            return save_trace(&query, &status, arguments.trace_for, file);
        }
        match shown {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(()),
            shown => shown.context("cannot write to standard output")?,
        }
        if !arguments.watch {
            return Ok(());
        }
        std::thread::sleep(PERIOD.saturating_sub(start.elapsed()));
    }
}

fn format(arguments: &Arguments, status: &Status) -> String {
    if arguments.json {
        return to_json(status) + "\n";
    }
    let is_empty = status.jobs.is_empty() && status.joining.is_empty();
    let text = match arguments.all {
        _ if is_empty && status.problems.is_empty() && !arguments.pid.is_empty() => {
            "No anyccl job of this user has such a process on this host.\n".into()
        }
        true => Text(status, Detail::All).to_string(),
        false => Text(status, Detail::Brief).to_string(),
    };
    match arguments.watch {
        true if io::stdout().is_terminal() => format!("{CLEAR_SCREEN}{text}"),
        true => text + "\n",
        false => text,
    }
}

fn save_trace(query: &Query, status: &Status, time: Duration, path: &Path) -> Result<()> {
    let job = match &status.jobs[..] {
        [job] => job,
        [] => bail!("there is no job to trace"),
        jobs => bail!("{} jobs are running; choose one with --pid", jobs.len()),
    };
    let failed = || format!("cannot write the trace to {}", path.display());
    let mut file = std::fs::File::create(path).with_context(failed)?;
    let ranks = job.communicators.iter().map(|each| each.ranks.len());
    let trace = query.trace(time, ranks.sum())?;
    file.write_all(trace.as_bytes()).with_context(failed)
}

fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().filter(|&s| s > 0.0 && s <= 600.0);
    let seconds = seconds.ok_or("it must be a number of seconds above 0 and up to 600")?;
    Ok(Duration::from_secs_f64(seconds))
}
