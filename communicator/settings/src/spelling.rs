//! Compares the names that people type.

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

/// A key without what `alike` ignores.
pub fn folded(key: &str) -> String {
    let kept = |c: &char| !c.is_whitespace() && !matches!(c, '_' | '-');
    key.to_lowercase().chars().filter(kept).collect()
}
