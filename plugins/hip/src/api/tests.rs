//! Compares the declarations with ROCm's own headers.

use std::path::Path;
use std::process::Command;

use anyccl_conformance::hip::installed;

const PREAMBLE: &str = "
#include <hip/hip_runtime_api.h>
#include <hip/hiprtc.h>
#include <hsa/hsa_ext_amd.h>
#include <cstdio>
#include <type_traits>
using c_char = char;
using c_int = int;
using c_uint = unsigned;
using c_ulonglong = unsigned long long;
using c_void = void;
using u32 = uint32_t;
using u64 = uint64_t;
using usize = size_t;
";

#[test]
fn every_declaration_agrees_with_the_headers_of_rocm_6_and_7() {
    for release in ["include-6", "include-7"] {
        let Some(headers) = installed(release) else {
            return;
        };
        // The wrong one shows that a difference would be seen.
        let wrong = function("hipFree", &["*const c_void"], "hipError_t");
        let claims = [super::claims(), vec![wrong.clone()]].concat();
        assert_eq!(refuted(&headers, &claims), [wrong], "{release}");
    }
}

pub fn alias<T>(name: &str, definition: &str) -> String {
    let kind = match definition {
        "c_uint" => format!("std::is_enum_v<{name}>"),
        "*mut c_void" => format!("std::is_pointer_v<{name}>"),
        _ => format!("std::is_same_v<{name}, void (*)(void*)>"),
    };
    format!("{kind} && {}", layout::<T>(name))
}

pub fn layout<T>(name: &str) -> String {
    let size = size_of::<T>();
    let alignment = align_of::<T>();
    format!("sizeof({name}) == {size} && alignof({name}) == {alignment}")
}

pub fn field(structure: &str, name: &str, holds: &str, offset: usize) -> Option<String> {
    let name = name.trim_start_matches("r#");
    let holds = in_cpp(holds);
    let same = format!("std::is_same_v<decltype({structure}::{name}), {holds}>");
    (!name.starts_with('_')).then(|| format!("{same} && offsetof({structure}, {name}) == {offset}"))
}

pub fn function(name: &str, arguments: &[&str], result: &str) -> String {
    let arguments: Vec<_> = arguments.iter().map(|text| in_cpp(text)).collect();
    let pointer = format!("{} (*)({})", in_cpp(result), arguments.join(", "));
    // Headers overload some functions with templates, so the name alone has no type.
    format!("requires_type<{pointer}>([](auto p) -> decltype(p = &{name}) {{ return p; }})")
}

fn in_cpp(rust: &str) -> String {
    let rust = rust.trim();
    let array = rust.strip_prefix('[').and_then(|rest| rest.split_once(';'));
    if let Some(target) = rust.strip_prefix("*mut") {
        format!("{}*", in_cpp(target))
    } else if let Some(target) = rust.strip_prefix("*const") {
        format!("{} const*", in_cpp(target))
    } else if let Some((element, length)) = array {
        format!("{element}[{length}")
    } else {
        rust.to_owned()
    }
}

fn refuted(headers: &Path, claims: &[String]) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    let source = folder.path().join("a.cpp");
    let program = folder.path().join("a");
    let helper = "template <class P, class F> bool requires_type(F) \
                  { return std::is_invocable_v<F, P>; }";
    let check = |claim| format!("if (!({claim})) std::puts({claim:?});\n");
    let checks: String = claims.iter().map(check).collect();
    let text = format!("{PREAMBLE}{helper}\nint main() {{\n{checks}}}\n");
    std::fs::write(&source, text).unwrap();
    let mut compile = Command::new("c++");
    compile.args(["-std=c++17", "-D__HIP_PLATFORM_AMD__", "-isystem"]);
    compile.arg(headers).arg(&source).arg("-o").arg(&program);
    assert!(compile.status().unwrap().success());
    let output = Command::new(program).output().unwrap();
    assert!(output.status.success());
    let lines = String::from_utf8(output.stdout).unwrap();
    lines.lines().map(String::from).collect()
}
