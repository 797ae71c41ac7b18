//! NCCL's variables and `nccl.conf`, read as NCCL reads them. It takes almost any text.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::net::Ipv6Addr;

use crate::setting::Given;
use crate::syntax::{list, parse_switch};

/// What NCCL makes of a variable's text.
pub(crate) struct Reading {
    /// In the strict syntax of our own variable. Empty if NCCL ignores the text.
    pub value: String,
    /// Whether the user can hardly have meant that.
    pub is_surprising: bool,
}

/// Reads the text of `NCCL_` and `name`. `None` if it means the same to us as it stands.
pub(crate) fn read(name: &str, text: &str) -> Option<Reading> {
    let number = integer(text, 0);
    let digits = text.strip_prefix(['+', '-']).unwrap_or(text);
    let is_number = digits.starts_with(|c: char| c.is_ascii_digit());
    let switch = |on: bool| {
        let is_meant = is_number && (on || number == Some(0));
        let is_off = ["false", "off", "no"].contains(&&*text.to_lowercase());
        (u8::from(on).to_string(), !is_meant && !is_off)
    };
    // A negative number asks for the default. `fit` makes any other fit its field.
    let field = |fit: fn(i64) -> i64| match number {
        Some(number @ 0..) => (fit(number).to_string(), !is_number),
        _ => (String::new(), number.is_none()),
    };
    let choice = |value: Option<&str>| (value.unwrap_or_default().to_owned(), value.is_none());
    let (value, is_surprising) = match name {
        "IB_DISABLE" => switch(number.is_some_and(|number| number != 0)),
        "P2P_DISABLE" | "SHM_DISABLE" => switch(number == Some(1)),
        "COMM_BLOCKING" => {
            choice(number.and_then(|n| ["0", "1"].get(usize::try_from(n).ok()?).copied()))
        }
        "IB_GID_INDEX" => field(|index| index),
        "IB_TIMEOUT" => field(|power| power.min(31)),
        "IB_RETRY_CNT" => field(|count| count.min(7)),
        "IB_TC" => field(|class| class & 0xff),
        "IB_SL" => field(|level| level & 0xf),
        "IB_PKEY" => field(|index| index & 0xffff),
        "P2P_LEVEL" if ["NVL", "NVB", "C2C"].contains(&text) => choice(Some("NVL")),
        "NET_GDR_LEVEL" | "P2P_LEVEL" => choice(distance(text)),
        "SOCKET_FAMILY" => choice(["AF_INET", "AF_INET6"].into_iter().find(|&f| f == text)),
        "SOCKET_IFNAME" if text.len() == 1 => choice(None),
        "SOCKET_IFNAME" => (names(text, false), false),
        "IB_HCA" => (names(text, true), false),
        "COMM_ID" => (address(text)?, false),
        // PyTorch's deterministic mode sets it. It rules out none of our algorithms.
        "ALGO" if text.eq_ignore_ascii_case("^NVLS") => (String::new(), false),
        "ALGO" => (algorithms(text), false),
        _ => return None,
    };
    Some(Reading {
        value,
        is_surprising,
    })
}

/// Replaces NCCL's way to ask for sums that do not depend on the size of a batch with reproducible
/// mode. vLLM and SGLang pin all-reduce to the tree, and pin the number of channels. Our trees alone
/// would still add in an order that depends on the size.
pub(crate) fn translate_fixed_order(variables: &mut BTreeMap<String, Given>) {
    const PINS: [&str; 3] = ["NCCL_ALGO", "NCCL_MIN_NCHANNELS", "NCCL_MAX_NCHANNELS"];
    const MODE: &str = "ANYCCL_REPRODUCIBLE";
    let value = |name| variables.get(name).map(|given| given.value.as_str());
    let [Some(algorithms), Some(least), Some(most)] = PINS.map(value) else {
        return;
    };
    let is_tree = list(algorithms, ';').any(|entry| entry.eq_ignore_ascii_case("allreduce:tree"));
    let is_overruled = value("ANYCCL_ALGO").is_some()
        || value(MODE).is_some_and(|mode| parse_switch(mode) != Ok(true));
    if !is_tree || least != most || is_overruled {
        return;
    }
    variables.retain(|name, _| !PINS.contains(&name.as_str()));
    let mode = Given::new("1", PINS.join(", "), None);
    variables.extend(mode.map(|mode| (MODE.to_owned(), mode)));
}

/// The `NAME=VALUE` lines of a file with their numbers, in the order in which they count: the first
/// of a name wins. Lines that only a shell would read come after those that NCCL does.
pub(crate) fn assignments(text: &str) -> Vec<(usize, &str, &str)> {
    let lines = (1..).zip(text.lines()).filter_map(|(number, line)| {
        let (written, value) = line.split_once('=')?;
        let name = written.trim();
        let name = name.strip_prefix("export ").unwrap_or(name).trim();
        let value = unquoted(value.trim(), name.starts_with("NCCL_"));
        Some((written != name, (number, name, value)))
    });
    let mut lines: Vec<_> = lines.collect();
    lines.sort_by_key(|&(is_loose, _)| is_loose);
    lines.into_iter().map(|(_, line)| line).collect()
}

/// A comment may follow quotes. Without them, a secret's ` #` is part of it.
fn unquoted(value: &str, may_have_comment: bool) -> &str {
    let quoted = |quote| {
        let inner = value.strip_prefix(quote)?;
        let (first, rest) = inner.split_once(quote)?;
        let has_comment = rest.trim_start().starts_with('#');
        has_comment.then_some(first).or(inner.strip_suffix(quote))
    };
    let comments = [" #", "\t#"].map(|mark| value.find(mark));
    let comment = comments.into_iter().flatten().min();
    let end = comment.filter(|_| may_have_comment).unwrap_or(value.len());
    quoted('"').or(quoted('\'')).unwrap_or(&value[..end])
}

/// C's `strtoll`: the number that the text starts with, or else 0. `None` if it is too large.
pub(crate) fn integer(text: &str, base: i32) -> Option<i64> {
    let text = CString::new(text.split('\0').next()?).ok()?;
    // SAFETY: a `CString` is terminated, and `strtoll` takes null for the pointer to the end.
    let number = unsafe { libc::strtoll(text.as_ptr(), std::ptr::null_mut(), base) };
    (number != i64::MAX && number != i64::MIN).then_some(number)
}

/// The farthest of our levels that is within one of NCCL's, which has more.
fn distance(text: &str) -> Option<&'static str> {
    if text.starts_with(|c: char| c.is_ascii_digit()) {
        let level = integer(text, 0).map_or(4, |level| level.min(4));
        return Some(["LOC", "PIX", "PXB", "PHB", "SYS"][level as usize]);
    }
    match text {
        "LOC" | "NVL" | "NVB" | "C2C" => Some("LOC"),
        "PIX" => Some("PIX"),
        "PXB" | "P2C" | "PXN" => Some("PXB"),
        "PHB" => Some("PHB"),
        "SYS" => Some("SYS"),
        _ => None,
    }
}

/// A list of `NAME:PORT:RAIL:PLANE`, with only the names, and the ports if they matter.
fn names(text: &str, has_ports: bool) -> String {
    let entries = text.strip_prefix('^').unwrap_or(text);
    let entries = entries.strip_prefix('=').unwrap_or(entries);
    let marks = &text[..text.len() - entries.len()];
    let entries = list(entries, ',').filter_map(|entry| {
        let mut fields = entry.split(':');
        let name = fields.next().filter(|name| !name.is_empty())?;
        let port = fields.next().filter(|port| has_ports && !port.is_empty());
        Some(match port.and_then(|port| integer(port, 10)) {
            None | Some(-1) => name.to_owned(),
            // No device has a port 0.
            Some(port) => format!("{name}:{}", u8::try_from(port).unwrap_or(0)),
        })
    });
    match Vec::from_iter(entries).join(",") {
        // An empty list allows everything.
        entries if entries.is_empty() => entries,
        entries => format!("{marks}{entries}"),
    }
}

/// `HOST:PORT`, without what follows the port's digits.
fn address(text: &str) -> Option<String> {
    let after_brackets = text.find(']').unwrap_or(0);
    let (host, rest) = text.split_at(after_brackets + text[after_brackets..].find(':')?);
    let is_bare_ipv6 = after_brackets == 0 && text.rsplit_once(':')?.0.parse::<Ipv6Addr>().is_ok();
    let port = integer(&rest[1..], 10).filter(|&port| port > 0 && !is_bare_ipv6)?;
    Some(format!("{host}:{port}"))
}

/// NCCL skips an entry's empty fields, and reads two at most.
fn algorithms(text: &str) -> String {
    let entries = list(text, ';').map(|entry| Vec::from_iter(list(entry, ':').take(2)).join(":"));
    Vec::from_iter(entries).join(";")
}
