//! Keeps names from users as text: none may move a terminal's cursor, or forge a line.

use std::fmt::Write;

use serde::Serialize;

/// The text, with each character that a terminal would act on spelt out as in Rust.
pub fn printable(text: &str) -> String {
    let mut result = String::with_capacity(text.len());
    for character in text.chars() {
        match is_control(character) {
            true => result.extend(character.escape_default()),
            false => result.push(character),
        }
    }
    result
}

/// One line of JSON, which also escapes the control characters that JSON lets through.
pub fn to_json(value: &impl Serialize) -> String {
    let json = serde_json::to_string(value).expect("every key is a string");
    let mut result = String::with_capacity(json.len());
    // Without indentation, only strings can hold any.
    for character in json.chars() {
        match is_control(character) {
            true => _ = write!(result, "\\u{:04x}", u32::from(character)),
            false => result.push(character),
        }
    }
    result
}

/// With Unicode's line separators, and the marks that turn the direction of text.
pub(crate) fn is_control(character: char) -> bool {
    character.is_control()
        || matches!(
            character,
            '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
        )
}
