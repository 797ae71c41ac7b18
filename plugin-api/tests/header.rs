//! The C header is what the Rust definitions generate, and C agrees on every size.

use std::path::Path;
use std::process::{self, Stdio};
use std::{fs, io::Write};

use anyccl_plugin_api::abi::*;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn generate() -> String {
    let root = Path::new(ROOT);
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config);
    let bindings = builder.with_src(root.join("src/abi/mod.rs")).generate();
    let mut header = Vec::new();
    bindings.unwrap().write(&mut header);
    let header = String::from_utf8(header).unwrap();

    // C code picks its own atomics, and spells constants in capitals.
    let header = header.replace("AnycclAtomicU64", "uint64_t");
    let header = header.replace("AnycclAtomicU32", "uint32_t");
    let header = header.replace("AnycclAtomicU8", "uint8_t");
    let header = header.replace("(1 << 62)", "(UINT64_C(1) << 62)");
    let mut parts = header.split("Anyccl");
    let mut result = parts.next().unwrap().to_owned();
    for part in parts {
        let constant = part.bytes().take(2).all(|byte| byte.is_ascii_uppercase());
        result += if constant { "ANYCCL_" } else { "Anyccl" };
        result += part;
    }
    result
}

#[test]
fn the_header_is_up_to_date() {
    let path = Path::new(ROOT).join("include/anyccl_plugin.h");
    if std::env::var_os("ANYCCL_REGENERATE").is_some() {
        fs::write(&path, generate()).unwrap();
    }
    let current = fs::read_to_string(path).unwrap() == generate();
    assert!(current, "stale: rerun this test with ANYCCL_REGENERATE=1");
}

#[test]
fn c_agrees_on_the_size_of_every_structure() {
    macro_rules! sizes {
        ($($name:ident)*) => { [$((stringify!($name), size_of::<$name>())),*] };
    }
    let sizes = sizes!(
        Plugin HostTable Setting Text Arithmetic Slot LinkControl Health Submission Lane Loop Step
        Operand LinkEnd DeviceProperties Allocation Span Reduction Flag DeviceTable FusedTable
        IpcHandle IpcTable Callback GraphTable PortProperties Address Greeting NetTable Completion Wakeup
        MessageTable MappingTable Credentials DeviceRange DirectTable AddressTable Float8Table FeatureTable
        OptionTable OptionEntry PathTable PathProperties PreparedTable LaunchArguments
        RelocationTable Relocation Forwarding VendorSuspensionTable RegionTable RegistrationTable
        MemoryProperties OneSidedTable Mailbox Command ResendTable
    );
    let mut source = generate();
    for (name, bytes) in sizes {
        source += &format!("_Static_assert(sizeof(Anyccl{name}) == {bytes}, \"{name}\");\n");
    }
    source += &format!("_Static_assert(ANYCCL_FLAG_RELEASED == {FLAG_RELEASED}, \"flag\");\n");
    let mut compiler = process::Command::new("cc")
        .args(["-std=c11", "-Wall", "-Werror", "-fsyntax-only", "-xc", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    let mut input = compiler.stdin.take().unwrap();
    input.write_all(source.as_bytes()).unwrap();
    drop(input);
    assert!(compiler.wait().unwrap().success());
}
