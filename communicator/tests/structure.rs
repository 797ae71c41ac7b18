//! Rules for the source of `core/` and `communicator/` that the compiler does not check.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use quote::ToTokens;
use syn::{Item, UseTree, Visibility};

/// A module or an item, from the crate's root.
type Name = Vec<String>;
type Crate = BTreeMap<Name, Module>;

/// A module, without its tests and comments.
#[derive(Default)]
struct Module {
    /// Each imported name, its path as written, and whether it is exported again.
    imports: Vec<(String, Name, bool)>,
    /// The rest, as tokens with spaces between.
    code: String,
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    let mut found = Vec::new();
    for root in [crates_in("core"), crates_in("communicator")].concat() {
        let circles = circles(&load(&root));
        found.extend((circles.iter()).map(|circle| format!("{}: {circle}", root.display())));
    }
    assert!(found.is_empty(), "{}", found.join("\n"));
}

#[test]
fn the_core_names_no_socket_file_variable_vendor_or_plugin() {
    let words =
        "socket sockets tcp shm ib roce infiniband verbs cuda hip sycl nccl rccl nvidia amd";
    let texts = [
        "ANYCCL_",
        "std :: fs",
        "std :: env",
        "std :: net",
        "std :: path",
        "\"cpu\"",
    ];
    let mut found = Vec::new();
    for root in crates_in("core") {
        for (name, module) in load(&root) {
            let imports = module.imports.iter().map(|(_, path, _)| path.join(" :: "));
            let code = imports.fold(module.code, |code, path| code + " " + &path);
            let lower = code.to_lowercase();
            let used = BTreeSet::from_iter(lower.split(|c: char| !c.is_alphanumeric()));
            let words = words.split(' ').filter(|word| used.contains(word));
            let texts = texts.into_iter().filter(|text| code.contains(text));
            let place = format!("{}: {}", root.display(), name.join("::"));
            found.extend(words.chain(texts).map(|it| format!("{place} names {it}")));
        }
    }
    assert!(found.is_empty(), "{}", found.join("\n"));
}

#[test]
fn a_circle_is_found_through_exports_and_inline_paths() {
    let circles_with = |body: &str| {
        let source = format!(
            "pub use a::A;
             mod a {{ mod inner {{ use crate::b::{{self, B}}; }} pub struct A; }}
             mod b {{ pub struct B; {body} }}"
        );
        let mut modules = Crate::new();
        let items = syn::parse_file(&source).unwrap().items;
        add(&mut modules, Name::new(), items, Path::new(""));
        circles(&modules)
    };
    assert!(circles_with("#[cfg(test)] mod tests { use crate::A; }").is_empty());
    assert_eq!(circles_with("use crate::A;").len(), 2);
    assert_eq!(circles_with("fn make() { super::a::A; }").len(), 2);
}

/// The source folders of the libraries in and directly under a top-level folder.
fn crates_in(folder: &str) -> Vec<PathBuf> {
    // Tests run in the folder of their package.
    let folder = Path::new("..").join(folder);
    let entries = folder
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let roots = entries.chain([folder]).map(|each| each.join("src"));
    let roots = Vec::from_iter(roots.filter(|root| root.join("lib.rs").exists()));
    assert!(roots.len() >= 2, "{roots:?}");
    roots
}

fn load(root: &Path) -> Crate {
    let mut modules = Crate::new();
    add(&mut modules, Name::new(), parse(&root.join("lib.rs")), root);
    modules
}

fn parse(file: &Path) -> Vec<Item> {
    let text = std::fs::read_to_string(file).unwrap();
    let code = (text.lines()).filter(|line| !line.trim_start().starts_with("//"));
    let code = Vec::from_iter(code).join("\n");
    syn::parse_file(&code).unwrap().items
}

/// Adds a module and all within it, whose files are in `folder`.
fn add(modules: &mut Crate, name: Name, items: Vec<Item>, folder: &Path) {
    let mut module = Module::default();
    for item in items {
        let text = item.to_token_stream().to_string();
        match item {
            _ if text.starts_with("# [cfg (test)]") => {}
            Item::Use(item) => {
                let is_exported = !matches!(item.vis, Visibility::Inherited);
                flatten(&item.tree, Name::new(), is_exported, &mut module);
            }
            Item::Mod(item) => {
                let folder = folder.join(item.ident.to_string());
                let files = [folder.join("mod.rs"), folder.with_extension("rs")];
                let read = || parse(files.iter().find(|file| file.exists()).unwrap());
                let items = item.content.map_or_else(read, |(_, items)| items);
                let name = [&name[..], &[item.ident.to_string()]].concat();
                add(modules, name, items, &folder);
            }
            _ => module.code += &(text + " "),
        }
    }
    modules.insert(name, module);
}

fn flatten(tree: &UseTree, mut path: Name, is_exported: bool, module: &mut Module) {
    let (last, local) = match tree {
        UseTree::Path(tree) => {
            path.push(tree.ident.to_string());
            return flatten(&tree.tree, path, is_exported, module);
        }
        UseTree::Group(group) => {
            let flatten = |tree| flatten(tree, path.clone(), is_exported, module);
            return group.items.iter().for_each(flatten);
        }
        UseTree::Name(tree) => (tree.ident.to_string(), None),
        UseTree::Rename(tree) => (tree.ident.to_string(), Some(tree.rename.to_string())),
        UseTree::Glob(_) => ("self".into(), Some("*".into())),
    };
    path.extend((last != "self").then_some(last));
    let local = local.unwrap_or_else(|| path[path.len() - 1].clone());
    module.imports.push((local, path, is_exported));
}

/// The module that defines what `path` means in the module `from`, unless that is another crate's.
fn resolve(modules: &Crate, from: &Name, path: &[String]) -> Option<Name> {
    let mut here = from.clone();
    for (index, segment) in path.iter().enumerate() {
        let child = [&here[..], std::slice::from_ref(segment)].concat();
        let mut imports = modules[&here].imports.iter();
        let import = imports.find(|(local, path, _)| local == segment && path[0] != *segment);
        match (segment.as_str(), import) {
            ("crate", _) => here.clear(),
            ("super", _) => drop(here.pop()),
            ("self", _) => {}
            _ if modules.contains_key(&child) => here = child,
            (_, Some((_, import, _))) => {
                return resolve(modules, &here, &[import, &path[index + 1..]].concat());
            }
            _ => return (index > 0).then_some(here),
        }
    }
    Some(here)
}

/// Describes each import that is part of a circle. What lies within a module counts as that module
/// to its siblings, and a parent's own items count as one more sibling of its children.
fn circles(modules: &Crate) -> Vec<String> {
    let mut edges = BTreeMap::<_, BTreeSet<_>>::new();
    for (name, module) in modules {
        let code = module.code.replace(" :: ", "::");
        let inline = code.split(|c: char| !c.is_alphanumeric() && !"_:".contains(c));
        let inline = inline.map(|path| Name::from_iter(path.split("::").map(String::from)));
        let exports = |local: &String| module.imports.iter().any(|i| i.0 == *local && i.2);
        let inline = inline.filter(|path| path.len() > 1 || exports(&path[0]));
        let imports = module.imports.iter().filter(|import| !import.2);
        for path in imports.map(|import| import.1.clone()).chain(inline) {
            let Some(target) = resolve(modules, name, &path).filter(|it| it != name) else {
                continue;
            };
            let shared = name.iter().zip(&target).take_while(|(a, b)| a == b).count();
            let sibling = |name: &Name| match name.get(..=shared) {
                Some(child) => child.join("::"),
                None => format!("{}(itself)", name.join("::")),
            };
            let what = format!("{} in {}", path.join("::"), name.join("::"));
            (edges.entry((sibling(name), sibling(&target))).or_default()).insert(what);
        }
    }
    let reaches = |from: &String, to: &String| {
        let mut seen = BTreeSet::from([from]);
        while let Some((_, next)) =
            (edges.keys()).find(|e| seen.contains(&e.0) && !seen.contains(&e.1))
        {
            seen.insert(next);
        }
        seen.contains(to)
    };
    let circular = edges.iter().filter(|((from, to), _)| reaches(to, from));
    let describe = |((from, to), what): (&(_, _), _)| format!("{from} -> {to}: {what:?}");
    circular.map(describe).collect()
}
