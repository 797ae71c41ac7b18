//! Prints the results: nccl-tests' table, a row at a time, or one JSON object at the end.

use std::io::{self, Write};
use std::time::Duration;

use anyccl::planner::{Graph, Member, PortModel, Topology};
use anyccl_plans::networks_json;
use anyccl_suite::Output;
use anyhow::Result;
use serde::Serialize;
use serde_json::{Value, json};

use super::Job;
use super::beside::Nccl;
use super::case::Case;
use super::measure::Measurement;
use crate::names::reducer_name;

/// The results of a case. Each list has anyccl's measurement, then that of the library beside it.
pub struct Row {
    pub case: Case,
    pub algorithm: Option<&'static str>,
    pub out_of_place: Vec<Measurement>,
    /// Empty if the case was not run in place.
    pub in_place: Vec<Measurement>,
}

/// What a rank needs beyond its buffers.
#[derive(Serialize)]
pub struct Memory {
    /// What the communicator says that its links and scratch hold, on the host or the device.
    pub link_bytes: u64,
    /// How far the peak resident size grew from just before the communicator was made.
    pub resident_bytes: Option<u64>,
}

/// The output of a run, which rank 0 writes.
pub enum Report {
    Table {
        beside: Option<String>,
        is_registered: bool,
    },
    /// The object, and the results that go into it.
    Json(Value, Vec<Value>),
}

impl Row {
    pub fn wrong(&self) -> u64 {
        let all = self.out_of_place.iter().chain(&self.in_place);
        all.map(|measurement| measurement.wrong).sum()
    }
}

impl Report {
    pub fn start(
        job: &Job,
        topology: &Topology,
        start_up: Duration,
        beside: Option<&Nccl>,
    ) -> Result<Self> {
        let members: Vec<_> = topology.ranks().map(|rank| topology.member(rank)).collect();
        let arguments = job.arguments;
        if arguments.json {
            let header = json!({
                "collective": arguments.kind.to_string(),
                "members": members,
                "threads": arguments.threads,
                "offset": arguments.offset,
                "register": arguments.register,
                "graph": arguments.graph,
                "data": arguments.data.to_string(),
                "rounds": arguments.rounds(),
                "start_up_us": start_up.as_secs_f64() * 1e6,
                "beside": beside.map(|nccl| json!({
                    "path": nccl.file.path.to_string_lossy(),
                    "version": nccl.version,
                    "start_up_us": nccl.start_up.as_secs_f64() * 1e6,
                    "own_host_ids": nccl.own_host_ids,
                })),
            });
            return Ok(Self::Json(header, Vec::new()));
        }
        write_header(job, &members, beside)?;
        let beside = beside.map(|nccl| nccl.file.label());
        Ok(Self::Table {
            beside,
            is_registered: arguments.register,
        })
    }

    pub fn add(&mut self, row: &Row) -> Result<()> {
        match self {
            Self::Json(_, results) => results.push(row_json(row)),
            Self::Table {
                beside,
                is_registered,
            } => write_row(row, beside.as_deref(), *is_registered)?,
        }
        Ok(())
    }

    /// `threads` are those that anyccl has added, and the others.
    pub fn finish(
        self,
        network: &Graph,
        memory: &[Memory],
        threads: (usize, usize),
        wrong: u64,
    ) -> Result<()> {
        let mut out = Output;
        if let Self::Json(mut header, results) = self {
            header["results"] = results.into();
            header["networks"] = networks_json(network);
            header["memory"] = json!(memory);
            header["added_threads"] = threads.0.into();
            if let Some(beside) = header["beside"].as_object_mut() {
                beside.insert("added_threads".into(), threads.1.into());
            }
            header["wrong"] = wrong.into();
            return Ok(writeln!(out, "{header:#}")?);
        }
        let mebibytes = |bytes| format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20));
        writeln!(out, "#")?;
        for (rank, memory) in memory.iter().enumerate() {
            let links = mebibytes(memory.link_bytes);
            write!(out, "# Extra memory of rank {rank}: {links} in links")?;
            match memory.resident_bytes.map(mebibytes) {
                Some(size) => writeln!(out, ", {size} more resident at the peak")?,
                None => writeln!(out)?,
            }
        }
        let verdict = if wrong == 0 { "OK" } else { "FAILED" };
        Ok(writeln!(out, "# Wrong values: {wrong} {verdict}")?)
    }
}

fn write_header(job: &Job, members: &[&Member], beside: Option<&Nccl>) -> io::Result<()> {
    let mut out = Output;
    let arguments = job.arguments;
    let form = match arguments.threads {
        true => "threads",
        false => "processes",
    };
    let rounds = arguments.rounds();
    let title = format!("anyccl {}: {}", env!("CARGO_PKG_VERSION"), arguments.kind);
    writeln!(out, "# {title}, ranks as {form}, rounds: {rounds}")?;
    writeln!(out, "# Data: {}", arguments.data)?;
    for (rank, member) in members.iter().enumerate() {
        let device = format!("{} ({})", member.device.plugin, member.device.id);
        let port = |port: &PortModel| format!("{} ({})", port.transport, port.name);
        let ports = Vec::from_iter(member.ports.iter().map(port)).join(", ");
        let host = &member.host;
        writeln!(out, "#   rank {rank}: {device} on {host}, with {ports}")?;
    }
    if let Some(nccl) = beside {
        let path = nccl.file.path.display();
        writeln!(out, "# Beside {path}, version {}", nccl.version)?;
        if nccl.own_host_ids {
            let note = "Ranks share a GPU, so it sees each as a host, and uses its network";
            writeln!(out, "#   {note}")?;
        }
    }
    writeln!(out, "#\n#{:49}{:^38}{:>23}", "", "out-of-place", "in-place")?;
    let figures = columns(["time", "algbw", "busbw", "#wrong"]);
    let case = case_columns(["size", "count", "type", "redop", "root"]);
    writeln!(out, "#{case}{figures}{figures}  algorithm")?;
    let figures = columns(["(us)", "(GB/s)", "(GB/s)", ""]);
    let case = case_columns(["(B)", "(elements)", "", "", ""]);
    writeln!(out, "#{case}{figures}{}", figures.trim_end())
}

fn write_row(row: &Row, beside: Option<&str>, is_registered: bool) -> io::Result<()> {
    let mut out = Output;
    let case = &row.case;
    let start = case_columns([
        &case.bytes().to_string(),
        &case.count.to_string(),
        case.data_type.name(),
        operator(case).unwrap_or("none"),
        &root(case).map_or(-1, i64::from).to_string(),
    ]);
    let cells = |measurement: Option<&Measurement>| {
        let Some(measurement) = measurement else {
            return columns(["N/A"; 4]);
        };
        let [time, algbw, busbw] = figures(case, measurement).map(|figure| format!("{figure:.2}"));
        columns([&time, &algbw, &busbw, &measurement.wrong.to_string()])
    };
    let both = |library| cells(row.out_of_place.get(library)) + &cells(row.in_place.get(library));
    writeln!(out, " {start}{}  {}", both(0), row.algorithm.unwrap_or("-"))?;
    let ours = [&row.out_of_place, &row.in_place].map(|each| each.first());
    let shares = ours
        .iter()
        .flatten()
        .map(|each| 100.0 * each.bytes_saved as f64 / each.bytes_sent.max(1) as f64);
    if shares.clone().any(|share| share >= 0.05) {
        let shares = Vec::from_iter(shares.map(|share| format!("{share:.1}%"))).join(", ");
        writeln!(
            out,
            "#{:49} compression saved {shares} of the bytes sent",
            ""
        )?;
    }
    if is_registered {
        let counts = ours
            .iter()
            .flatten()
            .map(|each| each.zero_copy_bytes.to_string());
        let counts = Vec::from_iter(counts).join(", ");
        writeln!(out, "#{:49} zero-copy bytes of a call: {counts}", "")?;
    }
    if let Some(label) = beside {
        let ratios = [&row.out_of_place, &row.in_place].map(|pair| speedup(pair));
        let ratios = ratios.iter().flatten().map(|ratio| format!("{ratio:.2}x"));
        let ratios = ratios.collect::<Vec<_>>().join(", ");
        writeln!(out, " {start}{}  {label} (anyccl: {ratios})", both(1))?;
    }
    Ok(())
}

fn case_columns([size, count, data_type, operator, root]: [&str; 5]) -> String {
    format!("{size:>12} {count:>12} {data_type:>7} {operator:>7} {root:>5}  ")
}

fn columns([time, algbw, busbw, wrong]: [&str; 4]) -> String {
    format!(" {time:>11} {algbw:>8} {busbw:>8} {wrong:>7}")
}

fn row_json(row: &Row) -> Value {
    let case = &row.case;
    let placement = |measurement: &Measurement| {
        let [time_us, algbw, busbw] = figures(case, measurement);
        json!({
            "time_us": time_us,
            "enqueue_us": measurement.timing.enqueue_seconds * 1e6,
            "first_us": measurement.first_seconds * 1e6,
            "cores": measurement.timing.cores,
            "algbw": algbw,
            "busbw": busbw,
            "iters": measurement.calls,
            "wrong": measurement.wrong,
            "bytes_saved": measurement.bytes_saved,
            "zero_copy_bytes": measurement.zero_copy_bytes,
        })
    };
    let library = |index: usize| {
        let out_of_place = &row.out_of_place[index];
        let in_place = row.in_place.get(index);
        let mut value = placement(out_of_place);
        value["wrong"] = json!(out_of_place.wrong + in_place.map_or(0, |each| each.wrong));
        value["in_place"] = json!(in_place.map(placement));
        value
    };
    let mut value = library(0);
    value["bytes"] = json!(case.bytes());
    value["count"] = json!(case.count);
    value["type"] = json!(case.data_type.name());
    value["op"] = json!(operator(case));
    value["root"] = json!(root(case));
    value["algorithm"] = json!(row.algorithm);
    value["bytes_sent"] = json!(row.out_of_place[0].bytes_sent);
    if let Some(ratio) = speedup(&row.out_of_place) {
        value["beside"] = library(1);
        value["speedup"] = json!(ratio);
    }
    if let Some(ratio) = speedup(&row.in_place) {
        value["in_place"]["speedup"] = json!(ratio);
    }
    value
}

/// Microseconds, and the algorithm and bus bandwidths in GB/s.
fn figures(case: &Case, measurement: &Measurement) -> [f64; 3] {
    let algbw = case.bytes() as f64 / 1e9 / measurement.timing.seconds;
    let busbw = algbw * case.kind.bus_factor(case.ranks);
    [measurement.timing.seconds * 1e6, algbw, busbw]
}

/// How many times as fast anyccl is as the library beside it.
fn speedup(measurements: &[Measurement]) -> Option<f64> {
    match measurements {
        [ours, theirs] => Some(theirs.timing.seconds / ours.timing.seconds),
        _ => None,
    }
}

fn operator(case: &Case) -> Option<&'static str> {
    case.kind.reduces().then(|| reducer_name(case.reducer))
}

fn root(case: &Case) -> Option<u32> {
    case.kind.has_root().then_some(case.root.0)
}
