//! What needs the tree that `make install` lays out. These tests need `make` and `cc`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyccl_conformance::manual::assert_has_table;
use anyccl_conformance::program::skip;
use tempfile::TempDir;

use crate::info::named;
use crate::{anyccl, assert_fails, json, list, program, text};

/// An installation that has been moved since.
struct Tree {
    prefix: PathBuf,
    folder: TempDir,
}

impl Tree {
    fn install(name: &str) -> Self {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let mut make = Command::new("make");
        make.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."));
        make.args(["install", "PROFILE=debug", "PREFIX=/staged"]);
        // Another build in the test's own folder would replace libraries that later tests link.
        make.env(
            "CARGO_TARGET_DIR",
            concat!(env!("CARGO_TARGET_TMPDIR"), "/build"),
        );
        text(make.env("DESTDIR", folder.path()));
        let prefix = folder.path().canonicalize().unwrap().join(name);
        fs::rename(folder.path().join("staged"), &prefix).unwrap();
        Self { prefix, folder }
    }

    fn anyccl(&self, arguments: &str) -> Command {
        program(&self.prefix.join("bin/anyccl"), arguments)
    }

    fn compile(&self, source: &str, flags: &str) {
        fs::write(self.folder.path().join("source.c"), source).unwrap();
        let mut cc = Command::new("cc");
        cc.current_dir(&self.folder).arg("source.c");
        text(cc.args(flags.split_whitespace()));
    }

    /// Builds a program that prints the version of a stand-in for `soname`, found by RPATH. Given
    /// the name of a library, it prints that one's instead.
    fn client_of(&self, soname: &str) -> PathBuf {
        self.compile(
            "int ncclGetVersion(int *version) { *version = 1; return 0; }",
            &format!("-shared -fPIC -o {soname} -Wl,-soname,{soname}"),
        );
        self.compile(
            r#"#include <dlfcn.h>
            #include <stdio.h>
            int ncclGetVersion(int *);
            int main(int count, char **arguments) {
                int version, (*get)(int *) = ncclGetVersion;
                if (count > 1) get = dlsym(dlopen(arguments[1], RTLD_NOW), "ncclGetVersion");
                get(&version);
                printf("%d", version);
            }"#,
            &format!("-o client {soname} -ldl -Wl,--disable-new-dtags,-rpath,$ORIGIN"),
        );
        self.folder.path().join("client")
    }
}

#[test]
fn a_library_loaded_by_a_relative_path_takes_no_plugin_from_a_later_working_directory() {
    let tree = Tree::install("relative");
    let decoy = tree.folder.path().join("decoy/lib");
    fs::create_dir_all(decoy.join("anyccl")).unwrap();
    fs::write(decoy.join("libnccl.so.2"), "").unwrap();
    let source = r#"#include <dlfcn.h>
        #include <unistd.h>
        int main(void) {
            int (*init)(void **, int, void *) = dlsym(dlopen("lib/libnccl.so.2", RTLD_NOW), "ncclCommInitAll");
            void *comm;
            return chdir("../decoy") || init(&comm, 1, 0);
        }"#;
    fs::write(tree.prefix.join("source.c"), source).unwrap();
    text(
        Command::new("cc")
            .current_dir(&tree.prefix)
            .args(["source.c", "-ldl"]),
    );
    // The library has no built-in plugins, so it starts only if it finds those of its own tree.
    let mut client = program(&tree.prefix.join("a.out"), "");
    text(client.current_dir(&tree.prefix).env("ANYCCL_DEVICE", "cpu"));
}

#[test]
fn an_installed_tree_uses_its_plugin_files() {
    let tree = Tree::install("moved");
    let plugins = &json(&mut tree.anyccl("info --json"))["plugins"];
    for name in ["cpu", "cuda", "shm", "tcp"] {
        let origin = Path::new(named(plugins, name)["origin"].as_str().unwrap());
        let file = tree.prefix.join(format!("lib/anyccl/libanyccl_{name}.so"));
        assert_eq!(origin.canonicalize().unwrap(), file);
    }
    for file in [
        "lib/libnccl.so",
        "lib/librccl.so",
        "include/anyccl_plugin.h",
        "include/nccl.h",
        "include/rccl/rccl.h",
        "share/anyccl/settings.schema.json",
    ] {
        assert!(tree.prefix.join(file).is_file(), "{file}");
    }
    let report = json(&mut tree.anyccl("bench all-reduce -n 2 -e 8 --json"));
    assert_eq!(report["wrong"], 0);
}

#[test]
fn the_schema_and_the_manual_have_the_options_that_the_plugins_read() {
    let tree = Tree::install("moved");
    let schema = fs::read_to_string(tree.prefix.join("share/anyccl/settings.schema.json"));
    let schema: serde_json::Value = schema.unwrap().parse().unwrap();
    let sections = schema["properties"]["plugins"]["properties"]
        .as_object()
        .unwrap();
    if !sections.contains_key("roce") {
        return skip("the RDMA plugins were not built");
    }
    let mut declared = BTreeSet::new();
    let mut plugins_of = BTreeMap::<_, Vec<&str>>::new();
    // Most trees lack the sycl plugin, so its own page has its options.
    for (plugin, section) in sections.iter().filter(|(plugin, _)| *plugin != "sycl") {
        for (option, about) in section["properties"].as_object().unwrap() {
            declared.insert(format!("{plugin}.{option}"));
            let meaning = about["description"].as_str().unwrap();
            plugins_of
                .entry((option, meaning))
                .or_default()
                .push(plugin);
        }
    }
    assert_eq!(options_that_plugins_read(), declared);

    let rows = plugins_of.into_iter().map(|((option, meaning), plugins)| {
        format!("| `{}` | `{option}` | {meaning} |\n", plugins.join("`, `"))
    });
    let rows = String::from_iter(BTreeSet::from_iter(rows));
    let table = format!("| Plugin | Option | Meaning |\n|---|---|---|\n{rows}");
    assert_has_table("cluster/settings.md", &table);
}

/// Most plugins need hardware to open, so this reads their sources.
fn options_that_plugins_read() -> BTreeSet<String> {
    let mut read = BTreeSet::new();
    let crates = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../plugins");
    for entry in crates.read_dir().unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        let plugins = match name.as_str() {
            "verbs" => vec!["ib", "roce"],
            "gpu" | "vendor" => vec!["cuda", "hip"],
            // It reads only what anyccl gives every net plugin.
            "socket" => vec![],
            "sycl" => vec![],
            plugin => vec![plugin],
        };
        for option in options_read_in(&entry.path().join("src")) {
            read.extend(plugins.iter().map(|plugin| format!("{plugin}.{option}")));
        }
    }
    // anyccl gives it to every net plugin too.
    read.remove("tcp.stop_patience");
    read
}

/// The names that the sources under `path` give to `Host::setting`, or to verbs' wrappers of it.
fn options_read_in(path: &Path) -> Vec<String> {
    if let Ok(entries) = path.read_dir() {
        let each = entries.flat_map(|entry| options_read_in(&entry.unwrap().path()));
        return each.collect();
    }
    let source = fs::read_to_string(path).unwrap_or_default();
    let calls = [
        ".setting(",
        ".setting::<",
        " number(",
        " wide(",
        " is_on(",
        " text(",
    ];
    let calls = calls.iter().flat_map(|call| source.match_indices(call));
    let names = calls.filter_map(|(start, _)| {
        let (_, arguments) = source[start..].split_once('(')?;
        let (name, _) = arguments.trim_start().strip_prefix('"')?.split_once('"')?;
        Some(name.to_owned())
    });
    names.collect()
}

#[test]
fn run_replaces_a_library_that_is_linked_or_opened_by_name_or_by_path() {
    for tree in ["moved", "with two spaces"].map(Tree::install) {
        for (soname, other_names) in [
            ("libnccl.so.2", ["libnccl.so", "libnccl.so.2.28.9"]),
            ("librccl.so.1", ["librccl.so", "librccl.so.1.0.70002"]),
        ] {
            let client = tree.client_of(soname);
            let mut requests = vec![None];
            for name in other_names {
                fs::copy(client.with_file_name(soname), client.with_file_name(name)).unwrap();
            }
            for name in other_names.into_iter().chain([soname]) {
                requests.extend([name.into(), client.with_file_name(name)].map(Some));
            }
            for request in requests {
                assert_eq!(text(Command::new(&client).args(&request)), "1");
                let version = text(tree.anyccl("run --").arg(&client).args(&request));
                assert_eq!(version, "23207", "{request:?}");
            }
        }
    }
}

#[test]
fn run_leaves_libraries_with_similar_names_alone() {
    let tree = Tree::install("moved");
    let client = tree.client_of("libnccl.so.2");
    for name in ["libnccl-net.so", "libnccl_ep.so.0", "libnccl.so.2.real"] {
        let path = client.with_file_name(name);
        fs::copy(client.with_file_name("libnccl.so.2"), &path).unwrap();
        assert_eq!(text(tree.anyccl("run --").arg(&client).arg(path)), "1");
    }
}

#[test]
fn run_changes_nothing_else_about_loading() {
    let tree = Tree::install("moved");
    // It has as much thread-local storage as an allocator or a sanitizer.
    tree.compile(
        r#"#include <dlfcn.h>
        __thread char storage[65536] __attribute__((tls_model("initial-exec")));
        int opens(const char *name) { return dlopen(name, RTLD_NOW) != 0 && !storage[1]; }"#,
        "-shared -fPIC -o libopener.so -ldl -Wl,-rpath,$ORIGIN/moved/share",
    );
    tree.compile("int private;", "-shared -o moved/share/libprivate.so");
    tree.compile(
        r#"int opens(const char *);
        int main(void) {
            return !(opens("libprivate.so") && opens("$ORIGIN/moved/share/libprivate.so")
                     && opens(0) && !opens("libmissing.so"));
        }"#,
        "-o client -L. -lopener -Wl,--enable-new-dtags,-rpath,$ORIGIN",
    );
    text(tree.anyccl("run --").arg(tree.folder.path().join("client")));
}

#[test]
fn run_refuses_a_folder_that_the_loader_would_skip() {
    let tree = Tree::install("with:colon");
    assert_fails(&mut tree.anyccl("run -- true"), "move the installation");
}

#[test]
fn run_keeps_the_environment_and_the_exit_status() {
    let tree = Tree::install("moved");
    let mut command = tree.anyccl("run -- sh -c");
    command.arg("echo $LD_PRELOAD $LD_LIBRARY_PATH; exit 7");
    command.envs([("LD_PRELOAD", "libm.so.6"), ("LD_LIBRARY_PATH", "/other")]);
    let output = command.output().unwrap();
    let lib = tree.prefix.join("lib").display().to_string();
    let preloads = format!("{lib}/libnccl.so.2:{lib}/librccl.so.1:{lib}/libanyccl_redirect.so");
    let expected = format!("{preloads}:libm.so.6 {lib}:/other\n");
    assert_eq!(String::from_utf8_lossy(&output.stdout), expected);
    assert_eq!(output.status.code(), Some(7));

    assert_fails(&mut tree.anyccl("run -- absent"), "cannot run absent");
    assert_fails(&mut anyccl("run -- true"), "make install");
}

#[test]
fn a_library_beside_anyccl_gets_the_same_cases_and_checks() {
    let tree = Tree::install("moved");
    let beside = format!("nccl={}/lib/libnccl.so.2", tree.prefix.display());
    for case in [
        "all-reduce --threads -o all -d f16,int64",
        "reduce",
        "broadcast",
        "all-gather",
        "reduce-scatter",
        "all-to-all",
        "all-to-all-v --threads",
        "gather",
        "scatter",
        "send-recv",
        "barrier",
    ] {
        let flags = "-n 3 -r 2 -b 9K -e 9K --iters 1 -w 0 --rounds 2 --json --beside";
        let report = json(tree.anyccl(&format!("bench {case} {flags}")).arg(&beside));
        assert!(!list(&report["results"]).is_empty());
        for row in list(&report["results"]) {
            assert_eq!(row["beside"]["wrong"], 0, "{case}");
            let [ours, theirs] = [row, &row["beside"]].map(|of| of["time_us"].as_f64().unwrap());
            assert!((row["speedup"].as_f64().unwrap() - theirs / ours).abs() < 1e-6);
        }
    }
}

#[test]
fn anyccl_does_not_pass_for_the_real_nccl() {
    let tree = Tree::install("moved");
    let bench = "bench all-reduce -n 2 --beside nccl";
    let mut command = tree.anyccl(bench);
    // With no Python to ask, the loader's answer is the only one.
    command.env("PATH", "/absent");
    command.env("LD_LIBRARY_PATH", tree.prefix.join("lib"));
    assert_fails(&mut command, "is anyccl's own");

    let mut command = tree.anyccl("run --");
    command.arg(tree.prefix.join("bin/anyccl"));
    assert_fails(command.args(bench.split(' ')), "preloaded");
}
