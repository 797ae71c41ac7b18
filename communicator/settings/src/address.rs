//! Addresses as people write them.

use std::net::IpAddr;

/// The host and the port of `HOST`, `HOST:PORT`, `[IPV6]:PORT` or `tcp://HOST:PORT`.
pub fn split_address(text: &str) -> (&str, Option<&str>) {
    let text = text.split_once("://").map_or(text, |(_, rest)| rest);
    let text = text.trim().trim_end_matches('/');
    if let Some((host, rest)) = text.strip_prefix('[').and_then(|t| t.split_once(']')) {
        return (host, rest.strip_prefix(':'));
    }
    match text.rsplit_once(':') {
        Some((host, port)) if literal(text).is_none() => (host, Some(port)),
        _ => (text, None),
    }
}

/// The address, if `host` is one, with or without an IPv6 scope.
pub fn literal(host: &str) -> Option<IpAddr> {
    let (address, scope) = host.split_once('%').unwrap_or((host, ""));
    address.parse().ok().filter(|_| !scope.contains(':'))
}
