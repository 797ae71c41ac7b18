//! Reads what torchrun, mpirun or srun tell a rank.

use std::env;

use anyccl::{Rank, Runtime, UniqueId};
use anyhow::{Context, Result, bail, ensure};

/// torchrun's port, unless `MASTER_PORT` says otherwise.
const MASTER_PORT: u32 = 29500;

/// This process's place in a job that another program started.
pub struct Launcher {
    pub rank: Rank,
    pub ranks: u32,
    pub local_rank: u32,
}

impl Launcher {
    pub fn is_present() -> bool {
        variables()
            .iter()
            .any(|names| env::var_os(names[0]).is_some())
    }

    pub fn detect() -> Result<Self> {
        let variables = variables();
        for [rank_name, ranks_name, _] in &variables {
            let Some(rank) = number(rank_name)? else {
                continue;
            };
            let missing = || format!("{rank_name} is set, but {ranks_name} is not");
            let ranks = number(ranks_name)?.with_context(missing)?;
            ensure!(
                rank < ranks,
                "{rank_name}={rank} is not less than {ranks_name}={ranks}"
            );
            // srun sets PMI's rank but only its own local rank, so any launcher's will do.
            let mut local_ranks = variables.iter().map(|names| number(names[2]));
            let local_rank = local_ranks.find_map(Result::transpose).transpose()?;
            return Ok(Self {
                rank: Rank(rank),
                ranks,
                local_rank: local_rank.unwrap_or(rank),
            });
        }
        let rank_names: Vec<_> = variables.iter().map(|names| names[0]).collect();
        bail!(
            "give -n to start ranks here, or run under torchrun, mpirun or srun: none of {} is set",
            rank_names.join(", ")
        )
    }

    /// The id of a meeting point that rank 0 hosts.
    pub fn id(&self, runtime: &Runtime) -> Result<UniqueId> {
        if self.ranks == 1 {
            return Ok(runtime.unique_id()?);
        }
        let mut settings = runtime.settings().report().into_iter();
        let chosen = settings.find(|each| each.name == "ANYCCL_COMM_ID" && !each.value.is_empty());
        if let Some(setting) = chosen {
            return Ok(UniqueId::at(&setting.value)?);
        }
        let host = self.first_host().context(
            "the ranks have no meeting point; set NCCL_COMM_ID=HOST:PORT or MASTER_ADDR=HOST on \
             all of them, where HOST is that of rank 0",
        )?;
        // torchrun's own store listens on MASTER_PORT.
        let port = match number("MASTER_PORT")?.unwrap_or(MASTER_PORT) {
            65535 => 65534,
            port => port.saturating_add(1),
        };
        let address = match host.contains(':') && !host.starts_with('[') {
            true => format!("[{host}]:{port}"),
            false => format!("{host}:{port}"),
        };
        UniqueId::at(&address).context("MASTER_ADDR and MASTER_PORT give no meeting point")
    }

    /// The host of rank 0, if it is known. The Python package takes loopback in the same case.
    fn first_host(&self) -> Option<String> {
        let named = env::var("MASTER_ADDR").ok().filter(|host| !host.is_empty());
        let all_are_here = env::var("OMPI_COMM_WORLD_LOCAL_SIZE") == Ok(self.ranks.to_string());
        named.or_else(|| all_are_here.then(|| "127.0.0.1".into()))
    }
}

/// Each launcher's names for the rank, the number of ranks, and the rank within its host. Inner
/// launchers come first, since srun often starts one of the others. The file is a link to the
/// Python package's.
fn variables() -> Vec<[&'static str; 3]> {
    serde_json::from_str(include_str!("launchers.json")).expect("a list of three names each")
}

fn number(name: &str) -> Result<Option<u32>> {
    let parse = |text: String| {
        let number = text.parse().ok();
        number.with_context(|| format!("{name}={text} is not a whole number"))
    };
    env::var(name).ok().map(parse).transpose()
}
