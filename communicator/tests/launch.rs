//! What the variables of launchers, and of the scripts around them, say about a rank.

use anyccl::{Launch, UniqueId};

fn read(line: &str) -> anyccl::Result<Option<Launch>> {
    let pairs = line.split(' ').filter_map(|each| each.split_once('='));
    Launch::from_variables(pairs.map(|(name, value)| (name.into(), value.into())))
}

const SRUN: &str = "SLURM_PROCID=5 SLURM_NTASKS=8 SLURM_LOCALID=1 SLURM_JOB_ID=4003";
const MPIRUN: &str = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK=0";
const BY_HAND: &str = "RANK=1 WORLD_SIZE=2";

#[test]
fn the_innermost_launcher_gives_the_place() {
    let cases = [
        (
            SRUN,
            "SLURM_STEP_NODELIST=r[1-2]g[07,09-12],z",
            "5/8/1 r1g07 20006",
        ),
        (
            SRUN,
            "SLURM_JOB_NODELIST=a,b[1-2] MASTER_PORT=7",
            "5/8/1 a 7",
        ),
        (
            SRUN,
            "SLURM_STEP_ID=1 SLURM_STEP_NUM_NODES=1",
            "5/8/1 127.0.0.1 22000",
        ),
        (
            SRUN,
            "RANK=2 WORLD_SIZE=4 LOCAL_RANK=0 MASTER_ADDR=m",
            "2/4/0 m 20006",
        ),
        (SRUN, "PMI_RANK=5 PMI_SIZE=8", "5/8/1  20006"),
        (
            MPIRUN,
            "RANK=7 LOCAL_RANK=-1 MASTER_ADDR= MASTER_PORT=",
            "1/2/0  29500",
        ),
        (
            "PMI_RANK=1 PMI_SIZE=2",
            "MPI_LOCALNRANKS=2",
            "1/2/1 127.0.0.1 29500",
        ),
        (
            "FLUX_TASK_RANK=1 FLUX_JOB_SIZE=2",
            "FLUX_TASK_LOCAL_ID=0",
            "1/2/0  29500",
        ),
        (BY_HAND, "MASTER_ADDR=tcp://m:7/", "1/2/1 m 7"),
        (
            BY_HAND,
            "MASTER_ADDR=[fe80::1%eth0]:7",
            "1/2/1 fe80::1%eth0 7",
        ),
        (
            BY_HAND,
            "MASTER_ADDR=fd00::7 MASTER_PORT=\"8\"\r",
            "1/2/1 fd00::7 8",
        ),
        (
            BY_HAND,
            "MASTER_ADDR=m:7 MASTER_PORT=tcp://192.0.2.1:8",
            "1/2/1 m 8",
        ),
    ];
    for (launcher, rest, expected) in cases {
        let found = read(&format!("{launcher} {rest}")).unwrap().unwrap();
        let rank = found.rank.0;
        let host = found.host.unwrap_or_default();
        let size = found.size;
        let local_rank = found.local_rank;
        let port = found.port;
        assert_eq!(
            format!("{rank}/{size}/{local_rank} {host} {port}"),
            expected
        );
    }
}

#[test]
fn the_shell_of_a_slurm_job_is_no_rank() {
    let shell = "SLURM_PROCID=0 SLURM_NTASKS=8";
    for mark in ["ENVIRONMENT=BATCH", "SLURM_STEP_ID=4294967290"] {
        assert_eq!(read(&format!("{shell} {mark}")), Ok(None));
    }
    let step = read(&format!("{shell} ENVIRONMENT=BATCH SLURM_STEP_ID=0"));
    assert_eq!(step.unwrap().unwrap().size, 8);
}

#[test]
fn each_job_gets_its_own_port_for_pytorch_and_keeps_it_as_torchruns_rank() {
    let port = |rest| read(&format!("{MPIRUN} {rest}")).unwrap().unwrap().port;
    assert_ne!(port("PMIX_NAMESPACE=a"), port("PMIX_NAMESPACE=b"));
    assert_eq!(
        port("PMIX_NAMESPACE=a"),
        port("PMIX_NAMESPACE=a RANK=1 WORLD_SIZE=2")
    );
}

#[test]
fn one_address_gives_one_id_however_it_is_written() {
    let forms: [&[&str]; 2] = [
        &["127.0.0.1:7", "tcp://127.0.0.1:7/", "[::ffff:127.0.0.1]:7"],
        &["[::1]:7", "::1:7", "tcp://[::1]:7"],
    ];
    for forms in forms {
        let first = UniqueId::at(forms[0]).unwrap();
        for form in forms {
            assert_eq!(UniqueId::at(form), Ok(first), "{form}");
        }
    }
    for wrong in [
        "127.0.0.1",
        "127.0.0.1:0",
        "[::1]",
        "::1",
        "127.0.0.1:65536",
        "",
    ] {
        let error = UniqueId::at(wrong).unwrap_err().to_string();
        assert!(error.contains("must end in a port"), "{error}");
    }
}
