//! The rest of anyccl does without RDMA's tools.

use std::process::Command;

use crate::{make, output, repository};

#[test]
fn make_leaves_the_plugins_out_where_it_cannot_build_them_and_says_so() {
    let with = output(&mut make("--dry-run install"));
    assert!(with.contains("libanyccl_ib.so") && with.contains("libanyccl_roce.so"));
    // A compiler that links nothing is like one that finds no libibverbs.
    let without = output(&mut make("--dry-run install CC=false"));
    assert!(without.contains("Leaving out the ib and roce plugins") && without.contains("-dev"));
    assert!(!without.contains("anyccl-roce") && !without.contains("libanyccl_ib.so"));
}

#[test]
fn a_bare_cargo_build_needs_no_libibverbs() {
    let mut cargo = Command::new(env!("CARGO"));
    let tree = output(cargo.current_dir(repository()).args(["tree", "--offline"]));
    assert!(
        tree.contains("anyccl-cli") && !tree.contains("ibverbs"),
        "{tree}"
    );
}
