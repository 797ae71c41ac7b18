//! The results, for people, as JSON, and as JUnit.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::json;

use crate::Output;
use crate::options::Options;
use crate::outcome::{Kind, LOWER_HUGE, Outcome};
use crate::rule::{Group, Rule};

pub(crate) struct Entry {
    pub rule: &'static Rule,
    pub outcome: Outcome,
    pub output: String,
    pub seconds: f64,
}

pub(crate) struct Report<'a> {
    options: &'a Options,
    file: &'a Path,
    junit: Option<File>,
    entries: Vec<Entry>,
}

/// What became of the plugin. The value is the exit status.
#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Passed = 0,
    Failed = 1,
    Unchecked = 3,
}

pub(crate) fn list(rules: &[&Rule], as_json: bool) -> io::Result<()> {
    let mut out = Output;
    if as_json {
        let entry = |rule: &&Rule| json!({"rule": rule.id(), "text": rule.text});
        let rules = Vec::from_iter(rules.iter().map(entry));
        return writeln!(out, "{:#}", json!({"rules": rules}));
    }
    let line = |rule: &&Rule| writeln!(out, "{:14} {}", rule.id(), rule.text);
    rules.iter().try_for_each(line)
}

impl Entry {
    fn word(&self) -> &'static str {
        match self.outcome {
            Outcome::Passed => "passed",
            Outcome::Failed(_) => "failed",
            Outcome::Skipped(_) => "skipped",
            Outcome::Unavailable(_) => "unavailable",
        }
    }

    fn reason(&self) -> Option<&str> {
        match &self.outcome {
            Outcome::Passed => None,
            Outcome::Failed(why) | Outcome::Skipped(why) | Outcome::Unavailable(why) => Some(why),
        }
    }
}

impl<'a> Report<'a> {
    /// Makes the JUnit file now, so that a wrong path does not lose a long run.
    pub fn new(options: &'a Options, file: &'a Path) -> Result<Self> {
        let create = |path: &Path| {
            File::create(path).with_context(|| format!("cannot write {}", path.display()))
        };
        Ok(Self {
            options,
            file,
            junit: options.junit.as_deref().map(create).transpose()?,
            entries: Vec::new(),
        })
    }

    pub fn add(&mut self, entry: Entry) -> io::Result<()> {
        if !self.options.json {
            let word = match entry.outcome {
                Outcome::Passed => "ok",
                Outcome::Skipped(_) => "skip",
                Outcome::Failed(_) => "FAIL",
                Outcome::Unavailable(_) => "STOP",
            };
            let mut out = Output;
            writeln!(out, "{word:4} {:14} {}", entry.rule.id(), entry.rule.text)?;
            for line in entry.reason().unwrap_or("").lines() {
                writeln!(out, "{:20}{line}", "")?;
            }
            for line in entry.output.lines() {
                writeln!(out, "{:20}| {line}", "")?;
            }
        }
        self.entries.push(entry);
        Ok(())
    }

    /// Returns the exit status.
    pub fn finish(mut self, kind: Option<Kind>) -> Result<u8> {
        let reduced = kind.and_then(|kind| self.reduced_sizes(kind));
        let (verdict, summary) = self.verdict(reduced.as_deref());
        if let Some(mut file) = self.junit.take() {
            let written = file.write_all(self.junit(verdict, &summary).as_bytes());
            written.context("cannot write the JUnit report")?;
        }
        if !self.options.json {
            writeln!(Output, "\n{}: {summary}", self.file.display())?;
            return Ok(verdict as u8);
        }
        let results = self.entries.iter().map(|entry| {
            json!({
                "rule": entry.rule.id(),
                "text": entry.rule.text,
                "outcome": entry.word(),
                "reason": entry.reason(),
                "output": entry.output,
                "seconds": entry.seconds,
            })
        });
        let report = json!({
            "file": self.file.to_string_lossy(),
            "kind": kind,
            "verdict": verdict,
            "reduced_sizes": reduced.is_some(),
            "summary": summary,
            "results": Vec::from_iter(results),
        });
        writeln!(Output, "{report:#}")?;
        Ok(verdict as u8)
    }

    fn with(&self, word: &str) -> Vec<&Entry> {
        Vec::from_iter(self.entries.iter().filter(|entry| entry.word() == word))
    }

    /// Why the largest sizes were not checked, if they were not.
    fn reduced_sizes(&self, kind: Kind) -> Option<String> {
        if self.options.reduces_sizes(kind) {
            return Some(format!("--huge is {}M", self.options.huge(kind) >> 20));
        }
        let was_too_large = |entry: &&Entry| entry.reason().is_some_and(|r| r.contains(LOWER_HUGE));
        let entry = self.with("skipped").into_iter().find(was_too_large)?;
        Some(format!("{} did not fit in memory", entry.rule.id()))
    }

    fn verdict(&self, reduced: Option<&str>) -> (Verdict, String) {
        let [passed, failed, skipped] = ["passed", "failed", "skipped"].map(|word| self.with(word));
        let counts = format!("{} passed, {} skipped", passed.len(), skipped.len());
        if let Some(last) = failed.last() {
            let ids = Vec::from_iter(failed.iter().map(|entry| entry.rule.id())).join(", ");
            let rest = match last.rule.group {
                Group::File => ", so no later rule was checked",
                _ if self.options.fail_fast => ", so no later rule was checked",
                _ => "",
            };
            return (Verdict::Failed, format!("breaks {ids}{rest} ({counts})"));
        }
        if let Some(why) = self.with("unavailable").first().and_then(|e| e.reason()) {
            return (Verdict::Unchecked, format!("cannot run here: {why}"));
        }
        let Options { rules, skip, .. } = self.options;
        let is_asked_for = |entry: &&Entry| {
            entry.rule.group != Group::File || rules.iter().any(|name| entry.rule.is_named(name))
        };
        if !passed.iter().any(is_asked_for) {
            let summary = "none of the chosen rules could be checked";
            return (Verdict::Unchecked, summary.into());
        }
        let is_whole = rules.is_empty() && skip.is_empty();
        let claim = if is_whole {
            "conforms"
        } else {
            "keeps the chosen rules"
        };
        let sizes = reduced.map(|why| format!(" at reduced sizes, since {why}"));
        let sizes = sizes.unwrap_or_default();
        (Verdict::Passed, format!("{claim}{sizes} ({counts})"))
    }

    /// A plugin that was not checked is an error, since a report of skips would look like a pass.
    fn junit(&self, verdict: Verdict, summary: &str) -> String {
        let name = escape(&self.file.file_name().unwrap_or_default().to_string_lossy());
        let mut cases = String::new();
        let mut add = |title: &str, seconds: f64, body: String| {
            let title = escape(title);
            cases += &format!(
                "  <testcase classname=\"{name}\" name=\"{title}\" time=\"{seconds:.3}\">{body}\
                 </testcase>\n"
            );
        };
        for entry in &self.entries {
            let why = escape(entry.reason().unwrap_or(""));
            let output = escape(&entry.output);
            let body = match entry.outcome {
                Outcome::Passed => String::new(),
                Outcome::Failed(_) => format!("<failure message=\"{why}\">{output}</failure>"),
                _ => format!("<skipped message=\"{why}\"/>"),
            };
            let title = format!("{} {}", entry.rule.id(), entry.rule.text);
            add(&title, entry.seconds, body);
        }
        let errors = usize::from(verdict == Verdict::Unchecked);
        if errors > 0 {
            let body = format!("<error message=\"{}\"/>", escape(summary));
            add("The plugin was checked.", 0.0, body);
        }
        let tests = self.entries.len() + errors;
        let failures = self.with("failed").len();
        let skipped = self.entries.len() - failures - self.with("passed").len();
        let seconds: f64 = self.entries.iter().map(|entry| entry.seconds).sum();
        format!(
            "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuite name=\"{name}\" \
             tests=\"{tests}\" failures=\"{failures}\" errors=\"{errors}\" skipped=\"{skipped}\" \
             time=\"{seconds:.3}\">\n{cases}</testsuite>\n"
        )
    }
}

/// XML has no way to write most control characters, and a plugin may print anything.
fn escape(text: &str) -> String {
    let escaped = text.chars().map(|character| match character {
        '<' | '>' | '&' | '"' | '\n' | '\t' => format!("&#{};", u32::from(character)),
        '\0'..' ' | '\u{fffe}' | '\u{ffff}' => char::REPLACEMENT_CHARACTER.into(),
        _ => character.into(),
    });
    escaped.collect()
}
