//! How values are written.

use std::ops::RangeInclusive;
use std::time::Duration;

use anyccl_planner::Rule;

use anyccl_host::{Error, Result};

/// Reads a size such as `4096`, `4K`, `1.5M` or `2GiB`. Units are powers of 1024.
pub fn parse_bytes(text: &str) -> Result<u64> {
    let lower = text.trim().to_lowercase();
    let split = lower.find(char::is_alphabetic).unwrap_or(lower.len());
    let (number, unit) = (lower[..split].trim(), &lower[split..]);
    let shift = match unit {
        "" | "b" => Some(0),
        "k" | "kb" | "kib" => Some(10),
        "m" | "mb" | "mib" => Some(20),
        "g" | "gb" | "gib" => Some(30),
        "t" | "tb" | "tib" => Some(40),
        _ => None,
    };
    let bytes = shift.and_then(|shift| match number.parse::<u64>() {
        Ok(whole) => whole.checked_mul(1 << shift),
        Err(_) => {
            let bytes = number.parse::<f64>().ok()? * (1u64 << shift) as f64;
            (shift > 0 && (0.0..u64::MAX as f64).contains(&bytes)).then_some(bytes as u64)
        }
    });
    bytes.ok_or_else(|| Error::argument(format_args!("{text:?} is not a size such as 4096 or 4M")))
}

pub(super) fn positive_bytes(text: &str) -> Result<u64> {
    match parse_bytes(text)? {
        0 => Err(Error::argument("it must be more than zero")),
        bytes => Ok(bytes),
    }
}

pub(super) fn count(text: &str) -> Result<u32> {
    let count = text.parse().ok().filter(|&count| count > 0);
    count.ok_or_else(|| Error::argument("expected a whole number, 1 or more"))
}

/// As in NCCL, any number but zero is on.
pub(super) fn switch(text: &str) -> Result<bool> {
    match text.to_lowercase().as_str() {
        "true" | "on" | "yes" => Ok(true),
        "false" | "off" | "no" => Ok(false),
        number => (number.parse::<i64>().map(|number| number != 0))
            .map_err(|_| Error::argument("expected 0 or 1")),
    }
}

pub(super) fn seconds(text: &str) -> Result<Duration> {
    let text = text.to_lowercase();
    let units = [
        ("ms", 1e-3),
        ("s", 1.0),
        ("min", 60.0),
        ("h", 3600.0),
        ("", 1.0),
    ];
    let seconds = units.iter().find_map(|(unit, length)| {
        Some(text.strip_suffix(unit)?.trim().parse::<f64>().ok()? * length)
    });
    // The upper bound keeps every deadline within what a clock can hold.
    let seconds = seconds.filter(|&s| (1e-9..1e9).contains(&s));
    let seconds = seconds.ok_or_else(|| {
        Error::argument("expected seconds, more than zero, or a time such as 5min")
    })?;
    Ok(Duration::from_secs_f64(seconds))
}

/// A time, or zero for no limit.
pub(super) fn time_limit(text: &str) -> Result<Option<Duration>> {
    match text.trim_end_matches(char::is_alphabetic).trim().parse() {
        Ok(0.0f64) => Ok(None),
        _ => seconds(text).map(Some),
    }
}

pub(super) fn ports(text: &str) -> Result<RangeInclusive<u16>> {
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first @ 1..), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err(Error::argument(
            "expected FIRST-LAST, such as 50000-50999, from 1 to 65535",
        )),
    }
}

/// NCCL's names for distances within a host, or its old numbers for them.
pub(super) fn distance(text: &str) -> Result<u8> {
    let names = [("LOC", 0), ("PIX", 1), ("PXB", 2), ("PHB", 3), ("SYS", 4)];
    match text.parse::<u32>() {
        Ok(number) => Ok(number.min(4) as u8),
        Err(_) => one_of(text, &names),
    }
}

pub(super) fn one_of<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T> {
    let found = choices
        .iter()
        .find(|(name, _)| name.eq_ignore_ascii_case(text));
    found.map(|&(_, value)| value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
        Error::argument(format_args!("expected one of {}", names.join(", ")))
    })
}

pub(super) fn list(text: &str, separator: char) -> impl Iterator<Item = &str> {
    let items = text.split(separator).map(str::trim);
    items.filter(|item| !item.is_empty())
}

pub(super) fn speeds(text: &str) -> Result<Vec<(String, u64)>> {
    let speeds = list(text, ',').map(|item| match item.split_once('=') {
        Some((_, speed)) if ["Kb", "Mb", "Gb", "Tb"].iter().any(|u| speed.ends_with(u)) => Err(
            Error::argument("speeds are in bytes a second, not bits; 10 Gb is about 1.2G"),
        ),
        Some((name, speed)) => Ok((name.trim().to_lowercase(), positive_bytes(speed)?)),
        None => Err(Error::argument(
            "expected TRANSPORT=SPEED, such as tcp=100M",
        )),
    });
    speeds.collect()
}

pub(super) fn rules(text: &str) -> Result<Vec<Rule>> {
    let rules = list(text, ';').map(|rule| rule.parse().map_err(Error::argument));
    rules.collect()
}

/// A list of names in NCCL's syntax: prefixes, after `^` to exclude them and `=` to match exactly.
#[derive(Clone, Debug)]
pub struct NameFilter(pub String);

impl NameFilter {
    pub fn allows(&self, name: &str) -> bool {
        let excluded = self.0.strip_prefix('^');
        let names = excluded.unwrap_or(&self.0);
        let exact = names.strip_prefix('=');
        let listed = list(exact.unwrap_or(names), ',')
            .any(|item| name == item || exact.is_none() && name.starts_with(item));
        listed != excluded.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_binary_units_in_any_case() {
        let cases = [
            ("8", 8),
            ("4k", 4096),
            (" 1.5 MiB", 3 << 19),
            ("2G", 2 << 30),
        ];
        for (text, bytes) in cases {
            assert_eq!(parse_bytes(text), Ok(bytes));
        }
        for text in ["", "M", "-1", "-1K", "1.5", "4X", "99999999999T", "nan"] {
            assert!(parse_bytes(text).is_err(), "{text}");
        }
    }

    #[test]
    fn name_lists_follow_nccl() {
        let allowed = |filter: &str| {
            ["eth0", "eth01", "ib0"].map(|name| NameFilter(filter.into()).allows(name))
        };
        assert_eq!(allowed("eth"), [true, true, false]);
        assert_eq!(allowed("=eth0,ib0"), [true, false, true]);
        assert_eq!(allowed("^eth0"), [false, false, true]);
        assert_eq!(allowed("^=eth0"), [false, true, true]);
    }
}
