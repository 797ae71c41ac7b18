//! The plugin's options. The core fills in most of them from `NCCL_IB_*`.

use anyccl_plugin_api::abi::{OPTION_LIST, OPTION_TEXT};
use anyccl_plugin_api::{Error, Host, PluginOption, Result};
use ipnet::IpNet;

use crate::bundle::Level;

/// The most queue pairs between two ports.
pub(crate) const MAX_QUEUES: usize = 8;

/// What both plugins declare.
pub(crate) const DECLARED: &[PluginOption] = &[
    PluginOption::new(c"hca", OPTION_LIST, c"Overrides `IB_HCA`").or_variable(c"NCCL_IB_HCA"),
    PluginOption::integer(c"gid_index", c"Overrides `IB_GID_INDEX`")
        .or_variable(c"NCCL_IB_GID_INDEX"),
    PluginOption::integer(c"timeout", c"Overrides `IB_TIMEOUT`").or_variable(c"NCCL_IB_TIMEOUT"),
    PluginOption::integer(c"retry_cnt", c"Overrides `IB_RETRY_CNT`")
        .or_variable(c"NCCL_IB_RETRY_CNT"),
    PluginOption::integer(c"tc", c"Overrides `IB_TC`").or_variable(c"NCCL_IB_TC"),
    PluginOption::integer(c"sl", c"Overrides `IB_SL`").or_variable(c"NCCL_IB_SL"),
    PluginOption::integer(c"pkey", c"Overrides `IB_PKEY`").or_variable(c"NCCL_IB_PKEY"),
    PluginOption::new(
        c"net_gdr_level",
        OPTION_TEXT,
        c"Overrides `NET_GDR_LEVEL` for spare ports",
    )
    .or_variable(c"NCCL_NET_GDR_LEVEL"),
    PluginOption::integer(
        c"fifo_tc",
        c"On RoCE, the traffic class of offers. Unset: `tc`",
    )
    .or_variable(c"NCCL_IB_FIFO_TC"),
    PluginOption::integer(
        c"qps_per_connection",
        c"The queue pairs between two ports, of which at most 8 are used. Unset: 1",
    )
    .or_variable(c"NCCL_IB_QPS_PER_CONNECTION"),
    PluginOption::integer(c"ece_enable", c"`0` negotiates no vendor's options")
        .or_variable(c"NCCL_IB_ECE_ENABLE"),
    PluginOption::integer(
        c"pci_relaxed_ordering",
        c"`0` keeps the NIC's accesses in order",
    )
    .or_variable(c"NCCL_IB_PCI_RELAXED_ORDERING"),
    PluginOption::new(
        c"addr_family",
        OPTION_TEXT,
        c"`AF_INET6` has RoCE prefer an IPv6 GID. Unset: `AF_INET`",
    )
    .or_variable(c"NCCL_IB_ADDR_FAMILY"),
    PluginOption::new(
        c"addr_range",
        OPTION_TEXT,
        c"RoCE takes only a GID in this range, such as `10.1.0.0/16`",
    )
    .or_variable(c"NCCL_IB_ADDR_RANGE"),
    PluginOption::integer(
        c"spares",
        c"How many more ports, up to 7, a connection keeps in reserve. Unset: 2",
    ),
];

#[derive(Clone, Debug)]
pub(crate) struct Options {
    /// RoCE, or else InfiniBand.
    pub is_ethernet: bool,
    pub hca: Filter,
    pub gid_index: Option<u8>,
    pub timeout: u8,
    pub retries: u8,
    pub traffic_class: u8,
    /// That of what a receiver sends.
    pub offer_class: u8,
    pub service_level: u8,
    pub pkey: u16,
    pub spares: usize,
    /// How far from the working ports a spare one may be, and still use device memory.
    pub direct_level: Level,
    pub queues: usize,
    pub has_ece: bool,
    pub is_relaxed: bool,
    pub prefers_ipv6: bool,
    pub address_range: Option<IpNet>,
}

/// `NCCL_IB_HCA`.
#[derive(Clone, Debug)]
pub(crate) struct Filter {
    pub text: String,
    excludes: bool,
    is_exact: bool,
    entries: Vec<(String, Option<u8>)>,
}

impl Options {
    pub fn of(host: &Host, is_ethernet: bool) -> Result<Self> {
        let wide = |name: &str, most: u16| match host.setting::<i64>(name)? {
            // NCCL's way to ask for the default.
            None | Some(-1) => Ok(None),
            Some(value) if (0..=most.into()).contains(&value) => Ok(Some(value as u16)),
            Some(value) => Err(Error::invalid(format!(
                "option {name} is {value}, but must be from 0 to {most}"
            ))),
        };
        let number = |name, most: u8| wide(name, most.into()).map(|n| n.map(|n| n as u8));
        let is_on = |name| host.setting::<i64>(name).map(|value| value != Some(0));
        let text = |name| host.setting::<String>(name).map(Option::unwrap_or_default);
        let traffic_class = number("tc", u8::MAX)?.unwrap_or(0);
        let offer_class = number("fifo_tc", u8::MAX)?.filter(|_| is_ethernet);
        let queues = host.setting::<i64>("qps_per_connection")?.unwrap_or(1);
        let range = text("addr_range")?;
        let level = text("net_gdr_level")?;
        let address_range = range.trim().parse().ok();
        if address_range.is_none() && !range.is_empty() {
            host.warn(format_args!(
                "the RDMA address range {range:?} is not one such as 10.1.0.0/16, and is ignored, as in NCCL"
            ));
        }
        Ok(Self {
            is_ethernet,
            hca: Filter::parse(host.setting("hca")?.unwrap_or_default())?,
            gid_index: number("gid_index", u8::MAX)?,
            timeout: number("timeout", 31)?.unwrap_or(20),
            // The field has three bits, yet many job scripts ask for more. Soft-RoCE takes 7 for
            // "for ever", and would never give a port up.
            retries: number("retry_cnt", u8::MAX)?.unwrap_or(6).min(7),
            traffic_class,
            offer_class: offer_class.unwrap_or(traffic_class),
            service_level: number("sl", 15)?.unwrap_or(0),
            pkey: wide("pkey", u16::MAX)?.unwrap_or(0),
            spares: number("spares", 7)?.unwrap_or(2).into(),
            direct_level: Level::within(&level),
            queues: queues.clamp(1, MAX_QUEUES as i64) as usize,
            has_ece: is_on("ece_enable")?,
            is_relaxed: is_on("pci_relaxed_ordering")?,
            prefers_ipv6: text("addr_family")?.eq_ignore_ascii_case("AF_INET6"),
            address_range,
        })
    }
}

impl Filter {
    fn parse(text: String) -> Result<Self> {
        let excluded = text.strip_prefix('^');
        let list = excluded.unwrap_or(&text);
        let exact = list.strip_prefix('=');
        let entries = exact.unwrap_or(list).split(',').map(str::trim);
        let entries = entries.filter(|entry| !entry.is_empty()).map(|entry| {
            let mut fields = entry.split(':');
            let name = fields.next().unwrap_or_default().to_owned();
            let port = fields.next().filter(|port| !port.is_empty());
            let wrong = |_| {
                Error::invalid(format!(
                    "option hca has {entry:?} where NAME or NAME:PORT belongs, such as mlx5_0:1"
                ))
            };
            Ok((name, port.map(str::parse).transpose().map_err(wrong)?))
        });
        Ok(Self {
            excludes: excluded.is_some(),
            is_exact: exact.is_some(),
            entries: entries.collect::<Result<_>>()?,
            text,
        })
    }

    pub fn allows(&self, device: &str, port: u8) -> bool {
        let is_listed = self.entries.iter().any(|(name, listed)| {
            let fits = device == name || !self.is_exact && device.starts_with(name);
            fits && listed.is_none_or(|listed| listed == port)
        });
        self.entries.is_empty() || is_listed != self.excludes
    }
}
