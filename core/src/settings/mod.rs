//! Settings, read once and checked.

mod sources;
mod syntax;
mod table;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use anyccl_planner::{Policy, Willingness};
use sources::Sources;
pub(crate) use syntax::NameFilter;
pub use syntax::parse_bytes;
use table::Declared;

use crate::Result;
use crate::logging::{Log, Verbosity};

/// What the user chose: from `ANYCCL_*`, then `NCCL_*` and `nccl.conf`, then a JSON file.
#[derive(Clone, Debug)]
pub struct Settings {
    sources: Sources,
    policy: Policy,
    pub(crate) device: Option<String>,
    pub(crate) transports: Option<Vec<String>>,
    pub(crate) plugin_path: Vec<PathBuf>,
    pub(crate) host: String,
    pub(crate) timeout: Option<Duration>,
    pub(crate) silence_timeout: Option<Duration>,
    pub(crate) warn_after: Duration,
    pub(crate) trace_file: Option<String>,
    pub(crate) secret: Option<Hidden>,
    pub(crate) encrypt: bool,
    pub(crate) log: Log,
    pub(crate) interfaces: Option<NameFilter>,
    pub(crate) ipv6: Option<bool>,
    pub(crate) port_range: Option<RangeInclusive<u16>>,
    pub(crate) meeting_point: Option<String>,
    /// The only transports that may be used between hosts.
    pub(crate) networks: Option<Vec<String>>,
    pub(crate) excluded_transports: &'static [&'static str],
    /// As NCCL numbers its levels: 0 is never, and 4 is anywhere on the host.
    pub(crate) direct_level: u8,
    pub(crate) require_rdma: bool,
    pub(crate) device_links: bool,
    pub(crate) shared_host_memory: bool,
    pub(crate) link_speeds: Vec<(String, u64)>,
    pub(crate) executor: Preference,
    pub(crate) vendor: Willingness,
    pub(crate) memory_limit: u64,
}

/// One setting, for people.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SettingReport {
    /// Its variable.
    pub name: String,
    /// Its value. Empty if it is unset and has no default.
    pub value: String,
    /// Where the value came from, or `default`.
    pub origin: String,
    /// What it does.
    pub meaning: String,
    /// The variable of NCCL's that also sets it.
    pub alias: Option<String>,
}

/// Which executor the user wants on a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Preference {
    Auto,
    Fused,
    Basic,
}

/// Text that `Debug` leaves out.
#[derive(Clone)]
pub(crate) struct Hidden(pub String);

impl std::fmt::Debug for Hidden {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(HIDDEN)
    }
}

const HIDDEN: &str = "(hidden)";

/// Settings that plugins get as options: the setting, the plugins, and the option's name. A
/// plugin's own option wins.
const PASSED_ON: &[(Declared, &[&str], &str)] = &[
    (table::IB_HCA, VERBS, "hca"),
    (table::IB_GID_INDEX, VERBS, "gid_index"),
    (table::IB_TIMEOUT, VERBS, "timeout"),
    (table::IB_RETRY_CNT, VERBS, "retry_cnt"),
    (table::IB_TC, VERBS, "tc"),
    (table::IB_SL, VERBS, "sl"),
    (table::NET_PLUGIN, &["nccl-net"], "library"),
];

/// What NCCL's `IB` stands for.
const VERBS: &[&str] = &["ib", "roce"];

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
        Self::parse(Sources::read(&environment.chain(overrides).collect())?)
    }

    /// These settings as `ncclSetEncryption` changes them. A key turns encryption on, and ranks then
    /// need it to join, besides `ANYCCL_SECRET`. `None` goes back to what the user had set.
    pub fn with_encryption(&self, key: Option<&[u8]>) -> Self {
        let given = |setting| self.sources.get(setting).map(|given| given.value.as_str());
        let (secret, encrypt) = (given(&table::SECRET), given(&table::ENCRYPT));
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

    /// The settings that shape plans.
    pub fn policy(&self) -> Policy {
        self.policy.clone()
    }

    /// Every setting, with its value and origin.
    pub fn report(&self) -> Vec<SettingReport> {
        let report = table::ALL.iter().map(|setting| {
            let given = self.sources.get(setting);
            let value = match given {
                Some(_) if setting.name == table::SECRET.name => HIDDEN,
                Some(given) => &given.value,
                None => setting.default,
            };
            SettingReport {
                name: format!("ANYCCL_{}", setting.name),
                value: value.into(),
                origin: given.map_or("default", |given| &given.origin).into(),
                meaning: setting.meaning.into(),
                alias: setting.nccl.then(|| format!("NCCL_{}", setting.name)),
            }
        });
        report.collect()
    }

    pub(crate) fn options(&self, plugin: &str) -> BTreeMap<String, String> {
        let passed_on = PASSED_ON.iter().filter(|entry| entry.1.contains(&plugin));
        let passed_on = passed_on.filter_map(|(setting, _, option)| {
            Some((option.to_string(), self.sources.get(setting)?.value.clone()))
        });
        passed_on.chain(self.sources.options(plugin)).collect()
    }

    /// The options that every net plugin gets, but for `interfaces`.
    pub(crate) fn network_options(&self) -> impl Iterator<Item = (String, String)> {
        let ports = self.port_range.as_ref();
        let ports = ports.map(|ports| ("port_range", format!("{}-{}", ports.start(), ports.end())));
        let patience = self.silence_timeout.map_or(1e9, |time| time.as_secs_f64());
        let options = ports
            .into_iter()
            .chain([("patience", patience.to_string())]);
        options.map(|(name, value)| (name.to_owned(), value))
    }

    /// The variables that are set, but that neither anyccl nor one of `plugins` reads.
    pub(crate) fn without_effect(&self, plugins: &[&str]) -> Vec<&str> {
        let read: Vec<_> = table::ALL
            .iter()
            .filter_map(|s| self.sources.get(s))
            .collect();
        let prefixes: Vec<_> = plugins
            .iter()
            .map(|p| sources::variable_prefix(p))
            .collect();
        let unread = self.sources.variables.iter().filter(|(name, given)| {
            *name != "NCCL_CONF_FILE"
                && !read.iter().any(|read| read.origin == given.origin)
                && !prefixes.iter().any(|prefix| name.starts_with(prefix))
        });
        unread.map(|(name, _)| name.as_str()).collect()
    }

    pub(crate) fn start_up_timeout(&self) -> Duration {
        self.timeout.unwrap_or(Duration::from_secs(600))
    }

    fn parse(sources: Sources) -> Result<Self> {
        use table::*;
        let text = |setting| value(&sources, setting, |text| Ok(text.to_owned()));
        let on = |setting| value(&sources, setting, syntax::switch).map(|on| on == Some(true));
        let names = |text: &str| syntax::list(text, ',').map(str::to_lowercase).collect();
        let host_name = rustix::system::uname()
            .nodename()
            .to_string_lossy()
            .into_owned();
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
        let folders = text(&PLUGIN_PATH)?.unwrap_or_default();
        Ok(Self {
            policy: Policy {
                reproducible: on(&REPRODUCIBLE)?,
                algorithms: text(&ALGO)?.unwrap_or_default(),
                lanes: value(&sources, &LANES, syntax::count)?,
                chunk_bytes: value(&sources, &CHUNK_BYTES, syntax::positive_bytes)?,
            },
            device: text(&DEVICE)?.map(|name| name.to_lowercase()),
            transports: text(&TRANSPORTS)?.as_deref().map(names),
            plugin_path: syntax::list(&folders, ':').map(PathBuf::from).collect(),
            host: text(&HOSTID)?.unwrap_or_else(|| host_name.clone()),
            timeout: value(&sources, &TIMEOUT, syntax::seconds)?,
            silence_timeout: value(&sources, &SILENCE_TIMEOUT, |text| match text {
                "0" => Ok(None),
                text => syntax::seconds(text).map(Some),
            })?
            .flatten(),
            warn_after: value(&sources, &WARN_AFTER, syntax::seconds)?.unwrap_or_default(),
            trace_file: text(&TRACE_FILE)?,
            secret: text(&SECRET)?.map(Hidden),
            encrypt: on(&ENCRYPT)?,
            log: Log {
                verbosity: Verbosity::named(&text(&DEBUG)?.unwrap_or_default()),
                subsystems: text(&DEBUG_SUBSYS)?.unwrap_or_default().to_uppercase(),
                file: text(&DEBUG_FILE)?,
                host: host_name,
            },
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
            executor: value(&sources, &EXECUTOR, |t| syntax::one_of(t, &executors))?
                .unwrap_or(Preference::Auto),
            vendor: value(&sources, &VENDOR, |t| syntax::one_of(t, &vendors))?
                .unwrap_or(Willingness::Auto),
            memory_limit: value(&sources, &MEMORY_LIMIT, syntax::positive_bytes)?
                .unwrap_or(u64::MAX),
            sources,
        })
    }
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
