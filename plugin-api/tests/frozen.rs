//! What level 1 has released never changes. A later level may only add to it.
//!
//! `level-1/` holds the header, and the layout that a Rust plugin shows the loader. Until the level
//! is released, `make freeze-abi` takes them again.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use abi_stable::StableAbi;
use abi_stable::type_layout::{TLData, TLField, TypeLayout};
use anyccl_plugin_api::abi::{Health, LinkControl, Plugin, Status};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

#[test]
fn the_header_keeps_every_released_declaration() {
    let header = fs::read_to_string(Path::new(ROOT).join("include/anyccl_plugin.h")).unwrap();
    assert_kept("anyccl_plugin.h", &header);
}

#[test]
fn rust_keeps_every_released_layout() {
    let mut types = BTreeMap::new();
    for root in [
        Plugin::LAYOUT,
        Status::LAYOUT,
        LinkControl::LAYOUT,
        Health::LAYOUT,
    ] {
        describe(root, &mut types);
    }
    // The loader refuses a plugin of another major version of either crate.
    let (ours, theirs) = (
        env!("CARGO_PKG_VERSION_MAJOR"),
        abi_stable::ABI_STABLE_VERSION,
    );
    let theirs = theirs.parsed().unwrap();
    let versions = format!(
        "anyccl-plugin-api {ours}, abi_stable {}.{}\n",
        theirs.major, theirs.minor
    );
    let all: Vec<_> = [versions].into_iter().chain(types.into_values()).collect();
    assert_kept("layout.txt", &all.join("\n"));
}

#[test]
fn a_change_is_found_and_an_addition_or_a_comment_is_not() {
    let frozen = "// Old.\n#define A 1\n\nstruct B {\n  int (*f)(int x);\n};\n";
    let grown = frozen.replace("Old", "New") + "\n#define C 2\n";
    assert_eq!(changed(frozen, &grown), [""; 0]);
    for (old, new) in [("A 1", "A 10"), ("int x", "int y"), ("};", "int more; };")] {
        assert_eq!(changed(frozen, &frozen.replace(old, new)).len(), 1, "{new}");
    }
}

fn assert_kept(file: &str, current: &str) {
    let path = Path::new(ROOT).join("tests/level-1").join(file);
    if std::env::var_os("ANYCCL_FREEZE").is_some() {
        fs::write(&path, current).unwrap();
    }
    let changed = changed(&fs::read_to_string(path).unwrap(), current).join("\n\n");
    assert!(
        changed.is_empty(),
        "level 1 is frozen, but these have changed:\n\n{changed}"
    );
}

/// The paragraphs of `frozen` that `current` lacks, comments and spacing aside.
fn changed(frozen: &str, current: &str) -> Vec<String> {
    let paragraphs = |text: &str| {
        let paragraphs = text.split("\n\n").map(|paragraph| {
            let lines = paragraph.lines().map(str::trim);
            let code = lines.filter(|line| !["//", "/*", "* "].iter().any(|c| line.starts_with(c)));
            Vec::from_iter(code.flat_map(str::split_whitespace)).join(" ")
        });
        // A later level raises this, and `Plugin::level` tells the two apart.
        Vec::from_iter(paragraphs.filter(|code| !code.starts_with("#define ANYCCL_ABI_LEVEL")))
    };
    let current = paragraphs(current);
    let mut frozen = paragraphs(frozen);
    frozen.retain(|paragraph| !current.contains(paragraph));
    frozen
}

/// Adds a paragraph for every type of ours that `layout` leads to.
fn describe(layout: &'static TypeLayout, types: &mut BTreeMap<String, String>) {
    let name = layout.full_type().to_string();
    let (size, alignment, representation) = (layout.size(), layout.alignment(), layout.repr_attr());
    let mut text = format!("{name}: {size} bytes, aligned to {alignment}, {representation:?}\n");
    let fields: Vec<TLField> = match layout.data() {
        TLData::Struct { fields } | TLData::Union { fields } => fields.iter().collect(),
        TLData::Enum(variants) => {
            let names = Vec::from_iter(variants.variant_names_iter());
            text += &format!("  {names:?} = {:?}\n", variants.discriminants);
            variants.fields.iter().collect()
        }
        _ => Vec::new(),
    };
    let mut parts: Vec<_> = layout
        .phantom_fields()
        .iter()
        .map(|field| field.layout())
        .collect();
    for field in fields {
        parts.push(field.layout());
        if !field.is_function() {
            let kind = field.full_type().to_string();
            text += &format!("  {}: {}\n", field.name(), kind.trim());
        }
        for function in field.function_range().iter() {
            let parameters = Vec::from_iter(function.param_type_layouts.iter().map(|get| get()));
            let named = (function.param_names.split(',').zip(&parameters))
                .map(|(name, layout)| format!("{name}: {}", layout.full_type().to_string().trim()));
            let named = Vec::from_iter(named).join(", ");
            // Only its own text tells these, and that garbles the parameters.
            let whole = function.to_string();
            let (kind, _) = whole.split_once('(').unwrap();
            let (_, result) = whole.rsplit_once("->").unwrap();
            text += &format!("  {}: {kind}({named}) -> {}\n", field.name(), result.trim());
            parts.extend(parameters);
        }
    }
    if *layout.package() == *env!("CARGO_PKG_NAME") {
        types.insert(name, text);
    }
    parts.into_iter().for_each(|part| describe(part, types));
}
