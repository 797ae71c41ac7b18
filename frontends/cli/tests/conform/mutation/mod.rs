//! Measures the suite on mutants of the example device. `make test-mutation` runs this.
//!
//! A mutant that the suite passes then runs the demanding jobs. If one of those hangs or gives other
//! bits than `cpu`, the suite has a gap. Otherwise the mutant counts as equivalent.

mod operators;
mod seeded;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use anyccl_conformance::program::this_program;
use rustix::process::{Resource, Rlimit, setrlimit};
use tempfile::TempDir;

use crate::{Report, assert_readable, conform, in_repository, jobs};

const SOURCES: [&str; 2] = ["device.c", "reduce.c"];
const LIBRARY: &str = "libanyccl_toy.so";
/// The jobs take seconds.
const JOBS_DEADLINE: Duration = Duration::from_secs(240);

/// Holds the objects and the library of the plugin as it is.
static ORIGINAL: LazyLock<TempDir> = LazyLock::new(|| {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    for file in SOURCES {
        assert!(compile(folder.path(), file, &source(file)));
    }
    link(folder.path(), folder.path(), SOURCES[0]);
    folder
});

struct Mutant {
    name: String,
    file: &'static str,
    source: String,
    /// Whether it changes a line that deals with threads.
    may_race: bool,
}

enum Fate {
    /// It does not compile, or compiles to the original's code.
    Stillborn,
    /// By this rule.
    Killed(String),
    Equivalent,
    /// It passes the suite, and this is what became of the jobs.
    Survived(String),
}

#[test]
#[ignore = "it takes minutes; `make test-mutation` runs it"]
fn no_mutant_that_changes_a_collective_conforms() {
    let expected = ORIGINAL.path().join("digests.json");
    let digests = jobs::ALL.map(|job| job.expected());
    fs::write(&expected, serde_json::to_vec(&digests).unwrap()).unwrap();
    let original = run_suite(ORIGINAL.path(), "");
    assert_eq!(original.status, Some(0), "{:#}", original.json);
    assert_eq!(run_jobs(ORIGINAL.path()), Ok(()));

    let counts = Mutex::new(BTreeMap::<_, usize>::new());
    in_parallel(chosen_mutants(), |mutant| {
        let (fate, detail) = match mutant.fate() {
            Fate::Stillborn => ("stillborn", String::new()),
            Fate::Killed(rule) => ("killed", rule),
            Fate::Equivalent => ("equivalent", String::new()),
            Fate::Survived(what) => ("survived", what),
        };
        println!("{fate:10} {}  {detail}", mutant.name);
        *counts.lock().unwrap().entry(fate).or_default() += 1;
    });
    let counts = counts.into_inner().unwrap();
    println!("{counts:?}");
    assert!(counts.contains_key("killed") && !counts.contains_key("survived"));
}

#[test]
#[ignore = "it takes a minute; `make test-mutation` runs it"]
fn each_fault_of_an_asynchronous_runtime_is_caught_by_its_rule() {
    in_parallel(seeded::all(), |fault| {
        let mut source = source("device.c");
        for (old, new) in &fault.edits {
            assert!(source.contains(old), "device.c no longer has: {old}");
            source = source.replacen(old, new, 1);
        }
        let mutant = Mutant {
            name: fault.name,
            file: "device.c",
            source,
            may_race: true,
        };
        let folder = mutant.build().expect(&mutant.name);
        let arguments = format!("--rules {} --time-scale 0.1", fault.rule);
        // A fault of timing is seen only if a busy host lets the stream run while it is watched.
        let mut runs = (0..10).map(|_| run_suite(folder.path(), &arguments));
        let report = runs.find(|report| report.status != Some(0));
        let report = report.unwrap_or_else(|| panic!("it conforms though {}", mutant.name));
        assert_eq!(report.rules_with("failed"), [fault.rule], "{}", mutant.name);
        let failure = report.with("failed")[0];
        assert_readable(failure);
        println!("{}: {} {}", mutant.name, fault.rule, failure["reason"]);
    });
}

/// Not a test by itself: `run_jobs` starts it, so that a crash or a hang ends only this process.
#[test]
#[ignore = "the mutation test starts it"]
fn jobs_on_a_mutant() {
    let Some(file) = std::env::var_os("MUTATION_DIGESTS") else {
        return eprintln!("skipped: only the mutation test has a mutant for it");
    };
    let expected: Vec<jobs::Digests> = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
    // The other ranks would wait for one that has panicked.
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{}", panic.payload_as_str().unwrap_or_default());
        std::process::abort();
    }));
    for (job, expected) in jobs::ALL.iter().zip(expected) {
        eprintln!("the job of {} has started", job.name);
        job.assert_same(&job.run(|_| ("toy", 0), &[]), &expected);
    }
}

/// `MUTANTS` is `all`, a step such as `12` for every twelfth, or a part of their names.
fn chosen_mutants() -> Vec<Mutant> {
    let mut all = Vec::from_iter(SOURCES.into_iter().flat_map(mutants_of));
    println!("the operators give {} mutants", all.len());
    let choice = std::env::var("MUTANTS").unwrap_or("all".into());
    if let Ok(step) = choice.parse() {
        // A sample must give the same verdict each time, which a race would not.
        all.retain(|mutant| !mutant.may_race);
        return all.into_iter().step_by(step).collect();
    }
    all.retain(|mutant| {
        choice == "all" || choice.split(',').any(|part| mutant.name.contains(part))
    });
    all
}

fn mutants_of(file: &'static str) -> Vec<Mutant> {
    let original = source(file);
    let mutate = |operators::Change { range, replacement }| {
        let before = &original[..range.start];
        let line = before.matches('\n').count() + 1;
        let column = before.rsplit('\n').next().unwrap().len() + 1;
        let (old, new) = (original[range.clone()].trim(), replacement.trim());
        Mutant {
            name: format!("{file}:{line}:{column} `{old}` to `{new}`"),
            file,
            source: [before, &replacement, &original[range.end..]].concat(),
            may_race: original.lines().nth(line - 1).unwrap().contains("pthread_"),
        }
    };
    Vec::from_iter(operators::changes(&original).into_iter().map(mutate))
}

impl Mutant {
    fn fate(&self) -> Fate {
        let Some(folder) = self.build() else {
            return Fate::Stillborn;
        };
        // Short deadlines would not let eight processes start on a busy host.
        let mut report = run_suite(folder.path(), "--skip collectives --time-scale 0.1");
        if is_only_slow(&report) {
            report = run_suite(folder.path(), "--skip collectives --time-scale 0.5");
        }
        if report.status == Some(0) {
            report = run_suite(folder.path(), "--rules collectives");
        }
        if report.status == Some(0) && self.may_race {
            // A run at reduced sizes searches only briefly for races.
            let mut command = Command::new(env!("CARGO_BIN_EXE_anyccl"));
            command.args("conform --rules streams.11 --time-scale 0.3".split(' '));
            report = Report::of(restrain(command.arg(folder.path().join(LIBRARY))));
        }
        match (report.status, report.with("failed").first()) {
            (Some(0), _) => {
                run_jobs(folder.path()).map_or_else(Fate::Survived, |()| Fate::Equivalent)
            }
            (_, Some(failure)) => {
                assert_readable(failure);
                let why = failure["reason"]
                    .as_str()
                    .unwrap()
                    .lines()
                    .next()
                    .unwrap_or_default();
                Fate::Killed(format!("{}: {why}", failure["rule"].as_str().unwrap()))
            }
            (_, None) => Fate::Killed(report.json["summary"].to_string()),
        }
    }

    /// Gives a folder with its library, unless it is stillborn.
    fn build(&self) -> Option<TempDir> {
        let folder = tempfile::tempdir().unwrap();
        let object = |folder: &Path| fs::read(folder.join(self.file).with_extension("o")).unwrap();
        let is_new = compile(folder.path(), self.file, &self.source)
            && object(folder.path()) != object(ORIGINAL.path());
        is_new.then(|| link(folder.path(), ORIGINAL.path(), self.file))?;
        Some(folder)
    }
}

/// Whether a rule that computes for seconds has run out of time, as it may on a busy host.
fn is_only_slow(report: &Report) -> bool {
    report.with("failed").iter().any(|failure| {
        let [rule, reason] = ["rule", "reason"].map(|key| failure[key].as_str().unwrap());
        let computes = ["reduce.", "bounds.", "memory.6", "streams.1"];
        reason.starts_with("it hung") && computes.iter().any(|start| rule.starts_with(start))
    })
}

fn source(file: &str) -> String {
    fs::read_to_string(in_repository("examples/device-plugin").join(file)).unwrap()
}

fn compile(folder: &Path, file: &str, source: &str) -> bool {
    fs::write(folder.join(file), source).unwrap();
    let mut compiler = Command::new("cc");
    compiler.args("-c -O2 -std=c11 -ffp-contract=off -fPIC -pthread -w".split(' '));
    for headers in ["plugin-api/include", "examples/device-plugin"] {
        compiler.arg("-I").arg(in_repository(headers));
    }
    let output = compiler.arg(file).current_dir(folder).output();
    output.unwrap().status.success()
}

/// Links the object of `file` in `folder` with the other objects in `rest`.
fn link(folder: &Path, rest: &Path, file: &str) {
    let object = |each| {
        if each == file { folder } else { rest }
            .join(each)
            .with_extension("o")
    };
    let mut linker = Command::new("cc");
    linker
        .args(SOURCES.map(object))
        .args(["-shared", "-pthread", "-lm", "-o", LIBRARY]);
    assert!(linker.current_dir(folder).status().unwrap().success());
}

fn run_suite(folder: &Path, arguments: &str) -> Report {
    let mut command = conform(&folder.join(LIBRARY), arguments);
    Report::of(restrain(command.arg("--fail-fast")))
}

/// A mutant may allocate without end, and most of them crash.
fn restrain(command: &mut Command) -> &mut Command {
    let limit = |resource, bytes| {
        let (current, maximum) = (Some(bytes), Some(bytes));
        setrlimit(resource, Rlimit { current, maximum })
    };
    let limit_both = move || Ok(limit(Resource::Data, 4 << 30).and(limit(Resource::Core, 0))?);
    // SAFETY: it makes only system calls.
    unsafe { command.pre_exec(limit_both) }
}

/// Says what went wrong, if anything did.
fn run_jobs(folder: &Path) -> Result<(), String> {
    let log = folder.join("jobs.log");
    let mut program = this_program();
    program.args([
        "--ignored",
        "--nocapture",
        "--exact",
        "mutation::jobs_on_a_mutant",
    ]);
    program.env("MUTATION_DIGESTS", ORIGINAL.path().join("digests.json"));
    program
        .env("ANYCCL_PLUGIN_PATH", folder)
        .current_dir(folder);
    program
        .stdout(Stdio::null())
        .stderr(fs::File::create(&log).unwrap());
    let mut child = restrain(&mut program).spawn().unwrap();
    let start = Instant::now();
    while child.try_wait().unwrap().is_none() && start.elapsed() < JOBS_DEADLINE {
        std::thread::sleep(Duration::from_millis(50));
    }
    // If it has ended, this does nothing.
    child.kill().unwrap();
    match child.wait().unwrap() {
        status if status.success() => Ok(()),
        status => Err(format!("{status}: {}", fs::read_to_string(log).unwrap())),
    }
}

/// A mutant that hangs uses no core, so there is one more thread than cores.
fn in_parallel<T: Send>(items: Vec<T>, work: impl Fn(T) + Sync) {
    let items = Mutex::new(items.into_iter());
    let next = || items.lock().unwrap().next();
    std::thread::scope(|scope| {
        for _ in 0..=std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| std::iter::from_fn(next).for_each(&work));
        }
    });
}
