//! Every setting, declared once. The schema and the manual are made from this.

use Kind::*;

/// One setting. Its variable is `ANYCCL_` and the name; its key in the file is the name in lower
/// case.
#[derive(Debug)]
pub(super) struct Declared {
    pub name: &'static str,
    pub kind: Kind,
    /// Whether `NCCL_` and the name sets it too.
    pub nccl: bool,
    pub default: &'static str,
    pub meaning: &'static str,
}

/// An option of shipped plugins.
#[derive(Debug)]
pub(super) struct PluginOption {
    pub plugins: &'static [&'static str],
    pub name: &'static str,
    pub kind: Kind,
    /// The setting, if any, that gives it when the plugin has no value of its own.
    pub from: &'static [Declared],
    pub meaning: &'static str,
}

/// The shape of a value.
#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    Text,
    Switch,
    Whole,
    Seconds,
    Bytes,
    Choice(&'static [&'static str]),
    Names,
    Path,
    /// A path if it has a `/`, and otherwise a name that the plugin looks up.
    Library,
    Folders,
    Speeds,
    Rules,
}

impl Declared {
    pub fn key(&self) -> String {
        self.name.to_lowercase()
    }
}

/// The settings that the JSON file can hold.
pub(super) fn in_file() -> impl Iterator<Item = &'static Declared> {
    ALL.iter().filter(|setting| setting.name != CONFIG.name)
}

pub(super) fn options_of(plugin: &str) -> impl Iterator<Item = &'static PluginOption> {
    OPTIONS.iter().filter(move |o| o.plugins.contains(&plugin))
}

macro_rules! declare {
    ($($name:ident: $kind:expr, nccl: $nccl:literal, default: $default:literal, $meaning:literal;)*) => {
        $(pub(super) const $name: Declared = Declared {
            name: stringify!($name),
            kind: $kind,
            nccl: $nccl,
            default: $default,
            meaning: $meaning,
        };)*
        pub(super) const ALL: &[Declared] = &[$($name),*];
    };
}

declare! {
    CONFIG: Path, nccl: false, default: "",
        "A JSON file of further settings, and of plugins' options under `plugins`";
    DEVICE: Text, nccl: false, default: "",
        "This rank's device plugin. Unset: the GPU runtime in use, else `cpu`";
    TRANSPORTS: Names, nccl: false, default: "",
        "The allowed net plugins, best first, such as `shm,tcp`. Unset: all that can run";
    RULES: Rules, nccl: false, default: "",
        "The transports for pairs of hosts, such as `gpu*<->gpu*=roce;*<->*=tcp`";
    PLUGIN_PATH: Folders, nccl: false, default: "",
        "More plugin folders, separated by `:`, searched first";
    HOSTID: Text, nccl: true, default: "",
        "This rank's host. Unset: the host name";
    REPRODUCIBLE: Switch, nccl: false, default: "0",
        "`1` reduces by one fixed tree, so that results depend only on the inputs";
    TIMEOUT: Seconds, nccl: false, default: "",
        "Seconds until start-up or a stalled call fails. Unset: 600 for start-up; a stall warns";
    SILENCE_TIMEOUT: Seconds, nccl: false, default: "20",
        "Seconds for which a rank may be cut off before it counts as lost; `0` is for ever";
    STOPPED_TIMEOUT: Seconds, nccl: false, default: "600",
        "Seconds for which a rank may be stopped, as by a debugger, while its host still answers; `0` is for ever. Unset, it is at least the silence timeout";
    EXIT_AFTER_FAILURE: Seconds, nccl: false, default: "30",
        "Seconds for which a failed communicator may hold a GPU stream, if the program neither aborts, revokes nor shrinks it; the process then ends with the cause. A program that has polled the error gets three times as long. `0` is never";
    WARN_AFTER: Seconds, nccl: false, default: "60",
        "Seconds for which a call waits for a late rank before a warning names that rank";
    TRACE_FILE: Text, nccl: false, default: "",
        "The file for a rank's recent calls, for Perfetto, when it fails, stalls or ends; `%h` is the host and `%p` the process";
    SECRET: Text, nccl: false, default: "",
        "Text that every rank must have to join, besides the unique id. Unset: ranks that meet at an address use the key file `~/.anyccl/key`; `none` opts out of that";
    JOB: Text, nccl: false, default: "",
        "A name that tells this job from others that meet at the same address. Unset: the launcher's name for it";
    ENCRYPT: Switch, nccl: false, default: "0",
        "`1` encrypts control and TCP traffic";
    DEBUG: Choice(&["NONE", "VERSION", "WARN", "INFO", "TRACE"]), nccl: true, default: "WARN",
        "What is logged: `NONE`, `VERSION`, `WARN`, `INFO` or `TRACE`";
    DEBUG_SUBSYS: Names, nccl: true, default: "INIT,BOOTSTRAP,ENV",
        "The subsystems that log at `INFO`: these, `NET`, `COLL`, `TUNING`, `ALLOC`, `ALL`; `^` inverts";
    DEBUG_FILE: Text, nccl: true, default: "",
        "The log's file, with `%h` for the host and `%p` for the process. Unset: standard error";
    SOCKET_IFNAME: Names, nccl: true, default: "",
        "Prefixes of the IP interfaces to use; a leading `^` excludes, and `=` matches exactly";
    SOCKET_FAMILY: Choice(&["AF_INET", "AF_INET6"]), nccl: true, default: "",
        "`AF_INET` or `AF_INET6`. Unset: both, IPv4 first";
    PORT_RANGE: Text, nccl: false, default: "",
        "The TCP ports to listen on, such as `50000-50999`. Unset: any";
    COMM_ID: Text, nccl: true, default: "",
        "`HOST:PORT` at which rank 0 meets the others, so that no id need be handed round";
    NET: Text, nccl: true, default: "",
        "The one transport between hosts: a plugin's name, or NCCL's `Socket` or `IB`";
    P2P_DISABLE: Switch, nccl: true, default: "0",
        "`1` keeps data between the GPUs of a host out of each other's memory";
    SHM_DISABLE: Switch, nccl: true, default: "0",
        "`1` keeps data out of shared host memory";
    IB_DISABLE: Switch, nccl: true, default: "0",
        "`1` rules out the `ib` and `roce` transports";
    IB_HCA: Names, nccl: true, default: "",
        "The RDMA devices to use, as prefixes of `NAME` or `NAME:PORT`; `^` excludes, `=` matches exactly";
    IB_GID_INDEX: Whole, nccl: true, default: "",
        "The GID that RoCE uses. Unset: a routable RoCE v2 one of each port";
    IB_TIMEOUT: Whole, nccl: true, default: "",
        "An RDMA packet is sent again after 4.096 us times 2 to this power";
    IB_RETRY_CNT: Whole, nccl: true, default: "",
        "How often an RDMA packet is sent again before its rail counts as dead";
    IB_TC: Whole, nccl: true, default: "",
        "The traffic class of RDMA packets";
    IB_SL: Whole, nccl: true, default: "",
        "The service level of RDMA packets";
    IB_PKEY: Whole, nccl: true, default: "",
        "The index of the InfiniBand partition key";
    NET_GDR_LEVEL: Choice(&["LOC", "PIX", "PXB", "PHB", "SYS"]), nccl: true, default: "LOC",
        "How far from a GPU a NIC may be and still use its memory: `LOC` (never), `PIX`, `PXB`, `PHB`, `SYS`";
    REQUIRE_RDMA: Switch, nccl: false, default: "0",
        "`1` makes it an error, and not a warning, when hosts with RDMA hardware fall back to TCP";
    NET_PLUGIN: Library, nccl: true, default: "",
        "The NCCL network plugin that `nccl-net` loads: a file, a suffix of `libnccl-net-`, or `none`";
    ALGO: Names, nccl: true, default: "",
        "The allowed algorithms, in NCCL's syntax. Unset: all";
    LANES: Whole, nccl: false, default: "",
        "How many copies of an algorithm run side by side. Unset: the cost model decides";
    CHUNK_BYTES: Bytes, nccl: false, default: "",
        "The most bytes in a chunk, such as `256K`. Unset: the cost model decides";
    LINK_SPEEDS: Speeds, nccl: false, default: "",
        "This rank's bytes a second on each transport, such as `tcp=100M`. Unset: ask the plugin";
    HOST_THREADS: Whole, nccl: false, default: "",
        "The most threads that run a CPU rank's call. Unset: its share of the cores it may use, up to 8";
    EXECUTOR: Choice(&["auto", "fused", "basic"]), nccl: false, default: "auto",
        "`fused` or `basic` prefers that way of running a GPU's work";
    VENDOR: Choice(&["auto", "off", "always"]), nccl: false, default: "auto",
        "`off` keeps NCCL and RCCL out of this rank's island; `always` overrules the cost model";
    MEMORY_LIMIT: Bytes, nccl: false, default: "8G",
        "The most memory for links and scratch, for all of a process's ranks on one device";
}

/// What NCCL's `IB` stands for.
pub(super) const VERBS: &[&str] = &["ib", "roce"];
const GPUS: &[&str] = &["cuda", "hip"];

macro_rules! options {
    ($($plugins:expr, $name:literal: $kind:expr, $(from: $from:ident,)? $meaning:literal;)*) => {
        pub(super) const OPTIONS: &[PluginOption] = &[$(PluginOption {
            plugins: $plugins,
            name: $name,
            kind: $kind,
            from: &[$($from)?],
            meaning: $meaning,
        }),*];
    };
}

options! {
    &["tcp"], "streams": Whole,
        "Sockets side by side for one direction of a pair, up to 32. Unset: by the link's speed and the cores";
    &["tcp"], "threads": Whole,
        "Progress threads for all of a host's ranks together. Unset: by the same";
    VERBS, "hca": Names, from: IB_HCA, "Overrides `IB_HCA`";
    VERBS, "gid_index": Whole, from: IB_GID_INDEX, "Overrides `IB_GID_INDEX`";
    VERBS, "timeout": Whole, from: IB_TIMEOUT, "Overrides `IB_TIMEOUT`";
    VERBS, "retry_cnt": Whole, from: IB_RETRY_CNT, "Overrides `IB_RETRY_CNT`";
    VERBS, "tc": Whole, from: IB_TC, "Overrides `IB_TC`";
    VERBS, "sl": Whole, from: IB_SL, "Overrides `IB_SL`";
    VERBS, "pkey": Whole, from: IB_PKEY, "Overrides `IB_PKEY`";
    VERBS, "spares": Whole,
        "How many more rails, up to 7, a connection keeps in reserve. Unset: 2";
    &["nccl-net"], "library": Library, from: NET_PLUGIN, "Overrides `NET_PLUGIN`";
    GPUS, "blocks": Whole,
        "The most blocks, 1 to 32, that one rank's kernel takes. Unset: 32";
    GPUS, "vendor_library": Library,
        "The file of the real NCCL or RCCL. Unset: it is searched for";
    &["hip"], "cache": Path,
        "The folder for compiled kernels. Unset: `anyccl` in `$XDG_CACHE_HOME` or `~/.cache`";
    &["hip"], "fp8": Choice(&["rccl", "ocp", "fnuz"]),
        "The format of 8-bit floats in NCCL's interface: `rccl`, `ocp` or `fnuz`. Unset: `rccl`";
    &["cpu"], "instructions": Choice(&["portable", "avx2", "avx512"]),
        "`portable`, `avx2` or `avx512`. Unset: the widest that the processor has";
}
