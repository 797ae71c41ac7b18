//! `anyccl selftest`: runs the other commands on all of a host's hardware, and keeps their output.

mod checks;

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyccl::{Contents, Error, Runtime, Settings};
use anyhow::{Context, Result, ensure};
use checks::Check;

use crate::launch::children::this_program;

/// The status with which `anyccl conform` says that it could check nothing.
const NOTHING_CHECKED: i32 = 3;

#[derive(clap::Args)]
pub struct Arguments {
    /// The report, which must not exist yet
    #[arg(long, value_name = "FILE", default_value = "anyccl-report.txt")]
    report: PathBuf,
    /// Run only the checks whose command has this text, such as `cuda` or `--graph`
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    only: Option<String>,
    /// Move at most 1 MiB at a time
    #[arg(long)]
    quick: bool,
    /// Seconds until a check counts as hung
    #[arg(long, value_name = "SECONDS", default_value_t = 600)]
    timeout: u64,
    /// Print the checks, and run none
    #[arg(long)]
    list: bool,
}

enum Verdict {
    Passed,
    Skipped,
    Failed(String),
}

pub fn main(arguments: &Arguments) -> Result<()> {
    let runtime = Runtime::new(Settings::load()?)?;
    let mut plugins = runtime.plugins();
    let (mut summary, mut has_transport) = (String::new(), false);
    for plugin in &mut plugins {
        match &plugin.contents {
            Ok(Contents::Ports { capabilities, .. })
                if runtime.settings().shm_disable && capabilities.contains(&"mapping") =>
            {
                plugin.contents = Err(Error::usage("SHM_DISABLE is set"));
            }
            Ok(Contents::Ports { .. }) => has_transport = true,
            _ => {}
        }
        if let Err(why) = &plugin.contents {
            summary += &format!("skip all checks of {}: {why}\n", plugin.name);
        }
    }
    ensure!(has_transport, "no transport can be used:\n{summary}");
    let mut checks = checks::all(&plugins, arguments.quick);
    let only = arguments.only.as_deref().unwrap_or_default();
    checks.retain(|check| check.to_string().contains(only));
    ensure!(
        !checks.is_empty(),
        "no check has `{only}`; --list shows them"
    );
    checks.insert(0, Check::new("info"));
    let mut out = io::stdout();
    if arguments.list {
        return Ok(checks
            .iter()
            .try_for_each(|check| writeln!(out, "{check}"))?);
    }

    let path = arguments.report.display();
    let report = File::options()
        .append(true)
        .create_new(true)
        .open(&arguments.report);
    let mut report =
        report.with_context(|| format!("cannot create {path}; --report names another"))?;
    let system = rustix::system::uname();
    let [kernel, machine] = [system.release(), system.machine()].map(|name| name.to_string_lossy());
    writeln!(
        report,
        "anyccl {} on Linux {kernel}, {machine}. Unless a summary ends this, the run was cut short.",
        env!("CARGO_PKG_VERSION")
    )?;

    out.write_all(summary.as_bytes())?;
    let mut failures = 0;
    for check in &checks {
        writeln!(report, "\n$ {check}")?;
        let start = Instant::now();
        let (word, why) = match run(check, &report, Duration::from_secs(arguments.timeout))? {
            Verdict::Passed => ("ok", String::new()),
            Verdict::Skipped => ("skip", ": it cannot run here".into()),
            Verdict::Failed(why) => {
                failures += 1;
                ("FAIL", format!(": {why}"))
            }
        };
        let line = format!(
            "{word:4} {:5.1} s  {check}{why}\n",
            start.elapsed().as_secs_f32()
        );
        out.write_all(line.as_bytes())?;
        summary += &line;
    }
    write!(report, "\nSummary\n{summary}")?;
    let count = checks.len();
    ensure!(
        failures == 0,
        "{failures} of {count} checks failed; {path} has their output"
    );
    Ok(writeln!(
        out,
        "No check of {count} failed. The report is {path}."
    )?)
}

/// Each check is a process, so that a crash or a hang costs only that one.
fn run(check: &Check, report: &File, limit: Duration) -> Result<Verdict> {
    let mut command = this_program();
    command
        .args(&check.arguments)
        .envs(check.variables.iter().copied());
    command
        .stdin(Stdio::null())
        .stdout(report.try_clone()?)
        .stderr(report.try_clone()?);
    let (mut child, start) = (command.spawn()?, Instant::now());
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        if start.elapsed() > limit {
            // A process that is stuck in a driver may never end, so it is not awaited.
            child.kill()?;
            return Ok(Verdict::Failed(format!("it was ended after {limit:?}")));
        }
        std::thread::sleep(Duration::from_millis(10));
    };
    Ok(match status.code() {
        Some(0) => Verdict::Passed,
        Some(NOTHING_CHECKED) => Verdict::Skipped,
        _ => Verdict::Failed(status.to_string()),
    })
}
