//! The JSON file. Its values become the text that a variable would hold.

use std::collections::BTreeMap;
use std::path::Path;

use crate::json::{FileError, Node, Result};
use crate::rule::new_rule;
use crate::setting::{Given, Kind, Setting};

#[derive(Clone, Debug, Default)]
pub(crate) struct File {
    /// By the setting's name.
    pub settings: BTreeMap<&'static str, Given>,
    pub plugins: Vec<Section>,
}

/// One entry of `plugins`.
#[derive(Clone, Debug)]
pub(crate) struct Section {
    pub plugin: Given,
    pub options: BTreeMap<String, Given>,
}

impl File {
    pub fn read(top: Node, path: &Path, settings: &[Setting]) -> Result<Self> {
        let settings = Vec::from_iter(settings.iter().filter_map(|s| Some((s.key()?, s))));
        let keys = settings.iter().map(|(key, _)| key.as_str());
        top.allow_keys(&Vec::from_iter(keys.chain(["plugins", "$schema"])))?;

        let mut file = Self::default();
        for (key, setting) in &settings {
            if let Some(node) = top.get(key)
                && let Some(given) = given(&as_text(node, setting.kind)?, key, node, path)
            {
                file.settings.insert(setting.name, given);
            }
        }
        if let Some(plugins) = top.get("plugins") {
            for node in plugins.entries()? {
                let within = |error: FileError| error.within("\"plugins\"");
                file.plugins.push(section(node, path).map_err(within)?);
            }
        }
        Ok(file)
    }
}

/// The plugin may not be on this host, so the kinds of its options are not known yet.
fn section(node: Node, path: &Path) -> Result<Section> {
    let plugin = node.key.trim().to_lowercase();
    let mut options = BTreeMap::new();
    if !node.is_null() {
        for entry in node.entries()?.filter(|entry| !entry.is_null()) {
            let option = entry.key.trim().to_lowercase().replace('-', "_");
            let text = as_text(entry, Kind::Names);
            let text = text.map_err(|error| error.within(format_args!("{:?}", node.key)))?;
            let given = given(&text, &format!("plugins.{plugin}.{option}"), entry, path);
            options.extend(given.map(|given| (option, given)));
        }
    }
    let plugin = given(&plugin, &format!("plugins.{plugin}"), node, path);
    let plugin = plugin.ok_or_else(|| node.error("a plugin's name is empty"))?;
    Ok(Section { plugin, options })
}

fn given(text: &str, key: &str, node: Node, path: &Path) -> Option<Given> {
    let origin = format!("\"{key}\" in {}, line {}", path.display(), node.line);
    Some(Given {
        integer: node.integer(),
        ..Given::new(text, origin, Some(path))?
    })
}

fn as_text(node: Node, kind: Kind) -> Result<String> {
    let plain = |node: Node| node.scalar().map(str::to_owned);
    let number = |node: Node| node.integer().map_or(plain(node), |n| Ok(n.to_string()));
    let joined = |separator, each: &dyn Fn(Node) -> Result<String>| {
        let items = node.items().into_iter().map(each);
        Ok(items.collect::<Result<Vec<_>>>()?.join(separator))
    };
    match kind {
        Kind::Speeds if node.is_object() => {
            let each = node.entries()?.filter(|speed| !speed.is_null());
            let each = each.map(|speed| Ok(format!("{}={}", speed.key, number(speed)?)));
            Ok(each.collect::<Result<Vec<_>>>()?.join(","))
        }
        Kind::Names | Kind::Speeds => joined(",", &plain),
        Kind::Folders => joined(":", &plain),
        Kind::Rules => joined(";", &|node| match node.is_object() {
            true => rule(node).map_err(|error| error.within("\"rules\"")),
            false => plain(node),
        }),
        Kind::Integer | Kind::Bytes | Kind::Switch => number(node),
        _ => plain(node),
    }
}

fn rule(node: Node) -> Result<String> {
    node.allow_keys(&["between", "within", "transports"])?;
    let (hosts, others) = match (node.get("between"), node.get("within")) {
        (Some(between), None) => match between.items()[..] {
            [hosts, others] => (hosts.scalar()?, Some(others.scalar()?)),
            _ => return Err(between.wrong("must be a list of two host patterns")),
        },
        (None, Some(within)) => (within.scalar()?, None),
        _ => return Err(node.error("a rule needs either \"between\" or \"within\"")),
    };
    let transports = as_text(node.require("transports")?, Kind::Names)?;
    let rule = new_rule(hosts, others, &transports);
    Ok(rule.map_err(|error| node.error(error))?.to_string())
}
