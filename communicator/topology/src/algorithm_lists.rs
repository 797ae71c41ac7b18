//! Reads lists of algorithms in NCCL's syntax.

use anyccl_planner::{AlgorithmList, algorithm_names};

use crate::Error;

/// The operations that an entry may name, in the order of the planner's lists.
const OPERATIONS: [&str; 5] = [
    "broadcast",
    "reduce",
    "allgather",
    "reducescatter",
    "allreduce",
];

/// Other libraries' algorithms, each with the nearest of ours.
const ALIASES: [(&str, &[&str]); 6] = [
    ("nvls", &["two-shot", "hierarchical", "halving-doubling"]),
    ("nvlstree", &["hierarchical", "tree"]),
    ("collnet", &["hierarchical", "tree"]),
    ("collnetdirect", &["hierarchical", "tree"]),
    ("collnetchain", &["hierarchical", "tree"]),
    ("pat", &["halving-doubling"]),
];

/// Reads entries such as `ring,tree;allreduce:^tree`. Only the first may name no operation.
pub fn parse(text: &str) -> Result<[AlgorithmList; OPERATIONS.len()], Error> {
    let fail = |why: String| Error::Policy(format!("the ALGO setting is \"{text}\": {why}"));
    let all = AlgorithmList {
        algorithms: u32::MAX,
        strict: true,
    };
    let mut lists = [all; OPERATIONS.len()];
    for (index, entry) in items(text, ';').enumerate() {
        let Some((operation, list)) = entry.split_once(':') else {
            if index > 0 {
                return Err(fail(format!(
                    "\"{entry}\" must start with an operation and a colon"
                )));
            }
            lists.fill(parse_list(entry).map_err(fail)?);
            continue;
        };
        let Some(place) = OPERATIONS.iter().position(|known| same(known, operation)) else {
            let known = OPERATIONS.join(", ");
            return Err(fail(format!(
                "there is no operation \"{operation}\"; use one of {known}"
            )));
        };
        lists[place] = AlgorithmList {
            strict: true,
            ..parse_list(list).map_err(fail)?
        };
    }
    Ok(lists)
}

/// Reads names such as `ring,tree` or `^tree`.
pub fn parse_list(text: &str) -> Result<AlgorithmList, String> {
    let excluded = text.trim().strip_prefix('^');
    let names = algorithm_names();
    let bit = |name: &str| Some(1 << names.iter().position(|known| same(known, name))?);
    let mut named = 0;
    for name in items(excluded.unwrap_or(text), ',') {
        if let Some(bit) = bit(name) {
            named |= bit;
        } else if let Some((_, nearest)) = ALIASES.iter().find(|(known, _)| same(known, name)) {
            // Sites exclude these to avoid hardware that no algorithm here uses.
            if excluded.is_none() {
                named |= nearest.iter().filter_map(|name| bit(name)).sum::<u32>();
            }
        } else {
            let known = names.join(", ");
            return Err(format!(
                "there is no algorithm \"{name}\"; use some of {known}"
            ));
        }
    }
    Ok(AlgorithmList {
        algorithms: if excluded.is_some() { !named } else { named },
        strict: excluded.is_some(),
    })
}

fn items(text: &str, separator: char) -> impl Iterator<Item = &str> {
    text.split(separator)
        .map(str::trim)
        .filter(|item| !item.is_empty())
}

/// Compares names without regard to case, hyphens and underscores.
fn same(a: &str, b: &str) -> bool {
    let plain = |name: &str| name.trim().replace(['-', '_'], "").to_ascii_lowercase();
    plain(a) == plain(b)
}
