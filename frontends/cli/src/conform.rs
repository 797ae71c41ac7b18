//! `anyccl conform`: checks a plugin against the rules in `anyccl-suite`.

use std::process::ExitCode;

/// The status of a run that could not start, as for wrong arguments. 1 means that a rule is broken.
const UNSTARTED: u8 = 2;

pub fn main(options: &anyccl_suite::Options) -> ExitCode {
    let status = anyccl_suite::run(options).inspect_err(crate::show);
    status.unwrap_or(UNSTARTED).into()
}
