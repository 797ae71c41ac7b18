//! Reads the rules that choose transports by the names of hosts.

use anyccl_host::{Error, Result};
use anyccl_topology::Rule;

/// Reads `A<->B=first,second` for pairs on two hosts, or `A=first` for pairs within one.
pub fn parse_rule(text: &str) -> Result<Rule> {
    let Some((hosts, transports)) = text.split_once('=') else {
        return Err(Error::argument(format_args!(
            "{text:?} is not a rule of the form HOSTS<->HOSTS=TRANSPORT,TRANSPORT"
        )));
    };
    match hosts.split_once("<->") {
        Some((hosts, others)) => new_rule(hosts, Some(others), transports),
        None => new_rule(hosts, None, transports),
    }
}

/// Checks the parts of a rule. Commas separate the transports.
pub fn new_rule(hosts: &str, others: Option<&str>, transports: &str) -> Result<Rule> {
    let names = transports.split(',').map(str::trim);
    let names = Vec::from_iter(names.filter(|name| !name.is_empty()));
    if let Some(name) = names.iter().find(|name| !is_plugin_name(name)) {
        let why = format_args!("{name:?} is not a transport's name");
        return Err(Error::argument(why));
    }
    if names.is_empty() {
        return Err(Error::argument("a rule needs at least one transport"));
    }
    let mut rule = Rule {
        hosts: pattern(hosts)?,
        others: others.map(pattern).transpose()?,
        transports: names.into_iter().map(str::to_lowercase).collect(),
    };
    // The two sides are alike, so ranks that list them in another order still agree.
    if let Some(others) = rule.others.as_mut().filter(|others| **others < rule.hosts) {
        std::mem::swap(others, &mut rule.hosts);
    }
    Ok(rule)
}

/// Refuses what would silently match nothing, such as Slurm's `node[1-4]`.
fn pattern(text: &str) -> Result<String> {
    let text = text.trim();
    let strange = |c: char| c.is_whitespace() || "[]{}()<>,;=^$|\\".contains(c);
    if text.is_empty() || text.contains(strange) {
        return Err(Error::argument(format_args!(
            "{text:?} is not a host pattern; give one name, with `*` for any text and `?` for any \
             character"
        )));
    }
    Ok(text.to_lowercase())
}

/// Whether a plugin can have this name, which becomes part of a symbol.
pub fn is_plugin_name(name: &str) -> bool {
    let fits = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_');
    !name.is_empty() && name.chars().all(fits)
}
