//! The flags of `anyccl bench`.

use std::path::PathBuf;

use anyccl::planner::Reducer;
use anyccl::{DataType, Rank};
use anyhow::{Context, Result, bail};
use clap::value_parser;

use super::case::Case;
use super::data::Data;
use crate::names::{self, Kind, Sizes};

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(value_name = "COLLECTIVE", help = Kind::names(), value_parser = str::parse::<Kind>)]
    pub kind: Kind,

    /// Start this many ranks here, on loopback. Without it, be one rank of torchrun, mpirun or srun
    #[arg(short = 'n', long, value_parser = value_parser!(u32).range(1..=1024))]
    pub ranks: Option<u32>,
    /// Make the ranks threads of one process
    #[arg(long, requires = "ranks")]
    pub threads: bool,
    /// A device for each rank, or one for all, such as cuda:1,cuda,cpu [default: ANYCCL_DEVICE]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub devices: Vec<String>,
    /// The allowed transports, best first, such as shm,tcp [default: ANYCCL_TRANSPORTS]
    #[arg(long, value_name = "LIST")]
    pub transports: Option<String>,

    #[command(flatten)]
    sizes: Sizes,
    /// Element types, such as f32,bf16 or float,bfloat16, or all
    #[arg(short, long, value_name = "LIST", default_value = "f32")]
    datatype: String,
    /// Operators, of sum, prod, max, min, avg and mulsum, or all
    #[arg(short, long, value_name = "LIST", default_value = "sum")]
    op: String,
    /// Roots, or all
    #[arg(short, long, value_name = "LIST", default_value = "0")]
    root: String,
    #[arg(long, help = Data::HELP, default_value = "noise", value_parser = Data::parse)]
    pub data: Data,
    /// Start each buffer this many bytes past an aligned address
    #[arg(long, value_name = "BYTES", default_value_t = 0)]
    pub offset: u16,
    /// Register the buffers with anyccl, for zero copy
    #[arg(long)]
    pub register: bool,
    /// Have GPU ranks capture the calls of a round in a graph, and replay that
    #[arg(long, conflicts_with = "beside")]
    pub graph: bool,
    /// Leave out the in-place columns
    #[arg(long)]
    pub out_of_place: bool,

    /// Timed calls in a round [default: 2 to 200, to fill 50 ms]
    #[arg(long, value_name = "CALLS", value_parser = value_parser!(u32).range(1..))]
    pub iters: Option<u32>,
    /// Calls before the timed ones [default: 5, and 1 above 1 MiB]
    #[arg(short, long, value_name = "CALLS", alias = "warmup_iters")]
    pub warmup: Option<u32>,
    /// Report the median of this many rounds [default: 1, and 5 with --beside]
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    rounds: Option<u32>,
    /// Also measure the real NCCL, or the compatible library at PATH, in alternating rounds
    #[arg(long, value_name = "nccl[=PATH]", value_parser = parse_beside)]
    pub beside: Option<Beside>,
    /// Measure the network between the hosts first, and not once calls have moved enough
    #[arg(long)]
    pub measure_network: bool,
    /// Print JSON
    #[arg(long)]
    pub json: bool,

    /// How `-n` tells a process that it started which rank to be.
    #[arg(long, hide = true, requires = "ranks")]
    pub child_rank: Option<u32>,
}

/// The library to compare with.
#[derive(Clone)]
pub enum Beside {
    Installed,
    File(PathBuf),
}

impl Arguments {
    /// Everything to measure, in order.
    pub fn cases(&self, ranks: u32) -> Result<Vec<Case>> {
        let kind = self.kind;
        let sizes = self.sizes.list(32 << 20, 2)?;
        let types = names::parse_list(&self.datatype, DataType::ALL, names::parse_data_type)?;
        let all_reducers = names::REDUCERS.map(|(reducer, _)| reducer);
        let mut reducers = names::parse_list(&self.op, all_reducers, names::parse_reducer)?;
        let mut roots = names::parse_list(&self.root, (0..ranks).map(Rank), |text| {
            let root = text.parse().ok().filter(|&root| root < ranks);
            let unknown = || format!("root `{text}` is not a rank from 0 to {}", ranks - 1);
            root.map(Rank).with_context(unknown)
        })?;
        if !kind.reduces() {
            reducers = vec![Reducer::Sum];
        }
        if !kind.has_root() {
            roots = vec![Rank(0)];
        }

        let mut cases = Vec::new();
        for &data_type in &types {
            for &reducer in &reducers {
                for &root in &roots {
                    cases.extend(sizes.iter().map(|&bytes| Case {
                        kind,
                        data_type,
                        reducer,
                        root,
                        ranks,
                        count: kind.count(bytes, data_type, ranks),
                    }));
                }
            }
        }
        // Several small sizes can round to one count.
        cases.dedup();
        Ok(cases)
    }

    pub fn rounds(&self) -> u32 {
        (self.rounds).unwrap_or(if self.beside.is_some() { 5 } else { 1 })
    }
}

fn parse_beside(text: &str) -> Result<Beside> {
    match text.split_once('=') {
        None if text == "nccl" => Ok(Beside::Installed),
        Some(("nccl", path)) if !path.is_empty() => Ok(Beside::File(path.into())),
        _ => bail!("try nccl or nccl=PATH"),
    }
}
