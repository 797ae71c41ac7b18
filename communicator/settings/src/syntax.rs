//! How values are written.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use anyccl_host::{Error, Result};
use anyccl_topology::{Policy, Rule};

use crate::rule::parse_rule;
use crate::setting::Kind;

/// One way to write a value of type `T`.
pub(crate) struct Syntax<T> {
    pub kind: Kind,
    pub choices: &'static [&'static str],
    pub parse: fn(&str) -> Result<T>,
}

const fn syntax<T>(kind: Kind, parse: fn(&str) -> Result<T>) -> Syntax<T> {
    Syntax {
        kind,
        choices: &[],
        parse,
    }
}

/// Text of any kind that is kept as it is, for a plugin or a later check.
pub(crate) const fn text(kind: Kind) -> Syntax<String> {
    syntax(kind, |text| Ok(text.to_owned()))
}

/// One of some names, in any letter case, each with its value.
macro_rules! choice {
    ($($name:literal => $value:expr),*) => {
        Syntax {
            kind: Kind::Choice,
            choices: &[$($name),*],
            parse: |text| one_of(text, &[$(($name, $value)),*]),
        }
    };
}
pub(crate) use choice;

pub(crate) const TEXT: Syntax<String> = text(Kind::Text);
pub(crate) const HIDDEN: Syntax<Hidden> = syntax(Kind::Text, |text| Ok(Hidden(text.into())));
pub(crate) const DEVICE_NAME: Syntax<String> = syntax(Kind::Text, |text| {
    let (name, ordinal) = text.split_once(':').unwrap_or((text, "0"));
    match ordinal.parse::<u32>() {
        Ok(_) if !name.is_empty() => Ok(text.to_lowercase()),
        _ => Err(Error::argument("expected a device, such as cpu or cuda:1")),
    }
});
pub(crate) const NAMES: Syntax<Vec<String>> = syntax(Kind::Names, |text| {
    Ok(list(text, ',').map(str::to_lowercase).collect())
});
pub(crate) const FILTER: Syntax<NameFilter> = syntax(Kind::Names, |t| Ok(NameFilter(t.into())));
/// An empty entry is left out. It does not mean the working directory, as it does in `PATH`.
pub(crate) const FOLDERS: Syntax<Vec<PathBuf>> = syntax(Kind::Folders, |text| {
    Ok(list(text, ':').map(PathBuf::from).collect())
});
pub(crate) const SWITCH: Syntax<bool> = syntax(Kind::Switch, parse_switch);
pub(crate) const SWITCH_OR_AUTO: Syntax<Option<bool>> = Syntax {
    choices: &["auto"],
    ..syntax(Kind::Switch, |text| {
        match (parse_switch(text), text.parse::<i64>()) {
            _ if text.eq_ignore_ascii_case("auto") => Ok(None),
            // Elsewhere, -1 and 2 often mean auto.
            (Ok(is_on), Ok(0 | 1) | Err(_)) => Ok(Some(is_on)),
            _ => Err(Error::argument("expected auto, 0 or 1")),
        }
    })
};
pub(crate) const COUNT: Syntax<u32> = syntax(Kind::Integer, count);
pub(crate) const SIZE: Syntax<u64> = syntax(Kind::Bytes, positive_bytes);
pub(crate) const TIME: Syntax<Duration> = syntax(Kind::Seconds, time);
pub(crate) const TIME_LIMIT: Syntax<Option<Duration>> = syntax(Kind::Seconds, time_limit);
pub(crate) const PORTS: Syntax<RangeInclusive<u16>> = syntax(Kind::Text, ports);
pub(crate) const SPEEDS: Syntax<Vec<(String, u64)>> = syntax(Kind::Speeds, speeds);
/// As in NCCL, an unknown level is no error.
pub(crate) const LOG_LEVEL: Syntax<String> = Syntax {
    choices: &["NONE", "VERSION", "WARN", "INFO", "TRACE"],
    ..text(Kind::Choice)
};
/// NCCL's names for distances within a host, or its old numbers for them.
pub(crate) const DISTANCE: Syntax<u8> = {
    const NAMED: Syntax<u8> = choice!["LOC" => 0, "PIX" => 1, "PXB" => 2, "PHB" => 3, "SYS" => 4];
    Syntax {
        parse: |text| {
            text.parse()
                .map_or_else(|_| (NAMED.parse)(text), |n: u32| Ok(n.min(4) as u8))
        },
        ..NAMED
    }
};
/// The same between GPUs, where zero is a link of their own, and `None` is never.
pub(crate) const PEER_DISTANCE: Syntax<Option<u8>> = Syntax {
    kind: Kind::Choice,
    choices: &["LOC", "NVL", "PIX", "PXB", "PHB", "SYS"],
    parse: |text| match (DISTANCE.parse)(text) {
        Ok(level) => Ok(Some(level).filter(|&level| level > 0)),
        Err(_) if text.eq_ignore_ascii_case("NVL") => Ok(Some(0)),
        Err(_) => Err(Error::argument(
            "expected one of LOC, NVL, PIX, PXB, PHB, SYS",
        )),
    },
};
pub(crate) const CHANNEL_COUNT: Syntax<u32> = syntax(Kind::Integer, |text| {
    in_policy(count(text)?, |policy, &count| policy.lanes = Some(count))
});
pub(crate) const CHUNK_SIZE: Syntax<u64> = syntax(Kind::Bytes, |text| {
    in_policy(positive_bytes(text)?, |policy, &bytes| {
        policy.chunk_bytes = Some(bytes)
    })
});
pub(crate) const RULE_LIST: Syntax<Vec<Rule>> = syntax(Kind::Rules, |text| {
    let rules = list(text, ';').map(parse_rule);
    in_policy(rules.collect::<Result<Vec<_>>>()?, |policy, rules| {
        policy.rules = rules.clone()
    })
});

/// Gives `value` back, if the planner takes a policy that has only it.
pub(crate) fn in_policy<T>(value: T, set: fn(&mut Policy, &T)) -> Result<T> {
    let mut policy = Policy::default();
    set(&mut policy, &value);
    policy.check().map(|()| value).map_err(Error::argument)
}

/// Reads a size such as `4096`, `4K`, `1.5M` or `2GiB`. Units are powers of 1024.
pub fn parse_bytes(text: &str) -> Result<u64> {
    let size = with_leading_zero(text.trim());
    // Without a unit, "1.500" is no number of bytes, and may be meant as fifteen hundred.
    let number = size.trim_end_matches(['b', 'B', ' ']);
    let is_fraction = number.contains('.') && number.parse::<f64>().is_ok();
    match parse_size::Config::new().with_binary().parse_size(&size) {
        Ok(bytes) if !is_fraction => Ok(bytes),
        _ => Err(Error::argument(format_args!(
            "{text:?} is not a size such as 4096 or 4M"
        ))),
    }
}

/// The parsers of sizes and times want a digit before the point.
fn with_leading_zero(text: &str) -> String {
    format!("{}{text}", if text.starts_with('.') { "0" } else { "" })
}

fn positive_bytes(text: &str) -> Result<u64> {
    match parse_bytes(text)? {
        0 => Err(Error::argument("it must be more than zero")),
        bytes => Ok(bytes),
    }
}

fn count(text: &str) -> Result<u32> {
    let count = text.parse().ok().filter(|&count| count > 0);
    count.ok_or_else(|| Error::argument("expected a whole number, 1 or more"))
}

/// Reads `true`, `on` or `yes`, their opposites, or a number, of which any but zero is on.
pub fn parse_switch(text: &str) -> Result<bool> {
    match text.to_lowercase().as_str() {
        "true" | "on" | "yes" => Ok(true),
        "false" | "off" | "no" => Ok(false),
        number => (number.parse::<i64>().map(|number| number != 0))
            .map_err(|_| Error::argument("expected 0 or 1")),
    }
}

/// A number of seconds, or a time with its unit.
fn time(text: &str) -> Result<Duration> {
    let time = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&with_leading_zero(&text.to_lowercase())).ok(),
    };
    // The upper bound keeps every deadline within what a clock can hold.
    time.filter(|time| !time.is_zero() && time.as_secs() < 1_000_000_000)
        .ok_or_else(|| Error::argument("expected seconds, more than zero, or a time such as 5min"))
}

/// A time, or zero for no limit.
fn time_limit(text: &str) -> Result<Option<Duration>> {
    match text.trim_end_matches(char::is_alphabetic).trim().parse() {
        Ok(0.0f64) => Ok(None),
        _ => time(text).map(Some),
    }
}

fn ports(text: &str) -> Result<RangeInclusive<u16>> {
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first @ 1..), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err(Error::argument(
            "expected FIRST-LAST, such as 50000-50999, from 1 to 65535",
        )),
    }
}

pub(crate) fn one_of<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T> {
    let found = choices
        .iter()
        .find(|(name, _)| name.eq_ignore_ascii_case(text));
    found.map(|&(_, value)| value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
        Error::argument(format_args!("expected one of {}", names.join(", ")))
    })
}

pub(crate) fn list(text: &str, separator: char) -> impl Iterator<Item = &str> {
    let items = text.split(separator).map(str::trim);
    items.filter(|item| !item.is_empty())
}

fn speeds(text: &str) -> Result<Vec<(String, u64)>> {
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

/// Text that `Debug` leaves out.
#[derive(Clone)]
pub struct Hidden(pub String);

impl std::fmt::Debug for Hidden {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("(hidden)")
    }
}

/// A list of names in NCCL's syntax: prefixes, after `^` to exclude them and `=` to match exactly.
#[derive(Clone, Debug)]
pub struct NameFilter(pub String);

impl NameFilter {
    /// Whether the list allows a name.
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
            (".5K", 512),
        ];
        for (text, bytes) in cases {
            assert_eq!(parse_bytes(text), Ok(bytes));
        }
        for text in ["", "M", "-1", "-1K", "1.5", "4X", "99999999999T", "nan"] {
            assert!(parse_bytes(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_are_seconds_unless_they_have_a_unit() {
        let cases = [
            ("2.5", 2500),
            ("250ms", 250),
            (".5 S", 500),
            ("1.5min", 90_000),
            ("1h", 3_600_000),
        ];
        for (text, milliseconds) in cases {
            assert_eq!(
                time(text),
                Ok(Duration::from_millis(milliseconds)),
                "{text}"
            );
        }
        for text in ["0", "0s", "-1", "1e300", "nan", "min", "5 parsecs"] {
            assert!(time(text).is_err(), "{text}");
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
