//! Picks the rules, and has child processes run them.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::channel::{Channel, Message, Process};
use crate::options::{OPTIONS, Options};
use crate::outcome::{Kind, Outcome};
use crate::report::{self, Entry, Report};
use crate::rule::{Check, Group, Rule};
use crate::{child, plugin};

const RULE_SECONDS: f64 = 120.0;
/// How much of the end of a failed rule's output is kept.
const OUTPUT_BYTES: u64 = 4096;

/// Does what the options ask, and gives the exit status. The program must pass the same arguments
/// on to this function whenever it is started with them, since the children are copies of it.
pub fn run(options: &Options) -> Result<u8> {
    if let Some(parent) = Channel::to_parent()? {
        OPTIONS.get_or_init(|| options.clone());
        return Ok(child::serve(parent).map(|()| 0)?);
    }
    let rules = select(options)?;
    let Some(file) = options.file.as_ref().filter(|_| !options.list) else {
        return Ok(report::list(&rules, options.json).map(|()| 0)?);
    };
    for file in [file].into_iter().chain(&options.memory_of) {
        ensure!(file.is_file(), "{} is not a file", file.display());
        plugin::name_of(file)?;
    }

    let mut report = Report::new(options, file)?;
    let mut runner = Runner {
        options,
        child: None,
        kind: None,
    };
    for rule in rules {
        if runner.kind.is_some_and(|kind| !rule.group.applies_to(kind)) {
            continue;
        }
        let start = Instant::now();
        let (outcome, output) = runner.check(rule)?;
        let is_unusable = rule.group == Group::File && outcome != Outcome::Passed;
        let has_failed = matches!(outcome, Outcome::Failed(_));
        let seconds = start.elapsed().as_secs_f64();
        report.add(Entry {
            rule,
            outcome,
            output,
            seconds,
        })?;
        if is_unusable || has_failed && options.fail_fast {
            break;
        }
    }
    report.finish(runner.kind)
}

fn select(options: &Options) -> Result<Vec<&'static Rule>> {
    let mut rules = Rule::all();
    for name in options.rules.iter().chain(&options.skip) {
        ensure!(
            rules.iter().any(|rule| rule.is_named(name)),
            "there is no rule or group {name:?}; `anyccl conform --list` shows them"
        );
    }
    rules.retain(|rule| {
        let among = |names: &[String]| names.iter().any(|name| rule.is_named(name));
        let wanted = (options.rules.is_empty() || among(&options.rules)) && !among(&options.skip);
        wanted || (rule.group == Group::File && !options.list)
    });
    Ok(rules)
}

struct Runner<'a> {
    options: &'a Options,
    /// With the file that holds what it prints.
    child: Option<(Process, File)>,
    kind: Option<Kind>,
}

impl Runner<'_> {
    /// Returns the outcome, and what a rule that failed has printed.
    fn check(&mut self, rule: &Rule) -> Result<(Outcome, String)> {
        if self.options.isolate || matches!(rule.check, Check::Fresh(_)) {
            self.child = None;
        }
        let (mut process, mut output) = match self.child.take() {
            Some(child) => child,
            None => self.start().context("cannot start a child process")?,
        };
        let printed = output.metadata()?.len();
        let (rule, as_peer) = (rule.id(), false);
        process.channel.send(&Message::Run { rule, as_peer });
        let deadline = self.options.seconds(RULE_SECONDS);
        let outcome = match process.channel.receive(Some(deadline)) {
            Ok(Some(Message::Done(outcome, kind))) => {
                self.kind = self.kind.or(kind);
                outcome
            }
            Ok(None) => {
                process.interrupt();
                Outcome::Failed(format!("it hung: no result within {deadline:.0?}"))
            }
            _ => Outcome::Failed(match process.ending() {
                Some(status) => format!("it crashed: {status}"),
                None => "it closed a descriptor that is not its own".into(),
            }),
        };
        if !matches!(outcome, Outcome::Failed(_)) {
            self.child = Some((process, output));
            return Ok((outcome, String::new()));
        }
        drop(process);
        let end = output.metadata()?.len();
        let mut tail = Vec::new();
        let start = printed.max(end.saturating_sub(OUTPUT_BYTES));
        output.seek(SeekFrom::Start(start))?;
        output.take(OUTPUT_BYTES).read_to_end(&mut tail)?;
        Ok((outcome, String::from_utf8_lossy(&tail).into_owned()))
    }

    fn start(&self) -> std::io::Result<(Process, File)> {
        let output = File::from(memfd_create("output", MemfdFlags::CLOEXEC)?);
        let stdout = output.try_clone()?;
        let stderr = output.try_clone()?;
        let process = Process::start(|command| {
            // For the core, and for any library of NCCL's kind that the plugin loads.
            let interface = format!("={}", self.options.interface.0);
            command.env("NCCL_SOCKET_IFNAME", interface);
            for name in ["ANYCCL_SOCKET_IFNAME", "ANYCCL_COMM_ID", "NCCL_COMM_ID"] {
                command.env_remove(name);
            }
            command.stdout(stdout).stderr(stderr);
        })?;
        Ok((process, output))
    }
}
