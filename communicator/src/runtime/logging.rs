//! A `tracing` subscriber that obeys `NCCL_DEBUG`. An event's target is its subsystem.

use std::fs::{File, OpenOptions};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::{fmt, io};

use anyccl_settings::{Settings, expand, host_name};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;

/// An event whose target is none of these, such as a module's path, belongs to `INIT`.
const SUBSYSTEMS: [&str; 6] = ["ENV", "BOOTSTRAP", "NET", "TUNING", "COLL", "ALLOC"];

/// Becomes the process's subscriber, unless it has one.
pub(super) fn install(settings: &Settings) {
    if tracing::dispatcher::has_been_set() {
        return;
    }
    let path = settings.debug_file.as_deref().map(expand);
    // Appending lets ranks share a file without overwriting each other.
    let open = |path| OpenOptions::new().create(true).append(true).open(path);
    let (file, problem) = match path.as_ref().map(open) {
        Some(Ok(file)) => (Some(file), None),
        other => (None, other.and_then(Result::err)),
    };
    let lines = tracing_subscriber::fmt::layer()
        .log_internal_errors(false)
        .event_format(Prefixed(host_name()))
        .with_writer(Arc::new(Output(file)));
    let subscriber = tracing_subscriber::registry()
        .with(lines)
        .with(filter(&settings.debug, &settings.debug_subsys));
    if tracing::subscriber::set_global_default(subscriber).is_err() {
        return;
    }
    tracing::info!(target: "VERSION", "anyccl version {}", env!("CARGO_PKG_VERSION"));
    if let Some((path, problem)) = path.zip(problem) {
        tracing::warn!("cannot open the log file {path}: {problem}");
    }
}

/// The list of subsystems filters information, but not warnings.
fn filter(level: &str, subsystems: &str) -> Targets {
    let (if_listed, for_version) = match level.to_uppercase().as_str() {
        "NONE" => return Targets::new(),
        "VERSION" => (LevelFilter::WARN, LevelFilter::INFO),
        "INFO" | "ABORT" => (LevelFilter::INFO, LevelFilter::INFO),
        "TRACE" => (LevelFilter::TRACE, LevelFilter::INFO),
        _ => (LevelFilter::WARN, LevelFilter::WARN),
    };
    let subsystems = subsystems.to_uppercase();
    let excluded = subsystems.strip_prefix('^');
    let level_of = |subsystem| {
        let mut names = excluded.unwrap_or(&subsystems).split(',');
        match names.any(|name| [subsystem, "ALL"].contains(&name.trim())) != excluded.is_some() {
            true => if_listed,
            false => LevelFilter::WARN,
        }
    };
    Targets::new()
        .with_default(level_of("INIT"))
        .with_targets(SUBSYSTEMS.map(|name| (name, level_of(name))))
        .with_target("VERSION", for_version)
}

/// Starts each line with this host's name and the process, as NCCL does.
struct Prefixed(String);

impl<S, N> FormatEvent<S, N> for Prefixed
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<S, N>,
        mut line: Writer,
        event: &Event,
    ) -> fmt::Result {
        let level = event.metadata().level();
        write!(line, "{}:{} anyccl {level} ", self.0, std::process::id())?;
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}

/// A file, or standard error. It takes no lock, not even that of `Stderr`, since a forked child
/// could inherit it locked. The kernel keeps the lines of different threads apart.
struct Output(Option<File>);

impl io::Write for &Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let stderr = io::stderr();
        let output = self.0.as_ref().map_or(stderr.as_fd(), AsFd::as_fd);
        Ok(rustix::io::write(output, bytes)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use tracing::Level;

    use super::*;

    #[test]
    fn subsystems_filter_information_but_not_warnings() {
        assert!(filter("info", "INIT,NET").would_enable("NET", &Level::INFO));
        assert!(filter("INFO", "INIT").would_enable("anyccl::runtime", &Level::INFO));
        assert!(!filter("INFO", "INIT").would_enable("COLL", &Level::INFO));
        assert!(filter("INFO", "^INIT").would_enable("COLL", &Level::INFO));
        assert!(!filter("INFO", "ALL").would_enable("COLL", &Level::TRACE));
        assert!(!filter("WARN", "ALL").would_enable("INIT", &Level::INFO));
        assert!(filter("WARN", "COLL").would_enable("INIT", &Level::WARN));
        assert!(!filter("NONE", "ALL").would_enable("INIT", &Level::WARN));
    }
}
