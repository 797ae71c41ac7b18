//! A `tracing` subscriber that obeys `NCCL_DEBUG`. An event's target is its subsystem.

use std::fmt::{self, Write as _};
use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::AsFd;

use rustix::io::{retry_on_intr, write};
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

/// What is logged, and where.
#[derive(Clone, Debug)]
pub(crate) struct Log {
    pub verbosity: Verbosity,
    pub subsystems: String,
    pub file: Option<String>,
    pub host: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Verbosity {
    None,
    Warn,
    Version,
    Info,
    Trace,
}

impl Verbosity {
    /// As in NCCL, an unknown name is no error.
    pub fn named(name: &str) -> Self {
        match name.to_uppercase().as_str() {
            "NONE" => Self::None,
            "VERSION" => Self::Version,
            "INFO" | "ABORT" => Self::Info,
            "TRACE" => Self::Trace,
            _ => Self::Warn,
        }
    }
}

impl Log {
    pub fn new(settings: &crate::Settings) -> Self {
        Self {
            verbosity: Verbosity::named(&settings.debug),
            subsystems: settings.debug_subsys.to_uppercase(),
            file: settings.debug_file.clone(),
            host: anyccl_settings::host_name(),
        }
    }

    /// Becomes the process's subscriber, unless it has one.
    pub fn install(&self) {
        if tracing::dispatcher::has_been_set() {
            return;
        }
        let path = self
            .file
            .as_ref()
            .map(|pattern| anyccl_settings::expand(pattern));
        // Appending lets ranks share a file without overwriting each other.
        let open = |path| OpenOptions::new().create(true).append(true).open(path);
        let (file, problem) = match path.as_ref().map(open) {
            Some(Ok(file)) => (Some(file), None),
            other => (None, other.and_then(Result::err)),
        };
        let logger = Logger {
            log: self.clone(),
            file,
        };
        if tracing::subscriber::set_global_default(logger).is_err() {
            return;
        }
        tracing::info!(target: "VERSION", "anyccl version {}", env!("CARGO_PKG_VERSION"));
        if let Some((path, problem)) = path.zip(problem) {
            tracing::warn!("cannot open the log file {path}: {problem}");
        }
    }

    fn wants(&self, level: Level, target: &str) -> bool {
        if level <= Level::WARN {
            return self.verbosity >= Verbosity::Warn;
        }
        if target == "VERSION" {
            return self.verbosity >= Verbosity::Version;
        }
        // An event that names no subsystem has its module's path as its target.
        let named = target.bytes().all(|byte| !byte.is_ascii_lowercase());
        let subsystem = if named { target } else { "INIT" };
        let excluded = self.subsystems.strip_prefix('^');
        let mut listed = excluded.unwrap_or(&self.subsystems).split(',');
        let listed = listed.any(|name| [subsystem, "ALL"].contains(&name.trim()));
        let needed = match level {
            Level::INFO => Verbosity::Info,
            _ => Verbosity::Trace,
        };
        self.verbosity >= needed && listed != excluded.is_some()
    }
}

struct Logger {
    log: Log,
    /// `None` is standard error.
    file: Option<File>,
}

impl Logger {
    /// Takes no lock, not even that of `Stderr`, since a forked child could inherit it locked. The
    /// kernel keeps the lines of different threads apart.
    fn write(&self, mut bytes: &[u8]) {
        let stderr = io::stderr();
        let output = self.file.as_ref().map_or(stderr.as_fd(), AsFd::as_fd);
        // There is nowhere to report that the log cannot be written.
        while !bytes.is_empty()
            && let Ok(written @ 1..) = retry_on_intr(|| write(output, bytes))
        {
            bytes = &bytes[written..];
        }
    }
}

impl Subscriber for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        !metadata.is_span() && self.log.wants(*metadata.level(), metadata.target())
    }

    fn event(&self, event: &Event<'_>) {
        let (host, process) = (&self.log.host, std::process::id());
        let mut line = format!("{host}:{process} anyccl {}", event.metadata().level());
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(line, " {value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        line.push('\n');
        self.write(line.as_bytes());
    }

    // Spans are never enabled.
    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    fn log(verbosity: &str, subsystems: &str) -> Log {
        Log {
            verbosity: Verbosity::named(verbosity),
            subsystems: subsystems.into(),
            file: None,
            host: String::new(),
        }
    }

    #[test]
    fn subsystems_filter_information_but_not_warnings() {
        assert!(log("info", "INIT,NET").wants(Level::INFO, "NET"));
        assert!(log("INFO", "INIT").wants(Level::INFO, "anyccl::runtime"));
        assert!(!log("INFO", "INIT").wants(Level::INFO, "COLL"));
        assert!(log("INFO", "^INIT").wants(Level::INFO, "COLL"));
        assert!(!log("INFO", "ALL").wants(Level::TRACE, "COLL"));
        assert!(!log("WARN", "ALL").wants(Level::INFO, "INIT"));
        assert!(log("WARN", "COLL").wants(Level::WARN, "INIT"));
        assert!(!log("NONE", "ALL").wants(Level::WARN, "INIT"));
    }
}
