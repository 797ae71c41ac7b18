//! Keeps the manual's generated tables up to date.

use std::fs;

/// Asserts that `table` is the one with its header in a page under `docs/`. With
/// `ANYCCL_REGENERATE` set, it puts it there instead.
#[track_caller]
pub fn assert_has_table(page: &str, table: &str) {
    let path = format!("{}/../docs/{page}", env!("CARGO_MANIFEST_DIR"));
    let text = fs::read_to_string(&path).unwrap();
    let header = table.lines().next().unwrap();
    let old = text.split("\n\n").find(|each| each.starts_with(header));
    let old = old.expect(header).trim_end();
    if std::env::var_os("ANYCCL_REGENERATE").is_some() {
        return fs::write(path, text.replacen(old, table.trim_end(), 1)).unwrap();
    }
    assert!(
        old == table.trim_end(),
        "docs/{page} is stale; rerun this test with ANYCCL_REGENERATE=1"
    );
}
