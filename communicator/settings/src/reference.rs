//! The schema and the manual's tables, made from the table of settings.

use serde_json::{Map, Value, json};

use super::Settings;
use super::table::{self, Kind};

impl Settings {
    /// The JSON Schema of the settings file, for editors.
    pub fn schema() -> String {
        let mut keys = Map::new();
        keys.insert("$schema".into(), json!({"type": "string"}));
        for setting in table::in_file() {
            let mut key = schema(setting.kind, setting.meaning);
            if !setting.default.is_empty() {
                key["default"] = json!(setting.default);
            }
            keys.insert(setting.key(), key);
        }
        let mut plugins = json!({});
        for option in table::OPTIONS {
            for &plugin in option.plugins {
                let section = &mut plugins[plugin];
                section["type"] = json!("object");
                section["additionalProperties"] = json!(false);
                section["properties"][option.name] = schema(option.kind, option.meaning);
            }
        }
        let plugins = json!({
            "description": "Each plugin's options",
            "type": "object",
            "properties": plugins,
            "additionalProperties": {"type": "object"},
        });
        keys.insert("plugins".into(), plugins);
        let schema = json!({
            "$schema": "http://json-schema.org/draft-07/schema#",
            "title": "anyccl settings",
            "type": "object",
            "properties": keys,
            "additionalProperties": false,
        });
        format!("{schema:#}\n")
    }

    /// The manual's tables of settings and of the shipped plugins' options, in Markdown.
    pub fn manual() -> [String; 2] {
        let code = |text: &str| match text {
            "" => String::new(),
            text => format!("`{text}`"),
        };
        let mut settings =
            "| Variable | Also | Meaning | Default |\n|---|---|---|---|\n".to_owned();
        for setting in table::ALL {
            let (name, meaning, default) = (setting.name, setting.meaning, code(setting.default));
            let alias = setting.nccl.then(|| format!("`NCCL_{name}`"));
            let alias = alias.unwrap_or_default();
            settings += &format!("| `ANYCCL_{name}` | {alias} | {meaning} | {default} |\n");
        }
        let mut options = "| Plugin | Option | Meaning |\n|---|---|---|\n".to_owned();
        for option in table::OPTIONS {
            let plugins = option.plugins.join("`, `");
            options += &format!("| `{plugins}` | `{}` | {} |\n", option.name, option.meaning);
        }
        [settings, options]
    }
}

/// Text is allowed everywhere, since a value may be written as it would be in a variable.
fn schema(kind: Kind, meaning: &str) -> Value {
    let text = json!({"type": "string"});
    let texts = json!({"type": ["array", "string"], "items": text});
    let bytes = json!({
        "type": ["integer", "string"],
        "minimum": 1,
        "pattern": "^[0-9.]+ *([KkMmGgTt]i?)?[Bb]?$",
    });
    let mut schema = match kind {
        Kind::Text | Kind::Path | Kind::Library => text,
        Kind::Names | Kind::Folders => texts,
        Kind::Switch => json!({"enum": [true, false, 0, 1, "0", "1"]}),
        Kind::Whole => json!({"type": ["integer", "string"], "pattern": "^-?[0-9]+$"}),
        Kind::Seconds => json!({"type": ["number", "string"], "minimum": 0}),
        Kind::Bytes => bytes,
        Kind::Choice(names) => json!({"enum": names}),
        Kind::Speeds => json!({"type": ["object", "string"], "additionalProperties": bytes}),
        Kind::Rules => json!({
            "type": ["array", "string"],
            "items": {
                "type": "object",
                "properties": {
                    "between": {"type": "array", "items": text, "minItems": 2, "maxItems": 2},
                    "within": text,
                    "transports": texts,
                },
                "required": ["transports"],
                "oneOf": [{"required": ["between"]}, {"required": ["within"]}],
                "additionalProperties": false,
            },
        }),
    };
    schema["description"] = json!(meaning);
    schema
}
