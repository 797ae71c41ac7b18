//! The values of a topology file, and where a wrong one lies.

use std::fmt::{self, Display};

use serde::de::{self, Deserialize, Deserializer, Visitor};

use anyccl_settings::document::{Mistake, Node};

const LONGEST_NAME: usize = 64;

/// Gigabytes a second. In a file it is a number of those, or text with a unit.
#[derive(Clone, Copy, Debug)]
pub struct Speed(f64);

/// A key whose value cannot be used.
pub struct Fault {
    /// The lists and places that lead to it, outermost first.
    path: Vec<(&'static str, usize)>,
    key: &'static str,
    why: String,
}

impl Fault {
    pub fn new(key: &'static str, why: impl Display) -> Self {
        let (path, why) = (Vec::new(), why.to_string());
        Self { path, key, why }
    }

    pub fn within(mut self, list: &'static str, index: usize) -> Self {
        self.path.insert(0, (list, index));
        self
    }

    /// `top` is the document that was read, if there is one.
    pub fn into_mistake(self, top: Option<&Node>) -> Mistake {
        let (mut node, mut cause) = (top, String::new());
        for (list, index) in self.path {
            node = node.and_then(|node| node.get(list)?.items().get(index));
            cause += &format!("{list}[{index}]: ");
        }
        Mistake {
            line: node.map(|node| node.get(self.key).unwrap_or(node).line),
            cause: format!("{cause}{:?} {}", self.key, self.why),
        }
    }
}

pub fn positive(key: &'static str, value: u32) -> Result<u32, Fault> {
    match value {
        0 => Err(Fault::new(key, "must be at least 1")),
        _ => Ok(value),
    }
}

/// Every rank gets a copy of a name.
pub fn short<'a>(key: &'static str, name: &'a str) -> Result<&'a str, Fault> {
    if name.len() > LONGEST_NAME {
        let why = format_args!("is longer than {LONGEST_NAME} bytes");
        return Err(Fault::new(key, why));
    }
    Ok(name)
}

pub fn plugin_name(key: &'static str, name: &str) -> Result<String, Fault> {
    if !anyccl_planner::is_plugin_name(name) {
        let why = format_args!("is {name:?}, which is not the name of one plugin");
        return Err(Fault::new(key, why));
    }
    Ok(short(key, name)?.to_lowercase())
}

/// Bytes a second.
pub fn speed(key: &'static str, given: Option<Speed>, usual: f64) -> Result<u64, Fault> {
    let gigabytes = given.map_or(usual, |speed| speed.0);
    if !(1e-6..=1e5).contains(&gigabytes) {
        let why = format_args!(
            "is {gigabytes}, but must be in gigabytes a second, from 0.000001 to 100,000"
        );
        return Err(Fault::new(key, why));
    }
    Ok((gigabytes * 1e9) as u64)
}

impl Speed {
    /// A NIC's "100G" is in bits and a setting's is in bytes, so the unit must say which.
    fn parse(text: &str) -> Option<Self> {
        if let Ok(gigabytes) = text.parse() {
            return Some(Self(gigabytes));
        }
        let (number, unit) = text.split_at(text.find(char::is_alphabetic)?);
        let (prefix, unit) = unit.split_at_checked(1)?;
        let power = "KMGT".find(&prefix.to_ascii_uppercase())? as i32 - 2;
        let per_byte = match unit {
            "B/s" | "Bps" | "B" => 1.0,
            "bit/s" | "bit" | "bps" => 8.0,
            "b/s" if prefix == prefix.to_ascii_uppercase() => 8.0,
            _ => return None,
        };
        let number: f64 = number.trim().parse().ok()?;
        Some(Self(match power {
            ..0 => number / 1e3f64.powi(-power) / per_byte,
            _ => number * 1e3f64.powi(power) / per_byte,
        }))
    }
}

impl<'de> Deserialize<'de> for Speed {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(SpeedVisitor)
    }
}

struct SpeedVisitor;

impl Visitor<'_> for SpeedVisitor {
    type Value = Speed;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            "gigabytes a second, or a speed that says whether it is in bytes or bits, such as \
             \"500 MB/s\" or \"100 Gbit/s\"",
        )
    }

    fn visit_u64<E>(self, gigabytes: u64) -> Result<Speed, E> {
        Ok(Speed(gigabytes as f64))
    }

    fn visit_f64<E>(self, gigabytes: f64) -> Result<Speed, E> {
        Ok(Speed(gigabytes))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Speed, E> {
        Speed::parse(text).ok_or_else(|| E::invalid_value(de::Unexpected::Str(text), &self))
    }
}
