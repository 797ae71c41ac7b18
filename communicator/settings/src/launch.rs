//! What torchrun, mpirun, srun and their like tell a rank, for the command and for Python.

use std::collections::BTreeMap;

use anyccl_host::{Error, Result};
use anyccl_planner::Rank;

use crate::address::split_address;

/// This process's place in a job that a launcher started.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Launch {
    /// This process's rank.
    pub rank: Rank,
    /// The number of ranks.
    pub size: u32,
    /// Its rank among those of its host.
    pub local_rank: u32,
    /// The host of rank 0, if the launcher has said.
    pub host: Option<String>,
    /// The port of PyTorch's store on that host. anyccl leaves it free.
    pub port: u16,
    /// Whether all ranks are on one host, if the launcher has said.
    pub is_on_one_host: Option<bool>,
}

/// One launcher's variables. Of several names for one thing, the first that is set counts.
struct Launcher {
    rank: &'static str,
    size: &'static str,
    local_rank: &'static [&'static str],
    local_size: &'static [&'static str],
    /// Together, those that are set tell this job from any other.
    job: &'static [&'static str],
}

/// Inner launchers come first, since srun often starts one of the others.
const LAUNCHERS: [Launcher; 6] = [
    // torchrun, and whatever imitates it.
    Launcher {
        rank: "RANK",
        size: "WORLD_SIZE",
        local_rank: &["LOCAL_RANK"],
        local_size: &["LOCAL_WORLD_SIZE"],
        job: &["TORCHELASTIC_RUN_ID"],
    },
    Launcher {
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        local_rank: &["OMPI_COMM_WORLD_LOCAL_RANK"],
        local_size: &["OMPI_COMM_WORLD_LOCAL_SIZE"],
        job: &[
            "PMIX_NAMESPACE",
            "OMPI_MCA_ess_base_jobid",
            "OMPI_MCA_orte_precondition_transports",
        ],
    },
    // MVAPICH's mpirun_rsh.
    Launcher {
        rank: "MV2_COMM_WORLD_RANK",
        size: "MV2_COMM_WORLD_SIZE",
        local_rank: &["MV2_COMM_WORLD_LOCAL_RANK"],
        local_size: &["MV2_COMM_WORLD_LOCAL_SIZE"],
        job: &["MPIRUN_ID"],
    },
    // MPICH, Intel MPI, Cray's mpiexec, and srun or Flux with PMI.
    Launcher {
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        local_rank: &["MPI_LOCALRANKID", "PMI_LOCAL_RANK", "PALS_LOCAL_RANKID"],
        local_size: &["MPI_LOCALNRANKS", "PMI_LOCAL_SIZE"],
        job: &["PMI_JOBID", "PALS_APID", "I_MPI_HYDRA_UUID", "FLUX_JOB_ID"],
    },
    Launcher {
        rank: "FLUX_TASK_RANK",
        size: "FLUX_JOB_SIZE",
        local_rank: &["FLUX_TASK_LOCAL_ID"],
        local_size: &[],
        job: &["FLUX_JOB_ID"],
    },
    Launcher {
        rank: SLURM_RANK,
        size: "SLURM_NTASKS",
        local_rank: &["SLURM_LOCALID"],
        local_size: &[],
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

const SLURM_RANK: &str = "SLURM_PROCID";
/// The step in which `salloc` runs its shell.
const SLURM_INTERACTIVE_STEP: &str = "4294967290";
const TORCHRUN_PORT: u16 = 29500;

/// A process's environment, in which a variable that is empty or -1 counts as unset.
#[derive(Clone, Default)]
pub struct Environment(BTreeMap<String, String>);

impl Launch {
    /// Reads this process's environment. `None` means that no launcher started it.
    pub fn detect() -> Result<Option<Self>> {
        Self::from_variables(anyccl_process::variables())
    }

    /// Like [`detect`](Self::detect), in another environment.
    pub fn from_variables(all: impl IntoIterator<Item = (String, String)>) -> Result<Option<Self>> {
        Environment::new(all).launch()
    }
}

impl Environment {
    pub(crate) fn new(all: impl IntoIterator<Item = (String, String)>) -> Self {
        let cleaned = all.into_iter().filter_map(|(name, value)| {
            // Files of variables, such as Docker's, keep their quotes.
            let value = value.trim().trim_matches(['"', '\'']);
            (!["", "-1"].contains(&value)).then(|| (name, value.to_owned()))
        });
        let mut environment = Self(cleaned.collect());
        // The shells of sbatch and salloc have the variables of a rank 0, but no other rank runs.
        let is_shell = match environment.get(&["SLURM_STEP_ID", "SLURM_STEP_NODELIST"]) {
            Some(step) => step == SLURM_INTERACTIVE_STEP,
            None => environment.get(&["ENVIRONMENT"]) == Some("BATCH"),
        };
        if is_shell {
            environment.0.remove(SLURM_RANK);
        }
        environment
    }

    /// What tells the job from others, if a launcher started all `size` ranks and has named it.
    pub fn job(&self, size: u32) -> Option<String> {
        self.launchers_of(size).find_map(|launcher| {
            let parts = launcher.job.iter().filter_map(|&name| self.get(&[name]));
            let name = Vec::from_iter(parts).join(" ");
            (!name.is_empty()).then_some(name).or_else(|| {
                let is_hydra = self.get(&["MPI_LOCALNRANKS"]) == Some(&size.to_string());
                self.hydra_proxy().filter(|_| is_hydra)
            })
        })
    }

    /// Whether a launcher gave the process exactly this rank and size.
    pub fn has_place(&self, rank: Rank, size: u32) -> bool {
        matches!(self.launch(), Ok(Some(own)) if (own.rank, own.size) == (rank, size))
    }

    /// Whether the user should expect a host's name to resolve only once that host has started.
    pub fn has_late_names(&self) -> bool {
        self.get(&["KUBERNETES_SERVICE_HOST"]).is_some()
    }

    fn launch(&self) -> Result<Option<Launch>> {
        let Some(launcher) = self.present().next() else {
            for Launcher { rank, size, .. } in &LAUNCHERS {
                if self.number(&[rank])?.is_some() {
                    let problem = format!("{rank} is set, but {size} is not set");
                    return Err(Error::argument(problem));
                }
            }
            return Ok(None);
        };
        let rank = self.number(&[launcher.rank])?.unwrap_or_default();
        let size = self.number(&[launcher.size])?.unwrap_or_default();
        if rank >= size {
            return Err(Error::argument(format_args!(
                "{}={rank} is not less than {}={size}",
                launcher.rank, launcher.size
            )));
        }
        // srun sets PMI's rank but only its own local rank, so any launcher's will do.
        let local_ranks = Vec::from_iter(LAUNCHERS.iter().flat_map(|l| l.local_rank).copied());
        let is_on_one_host = self.is_on_one_host(size);
        let (named, port) = self.get(&["MASTER_ADDR"]).map(split_address).unzip();
        let here = (size == 1 || is_on_one_host == Some(true)).then_some("127.0.0.1");
        let host = named.or(here).map(str::to_owned);
        Ok(Some(Launch {
            rank: Rank(rank),
            size,
            local_rank: self.number(&local_ranks)?.unwrap_or(rank),
            host: host.or_else(|| self.first_slurm_host()),
            port: self.port(size, port.flatten())?,
            is_on_one_host,
        }))
    }

    fn present(&self) -> impl Iterator<Item = &'static Launcher> {
        let has = |name| self.0.contains_key(name);
        (LAUNCHERS.iter()).filter(move |launcher| has(launcher.rank) && has(launcher.size))
    }

    /// The innermost launcher, if it started `size` ranks. Scripts copy another launcher's
    /// variables to torchrun's, so that one follows. Any further out may differ from host to host.
    fn launchers_of(&self, size: u32) -> impl Iterator<Item = &'static Launcher> {
        let is_copied = self.present().any(|launcher| launcher.rank == "RANK")
            && self.get(LAUNCHERS[0].job).is_none();
        let inner = self.present().take(1 + usize::from(is_copied));
        inner.filter(move |launcher| self.number(&[launcher.size]) == Ok(Some(size)))
    }

    fn is_on_one_host(&self, size: u32) -> Option<bool> {
        self.launchers_of(size).find_map(|launcher| {
            let number = |names| self.number(names).ok().flatten();
            match launcher.rank {
                SLURM_RANK => number(&["SLURM_STEP_NUM_NODES"]).map(|hosts| hosts == 1),
                _ => number(launcher.local_size).map(|here| here == size),
            }
        })
    }

    /// MPICH names no job, but all ranks of a host have a socket to one process of its own.
    fn hydra_proxy(&self) -> Option<String> {
        let descriptor = self.get(&["PMI_FD"])?.parse().ok()?;
        let peer = anyccl_process::peer_credentials(descriptor).ok()?;
        let is_another = peer.pid > 0 && peer.pid as u32 != std::process::id();
        is_another.then(|| format!("hydra {}", peer.pid))
    }

    /// The first of a list such as `rack[1-2]-gpu[07,09-12],login`.
    fn first_slurm_host(&self) -> Option<String> {
        // Under mpirun, the step is that of its daemons, which leaves out the first host.
        let is_of_daemons = self.get(&["OMPI_COMM_WORLD_RANK"]).is_some();
        let step = self.get(&["SLURM_STEP_NODELIST"]);
        let step = step.filter(|_| !is_of_daemons);
        let list = step.or(self.get(&["SLURM_JOB_NODELIST", "SLURM_NODELIST"]))?;
        let firsts = list.split('[').map(|part| match part.split_once(']') {
            Some((numbers, rest)) => [numbers.split([',', '-']).next().unwrap_or(""), rest],
            None => [part, ""],
        });
        let names: String = firsts.flatten().collect();
        names.split(',').next().map(str::to_owned)
    }

    /// Jobs may share a host, so each gets a port of its own unless the user has chosen.
    fn port(&self, size: u32, in_address: Option<&str>) -> Result<u16> {
        if let Some(text) = self.get(&["MASTER_PORT"]).or(in_address) {
            // A Kubernetes service called `master` sets it to `tcp://HOST:PORT`.
            let port = split_address(text).1.unwrap_or(text).parse().ok();
            let wrong = || Error::argument(format_args!("MASTER_PORT={text} is not a port"));
            return port.filter(|&port| port != 0).ok_or_else(wrong);
        }
        let is_srun = self.launchers_of(size).any(|l| l.rank == SLURM_RANK);
        let seed = match (self.job(size), self.number(&["SLURM_JOB_ID"])?) {
            (_, Some(job)) if is_srun => {
                let step = self.number(&["SLURM_STEP_ID"])?.unwrap_or(0);
                u64::from(job) + 997 * u64::from(step)
            }
            (Some(job), _) => crc32fast::hash(job.as_bytes()).into(),
            (None, Some(job)) => job.into(),
            (None, None) => return Ok(TORCHRUN_PORT),
        };
        // Each job takes two.
        Ok(20000 + 2 * (seed % 4000) as u16)
    }

    fn get(&self, names: &[&str]) -> Option<&str> {
        names.iter().find_map(|&name| Some(&**self.0.get(name)?))
    }

    fn number(&self, names: &[&str]) -> Result<Option<u32>> {
        let Some((name, text)) = names.iter().find_map(|&name| self.0.get_key_value(name)) else {
            return Ok(None);
        };
        let wrong = |_| Error::argument(format_args!("{name}={text} is not a whole number"));
        text.parse().map(Some).map_err(wrong)
    }
}

impl std::fmt::Debug for Environment {
    /// Leaves out the values, which may be secrets.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Environment")
    }
}
