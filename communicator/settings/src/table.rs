//! Every setting, declared once. The struct, the schema and the manual's table are made from this.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyccl_host::Result;
use anyccl_topology::Rule;

use crate::launch::Environment;
use crate::setting::{Kind, Setting};
use crate::sources::Sources;
use crate::syntax::*;

/// Each entry is `NAME => field: Type = syntax, "default";`, after the comment that users read.
/// `NAME or NCCL` also has NCCL's variable. Without a default, the type is an `Option`.
macro_rules! settings {
    ($(
        $(#[doc = $meaning:literal])+
        $name:ident $(or $nccl:ident)? => $field:ident: $type:ty =
            $syntax:expr $(, $default:literal)?;
    )*) => {
        /// What the user chose: from `ANYCCL_*`, then `NCCL_*` and `nccl.conf`, then a JSON file.
        #[derive(Clone, Debug)]
        pub struct Settings {
            $($(#[doc = $meaning])+ pub $field: $type,)*
            /// What errors call the timeout.
            pub timeout_origin: String,
            /// Whether `ANYCCL_SECRET` is `none`.
            pub wants_no_secret: bool,
            /// Whether 8-bit floats have the format of each device's vendor, instead of OCP's.
            pub native_float8: bool,
            /// What launchers have told the process.
            pub environment: Arc<Environment>,
            pub(crate) sources: Sources,
        }

        $(pub(crate) const $name: Setting = Setting {
            name: stringify!($name),
            nccl: !stringify!($($nccl)?).is_empty(),
            kind: $syntax.kind,
            choices: $syntax.choices,
            default: concat!($($default)?),
            meaning: concat!($($meaning),+).trim_ascii(),
        };)*

        pub(crate) const ALL: &[Setting] = &[$($name),*];

        /// Parses each setting by itself. The caller adjusts those that depend on others.
        pub(crate) fn parse(sources: Sources, environment: Environment) -> Result<Settings> {
            Ok(Settings {
                $($field: sources.parse(&$name, $syntax.parse)?
                    $(.map_or_else(|| ($syntax.parse)($default), Ok)?)?,)*
                timeout_origin: "ANYCCL_TIMEOUT".into(),
                wants_no_secret: false,
                native_float8: false,
                environment: Arc::new(environment),
                sources,
            })
        }
    };
}

settings! {
    /// A JSON file of further settings, and of plugins' options under `plugins`
    CONFIG => config: Option<String> = text(Kind::Path);
    /// This rank's device, as `PLUGIN` or `PLUGIN:NUMBER`. Unset: the GPU in use, else the CPU
    DEVICE => device: Option<String> = DEVICE_NAME;
    /// The allowed transports, best first, separated by commas. Unset: all that can run
    TRANSPORTS => transports: Option<Vec<String>> = NAMES;
    /// The transports for pairs of hosts, such as `gpu*<->gpu*=A;*<->*=A,B`
    RULES => rules: Vec<Rule> = RULE_LIST, "";
    /// More plugin folders, separated by `:`, searched first
    PLUGIN_PATH => plugin_path: Vec<PathBuf> = FOLDERS, "";
    /// This rank's host. Unset: the host name
    HOSTID or NCCL => host: String = TEXT, "";
    /// `1` reduces by one fixed tree, so that results depend only on the inputs
    REPRODUCIBLE => reproducible: bool = SWITCH, "0";
    /// Seconds until start-up or a stalled call fails. Unset: 600 for start-up; a stall warns
    TIMEOUT => timeout: Option<Duration> = TIME;
    /// Seconds for which a rank may be cut off before it counts as lost; `0` is for ever
    SILENCE_TIMEOUT => silence_timeout: Option<Duration> = TIME_LIMIT, "20";
    /// Seconds for which a rank may be stopped, as by a debugger, while its host still answers; `0`
    /// is for ever. Unset, it is at least the silence timeout
    STOPPED_TIMEOUT => stopped_timeout: Option<Duration> = TIME_LIMIT, "600";
    /// Seconds for which a failed communicator may block a GPU stream, if the program neither
    /// aborts, revokes nor shrinks it; the process then ends with the cause. A program that has
    /// polled the error gets three times as long. `0` is never
    EXIT_AFTER_FAILURE => exit_after_failure: Option<Duration> = TIME_LIMIT, "30";
    /// Seconds for which a call waits for a late rank before a warning names that rank
    WARN_AFTER => warn_after: Duration = TIME, "60";
    /// The file for a rank's recent calls, for Perfetto, when it fails, stalls or ends; `%h` is the
    /// host and `%p` the process
    TRACE_FILE => trace_file: Option<String> = TEXT;
    /// The file for Prometheus text, such as `anyccl.prom` in node_exporter's folder; each process
    /// adds a name of its own before the extension
    METRICS_FILE => metrics_file: Option<String> = TEXT;
    /// Text that every rank must have to join, besides the unique id. Unset: ranks with a fixed
    /// rendezvous address use the key file `~/.anyccl/key`; `none` opts out of that
    SECRET => secret: Option<Hidden> = HIDDEN;
    /// A name that tells this job from others with the same rendezvous address. Unset: the
    /// launcher's name for it
    JOB => job: Option<String> = TEXT;
    /// `1` encrypts TCP data, with forward secrecy
    ENCRYPT => encrypt: bool = SWITCH, "0";
    /// Whether data is compressed, without loss, on its way over a network: `0`, `1`, or `auto` for where
    /// it saves time and is not encrypted
    COMPRESS => compress: Option<bool> = SWITCH_OR_AUTO, "auto";
    /// What is logged: `NONE`, `VERSION`, `WARN`, `INFO` or `TRACE`
    DEBUG or NCCL => debug: String = LOG_LEVEL, "WARN";
    /// The subsystems that log at `INFO`: these, `NET`, `COLL`, `TUNING`, `ALLOC`, `ALL`; `^`
    /// inverts
    DEBUG_SUBSYS or NCCL => debug_subsys: String = text(Kind::Names), "INIT,BOOTSTRAP,ENV";
    /// The log's file, with `%h` for the host and `%p` for the process. Unset: standard error
    DEBUG_FILE or NCCL => debug_file: Option<String> = TEXT;
    /// Prefixes of the IP interfaces to use; a leading `^` excludes, and `=` matches exactly
    SOCKET_IFNAME or NCCL => interfaces: Option<NameFilter> = FILTER;
    /// `AF_INET` or `AF_INET6`. Unset: both, IPv4 first
    SOCKET_FAMILY or NCCL => ipv6: Option<bool> = choice!["AF_INET" => false, "AF_INET6" => true];
    /// The TCP ports to listen on, such as `50000-50999`. Unset: any
    PORT_RANGE => port_range: Option<RangeInclusive<u16>> = PORTS;
    /// `HOST:PORT` of the rendezvous, where rank 0 listens, so that no unique id need be passed
    /// around
    COMM_ID or NCCL => rendezvous: Option<String> = TEXT;
    /// Whether communicators of NCCL's interface block, whatever their config says
    COMM_BLOCKING or NCCL => blocking: Option<bool> = SWITCH;
    /// The one transport between hosts: a plugin's name, or NCCL's `Socket` or `IB`
    NET or NCCL => net: Option<String> = TEXT;
    /// `1` keeps data between the GPUs of a host out of each other's memory
    P2P_DISABLE or NCCL => p2p_disable: bool = SWITCH, "0";
    /// How far apart GPUs may be and still use each other's memory: `LOC` (never), `NVL` (only over
    /// NVLink or xGMI), `PIX`, `PXB`, `PHB`, `SYS`
    P2P_LEVEL or NCCL => p2p_level: Option<u8> = PEER_DISTANCE, "PXB";
    /// `1` keeps data out of shared host memory
    SHM_DISABLE or NCCL => shm_disable: bool = SWITCH, "0";
    /// `1` rules out the RDMA transports
    IB_DISABLE or NCCL => ib_disable: bool = SWITCH, "0";
    /// The RDMA devices to use, as prefixes of `NAME` or `NAME:PORT`; `^` excludes, `=` matches
    /// exactly
    IB_HCA or NCCL => ib_hca: Option<String> = text(Kind::Names);
    /// The GID that RoCE uses. Unset: a routable RoCE v2 one of each port
    IB_GID_INDEX or NCCL => ib_gid_index: Option<String> = text(Kind::Integer);
    /// An RDMA packet is sent again after 4.096 us times 2 to this power
    IB_TIMEOUT or NCCL => ib_timeout: Option<String> = text(Kind::Integer);
    /// How often an RDMA packet is sent again before its port counts as dead
    IB_RETRY_CNT or NCCL => ib_retry_cnt: Option<String> = text(Kind::Integer);
    /// The traffic class of RDMA packets
    IB_TC or NCCL => ib_tc: Option<String> = text(Kind::Integer);
    /// The service level of RDMA packets
    IB_SL or NCCL => ib_sl: Option<String> = text(Kind::Integer);
    /// The index of the InfiniBand partition key
    IB_PKEY or NCCL => ib_pkey: Option<String> = text(Kind::Integer);
    /// How far from a GPU a NIC may be and still use its memory: `LOC` (never), `PIX`, `PXB`,
    /// `PHB`, `SYS`
    NET_GDR_LEVEL or NCCL => direct_level: u8 = DISTANCE, "PXB";
    /// `1` makes it an error, and not a warning, when hosts with RDMA hardware fall back to TCP
    REQUIRE_RDMA => require_rdma: bool = SWITCH, "0";
    /// The NCCL network plugin to use as a transport: a file, a suffix of `libnccl-net-`, or `none`
    NET_PLUGIN or NCCL => net_plugin: Option<String> = text(Kind::Library);
    /// The allowed algorithms, in NCCL's syntax. Unset: all
    ALGO or NCCL => algorithms: String = text(Kind::Names), "";
    /// The number of channels, which run an algorithm side by side. Unset: the cost model decides
    LANES => channels: Option<u32> = CHANNEL_COUNT;
    /// The most bytes in a chunk, such as `256K`. Unset: the cost model decides
    CHUNK_BYTES => chunk_bytes: Option<u64> = CHUNK_SIZE;
    /// This rank's bytes a second on each transport, as in `NAME=100M`. Unset: as measured, or as the
    /// port reports
    LINK_SPEEDS => link_speeds: Vec<(String, u64)> = SPEEDS, "";
    /// `0` on any rank keeps anyccl from exploring and measuring the network between hosts
    MEASURE => measure: bool = SWITCH, "1";
    /// Seconds until a network in use is measured again. Unset: 50 times as long as measuring took,
    /// and at least 60
    MEASURE_INTERVAL => measure_interval: Option<Duration> = TIME;
    /// The most threads that run a CPU rank's call. Unset: its share of the cores it may use, up to
    /// 8
    HOST_THREADS => host_threads: Option<u32> = COUNT;
    /// `fused` or `basic` prefers that way of running a GPU's work
    EXECUTOR => executor: Preference =
        choice![
            "auto" => Preference::Auto,
            "fused" => Preference::Fused,
            "basic" => Preference::Basic
        ], "auto";
    /// `off` keeps NCCL and RCCL away from this rank; `always` overrules the cost model
    VENDOR => vendor: VendorMode =
        choice![
            "auto" => VendorMode::Auto,
            "off" => VendorMode::Off,
            "always" => VendorMode::Always
        ], "auto";
    /// Whether one vendor library may serve several hosts. `auto`: where RDMA joins them
    VENDOR_ACROSS_HOSTS => vendor_across_hosts: Option<bool> = SWITCH_OR_AUTO, "0";
    /// The most memory for links and scratch, for all of a process's ranks on one device
    MEMORY_LIMIT => memory_limit: u64 = SIZE, "8G";
}

impl Settings {
    /// The plugin that [`device`](Self::device) names, and the number after it.
    pub fn chosen_device(&self) -> Option<(&str, Option<u32>)> {
        let device = self.device.as_deref()?;
        let (name, ordinal) = device.split_once(':').unwrap_or((device, ""));
        Some((name, ordinal.parse().ok()))
    }

    /// The bytes a second that the user has given for a transport.
    pub fn link_speed(&self, transport: &str) -> Option<u64> {
        let given = self.link_speeds.iter().find(|(name, _)| name == transport);
        given.map(|&(_, speed)| speed)
    }

    /// Whether the allowed algorithms are meant to be anyccl's. Vendors' libraries read `NCCL_ALGO`
    /// themselves, but know only `ring` and `tree` of our names.
    pub fn forces_own_algorithms(&self) -> bool {
        let plain = |text: &str| text.to_lowercase().replace(['-', '_'], "");
        let mut names = anyccl_planner::algorithm_names().into_iter();
        let is_ours = |name| {
            !["ring", "tree"].contains(&name) && plain(&self.algorithms).contains(&plain(name))
        };
        let is_nccls = (self.sources.variables.get("NCCL_ALGO"))
            .is_some_and(|given| given.value == self.algorithms);
        !self.algorithms.is_empty() && (!is_nccls || names.any(is_ours))
    }

    /// Whether links always compress or never do. `None` means where it pays.
    pub fn compression(&self) -> Option<bool> {
        // The length of a compressed chunk tells of its content.
        self.compress.or(self.encrypt.then_some(false))
    }
}

/// When the user wants the vendor's library to be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VendorMode {
    /// Never.
    Off,
    /// Unless the cost model expects anyccl's own plan to be faster.
    Auto,
    /// Whenever it gives the right result.
    Always,
}

/// Which executor the user wants on a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Preference {
    /// anyccl decides.
    Auto,
    /// One kernel for a whole call.
    Fused,
    /// Copies, reductions and flags in a stream.
    Basic,
}
