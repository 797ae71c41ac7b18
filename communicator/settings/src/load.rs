//! Loads the settings, and makes the variants of them that front ends ask for.

use std::path::PathBuf;
use std::time::Duration;

use anyccl_host::Result;
use anyccl_topology::Policy;

use crate::launch::Environment;
use crate::sources::Sources;
use crate::syntax::{Hidden, in_policy, parse_switch};
use crate::table::{self, Settings};

impl Settings {
    /// Reads the environment, and the files that it names.
    pub fn load() -> Result<Self> {
        Self::load_with(&[])
    }

    /// Like [`load`](Self::load), as if these variables were in the environment too.
    pub fn load_with(overrides: &[(&str, &str)]) -> Result<Self> {
        let overrides = overrides
            .iter()
            .map(|&(name, value)| (name.into(), value.into()));
        Self::from_variables(anyccl_process::variables().into_iter().chain(overrides))
    }

    /// Like [`load`](Self::load), in another environment.
    pub fn from_variables(all: impl IntoIterator<Item = (String, String)>) -> Result<Self> {
        let variables = all.into_iter().collect();
        let sources = Sources::read(&variables, table::ALL)?;
        let mut settings = table::parse(sources, Environment::new(variables))?;
        settings.complete()?;
        Ok(settings)
    }

    /// These settings as `ncclSetEncryption` changes them. A key turns encryption on, and ranks
    /// then need it to join, besides `ANYCCL_SECRET`. `None` goes back to what the user had set.
    pub fn with_encryption(&self, key: Option<&[u8]>) -> Self {
        let given = |setting| self.sources.get(setting).map(|given| given.value.as_str());
        let encrypt = given(&table::ENCRYPT);
        let secret = given(&table::SECRET).filter(|_| !self.wants_no_secret);
        let secret = match key {
            // No variable can hold the zero byte, so no other secret and key give the same text.
            Some(key) => Some(format!("{}\0{key:02x?}", secret.unwrap_or_default())),
            None => secret.map(str::to_owned),
        };
        Self {
            secret: secret.map(Hidden),
            encrypt: key.is_some() || encrypt.is_some_and(|on| parse_switch(on) == Ok(true)),
            ..self.clone()
        }
    }

    /// These settings with the program's own `timeout`, unless the user's is shorter. Errors call
    /// it `origin`, such as "the process group's timeout".
    pub fn with_timeout(&self, timeout: Duration, origin: &str) -> Self {
        let mut settings = self.clone();
        if self.timeout.is_none_or(|own| timeout < own) {
            settings.timeout = Some(timeout);
            settings.timeout_origin = origin.to_owned();
        }
        settings
    }

    /// These settings for NCCL's interface, whose 8-bit floats have the format that the library of
    /// each device's vendor gives them, instead of OCP's.
    pub fn with_native_float8(&self) -> Self {
        Self {
            native_float8: true,
            ..self.clone()
        }
    }

    /// The settings that shape plans.
    pub fn policy(&self) -> Policy {
        Policy {
            reproducible: self.reproducible,
            algorithms: self.algorithms.clone(),
            lanes: self.channels,
            chunk_bytes: self.chunk_bytes,
            rules: self.rules.clone(),
        }
    }

    /// These settings for measuring one pair of ranks: the links are those of a real job, but no
    /// vendor's library starts, nothing is compressed, every id is fresh, and nothing waits for longer
    /// than `timeout`.
    pub fn for_probe(&self, timeout: Duration) -> Self {
        Self {
            timeout: Some(timeout),
            timeout_origin: "the probe's timeout".into(),
            rendezvous: None,
            trace_file: None,
            vendor: crate::table::VendorMode::Off,
            compress: Some(false),
            ..self.clone()
        }
    }

    /// These settings with one transport and no policy, so that ranks can connect even if their
    /// own choices differ or do not work.
    pub fn with_only(&self, transport: &str) -> Self {
        Self {
            reproducible: false,
            algorithms: String::new(),
            channels: None,
            chunk_bytes: None,
            rules: Vec::new(),
            transports: Some(vec![transport.to_owned()]),
            net: None,
            require_rdma: false,
            ..self.clone()
        }
    }

    /// The name that this rank's host has for other ranks and for rules.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// What tells a job of `size` ranks from others with the same rendezvous address, if anything
    /// does.
    pub fn job(&self, size: u32) -> Option<String> {
        self.job.clone().or_else(|| self.environment.job(size))
    }

    /// The user's home folder. Schedulers often start a rank without `HOME`.
    pub fn home(&self) -> Option<PathBuf> {
        let home = self.sources.home.clone().or_else(std::env::home_dir);
        home.filter(|home| home.is_absolute())
    }

    /// How long start-up may take.
    pub fn start_up_timeout(&self) -> Duration {
        self.timeout.unwrap_or(Duration::from_secs(600))
    }

    /// That timeout and its origin, for errors.
    pub fn start_up_limit(&self) -> String {
        let timeout = self.start_up_timeout();
        format!("{} allows {timeout:?}", self.timeout_origin)
    }

    /// Checks the list of algorithms. An error names its origin.
    pub(crate) fn check_algorithms(&self) -> Result<()> {
        let check =
            |text: &str| in_policy(text, |policy, &text| policy.algorithms = text.into()).map(drop);
        self.sources.parse(&table::ALGO, check).map(drop)
    }

    /// Fills in what depends on the host, on a value's origin, or on another setting.
    fn complete(&mut self) -> Result<()> {
        let sources = &self.sources;
        if self.host.is_empty() {
            self.host = host_name();
        }
        if let Some(given) = sources.get(&table::PLUGIN_PATH) {
            for folder in &mut self.plugin_path {
                *folder = sources.path(given, &folder.to_string_lossy());
            }
        }
        if let Some(given) = sources.get(&table::TIMEOUT) {
            self.timeout_origin = given.origin.clone();
        }
        if sources.get(&table::STOPPED_TIMEOUT).is_none() {
            let both = self.stopped_timeout.zip(self.silence_timeout);
            self.stopped_timeout = both.map(|(stopped, silence)| stopped.max(silence));
        }
        let is_none = |secret: &mut Hidden| secret.0.eq_ignore_ascii_case("none");
        self.wants_no_secret = self.secret.take_if(is_none).is_some();
        // NCCL's programs expect a mistake in this variable to fail start-up, and no earlier call.
        match sources.get(&table::ALGO) {
            Some(given) if given.file.is_some() => self.check_algorithms(),
            _ => Ok(()),
        }
    }
}

/// The name that the operating system has for this host.
pub fn host_name() -> String {
    let system = rustix::system::uname();
    system.nodename().to_string_lossy().into_owned()
}

/// A file's name, with the host for `%h`, the process for `%p`, and `%` for `%%`.
pub fn expand(pattern: &str) -> String {
    let process = std::process::id().to_string();
    let parts = pattern.split("%%");
    let parts = parts.map(|part| part.replace("%p", &process).replace("%h", &host_name()));
    parts.collect::<Vec<_>>().join("%")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_turns_encryption_on_and_none_restores_the_environment() {
        let state = |s: &Settings| (s.encrypt, s.secret.clone().map(|secret| secret.0));
        let plain = Settings::load_with(&[("ANYCCL_SECRET", "a")]).unwrap();
        let other = Settings::load_with(&[("ANYCCL_SECRET", "b")]).unwrap();
        let keyed = plain.with_encryption(Some(b"1"));
        assert!(keyed.encrypt);
        assert_ne!(state(&keyed), state(&plain.with_encryption(Some(b"2"))));
        assert_ne!(state(&keyed), state(&other.with_encryption(Some(b"1"))));
        assert_eq!(state(&keyed), state(&keyed.with_encryption(Some(b"1"))));
        assert_eq!(state(&keyed.with_encryption(None)), state(&plain));
    }
}
