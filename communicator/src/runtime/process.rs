//! What the first runtime does to its process.

use anyccl_host::Plugin;
use anyccl_loader::Catalogue;
use anyccl_process::PerProcess;
use rustix::process::{Resource, getrlimit, setrlimit};
use tracing::Level;

use super::logging;
use crate::Settings;

pub(super) fn prepare(settings: &Settings, catalogue: &Catalogue) {
    static IS_PREPARED: PerProcess<bool> = PerProcess::new();
    let mut is_prepared = IS_PREPARED.lock();
    if std::mem::replace(&mut *is_prepared, true) {
        return;
    }
    logging::install(settings);
    if tracing::enabled!(target: "ENV", Level::INFO) {
        log_settings(settings, catalogue);
    }
    for warning in warnings(settings, catalogue) {
        tracing::warn!("{warning}");
    }
    // A link may hold a descriptor, and the usual soft limit of 1,024 is soon reached.
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    if let Err(error) = setrlimit(Resource::Nofile, limit) {
        tracing::info!(target: "INIT", "cannot raise the limit on open files: {error}");
    }
}

pub(super) fn warnings(settings: &Settings, catalogue: &Catalogue) -> Vec<String> {
    let plugins = Vec::from_iter(catalogue.names());
    settings.warnings(&plugins, |name| catalogue.declaration(name))
}

fn log_settings(settings: &Settings, catalogue: &Catalogue) {
    for each in settings.report().iter().filter(|s| s.origin != "default") {
        tracing::info!(target: "ENV", "{} is {}, from {}", each.name, each.value, each.origin);
    }
    for (name, winner) in settings.overridden() {
        tracing::info!(target: "ENV", "{name} is set, but is overridden by {winner}");
    }
    let declared = |plugin: Plugin| plugin.declaration().options;
    let options = || catalogue.loaded().filter_map(declared).flatten();
    for name in settings.without_effect(&[]) {
        if name.starts_with("NCCL_") && options().all(|option| option.variable != name) {
            tracing::info!(target: "ENV", "{name} is set, but has no effect on anyccl");
        }
    }
}
