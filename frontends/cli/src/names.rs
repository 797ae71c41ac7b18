//! The words for collectives, types, operators and sizes, which `bench` and `plan` share.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use anyccl::DataType;
use anyccl::planner::Reducer;
use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

/// A collective, without its operator and root.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Kind {
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    AllToAll,
    AllToAllV,
    Gather,
    Scatter,
    SendRecv,
    Barrier,
}

impl Kind {
    /// The help for a `Kind` argument.
    pub fn names() -> String {
        Vec::from_iter(Self::value_variants().iter().map(Self::to_string)).join(", ")
    }

    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter)
    }

    pub fn has_root(self) -> bool {
        matches!(
            self,
            Self::Reduce | Self::Broadcast | Self::Gather | Self::Scatter
        )
    }

    /// Whether one of its buffers holds a block for each rank, and its count is that of a block.
    pub fn has_blocks(self) -> bool {
        matches!(
            self,
            Self::AllGather | Self::ReduceScatter | Self::AllToAll | Self::Gather | Self::Scatter
        )
    }

    /// The count argument that makes the larger buffer about `bytes` long.
    pub fn count(self, bytes: u64, data_type: DataType, ranks: u32) -> u64 {
        if self == Self::Barrier || bytes == 0 {
            return 0;
        }
        let mut block = bytes;
        if self.has_blocks() {
            block /= u64::from(ranks);
            // Blocks stay aligned, as in nccl-tests, so that the figures compare.
            if block >= 16 {
                block -= block % 16;
            }
        }
        (block / data_type.bytes()).max(1)
    }

    /// Bus bandwidth over algorithm bandwidth, as nccl-tests defines them.
    pub fn bus_factor(self, ranks: u32) -> f64 {
        let others = f64::from(ranks - 1) / f64::from(ranks);
        match self {
            Self::AllReduce => 2.0 * others,
            Self::Reduce | Self::Broadcast | Self::SendRecv | Self::Barrier => 1.0,
            _ => others,
        }
    }
}

impl FromStr for Kind {
    type Err = anyhow::Error;

    /// Takes nccl-tests' program names too, such as `all_reduce_perf` and `alltoallv`.
    /// Arguments name this parser, since clap would otherwise take only the exact names.
    fn from_str(text: &str) -> Result<Self> {
        let letters = |name: &str| name.to_lowercase().replace(['-', '_'], "");
        let wanted = letters(text.trim_end_matches("_perf"));
        let mut kinds = Self::value_variants().iter().copied();
        let found = kinds.find(|kind| letters(&kind.to_string()) == wanted);
        found.with_context(|| format!("try one of {}", Self::names()))
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// nccl-tests' flags for a range of sizes.
#[derive(clap::Args)]
pub struct Sizes {
    /// The first size, such as 8, 64K or 1G [default: 8]
    #[arg(short = 'b', long, value_name = "BYTES", value_parser = anyccl::parse_bytes)]
    minbytes: Option<u64>,
    /// The largest size [default: 32M in bench, 256M in plan]
    #[arg(short = 'e', long, value_name = "BYTES", value_parser = anyccl::parse_bytes)]
    maxbytes: Option<u64>,
    /// Multiply the size by this in each step [default: 2 in bench, 32 in plan]
    #[arg(short = 'f', long, value_name = "FACTOR")]
    stepfactor: Option<u64>,
    /// Add this to the size in each step instead
    #[arg(short = 'i', long, value_name = "BYTES", value_parser = anyccl::parse_bytes)]
    #[arg(conflicts_with = "stepfactor")]
    stepbytes: Option<u64>,
    /// Take these sizes instead, such as 8,1M,256M
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = anyccl::parse_bytes)]
    #[arg(conflicts_with_all = ["minbytes", "maxbytes", "stepfactor", "stepbytes"])]
    sizes: Vec<u64>,
}

impl Sizes {
    /// The sizes in bytes, smallest first. There is at least one.
    pub fn list(&self, usual_last: u64, usual_factor: u64) -> Result<Vec<u64>> {
        const MOST_SIZES: usize = 100_000;
        if let Some(&last) = self.sizes.iter().max() {
            ensure!(last <= 1 << 48, "no buffer holds {last} bytes");
            return Ok(Vec::from_iter(BTreeSet::from_iter(self.sizes.clone())));
        }
        let first = (self.minbytes).unwrap_or(self.maxbytes.map_or(8, |last| last.min(8)));
        let last = self.maxbytes.unwrap_or(first.max(usual_last));
        let factor = self.stepfactor.unwrap_or(usual_factor);
        ensure!(first <= last, "-b {first} is larger than -e {last}");
        ensure!(last <= 1 << 48, "no buffer holds {last} bytes");
        ensure!(factor >= 2, "-f must be 2 or more");
        ensure!(self.stepbytes != Some(0), "-i must not be 0");
        let next = |&size: &u64| match self.stepbytes {
            Some(step) => size.checked_add(step),
            None => size.checked_mul(factor).map(|size| size.max(1)),
        };
        let sizes: Vec<u64> = std::iter::successors(Some(first), next)
            .take_while(|&size| size <= last)
            .take(MOST_SIZES + 1)
            .collect();
        ensure!(
            sizes.len() <= MOST_SIZES,
            "that is more than {MOST_SIZES} sizes; raise -i"
        );
        Ok(sizes)
    }
}

/// Every operator, under the name that nccl-tests gives it.
pub const REDUCERS: [(Reducer, &str); 6] = [
    (Reducer::Sum, "sum"),
    (Reducer::Product, "prod"),
    (Reducer::Max, "max"),
    (Reducer::Min, "min"),
    (Reducer::Average, "avg"),
    (Reducer::PreMulSum, "mulsum"),
];

pub fn reducer_name(reducer: Reducer) -> &'static str {
    REDUCERS[reducer as usize].1
}

pub fn parse_reducer(text: &str) -> Result<Reducer> {
    let name = match text {
        "product" => "prod",
        "average" => "avg",
        "premulsum" => "mulsum",
        other => other,
    };
    let found = REDUCERS.iter().find(|(_, known)| *known == name);
    let known = REDUCERS.map(|(_, name)| name).join(", ");
    let unknown = || format!("unknown operator `{text}`; try {known}");
    Ok(found.with_context(unknown)?.0)
}

/// Takes our names and NCCL's.
pub fn parse_data_type(text: &str) -> Result<DataType> {
    let name = match text {
        "int8" | "char" => "i8",
        "uint8" => "u8",
        "int32" | "int" => "i32",
        "uint32" => "u32",
        "int64" => "i64",
        "uint64" => "u64",
        "half" | "float16" => "f16",
        "float" | "float32" => "f32",
        "double" | "float64" => "f64",
        "bfloat16" => "bf16",
        "float8e4m3" => "f8e4m3",
        "float8e5m2" => "f8e5m2",
        other => other,
    };
    let known = DataType::ALL.map(DataType::name).join(", ");
    let found = DataType::ALL.into_iter().find(|each| each.name() == name);
    found.with_context(|| format!("unknown type `{text}`; try {known}"))
}

/// Reads a list with commas, or the word `all`.
pub fn parse_list<T>(
    text: &str,
    all: impl IntoIterator<Item = T>,
    parse: impl Fn(&str) -> Result<T>,
) -> Result<Vec<T>> {
    if text == "all" {
        return Ok(all.into_iter().collect());
    }
    text.split(',').map(parse).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_reads_back() {
        let names = "all-reduce, reduce, broadcast, all-gather, reduce-scatter, all-to-all, \
                     all-to-all-v, gather, scatter, send-recv, barrier";
        assert_eq!(Kind::names(), names);
        for (kind, name) in Kind::value_variants().iter().zip(names.split(", ")) {
            assert_eq!(kind.to_string(), name);
            assert_eq!(name.parse::<Kind>().unwrap(), *kind);
        }
        for (reducer, name) in REDUCERS {
            assert_eq!(reducer_name(reducer), name);
            assert_eq!(parse_reducer(name).unwrap(), reducer);
        }
    }

    #[test]
    fn nccl_tests_spellings_are_understood() {
        assert_eq!("all_reduce_perf".parse::<Kind>().unwrap(), Kind::AllReduce);
        assert_eq!("alltoallv".parse::<Kind>().unwrap(), Kind::AllToAllV);
        assert_eq!("SendRecv".parse::<Kind>().unwrap(), Kind::SendRecv);
        assert_eq!(parse_data_type("bfloat16").unwrap(), DataType::Bf16);
    }

    #[test]
    fn sizes_step_by_a_factor_or_by_bytes() {
        let list = |minbytes, maxbytes, stepfactor, stepbytes| {
            let sizes = Sizes {
                sizes: Vec::new(),
                minbytes,
                maxbytes,
                stepfactor,
                stepbytes,
            };
            sizes.list(32 << 20, 2).unwrap()
        };
        assert_eq!(list(None, Some(600), Some(8), None), [8, 64, 512]);
        assert_eq!(list(Some(0), Some(4), None, None), [0, 1, 2, 4]);
        assert_eq!(list(Some(5), Some(25), None, Some(10)), [5, 15, 25]);
        assert_eq!(list(Some(1 << 30), None, None, None), [1 << 30]);
        assert_eq!(list(Some(8), None, Some(u64::MAX), None), [8]);
    }
}
