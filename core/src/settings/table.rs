//! Every setting, declared once.

/// One setting. Its variable is `ANYCCL_` and the name; its key in the file is the name in lower
/// case.
#[derive(Debug)]
pub(super) struct Declared {
    pub name: &'static str,
    /// Whether `NCCL_` and the name sets it too.
    pub nccl: bool,
    pub default: &'static str,
    pub meaning: &'static str,
}

macro_rules! declare {
    ($($name:ident, nccl: $nccl:literal, default: $default:literal, $meaning:literal;)*) => {
        $(pub(super) const $name: Declared = Declared {
            name: stringify!($name),
            nccl: $nccl,
            default: $default,
            meaning: $meaning,
        };)*
        pub(super) const ALL: &[Declared] = &[$($name),*];
    };
}

declare! {
    CONFIG, nccl: false, default: "",
        "A JSON file of further settings, and of plugins' options under `plugins`";
    DEVICE, nccl: false, default: "",
        "This rank's device plugin. Unset: the GPU runtime in use, else `cpu`";
    TRANSPORTS, nccl: false, default: "",
        "The allowed net plugins, best first, such as `shm,tcp`. Unset: all that can run";
    PLUGIN_PATH, nccl: false, default: "",
        "More plugin folders, separated by `:`, searched first";
    HOSTID, nccl: true, default: "",
        "This rank's host. Unset: the host name";
    REPRODUCIBLE, nccl: false, default: "0",
        "`1` reduces by one fixed tree, so that results depend only on the inputs";
    TIMEOUT, nccl: false, default: "",
        "Seconds until start-up or a stalled call fails. Unset: 600 for start-up; a stall warns";
    SILENCE_TIMEOUT, nccl: false, default: "20",
        "Seconds for which a rank may be cut off or stopped before it counts as lost; `0` is for ever";
    WARN_AFTER, nccl: false, default: "60",
        "Seconds for which a call waits for a late rank before a warning names that rank";
    TRACE_FILE, nccl: false, default: "",
        "Where a rank writes its recent calls, for Perfetto, when it fails, stalls or ends; see `DEBUG_FILE`";
    SECRET, nccl: false, default: "",
        "Text that every rank must have to join, besides the unique id";
    ENCRYPT, nccl: false, default: "0",
        "`1` encrypts control and TCP traffic";
    DEBUG, nccl: true, default: "WARN",
        "What is logged: `NONE`, `VERSION`, `WARN`, `INFO` or `TRACE`";
    DEBUG_SUBSYS, nccl: true, default: "INIT,BOOTSTRAP,ENV",
        "The subsystems that log at `INFO`: these, `NET`, `COLL`, `TUNING`, `ALLOC`, `ALL`; `^` inverts";
    DEBUG_FILE, nccl: true, default: "",
        "The log's file, with `%h` for the host and `%p` for the process. Unset: standard error";
    SOCKET_IFNAME, nccl: true, default: "",
        "Prefixes of the IP interfaces to use; a leading `^` excludes, and `=` matches exactly";
    SOCKET_FAMILY, nccl: true, default: "",
        "`AF_INET` or `AF_INET6`. Unset: IPv4 where there is one";
    PORT_RANGE, nccl: false, default: "",
        "The TCP ports to listen on, such as `50000-50999`. Unset: any";
    COMM_ID, nccl: true, default: "",
        "`HOST:PORT` at which rank 0 meets the others, so that no id need be handed round";
    NET, nccl: true, default: "",
        "The one transport between hosts: a plugin's name, or NCCL's `Socket` or `IB`";
    P2P_DISABLE, nccl: true, default: "0",
        "`1` keeps data between the GPUs of a host out of each other's memory";
    SHM_DISABLE, nccl: true, default: "0",
        "`1` keeps data out of shared host memory";
    IB_DISABLE, nccl: true, default: "0",
        "`1` rules out the `ib` and `roce` transports";
    IB_HCA, nccl: true, default: "",
        "The RDMA devices to use, as prefixes of `NAME` or `NAME:PORT`; `^` excludes, `=` matches exactly";
    IB_GID_INDEX, nccl: true, default: "",
        "The GID that RoCE uses. Unset: a routable RoCE v2 one of each port";
    IB_TIMEOUT, nccl: true, default: "",
        "An RDMA packet is sent again after 4.096 us times 2 to this power";
    IB_RETRY_CNT, nccl: true, default: "",
        "How often an RDMA packet is sent again before its rail counts as dead";
    IB_TC, nccl: true, default: "",
        "The traffic class of RDMA packets";
    IB_SL, nccl: true, default: "",
        "The service level of RDMA packets";
    NET_GDR_LEVEL, nccl: true, default: "LOC",
        "How far from a GPU a NIC may be and still use its memory: `LOC` (never), `PIX`, `PXB`, `PHB`, `SYS`";
    REQUIRE_RDMA, nccl: false, default: "0",
        "`1` makes it an error, and not a warning, when hosts with RDMA hardware fall back to TCP";
    NET_PLUGIN, nccl: true, default: "",
        "The NCCL network plugin that `nccl-net` loads: a file, a suffix of `libnccl-net-`, or `none`";
    ALGO, nccl: true, default: "",
        "The allowed algorithms, in NCCL's syntax. Unset: all";
    LANES, nccl: false, default: "",
        "How many copies of an algorithm run side by side. Unset: the cost model decides";
    CHUNK_BYTES, nccl: false, default: "",
        "The most bytes in a chunk, such as `256K`. Unset: the cost model decides";
    LINK_SPEEDS, nccl: false, default: "",
        "This rank's bytes a second on each transport, such as `tcp=100M`. Unset: ask the plugin";
    EXECUTOR, nccl: false, default: "auto",
        "`fused` or `basic` prefers that way of running a GPU's work";
    VENDOR, nccl: false, default: "auto",
        "`off` keeps NCCL and RCCL out of this rank's island; `always` overrules the cost model";
    MEMORY_LIMIT, nccl: false, default: "8G",
        "The most memory for links and scratch, for all of a process's ranks on one device";
}
