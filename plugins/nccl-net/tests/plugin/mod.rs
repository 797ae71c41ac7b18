//! Builds the NCCL plugin of `plugin.c`.

use std::path::Path;
use std::process::Command;

/// Builds a file that exports these versions, against NCCL's own headers if
/// `TEST_NCCL_HEADERS` names their folder.
pub fn build(file: &Path, versions: &[u32], flags: &[&str]) {
    // Tests of other packages use this too, and all packages lie equally deep.
    let own = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../plugins/nccl-net/tests/plugin");
    let headers = std::env::var_os("TEST_NCCL_HEADERS").unwrap_or(own.clone().into());
    let run = |cc: &mut Command| assert!(cc.status().unwrap().success(), "{cc:?}");
    let objects = versions.iter().map(|version| {
        let object = file.with_extension(format!("{version}.o"));
        let mut cc = Command::new("cc");
        cc.args(["-c", "-fPIC", "-Wall", "-Werror"]);
        cc.arg(format!("-DVERSION={version}")).args(flags);
        cc.arg("-I").arg(&headers).arg(own.join("plugin.c"));
        run(cc.arg("-o").arg(&object));
        object
    });
    let objects: Vec<_> = objects.collect();
    run(Command::new("cc")
        .args(["-shared", "-o"])
        .arg(file)
        .args(objects));
}
