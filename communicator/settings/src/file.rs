//! The JSON file. Its values become the text that a variable would hold.

use std::collections::BTreeMap;
use std::path::Path;

use crate::document::{self, Mistake, Node, Value};
use anyccl_planner::Rule;

use super::sources::Given;
use super::table::{self, Kind};

#[derive(Clone, Debug, Default)]
pub(super) struct File {
    /// By the setting's name.
    pub settings: BTreeMap<&'static str, Given>,
    pub plugins: Vec<Section>,
}

/// One entry of `plugins`.
#[derive(Clone, Debug)]
pub(super) struct Section {
    pub plugin: Given,
    pub options: BTreeMap<String, Given>,
}

impl File {
    pub fn parse(bytes: &[u8], path: &Path) -> Result<Self, Mistake> {
        let settings: Vec<_> = table::in_file().map(|s| (s.key(), s)).collect();
        let mut keys: Vec<_> = settings.iter().map(|(key, _)| key.as_str()).collect();
        keys.extend(["plugins", "$schema"]);

        let mut file = Self::default();
        for (written, node) in document::parse(bytes)?.entries()? {
            let key = node.known_key(written, &keys)?;
            let within = |mistake: Mistake| mistake.within(key);
            if let Some((_, setting)) = settings.iter().find(|(known, _)| known == key) {
                let text = as_text(node, setting.kind).map_err(within)?;
                let given = given(&text, &format!("{key:?}"), node, path);
                file.settings
                    .extend(given.map(|given| (setting.name, given)));
            } else if key == "plugins" {
                let each = entries(node).map_err(within)?.iter();
                let each = each.map(|(name, node)| section(name, node, path));
                file.plugins = each.collect::<Result<_, _>>().map_err(within)?;
            }
        }
        Ok(file)
    }
}

fn section(name: &str, node: &Node, path: &Path) -> Result<Section, Mistake> {
    let plugin = name.trim().to_lowercase();
    let known = table::OPTIONS.iter();
    let known = known.filter(|o| o.plugins.iter().any(|p| document::alike(p, &plugin)));
    let mut options = BTreeMap::new();
    for (written, node) in entries(node).map_err(|mistake| mistake.within(name))? {
        let declared = known.clone().find(|o| document::alike(o.name, written));
        let (option, kind) = match declared {
            Some(option) => (option.name.to_owned(), option.kind),
            None => (written.trim().to_lowercase().replace('-', "_"), Kind::Names),
        };
        let text = as_text(node, kind).map_err(|mistake| mistake.within(written).within(name))?;
        let given = given(&text, &format!("\"plugins.{plugin}.{option}\""), node, path);
        options.extend(given.map(|given| (option, given)));
    }
    let plugin = given(&plugin, &format!("\"plugins.{plugin}\""), node, path);
    let plugin = plugin.ok_or_else(|| node.mistake("a plugin's name is empty"))?;
    Ok(Section { plugin, options })
}

fn given(text: &str, key: &str, node: &Node, path: &Path) -> Option<Given> {
    let origin = format!("{key} in {}, line {}", path.display(), node.line);
    Given::new(text, origin, Some(path))
}

fn entries(node: &Node) -> Result<&[(String, Node)], Mistake> {
    match node.value {
        Value::Null => Ok(&[]),
        _ => node.entries(),
    }
}

fn as_text(node: &Node, kind: Kind) -> Result<String, Mistake> {
    let joined = |separator, each: fn(&Node) -> Result<String, Mistake>| {
        let items = node.items().iter().map(each);
        Ok(items.collect::<Result<Vec<_>, _>>()?.join(separator))
    };
    let plain = |node: &Node| node.scalar().map(str::to_owned);
    match (kind, &node.value) {
        (_, Value::Null) => Ok(String::new()),
        (Kind::Speeds, Value::Object(speeds)) => {
            let each = speeds.iter();
            let each = each.map(|(name, speed)| Ok(format!("{name}={}", number(speed)?)));
            Ok(each.collect::<Result<Vec<_>, _>>()?.join(","))
        }
        (Kind::Names | Kind::Speeds, _) => joined(",", plain),
        (Kind::Folders, _) => joined(":", plain),
        (Kind::Rules, _) => joined(";", rule),
        (Kind::Whole | Kind::Bytes | Kind::Switch, _) => number(node),
        _ => plain(node),
    }
}

/// Programs write whole numbers as `4.0` and `1e9`.
fn number(node: &Node) -> Result<String, Mistake> {
    let text = node.scalar()?;
    let exact = |number: &f64| number.fract() == 0.0 && number.abs() < 9e15;
    Ok(match (&node.value, text.parse().ok().filter(exact)) {
        (Value::Number(_), Some(number)) => (number as i64).to_string(),
        _ => text.to_owned(),
    })
}

fn rule(node: &Node) -> Result<String, Mistake> {
    if let Value::Text(text) = &node.value {
        return Ok(text.clone());
    }
    for (key, value) in node.entries()? {
        value.known_key(key, &["between", "within", "transports"])?;
    }
    let (hosts, others) = match (node.get("between"), node.get("within")) {
        (Some(between), None) => match between.items() {
            [hosts, others] => (hosts.scalar()?, Some(others.scalar()?)),
            _ => return Err(between.mistake("\"between\" must be a list of two host patterns")),
        },
        (None, Some(within)) => (within.scalar()?, None),
        _ => return Err(node.mistake("a rule needs either \"between\" or \"within\"")),
    };
    let transports = node.get("transports");
    let transports = transports.ok_or_else(|| node.mistake("a rule needs \"transports\""))?;
    let transports = as_text(transports, Kind::Names)?;
    let transports: Vec<_> = super::syntax::list(&transports, ',').collect();
    let rule = Rule::new(hosts, others, &transports).map_err(|error| node.mistake(error))?;
    Ok(rule.to_string())
}
