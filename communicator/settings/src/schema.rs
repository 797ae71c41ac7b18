//! The JSON Schema of the settings file.

use anyccl_host::Declaration;
use serde_json::{Map, Value, json};

use crate::setting::Kind;
use crate::table::{self, Settings};

impl Settings {
    /// The JSON Schema of the settings file, for editors. It allows any options for plugins.
    pub fn schema() -> String {
        Self::schema_with(&[])
    }

    /// The same, with the options that these plugins declare.
    pub fn schema_with(declarations: &[Declaration]) -> String {
        let mut keys = Map::new();
        keys.insert("$schema".into(), json!({"type": "string"}));
        for setting in table::ALL {
            let mut value = schema(setting.kind, json!(setting.choices), setting.meaning);
            if !setting.default.is_empty() {
                value["default"] = json!(setting.default);
            }
            keys.extend(setting.key().map(|key| (key, value)));
        }
        let mut plugins = json!({});
        for plugin in declarations {
            let Some(options) = &plugin.options else {
                continue;
            };
            let options = options.iter().map(|option| {
                let kind = Kind::of_option(option.kind);
                let value = schema(kind, json!(option.choices), &option.description);
                (option.name.clone(), value)
            });
            plugins[&plugin.name] = json!({
                "type": "object",
                "properties": Map::from_iter(options),
                "additionalProperties": false,
            });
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
}

/// Text is allowed everywhere, since a value may be written as it would be in a variable.
fn schema(kind: Kind, choices: Value, meaning: &str) -> Value {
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
        Kind::Switch => {
            let plain = [
                json!(true),
                json!(false),
                json!(0),
                json!(1),
                json!("0"),
                json!("1"),
            ];
            let further = choices.as_array().into_iter().flatten();
            json!({"enum": Vec::from_iter(plain.iter().chain(further))})
        }
        Kind::Integer => json!({"type": ["integer", "string"], "pattern": "^-?[0-9]+$"}),
        Kind::Seconds => json!({"type": ["number", "string"], "minimum": 0}),
        Kind::Bytes => bytes,
        Kind::Choice => json!({"enum": choices}),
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
