//! Mutation operators for C. Each makes one small change, wherever the source has its tokens.

use std::ops::Range;

/// A change to a source.
pub struct Change {
    pub range: Range<usize>,
    pub replacement: String,
}

/// Each token, and what takes its place.
const REPLACEMENTS: &[(&str, &[&str])] = &[
    (" < ", &[" <= ", " != "]),
    (" <= ", &[" < "]),
    (" > ", &[" >= "]),
    (" >= ", &[" > "]),
    (" == ", &[" != "]),
    (" != ", &[" == "]),
    (" && ", &[" || "]),
    (" || ", &[" && "]),
    (" + ", &[" - "]),
    (" - ", &[" + "]),
    (" * ", &[" + "]),
    (" / ", &[" % "]),
    (" % ", &[" / "]),
    (" << ", &[" >> "]),
    (" & ", &[" | "]),
    (" | ", &[" & "]),
    (" ^ ", &[" | "]),
    (" += ", &[" -= "]),
    (" &= ", &[" = "]),
    ("++", &[" += 2"]),
    ("while (", &["if ("]),
    ("if (", &["if (0 && ", "if (1 || "]),
    ("true", &["false"]),
    ("false", &["true"]),
    // Counters, sizes and values that are too narrow.
    ("uint64_t", &["uint32_t", "uint16_t"]),
    ("int64_t", &["int32_t"]),
    ("size_t", &["uint8_t"]),
    ("double", &["float"]),
];

/// What a loop's bound or a size is cut to, as a fixed array or a grid would cut it.
const CAPACITIES: [u32; 4] = [7, 32, 4096, 1 << 18];

/// Every change of every operator, in the order of the source.
pub fn changes(source: &str) -> Vec<Change> {
    let mut all = Vec::new();
    let mut start = 0;
    for line in source.split_inclusive('\n') {
        let code = without_text(line);
        let mut add = |range: Range<usize>, replacement: String| {
            let range = start + range.start..start + range.end;
            all.push(Change { range, replacement });
        };
        replace_tokens(&code, &mut add);
        raise_numbers(&code, &mut add);
        cut_amounts(&code, &mut add);
        delete_statement(&code, &mut add);
        start += line.len();
    }
    all
}

/// The line, without its comment, and with blanks for what is in its strings.
fn without_text(line: &str) -> String {
    if line.starts_with("#include") {
        return String::new();
    }
    let parts = line.split("//").next().unwrap().trim_end().split('"');
    let blanked = parts.enumerate().map(|(index, part)| match index % 2 {
        0 => part.to_owned(),
        _ => " ".repeat(part.len()),
    });
    Vec::from_iter(blanked).join("\"")
}

fn is_word(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

/// Where the token is, and not as a part of a longer word.
fn find<'a>(code: &'a str, token: &'a str) -> impl Iterator<Item = Range<usize>> + 'a {
    let ranges = code
        .match_indices(token)
        .map(|(at, _)| at..at + token.len());
    ranges.filter(move |range| {
        let joins_left = token.starts_with(is_word) && code[..range.start].ends_with(is_word);
        let joins_right = token.ends_with(is_word) && code[range.end..].starts_with(is_word);
        !joins_left && !joins_right
    })
}

fn replace_tokens(code: &str, add: &mut impl FnMut(Range<usize>, String)) {
    for (token, replacements) in REPLACEMENTS {
        // A narrow parameter would not compile, and a narrow address only crashes.
        let is_cast_or_parameter = |range: &Range<usize>| {
            token.ends_with("_t")
                && (code[range.end..].starts_with(')') || code.starts_with("static"))
        };
        for range in find(code, token).filter(|range| !is_cast_or_parameter(range)) {
            replacements
                .iter()
                .for_each(|&new| add(range.clone(), new.into()));
        }
    }
}

fn raise_numbers(code: &str, add: &mut impl FnMut(Range<usize>, String)) {
    let mut start = 0;
    for word in code.split(|character| !is_word(character)) {
        if word.starts_with(|first: char| first.is_ascii_digit()) {
            add(start..start + word.len(), format!("({word} + 1)"));
        }
        start += word.len() + 1;
    }
}

fn cut_amounts(code: &str, add: &mut impl FnMut(Range<usize>, String)) {
    for amount in ["count", "it->count", "work->bytes"] {
        let is_read = |range: &Range<usize>| {
            let before = &code[..range.start];
            ["< ", ", ", "  "].iter().any(|end| before.ends_with(end))
        };
        for range in find(code, amount).filter(is_read) {
            for most in CAPACITIES {
                add(
                    range.clone(),
                    format!("({amount} < {most} ? {amount} : {most})"),
                );
                // The odd tail of long work is lost.
                add(
                    range.clone(),
                    format!("({amount} < {most} ? {amount} : {amount} & ~3ul)"),
                );
            }
        }
    }
}

/// Only a statement that fills its line, and that declares nothing.
fn delete_statement(code: &str, add: &mut impl FnMut(Range<usize>, String)) {
    let statement = code.trim_start();
    let rest = statement.trim_start_matches(is_word);
    let is_whole = statement.ends_with(';') && code.starts_with("  ");
    let is_action = rest.starts_with(['(', '.', '-', '[', '*']) || rest.starts_with(" =");
    if is_whole && is_action {
        add(code.len() - statement.len()..code.len(), ";".into());
    }
}
