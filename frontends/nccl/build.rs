//! Gives each of the two libraries the soname of the one it stands in for.

fn main() {
    let soname = match env!("CARGO_PKG_NAME") {
        "anyccl-rccl" => "librccl.so.1",
        _ => "libnccl.so.2",
    };
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,{soname}");
    // The library's threads outlive a `dlclose`, so its code must too.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    // Relative to the package, which for librccl is one folder down.
    let above = if soname == "librccl.so.1" { "../" } else { "" };
    println!("cargo::rerun-if-changed={above}build.rs");
}
