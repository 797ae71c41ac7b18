//! The one reader of the JSON that people write: settings and topology files.
//!
//! It takes a file as editors save it, and keeps each value's line for messages. Keys are compared
//! without regard to letter case, `_` and `-`.

mod deserialize;
mod text;

use std::collections::HashMap;
use std::fmt::{self, Display};

use jsonc_parser::common::Ranged;
use jsonc_parser::errors::ParseError;
use jsonc_parser::tokens::Token;
use jsonc_parser::{ParseOptions, Scanner, ast};
pub use text::decode;

/// The most bytes in a file.
pub const MOST_BYTES: usize = 1 << 20;
/// The most lists and objects that may lie within each other.
pub const MOST_LEVELS: usize = 32;

/// A value and where it is.
#[derive(Clone, Debug)]
pub struct Node {
    /// The line on which it starts, or its key does.
    pub line: usize,
    /// The value.
    pub value: Value,
}

/// A JSON value.
#[derive(Clone, Debug)]
pub enum Value {
    /// `null`.
    Null,
    /// `true` or `false`.
    Bool(bool),
    /// A number as it was written.
    Number(String),
    /// A string.
    Text(String),
    /// An array.
    List(Vec<Node>),
    /// Keys as they were written, in their order. No two are alike.
    Object(Vec<(String, Node)>),
}

/// What is wrong with a file, and where.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mistake {
    /// The line, unless the mistake is in the file as a whole.
    pub line: Option<usize>,
    /// The cause.
    pub cause: String,
}

/// Reads a file's bytes.
pub fn parse(bytes: &[u8]) -> Result<Node, Mistake> {
    if bytes.len() > MOST_BYTES {
        return Err(Mistake::anywhere("it is larger than 1 MiB"));
    }
    let text = decode(bytes);
    // No JSON string spans lines, so a `#` that starts a line starts a comment.
    let lines = text.split('\n').map(|line| match line.trim_start() {
        comment if comment.starts_with('#') && !comment.contains("*/") => "",
        _ => line,
    });
    let source = Source::new(lines.collect::<Vec<_>>().join("\n"));
    source.check_depth()?;
    let options = ParseOptions {
        allow_missing_commas: false,
        allow_hexadecimal_numbers: false,
        allow_non_finite_numbers: false,
        allow_extended_string_escapes: false,
        ..ParseOptions::default()
    };
    let parsed = jsonc_parser::parse_to_ast(&source.text, &Default::default(), &options);
    let value = parsed.map_err(|error| source.explain(&error))?.value;
    source.node(&value.ok_or(Mistake::anywhere("it is empty; expected a JSON object"))?)
}

/// Whether two keys are the same but for letter case, spaces, `_` and `-`.
pub fn alike(first: &str, second: &str) -> bool {
    folded(first) == folded(second)
}

/// The one of `known` that is spelt most like `word`.
pub fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word: String = folded(word).chars().take(100).collect();
    let unlikeness = |known: &&str| {
        let known = folded(known);
        let edits = strsim::osa_distance(&word, &known);
        // A word that only adds to another, as `ANYCCL_LANES` does, is close however much it adds.
        let part =
            word.len().min(known.len()) > 3 && (word.contains(&known) || known.contains(&word));
        (edits.min(if part { 2 } else { usize::MAX }), edits)
    };
    known.into_iter().min_by_key(unlikeness)
}

impl Node {
    /// The value of a key of this object.
    pub fn get(&self, key: &str) -> Option<&Node> {
        let Value::Object(entries) = &self.value else {
            return None;
        };
        let found = entries.iter().find(|(name, _)| alike(name, key));
        found.map(|(_, node)| node)
    }

    /// The keys and values of this object.
    pub fn entries(&self) -> Result<&[(String, Node)], Mistake> {
        match &self.value {
            Value::Object(entries) => Ok(entries),
            _ => Err(self.expected("an object, in { }")),
        }
    }

    /// The items of this list. Any other value is a list of one.
    pub fn items(&self) -> &[Node] {
        match &self.value {
            Value::List(items) => items,
            _ => std::slice::from_ref(self),
        }
    }

    /// This text, number or switch as it was written.
    pub fn scalar(&self) -> Result<&str, Mistake> {
        match &self.value {
            Value::Text(text) | Value::Number(text) => Ok(text.trim()),
            Value::Bool(true) => Ok("true"),
            Value::Bool(false) => Ok("false"),
            _ => Err(self.expected("one text or number")),
        }
    }

    /// Which of `known` is meant by `key`, whose value this is.
    pub fn known_key<'a>(&self, key: &str, known: &[&'a str]) -> Result<&'a str, Mistake> {
        let found = known.iter().find(|known| alike(known, key));
        found.copied().ok_or_else(|| {
            let nearest = nearest(key, known.iter().copied()).unwrap_or_default();
            self.mistake(format_args!(
                "unknown key {key:?}; the nearest known one is {nearest:?}"
            ))
        })
    }

    /// A mistake on this value's line.
    pub fn mistake(&self, cause: impl Display) -> Mistake {
        Mistake::on(self.line, cause)
    }

    /// It never shows the value, which may be a secret.
    fn expected(&self, wanted: &str) -> Mistake {
        let found = match self.value {
            Value::Null => "null",
            Value::Bool(_) => "true or false",
            Value::Number(_) => "a number",
            Value::Text(_) => "text",
            Value::List(_) => "a list",
            Value::Object(_) => "an object",
        };
        self.mistake(format_args!("expected {wanted}, but found {found}"))
    }
}

impl Mistake {
    /// Puts the key in which it lies in front of the cause.
    pub fn within(self, key: &str) -> Self {
        let cause = format!("{key:?}: {}", self.cause);
        Self { cause, ..self }
    }

    fn on(line: usize, cause: impl Display) -> Self {
        let line = Some(line);
        Self {
            line,
            ..Self::anywhere(cause)
        }
    }

    fn anywhere(cause: impl Display) -> Self {
        let cause = cause.to_string();
        Self { line: None, cause }
    }
}

impl Display for Mistake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "line {line}: {}", self.cause),
            None => f.write_str(&self.cause),
        }
    }
}

impl std::error::Error for Mistake {}

struct Source {
    text: String,
    line_ends: Vec<usize>,
}

impl Source {
    fn new(text: String) -> Self {
        let line_ends = text.match_indices('\n').map(|(at, _)| at).collect();
        Self { text, line_ends }
    }

    fn line(&self, offset: usize) -> usize {
        self.line_ends.partition_point(|&end| end < offset) + 1
    }

    /// Runs before the parser, which recurses. What does not scan is left for the parser to report.
    fn check_depth(&self) -> Result<(), Mistake> {
        let (mut scanner, mut depth) = (Scanner::new(&self.text, &Default::default()), 0usize);
        while let Ok(Some(token)) = scanner.scan() {
            match token {
                Token::OpenBrace | Token::OpenBracket => depth += 1,
                Token::CloseBrace | Token::CloseBracket => depth = depth.saturating_sub(1),
                _ => {}
            }
            if depth > MOST_LEVELS {
                let cause = format_args!("it is nested more than {MOST_LEVELS} levels deep");
                return Err(Mistake::on(self.line(scanner.token_start()), cause));
            }
        }
        Ok(())
    }

    fn explain(&self, error: &ParseError) -> Mistake {
        let start = error.range().start;
        let rest = self.text.get(start..).unwrap_or_default();
        let hint = match rest.chars().next() {
            Some('“' | '”' | '‘' | '’' | '„') => "; use straight quotes, not curly ones",
            Some('`') => "; remove the Markdown fence",
            Some('#') => "; after a value, a comment starts with //",
            Some('\0' | char::REPLACEMENT_CHARACTER) => "; save the file as UTF-8 text",
            Some(c) if c.is_alphanumeric() => {
                "; text and sizes such as \"4M\" need quotes, and true, false and null are lower case"
            }
            _ => "",
        };
        let (kind, column) = (error.kind().to_string(), error.column_display());
        let cause = format_args!("{} at column {column}{hint}", kind.to_lowercase());
        Mistake::on(self.line(start), cause)
    }

    fn node(&self, value: &ast::Value) -> Result<Node, Mistake> {
        let line = self.line(value.start());
        let value = match value {
            ast::Value::NullKeyword(_) => Value::Null,
            ast::Value::BooleanLit(switch) => Value::Bool(switch.value),
            ast::Value::NumberLit(number) => Value::Number(number.value.into()),
            ast::Value::StringLit(text) => Value::Text(checked(&text.value, line)?),
            ast::Value::Array(list) => {
                let items = list.elements.iter().map(|item| self.node(item));
                Value::List(items.collect::<Result<_, _>>()?)
            }
            ast::Value::Object(object) => Value::Object(self.entries(object)?),
        };
        Ok(Node { line, value })
    }

    fn entries(&self, object: &ast::Object) -> Result<Vec<(String, Node)>, Mistake> {
        let mut seen = HashMap::new();
        let entries = object.properties.iter().map(|property| {
            let line = self.line(property.start());
            let key = checked(property.name.as_str(), line)?;
            if let Some(earlier) = seen.insert(folded(&key), line) {
                let cause = format_args!("the key {key:?} is given twice, first on line {earlier}");
                return Err(Mistake::on(line, cause));
            }
            let value = self.node(&property.value)?.value;
            Ok((key, Node { line, value }))
        });
        entries.collect()
    }
}

/// Bytes of another encoding do no harm in a comment, but would change a name.
fn checked(text: &str, line: usize) -> Result<String, Mistake> {
    if text.contains(['\0', char::REPLACEMENT_CHARACTER]) {
        let cause = "it has bytes that are not text; save the file as UTF-8";
        return Err(Mistake::on(line, cause));
    }
    Ok(text.to_owned())
}

fn folded(key: &str) -> String {
    let kept = |c: &char| !c.is_whitespace() && !matches!(c, '_' | '-');
    key.to_lowercase().chars().filter(kept).collect()
}
