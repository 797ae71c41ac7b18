//! The `anyccl` command.

mod bench;
mod doctor;
mod info;
mod launch;
mod names;
mod plan;
mod run;
mod savings;
mod selftest;
mod status;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

// A dependency that is never named is not linked, and these register themselves as built-ins.
use {anyccl_cpu as _, anyccl_shm as _, anyccl_tcp as _};

/// Collectives across NVIDIA, AMD and Intel GPUs and CPUs, behind NCCL's interface.
#[derive(Parser)]
#[command(name = "anyccl", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Time a collective, and check every result
    Bench(Box<bench::Arguments>),
    /// Check drivers, limits and every pair of ranks, and name what is slow or wrong
    Doctor(doctor::Arguments),
    /// Check a plugin against the rules that every plugin must keep
    Conform(Box<anyccl_suite::Options>),
    /// Show the plugins, devices, ports and settings
    Info(info::Arguments),
    /// Explain which algorithm a cluster would use, and how long it would take
    Plan(plan::Arguments),
    /// Run a program with anyccl in the place of NCCL or RCCL
    Run(run::Arguments),
    /// Test all GPUs and networks of this host, and write a report to attach to a bug
    Selftest(selftest::Arguments),
    /// Show the running jobs of this user: each rank's call, and whom the ranks wait for
    Status(status::Arguments),
}

fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Bench(arguments) => bench::main(&arguments),
        Command::Doctor(arguments) => doctor::main(&arguments),
        Command::Conform(options) => {
            let status = anyccl_suite::run(&options).inspect_err(show);
            // A run that could not start ends as wrong arguments do. 1 means that a rule is broken.
            return status.unwrap_or(2).into();
        }
        Command::Info(arguments) => info::main(&arguments),
        Command::Plan(arguments) => plan::main(&arguments),
        Command::Run(arguments) => run::main(&arguments),
        Command::Selftest(arguments) => selftest::main(&arguments),
        Command::Status(arguments) => status::main(&arguments),
    };
    let Err(error) = result else {
        return ExitCode::SUCCESS;
    };
    show(&error);
    ExitCode::FAILURE
}

/// Unlike `eprintln!`, it does not panic if nobody reads standard error any more.
fn show(error: &anyhow::Error) {
    let _ = writeln!(io::stderr(), "anyccl: {error:#}");
}

/// Skips exit handlers, which may wait for kernels that will never end, or for a stuck driver.
fn exit_now() -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(1) }
}
