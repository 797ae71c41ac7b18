//! Reads the JSON that people write, in settings and topology files, from `jsonc-parser`'s tree.
//!
//! Keys are compared without regard to letter case, `_` and `-`. A number or a switch may be in
//! quotes, one item may stand in for a list, and `null` counts as absent. Every error has its line.

use std::collections::HashMap;
use std::fmt::{self, Display};

use jsonc_parser::ParseOptions;
use jsonc_parser::ast::Value;
use jsonc_parser::common::Ranged;
use jsonc_parser::errors::{ParseError, ParseErrorKind};

use crate::spelling::{alike, folded, nearest};
use crate::text_file::{MOST_BYTES, decode};

/// The most lists and objects that may lie within each other.
const MOST_LEVELS: usize = 32;
const TOO_DEEP: &str = "it is nested more than 32 levels deep";

/// A value of the file, with its key and its place.
#[derive(Clone, Copy)]
pub struct Node<'a> {
    /// As it was written. An item of a list has the key of the list.
    pub key: &'a str,
    /// The line on which it starts, or its key does.
    pub line: usize,
    value: &'a Value<'a>,
    line_ends: &'a [usize],
}

/// What is wrong with a file, and where.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileError {
    /// The line, unless the file as a whole is wrong.
    pub line: Option<usize>,
    /// The cause.
    pub cause: String,
}

/// The result of reading a file.
pub type Result<T> = std::result::Result<T, FileError>;

/// Parses a file's bytes, and gives its top value to `reader`.
pub fn read<T>(bytes: &[u8], reader: impl FnOnce(Node) -> Result<T>) -> Result<T> {
    if bytes.len() > MOST_BYTES {
        return Err(FileError::new(None, "it is larger than 1 MiB"));
    }
    let text = decode(bytes);
    // No JSON string spans lines, so a `#` that starts a line starts a comment.
    let lines = text.split('\n').map(|line| match line.trim_start() {
        comment if comment.starts_with('#') && !comment.contains("*/") => "",
        _ => line,
    });
    let text = Vec::from_iter(lines).join("\n");
    let options = ParseOptions {
        allow_missing_commas: false,
        allow_hexadecimal_numbers: false,
        allow_non_finite_numbers: false,
        allow_extended_string_escapes: false,
        ..ParseOptions::default()
    };
    let parsed = jsonc_parser::parse_to_ast(&text, &Default::default(), &options);
    let value = parsed.map_err(|error| explain(&text, &error))?.value;
    let value = value.ok_or(FileError::new(None, "it is empty; expected a JSON object"))?;
    let line_ends = Vec::from_iter(text.match_indices('\n').map(|(at, _)| at));
    let top = Node::new("", value.start(), &value, &line_ends);
    top.check(1)?;
    reader(top)
}

impl<'a> Node<'a> {
    /// The value of a key of this object, unless it is absent or `null`.
    pub fn get(self, key: &str) -> Option<Self> {
        let found = self.properties().find(|node| alike(node.key, key));
        found.filter(|node| !node.is_null())
    }

    /// Like [`get`](Self::get), for a key that must be there.
    pub fn require(self, key: &str) -> Result<Self> {
        let missing = || self.error(format_args!("the key {key:?} is missing"));
        self.get(key).ok_or_else(missing)
    }

    /// The values of this object, each with its key.
    pub fn entries(self) -> Result<impl Iterator<Item = Self>> {
        match self.is_object() {
            true => Ok(self.properties()),
            false => Err(self.expected("an object, in { }")),
        }
    }

    /// Checks that this is an object with no keys but `known`.
    pub fn allow_keys(self, known: &[&str]) -> Result<()> {
        for node in self.entries()? {
            if !known.iter().any(|key| alike(key, node.key)) {
                let nearest = nearest(node.key, known.iter().copied()).unwrap_or_default();
                return Err(node.error(format_args!(
                    "unknown key {:?}; the nearest known one is {nearest:?}",
                    node.key
                )));
            }
        }
        Ok(())
    }

    /// The items of this list. Any other value is a list of one.
    pub fn items(self) -> Vec<Self> {
        let Value::Array(list) = self.value else {
            return vec![self];
        };
        let item = |value: &'a Value| Self::new(self.key, value.start(), value, self.line_ends);
        list.elements.iter().map(item).collect()
    }

    /// This text, number or switch as it was written.
    pub fn scalar(self) -> Result<&'a str> {
        match self.value {
            Value::StringLit(text) => Ok(text.value.trim()),
            Value::NumberLit(number) => Ok(number.value),
            Value::BooleanLit(switch) => Ok(if switch.value { "true" } else { "false" }),
            _ => Err(self.expected("one text or number")),
        }
    }

    /// This number, if it is whole and not in quotes. Programs write those as `4.0` and `1e9` too,
    /// but `"1.000"` may be a thousand.
    pub fn integer(self) -> Option<i64> {
        let number: f64 = self.value.as_number_lit()?.value.parse().ok()?;
        (number.fract() == 0.0 && number.abs() < 9e15).then_some(number as i64)
    }

    /// Whether this is an object.
    pub fn is_object(self) -> bool {
        self.value.as_object().is_some()
    }

    /// Whether this is `null`.
    pub fn is_null(self) -> bool {
        self.value.as_null_keyword().is_some()
    }

    /// This value for `serde`, with its keys as they were written.
    pub fn to_value(self) -> serde_json::Value {
        self.value.clone().into()
    }

    /// An error on this value's line.
    pub fn error(self, cause: impl Display) -> FileError {
        FileError::new(Some(self.line), cause)
    }

    /// An error whose cause is this value's key and then `why`.
    pub fn wrong(self, why: impl Display) -> FileError {
        self.error(format_args!("{:?} {why}", self.key))
    }

    fn new(key: &'a str, start: usize, value: &'a Value<'a>, line_ends: &'a [usize]) -> Self {
        Self {
            key,
            line: line_ends.partition_point(|&end| end < start) + 1,
            value,
            line_ends,
        }
    }

    fn properties(self) -> impl Iterator<Item = Self> {
        let object = self.value.as_object().into_iter();
        let properties = object.flat_map(|object| &object.properties);
        properties.map(move |p| Self::new(p.name.as_str(), p.start(), &p.value, self.line_ends))
    }

    /// It never shows the value, which may be a secret.
    fn expected(self, wanted: &str) -> FileError {
        let found = match self.value {
            Value::NullKeyword(_) => "null",
            Value::BooleanLit(_) => "true or false",
            Value::NumberLit(_) => "a number",
            Value::StringLit(_) => "text",
            Value::Array(_) => "a list",
            Value::Object(_) => "an object",
        };
        let error = self.error(format_args!("expected {wanted}, but found {found}"));
        match self.key {
            "" => error,
            key => error.within(format_args!("{key:?}")),
        }
    }

    /// Refuses what the parser lets pass: deep nesting, a repeated key, and bytes of another
    /// encoding, which do no harm in a comment but would change a name.
    fn check(self, level: usize) -> Result<()> {
        let texts = [self.key, self.scalar().unwrap_or_default()];
        if texts.iter().any(|text| text.contains(NOT_TEXT)) {
            return Err(self.error("it has bytes that are not text; save the file as UTF-8"));
        }
        let children = match self.value {
            Value::Array(_) => self.items(),
            Value::Object(_) => self.properties().collect(),
            _ => return Ok(()),
        };
        if level > MOST_LEVELS {
            return Err(self.error(TOO_DEEP));
        }
        let mut seen = HashMap::new();
        for node in self.properties() {
            if let Some(earlier) = seen.insert(folded(node.key), node.line) {
                let key = node.key;
                let cause = format_args!("the key {key:?} is given twice, first on line {earlier}");
                return Err(node.error(cause));
            }
        }
        children.iter().try_for_each(|node| node.check(level + 1))
    }
}

const NOT_TEXT: [char; 2] = ['\0', char::REPLACEMENT_CHARACTER];

impl FileError {
    /// Puts where it lies in front of the cause.
    pub fn within(self, place: impl Display) -> Self {
        Self::new(self.line, format_args!("{place}: {}", self.cause))
    }

    fn new(line: Option<usize>, cause: impl Display) -> Self {
        let cause = cause.to_string();
        Self { line, cause }
    }
}

impl Display for FileError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "line {line}: {}", self.cause),
            None => f.write_str(&self.cause),
        }
    }
}

impl std::error::Error for FileError {}

/// The parser's error, with a hint for the mistakes that come of pasting.
fn explain(text: &str, error: &ParseError) -> FileError {
    let line = Some(error.line_display());
    if matches!(error.kind(), ParseErrorKind::NestingDepthExceeded) {
        return FileError::new(line, TOO_DEEP);
    }
    let rest = text.get(error.range().start..).unwrap_or_default();
    let hint = match rest.chars().next() {
        _ if text.contains('\0') => "; save the file as UTF-8, or as UTF-16 with a byte order mark",
        Some('“' | '”' | '‘' | '’' | '„') => "; use straight quotes, not curly ones",
        Some('`') => "; remove the Markdown fence",
        Some('#') => "; after a value, a comment starts with //",
        Some(char::REPLACEMENT_CHARACTER) => "; save the file as UTF-8 text",
        Some(c) if c.is_alphanumeric() => {
            "; text and sizes such as \"4M\" need quotes, and true, false and null are lower case"
        }
        _ => "",
    };
    let kind = error.kind().to_string().to_lowercase();
    let column = error.column_display();
    FileError::new(line, format_args!("{kind} at column {column}{hint}"))
}
