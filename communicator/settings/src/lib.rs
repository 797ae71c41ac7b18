//! Settings, read once and checked.

mod address;
mod disk;
pub mod document;
mod file;
mod launch;
mod nccl;
mod reference;
mod report;
mod sources;
mod syntax;
mod table;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyccl_planner::{Policy, Willingness};
pub use disk::read_small_file;
pub use report::{OptionReport, SettingReport};
use sources::{Given, Sources};
pub use syntax::NameFilter;
pub use syntax::parse_bytes;
use table::{Declared, Kind};

pub use address::{literal, split_address};
use anyccl_host::{Error, Result};
pub use document::decode;
pub use launch::{Environment, Launch};

/// What the user chose: from `ANYCCL_*`, then `NCCL_*` and `nccl.conf`, then a JSON file.
#[derive(Clone, Debug)]
pub struct Settings {
    sources: Sources,
    policy: Policy,
    pub device: Option<String>,
    pub transports: Option<Vec<String>>,
    pub plugin_path: Vec<PathBuf>,
    pub host: String,
    pub timeout: Option<Duration>,
    /// What errors call the timeout.
    pub timeout_origin: String,
    pub silence_timeout: Option<Duration>,
    /// `None` waits for ever.
    pub stopped_timeout: Option<Duration>,
    /// `None` never ends the process.
    pub exit_after_failure: Option<Duration>,
    pub warn_after: Duration,
    pub trace_file: Option<String>,
    pub secret: Option<Hidden>,
    /// `ANYCCL_SECRET` is `none`.
    pub wants_no_secret: bool,
    pub environment: Arc<Environment>,
    pub encrypt: bool,
    pub debug: String,
    pub debug_subsys: String,
    pub debug_file: Option<String>,
    pub interfaces: Option<NameFilter>,
    pub ipv6: Option<bool>,
    pub port_range: Option<RangeInclusive<u16>>,
    pub meeting_point: Option<String>,
    /// The only transports that may be used between hosts.
    pub networks: Option<Vec<String>>,
    pub excluded_transports: &'static [&'static str],
    /// As NCCL numbers its levels: 0 is never, and 4 is anywhere on the host.
    pub direct_level: u8,
    pub require_rdma: bool,
    pub device_links: bool,
    pub shared_host_memory: bool,
    pub link_speeds: Vec<(String, u64)>,
    pub host_threads: Option<u32>,
    pub executor: Preference,
    pub vendor: Willingness,
    pub memory_limit: u64,
    pub native_float8: bool,
}

/// Which executor the user wants on a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Preference {
    Auto,
    Fused,
    Basic,
}

/// Text that `Debug` leaves out.
#[derive(Clone)]
pub struct Hidden(pub String);

impl std::fmt::Debug for Hidden {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(HIDDEN)
    }
}

const HIDDEN: &str = "(hidden)";

impl Settings {
    /// Reads the environment, and the files that it names.
    pub fn load() -> Result<Self> {
        Self::load_with(&[])
    }

    /// Like [`load`](Self::load), as if these variables were in the environment too.
    pub fn load_with(overrides: &[(&str, &str)]) -> Result<Self> {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let environment = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
        let overrides = overrides
            .iter()
            .map(|&(name, value)| (name.into(), value.into()));
        let variables = environment.chain(overrides).collect();
        Self::parse(Sources::read(&variables)?, Environment::new(variables))
    }

    /// These settings as `ncclSetEncryption` changes them. A key turns encryption on, and ranks then
    /// need it to join, besides `ANYCCL_SECRET`. `None` goes back to what the user had set.
    pub fn with_encryption(&self, key: Option<&[u8]>) -> Self {
        let given = |setting| self.sources.get(setting).map(|given| given.value.as_str());
        let (secret, encrypt) = (given(&table::SECRET), given(&table::ENCRYPT));
        let secret = secret.filter(|_| !self.wants_no_secret);
        let secret = match key {
            // No variable can hold the zero byte, so no other secret and key give the same text.
            Some(key) => Some(format!("{}\0{key:02x?}", secret.unwrap_or_default())),
            None => secret.map(str::to_owned),
        };
        Self {
            secret: secret.map(Hidden),
            encrypt: key.is_some() || encrypt.is_some_and(|on| syntax::switch(on) == Ok(true)),
            ..self.clone()
        }
    }

    /// These settings with the program's own `timeout`, unless the user's is shorter. Errors call it
    /// `origin`, such as "the process group's timeout".
    pub fn with_timeout(&self, timeout: Duration, origin: &str) -> Self {
        let mut settings = self.clone();
        if self.timeout.is_none_or(|own| timeout < own) {
            (settings.timeout, settings.timeout_origin) = (Some(timeout), origin.to_owned());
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
        self.policy.clone()
    }

    /// These settings for measuring one pair of ranks: the links are those of a real job, but no
    /// vendor's library starts, every id is fresh, and nothing waits for longer than `timeout`.
    pub fn for_probe(&self, timeout: Duration) -> Self {
        Self {
            timeout: Some(timeout),
            timeout_origin: "the probe's timeout".into(),
            meeting_point: None,
            trace_file: None,
            vendor: Willingness::Off,
            ..self.clone()
        }
    }

    /// These settings with one transport and no policy, so that ranks can meet whose own choices
    /// differ or do not work.
    pub fn with_only(&self, transport: &str) -> Self {
        Self {
            policy: Policy::default(),
            transports: Some(vec![transport.to_owned()]),
            networks: None,
            require_rdma: false,
            ..self.clone()
        }
    }

    /// The name that this rank's host has for other ranks and for rules.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// What tells a job of `size` ranks from others that meet at the same address, if anything does.
    pub fn job(&self, size: u32) -> Option<String> {
        let given = self.sources.get(&table::JOB).map(|job| job.value.clone());
        given.or_else(|| self.environment.job(size))
    }

    /// The user's home folder. Schedulers often start a rank without `HOME`.
    pub fn home(&self) -> Option<PathBuf> {
        let home = self.sources.home.clone().or_else(std::env::home_dir);
        home.filter(|home| home.is_absolute())
    }

    pub fn options(&self, plugin: &str) -> BTreeMap<String, String> {
        let options = self.given_options(plugin).into_iter();
        options.map(|(name, (value, _))| (name, value)).collect()
    }

    /// The options that every net plugin gets, but for `interfaces`.
    pub fn network_options(&self) -> impl Iterator<Item = (String, String)> {
        let ports = self.port_range.as_ref();
        let ports = ports.map(|ports| ("port_range", format!("{}-{}", ports.start(), ports.end())));
        let seconds = |limit: Option<Duration>| limit.map_or(1e9, |time| time.as_secs_f64());
        let options = ports.into_iter().chain([
            ("patience", seconds(self.silence_timeout).to_string()),
            ("stop_patience", seconds(self.stopped_timeout).to_string()),
        ]);
        options.map(|(name, value)| (name.to_owned(), value))
    }

    pub fn start_up_timeout(&self) -> Duration {
        self.timeout.unwrap_or(Duration::from_secs(600))
    }

    /// That timeout and its origin, for errors.
    pub fn start_up_limit(&self) -> String {
        format!(
            "{} allows {:?}",
            self.timeout_origin,
            self.start_up_timeout()
        )
    }

    /// A plugin's own options, over the settings that are passed on to it.
    fn given_options(&self, plugin: &str) -> BTreeMap<String, (String, &Given)> {
        let passed_on = table::options_of(plugin).filter_map(|option| {
            let given = self.sources.get(option.from.first()?)?;
            Some((option.name.to_owned(), given))
        });
        let options = passed_on.chain(self.sources.options(plugin));
        let options = options.map(|(name, given)| {
            let declared = table::options_of(plugin).find(|option| option.name == name);
            let value = self.resolved(given, declared.map_or(Kind::Text, |option| option.kind));
            (name, (value, given))
        });
        options.collect()
    }

    /// A value, with its paths made absolute and a choice spelt as it is declared.
    fn resolved(&self, given: &Given, kind: Kind) -> String {
        let value = given.value.as_str();
        let path = |text| self.sources.path(given, text).display().to_string();
        match kind {
            Kind::Path => path(value),
            Kind::Library if given.file.is_some() && value.contains('/') => path(value),
            Kind::Folders => Vec::from_iter(syntax::list(value, ':').map(path)).join(":"),
            Kind::Choice(names) => {
                let name = names.iter().find(|name| name.eq_ignore_ascii_case(value));
                name.map_or(value, |name| name).to_owned()
            }
            _ => value.to_owned(),
        }
    }

    fn parse(sources: Sources, environment: Environment) -> Result<Self> {
        use table::*;
        let text = |setting| value(&sources, setting, |text| Ok(text.to_owned()));
        let on = |setting| value(&sources, setting, syntax::switch).map(|on| on == Some(true));
        let limit = |setting| value(&sources, setting, syntax::time_limit).map(Option::flatten);
        let names = |text: &str| syntax::list(text, ',').map(str::to_lowercase).collect();
        let families = [("AF_INET", false), ("AF_INET6", true)];
        let executors = [
            ("auto", Preference::Auto),
            ("fused", Preference::Fused),
            ("basic", Preference::Basic),
        ];
        let vendors = [
            ("auto", Willingness::Auto),
            ("off", Willingness::Off),
            ("always", Willingness::Always),
        ];
        // An empty entry is left out: it does not mean the working directory, as it does in `PATH`.
        let folders = sources.get(&PLUGIN_PATH).into_iter().flat_map(|given| {
            syntax::list(&given.value, ':').map(|folder| sources.path(given, folder))
        });
        let wants_no_secret = text(&SECRET)?.is_some_and(|text| text.eq_ignore_ascii_case("none"));
        Ok(Self {
            policy: policy(&sources)?,
            device: text(&DEVICE)?.map(|name| name.to_lowercase()),
            transports: text(&TRANSPORTS)?.as_deref().map(names),
            plugin_path: folders.collect(),
            host: text(&HOSTID)?.unwrap_or_else(host_name),
            timeout: value(&sources, &TIMEOUT, syntax::seconds)?,
            timeout_origin: (sources.get(&TIMEOUT))
                .map_or("ANYCCL_TIMEOUT".into(), |given| given.origin.clone()),
            silence_timeout: limit(&SILENCE_TIMEOUT)?,
            stopped_timeout: match (sources.get(&STOPPED_TIMEOUT), limit(&STOPPED_TIMEOUT)?) {
                (Some(_), given) => given,
                (None, default) => default.zip(limit(&SILENCE_TIMEOUT)?).map(|(a, b)| a.max(b)),
            },
            exit_after_failure: limit(&EXIT_AFTER_FAILURE)?,
            warn_after: value(&sources, &WARN_AFTER, syntax::seconds)?.unwrap_or_default(),
            trace_file: text(&TRACE_FILE)?,
            secret: text(&SECRET)?.filter(|_| !wants_no_secret).map(Hidden),
            wants_no_secret,
            environment: Arc::new(environment),
            encrypt: on(&ENCRYPT)?,
            debug: text(&DEBUG)?.unwrap_or_default(),
            debug_subsys: text(&DEBUG_SUBSYS)?.unwrap_or_default(),
            debug_file: text(&DEBUG_FILE)?,
            interfaces: text(&SOCKET_IFNAME)?.map(NameFilter),
            ipv6: value(&sources, &SOCKET_FAMILY, |t| syntax::one_of(t, &families))?,
            port_range: value(&sources, &PORT_RANGE, syntax::ports)?,
            meeting_point: text(&COMM_ID)?,
            networks: text(&NET)?.map(|name| match name.to_lowercase().as_str() {
                "socket" => names("tcp"),
                "ib" => names(&VERBS.join(",")),
                name => names(name),
            }),
            excluded_transports: if on(&IB_DISABLE)? { VERBS } else { &[] },
            direct_level: value(&sources, &NET_GDR_LEVEL, syntax::distance)?.unwrap_or_default(),
            require_rdma: on(&REQUIRE_RDMA)?,
            device_links: !on(&P2P_DISABLE)?,
            shared_host_memory: !on(&SHM_DISABLE)?,
            link_speeds: value(&sources, &LINK_SPEEDS, syntax::speeds)?.unwrap_or_default(),
            host_threads: value(&sources, &HOST_THREADS, syntax::count)?,
            executor: value(&sources, &EXECUTOR, |t| syntax::one_of(t, &executors))?
                .unwrap_or(Preference::Auto),
            vendor: value(&sources, &VENDOR, |t| syntax::one_of(t, &vendors))?
                .unwrap_or(Willingness::Auto),
            native_float8: false,
            memory_limit: value(&sources, &MEMORY_LIMIT, syntax::positive_bytes)?
                .unwrap_or(u64::MAX),
            sources,
        })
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

fn policy(sources: &Sources) -> Result<Policy> {
    let mut policy = Policy::default();
    // Each part is checked as it is added, so that a mistake is named with its own origin.
    let mut add = |setting, set: fn(&mut Policy, &str) -> Result<()>| {
        value(sources, setting, |text| {
            set(&mut policy, text)?;
            policy.check().map_err(Error::argument)
        })
    };
    add(&table::REPRODUCIBLE, |policy, text| {
        syntax::switch(text).map(|on| policy.reproducible = on)
    })?;
    add(&table::LANES, |policy, text| {
        syntax::count(text).map(|lanes| policy.lanes = Some(lanes))
    })?;
    add(&table::CHUNK_BYTES, |policy, text| {
        syntax::positive_bytes(text).map(|bytes| policy.chunk_bytes = Some(bytes))
    })?;
    add(&table::RULES, |policy, text| {
        syntax::rules(text).map(|rules| policy.rules = rules)
    })?;
    if sources.get(&table::ALGO).is_some_and(|g| g.file.is_some()) {
        add(&table::ALGO, |policy, text| {
            policy.algorithms = text.to_owned();
            Ok(())
        })?;
    }
    // NCCL's programs expect a mistake in this variable to fail start-up, and no earlier call.
    let algorithms = sources.get(&table::ALGO).map(|given| given.value.clone());
    policy.algorithms = algorithms.unwrap_or_default();
    Ok(policy)
}

/// Parses what the user gave, or else the default, if there is one.
fn value<T>(
    sources: &Sources,
    setting: &Declared,
    parse: impl FnOnce(&str) -> Result<T>,
) -> Result<Option<T>> {
    match sources.get(setting) {
        Some(given) => parse(&given.value)
            .map(Some)
            .map_err(|error| error.within(format_args!("{} is {:?}", given.origin, given.value))),
        None if setting.default.is_empty() => Ok(None),
        None => parse(setting.default).map(Some),
    }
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
