//! Reads the kinds of value that a topology file has.

use anyccl_settings::is_plugin_name;
use anyccl_settings::json::{Node, Result};

/// Every rank gets a copy of each name.
const LONGEST_NAME: usize = 64;

/// Reads the items of a list. An error says in which it lies.
pub fn each<T>(list: Node, mut read: impl FnMut(usize, Node) -> Result<T>) -> Result<Vec<T>> {
    let items = list.items().into_iter().enumerate().map(|(index, item)| {
        read(index, item).map_err(|error| error.within(format_args!("{}[{index}]", list.key)))
    });
    items.collect()
}

/// The value of a key, or else `default`. It must be what `wanted` describes.
pub fn value<T>(
    object: Node,
    key: &str,
    default: T,
    wanted: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<T> {
    let Some(node) = object.get(key) else {
        return Ok(default);
    };
    let written = node.scalar()?;
    let text = node.integer().map_or(written.to_owned(), |n| n.to_string());
    parse(&text).ok_or_else(|| node.wrong(format_args!("is {written}, but must be {wanted}")))
}

pub fn count(object: Node, key: &str, default: u32) -> Result<u32> {
    value(object, key, default, "a whole number, 1 or more", |text| {
        text.parse().ok().filter(|&count| count > 0)
    })
}

pub fn switch(object: Node, key: &str, default: bool) -> Result<bool> {
    value(object, key, default, "true or false", |text| {
        anyccl_settings::parse_switch(text).ok()
    })
}

/// Bytes a second. The default is in gigabytes a second.
pub fn speed(object: Node, key: &str, default: f64) -> Result<u64> {
    let wanted = "gigabytes a second, from 0.000001 to 100,000, or a speed that says whether it is \
                  in bytes or bits, such as \"500 MB/s\" or \"100 Gbit/s\"";
    let gigabytes = value(object, key, default, wanted, |text| {
        let gigabytes = text.parse().ok().or_else(|| gigabytes_with_unit(text));
        gigabytes.filter(|gigabytes| (1e-6..=1e5).contains(gigabytes))
    })?;
    Ok((gigabytes * 1e9) as u64)
}

/// A NIC's "100G" is in bits and a setting's is in bytes, so the unit must say which.
fn gigabytes_with_unit(text: &str) -> Option<f64> {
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
    Some(match power {
        ..0 => number / 1e3f64.powi(-power) / per_byte,
        _ => number * 1e3f64.powi(power) / per_byte,
    })
}

/// Empty if the key is absent.
pub fn text<'a>(object: Node<'a>, key: &str) -> Result<&'a str> {
    let Some(node) = object.get(key) else {
        return Ok("");
    };
    match node.scalar()? {
        text if text.len() <= LONGEST_NAME => Ok(text),
        _ => Err(node.wrong(format_args!("is longer than {LONGEST_NAME} bytes"))),
    }
}

pub fn plugin_name(object: Node, key: &str) -> Result<String> {
    let node = object.require(key)?;
    match text(object, key)? {
        name if is_plugin_name(name) => Ok(name.to_lowercase()),
        name => Err(node.wrong(format_args!(
            "is {name:?}, which is not the name of one plugin"
        ))),
    }
}

/// Nanoseconds. The file and the default have microseconds.
pub fn latency(object: Node, default: f64) -> Result<u32> {
    let parse = |text: &str| text.parse().ok().filter(|us| (0.0..=4e6).contains(us));
    let microseconds = value(object, "latency_us", default, "from 0 to 4,000,000", parse)?;
    Ok((microseconds * 1e3) as u32)
}
