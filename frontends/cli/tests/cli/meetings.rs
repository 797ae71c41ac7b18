//! How the ranks of a launcher find their own job, on two hosts that are network namespaces.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tempfile::TempDir;

use crate::program;

const HOSTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../python/tests/hosts");
/// `rank NAME HOST VARIABLE=VALUE...` starts a rank of two, which leaves its output and status in
/// the file NAME. Jobs whose names start differently make different calls, and fail if they mix.
const PRELUDE: &str = r#"
    unset NCCL_SOCKET_IFNAME
    export WORLD_SIZE=2 HOME=$PWD PATH=$PATH:/usr/sbin:/sbin
    rank() {
        local name=$1 host=$2 bytes=$(printf %d "'$1")K; shift 2
        { "$HOSTS" on 10.0.0.$host "$* '$ANYCCL' bench all-reduce -b $bytes -e $bytes \
            --iters ${ITERS:-1}"; echo "status $?"; } >$name 2>&1 &
    }
    listens() { until ss -ltnH | grep -q "$1"; do sleep 0.05; done; }
"#;

/// The folder in which a script has run on the first host.
struct Run(TempDir);

macro_rules! run {
    ($script:expr) => {
        match Run::of($script) {
            Some(run) => run,
            None => return eprintln!("skipped: this needs user namespaces and iproute2"),
        }
    };
}

impl Run {
    fn of(script: &str) -> Option<Self> {
        let probe = program(Path::new(HOSTS), "true").output();
        if !probe.is_ok_and(|output| output.status.success()) {
            assert!(
                std::env::var_os("CI").is_none(),
                "CI cannot make namespaces"
            );
            return None;
        }
        let folder = tempfile::tempdir().unwrap();
        let mut shell = program(Path::new(HOSTS), "timeout 300 bash -c");
        shell.arg(format!("{PRELUDE}\n{script}\nwait"));
        shell.envs([("HOSTS", HOSTS), ("ANYCCL", env!("CARGO_BIN_EXE_anyccl"))]);
        let output = shell.current_dir(&folder).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        Some(Self(folder))
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    #[track_caller]
    fn assert_succeeded(&self, names: &str) {
        for (name, text) in names.split(' ').map(|name| (name, self.read(name))) {
            assert!(text.ends_with("status 0\n"), "{name}: {text}");
        }
    }

    #[track_caller]
    fn assert_failed(&self, names: &str, words: &str) {
        for (name, text) in names.split(' ').map(|name| (name, self.read(name))) {
            let is_right = text.ends_with("status 1\n") && text.contains(words);
            assert!(is_right, "{name}: {text}");
        }
    }
}

#[test]
fn jobs_that_a_launcher_tells_apart_both_run() {
    let mpirun = "OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=$2 PMIX_NAMESPACE=$1";
    let srun = "SLURM_NTASKS=2 SLURM_PROCID=$2 SLURM_JOB_ID=7 SLURM_STEP_ID=$1";
    for variables in [
        format!("{mpirun} OMPI_COMM_WORLD_LOCAL_SIZE=2"),
        format!("{mpirun} NCCL_COMM_ID=host1:29400"),
        format!("{srun} SLURM_STEP_NODELIST=host[1-2] MASTER_PORT=29500"),
        "RANK=$2 MASTER_ADDR=host1 ANYCCL_JOB=$1".to_owned(),
    ] {
        // The second job's rank 1 is there before the first's.
        let run = run!(&format!(
            r#"of() {{ echo "{variables}"; }}
            rank a0 1 $(of 1 0); rank b1 1 $(of 2 1); listens .; sleep 0.3
            rank b0 1 $(of 2 0); sleep 0.3; rank a1 1 $(of 1 1)"#
        ));
        run.assert_succeeded("a0 a1 b0 b1");
    }
}

#[test]
fn jobs_that_nothing_tells_apart_both_fail() {
    let run = run!(
        "export MASTER_ADDR=127.0.0.1 ANYCCL_TIMEOUT=30
        rank a0 1 RANK=0; listens :29501; rank b0 1 RANK=0"
    );
    run.assert_failed("a0 b0", "give each its own MASTER_PORT or ANYCCL_JOB");
}

#[test]
fn a_port_that_is_taken_is_left_or_named() {
    let run = run!(
        "export MASTER_ADDR=10.0.0.1
        rank a0 1 RANK=0 ANYCCL_JOB=other; listens :29501
        rank b0 1 RANK=0; b0=$!; rank b1 2 RANK=1; b1=$!
        rank c0 1 RANK=0 NCCL_COMM_ID=10.0.0.1:29501 ANYCCL_SECRET=x; wait $b0 $b1 $!
        rank a1 2 RANK=1 ANYCCL_JOB=other"
    );
    run.assert_succeeded("a0 a1 b0 b1");
    run.assert_failed("c0", "another job or program has that port");
}

#[test]
fn rank_zero_is_found_however_its_address_is_written() {
    // Debian's own name for a host, and an address that is forwarded to it.
    let run = run!(
        r#"printf '127.0.0.1 localhost\n127.0.1.1 host1\n' >debian
        export TORCHELASTIC_RUN_ID=x LOCAL_WORLD_SIZE=1
        pair() {
            rank ${1}0 1 "$5" RANK=0 MASTER_PORT=$2 MASTER_ADDR=$3
            rank ${1}1 2 RANK=1 MASTER_PORT=$2 MASTER_ADDR=$4
        }
        own="unshare -m sh -c 'mount --bind debian /etc/hosts && exec env \"\$@\"' sh"
        pair a 29100 host1 host1 "$own LOCAL_WORLD_SIZE="
        pair b 29200 localhost tcp://host1:29200
        pair c 29300 0.0.0.0 '[::ffff:10.0.0.1]' LOCAL_WORLD_SIZE=
        pair d tcp://10.0.0.9:29400 10.0.0.9 10.0.0.1"#
    );
    run.assert_succeeded("a0 a1 b0 b1 c0 c1 d0 d1");
}

#[test]
fn hosts_whose_keys_differ_are_told_what_to_copy() {
    let run = run!(
        "export MASTER_ADDR=host1 TORCHELASTIC_RUN_ID=x; mkdir other open
        rank a0 1 RANK=0; rank a1 2 RANK=1 HOME=$PWD/other; wait
        cp -p .anyccl/key other/.anyccl/key
        rank b0 1 RANK=0; rank b1 2 RANK=1 HOME=$PWD/other; wait
        rank c0 1 RANK=0; rank c1 2 RANK=1 HOME=/none ANYCCL_SECRET=$(cat .anyccl/key); wait
        export HOME=$PWD/open
        rank d0 1 RANK=0 ANYCCL_SECRET=none; rank d1 2 RANK=1 ANYCCL_SECRET=none; wait
        chmod 644 other/.anyccl/key; rank e0 1 RANK=0 HOME=$PWD/other"
    );
    run.assert_failed("a0 a1", "copy rank 0's key to every host (`scp -p ");
    run.assert_succeeded("b0 b1 c0 c1 d0 d1");
    run.assert_failed("e0", "chmod 600");
    let key = run.0.path().join(".anyccl/key").metadata().unwrap();
    assert_eq!((key.permissions().mode() & 0o777, key.len()), (0o600, 65));
    assert!(!run.0.path().join("open/.anyccl").exists());
}

#[test]
fn a_job_on_one_host_listens_only_on_loopback() {
    let run = run!(
        "export MASTER_ADDR=host1 ANYCCL_TRANSPORTS=tcp ITERS=100000000
        rank a0 1 RANK=0; rank a1 1 RANK=1
        until grep -qs . a0; do sleep 0.05; done
        ss -ltnH >listeners
        kill $(ss -ltnpH | grep -oP 'pid=\\K\\d+' | sort -u)"
    );
    let listeners = run.read("listeners");
    let on_loopback = listeners.matches(" 127.0.0.1:").count();
    // Each rank has one for control and one for tcp.
    assert_eq!(
        (on_loopback, listeners.lines().count()),
        (4, 4),
        "{listeners}"
    );
}

#[test]
fn a_host_that_offers_only_loopback_is_told_so() {
    let run = run!(
        "export MASTER_ADDR=10.0.0.1 ANYCCL_JOB=x
        rank a0 1 RANK=0; rank a1 2 RANK=1 NCCL_SOCKET_IFNAME=lo; wait
        rank b0 1 RANK=0 NCCL_SOCKET_IFNAME=lo; rank b1 2 RANK=1"
    );
    run.assert_failed("a0 a1", "rank 1 on host host2 offers only loopback");
    run.assert_failed("b0 b1", "rank 0 on host host1 offers only loopback");
}

#[test]
fn a_build_of_other_sources_is_refused() {
    // What a change to the planner does to the program, as far as start-up can see.
    let run = run!(&format!(
        r#"export MASTER_ADDR=host1 ANYCCL_JOB=x
        hash=$(grep -aoP -m1 '{version}\+\K[0-9a-f]{{16}}' "$ANYCCL" | head -1)
        LC_ALL=C sed "s/+$hash/+0123456789abcdef/g" "$ANYCCL" >other && chmod +x other
        rank a0 1 RANK=0; ANYCCL=$PWD/other rank a1 2 RANK=1"#,
        version = env!("CARGO_PKG_VERSION"),
    ));
    run.assert_failed("a0 a1", "install the same anyccl on every host");
}
