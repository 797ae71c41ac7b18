//! `anyccl plan`: what the planner would do on a cluster that a file describes.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyccl::planner::hardware::duration;
use anyccl::planner::{Candidate, Choice, Graph, Member, Reducer, Topology};
use anyccl::{DataType, Rank, Settings};
use anyccl_plans::{Simulation, SimulationError, graphviz, read_topology, simulate_with_progress};
use anyccl_suite::Output;
use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::{Value, json};

use crate::bench::{Case, Data};
use crate::names::{self, Kind, Sizes};
use crate::savings::{self, Savings};

/// The progress bar's resolution.
const TICKS_FOR_A_SIZE: u64 = 1000;

#[derive(clap::Args)]
pub struct Arguments {
    /// A topology file, or what `anyccl doctor --json` or `anyccl bench --json` printed; `-` is standard input
    topology: PathBuf,
    /// all-reduce, reduce, broadcast, all-gather or reduce-scatter
    #[arg(value_name = "COLLECTIVE", default_value = "all-reduce")]
    #[arg(value_parser = str::parse::<Kind>)]
    kind: Kind,
    #[command(flatten)]
    sizes: Sizes,
    /// The element type
    #[arg(short, long, default_value = "f32", value_parser = names::parse_data_type)]
    datatype: DataType,
    /// The operator
    #[arg(short, long, default_value = "sum", value_parser = names::parse_reducer)]
    op: Reducer,
    /// The root
    #[arg(short, long, default_value_t = 0)]
    root: u32,
    #[arg(long, help = format!("Predict compression of {}", Data::HELP), value_parser = Data::parse)]
    data: Option<Data>,
    /// Only draw the topology, in Graphviz's language
    #[arg(long, conflicts_with = "json")]
    dot: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// What the planner makes of one size.
struct Analysis<'a> {
    bytes: u64,
    choice: &'static str,
    candidates: Vec<Candidate<'a>>,
    /// A plan can be too large to simulate.
    simulation: Result<Simulation, SimulationError>,
    savings: Option<Savings>,
}

pub fn main(arguments: &Arguments) -> Result<()> {
    let path = &arguments.topology;
    let (members, graph) = read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let settings = Settings::load()?;
    let simulator = anyccl_plan_simulator::seconds;
    let topology = Topology::on(members, graph, settings.policy(), simulator)?;
    let mut out = Output;
    if arguments.dot {
        return Ok(writeln!(out, "{}", graphviz(&topology).trim_end())?);
    }

    let sizes = arguments.sizes.list(256 << 20, 32)?;
    // It draws on standard error, and only if that is a terminal.
    let bar = ProgressBar::new(sizes.len() as u64 * TICKS_FOR_A_SIZE)
        .with_style(ProgressStyle::with_template("{msg} {wide_bar} {elapsed}")?)
        .with_finish(ProgressFinish::AndClear);
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(200));
    }
    let analyse = |(index, bytes): (u64, u64)| {
        bar.set_message(format!("simulating {bytes} B"));
        let mut progress = |part: f64| {
            bar.set_position(index * TICKS_FOR_A_SIZE + (part * TICKS_FOR_A_SIZE as f64) as u64);
        };
        analyse(arguments, (&topology, &settings), bytes, &mut progress)
    };
    let analyses = (0..).zip(sizes).map(analyse).collect::<Result<Vec<_>>>()?;
    bar.finish_and_clear();
    let kind = arguments.kind;
    let data_type = arguments.datatype.name();
    let ranks = topology.size();
    if arguments.json {
        let report = json!({
            "collective": kind.to_string(),
            "type": data_type,
            "ranks": ranks,
            "results": analyses.iter().map(analysis_json).collect::<Value>(),
        });
        return Ok(writeln!(out, "{report:#}")?);
    }
    writeln!(out, "{kind} of {data_type}, ranks: {ranks}")?;
    out.write_all(b"Times are predicted or simulated. Nothing was measured.\n")?;
    for analysis in &analyses {
        write_analysis(&mut out, analysis, kind.bus_factor(ranks))?;
    }
    Ok(())
}

fn read(path: &Path) -> Result<(Vec<Member>, Graph)> {
    let mut bytes = Vec::new();
    if path == Path::new("-") {
        let enough = anyccl_settings::MOST_BYTES as u64 + 1;
        io::stdin().take(enough).read_to_end(&mut bytes)?;
    } else {
        bytes = anyccl::read_small_file(path)?;
    }
    Ok(read_topology(&bytes)?)
}

fn analyse<'a>(
    arguments: &Arguments,
    (topology, settings): (&'a Topology, &Settings),
    bytes: u64,
    progress: &mut dyn FnMut(f64),
) -> Result<Analysis<'a>> {
    ensure!(
        bytes > 0,
        "an empty call has no plan; leave the size 0 out, or raise -b"
    );
    let kind = arguments.kind;
    let case = Case {
        kind,
        data_type: arguments.datatype,
        reducer: arguments.op,
        root: Rank(arguments.root),
        ranks: topology.size(),
        count: kind.count(bytes, arguments.datatype, topology.size()),
    };
    let shape = case.shape().with_context(|| {
        format!(
            "{kind} has no algorithms to choose among; try all-reduce, reduce, broadcast, \
             all-gather or reduce-scatter"
        )
    })?;
    let predict = |data| savings::predict(topology, settings, (&case, &shape), data);
    Ok(Analysis {
        savings: arguments.data.as_ref().map(predict).transpose()?,
        bytes: case.bytes(),
        choice: topology.choose(&shape)?.algorithm(),
        candidates: topology.candidates(&shape)?,
        simulation: simulate_with_progress(topology, &shape, progress),
    })
}

fn write_analysis(out: &mut impl Write, analysis: &Analysis, bus_factor: f64) -> io::Result<()> {
    write!(out, "\n{} B: {}", analysis.bytes, analysis.choice)?;
    match &analysis.simulation {
        Ok(simulation) => {
            let time = simulation.time.as_secs_f64() * 1e6;
            let busbw = analysis.bytes as f64 * bus_factor / time.max(1e-3) / 1e3;
            let how = match simulation.extrapolated {
                true => "simulated in part and extrapolated",
                false => "simulated",
            };
            writeln!(out, ", {time:.1} us and {busbw:.2} GB/s bus ({how})")?;
        }
        Err(reason) => writeln!(out, " (not simulated: {reason})")?,
    }
    if let Some(savings) = &analysis.savings {
        let (saved, sent) = (savings.bytes_saved, savings.network_bytes);
        write!(
            out,
            "    compression saves {saved} of the {sent} B that rank 0 gives to networks"
        )?;
        match savings.simulated_us {
            Some(time) => writeln!(out, ": {time:.1} us")?,
            None => writeln!(out)?,
        }
    }
    let columns = |[algorithm, time, lanes, chunk]: [&str; 4]| {
        format!("{algorithm:<18} {time:>14} {lanes:>6} {chunk:>10}")
    };
    let titles = columns(["algorithm", "predicted (us)", "lanes", "chunk (B)"]);
    writeln!(out, "    {titles}")?;
    for &(algorithm, choice) in &analysis.candidates {
        let is_chosen = algorithm == analysis.choice;
        let mark = if is_chosen { '*' } else { ' ' };
        let line = match choice {
            Ok(choice) => columns([
                algorithm,
                &format!("{:.1}", microseconds(&choice)),
                &choice.channels().to_string(),
                &choice.chunk_bytes().to_string(),
            ]),
            Err(reason) => format!("{algorithm:<18} ruled out: {reason}"),
        };
        writeln!(out, "  {mark} {line}")?;
    }
    Ok(())
}

fn analysis_json(analysis: &Analysis) -> Value {
    let mut value = match &analysis.simulation {
        Ok(simulation) => json!({
            "simulated_us": simulation.time.as_secs_f64() * 1e6,
            "extrapolated": simulation.extrapolated,
        }),
        Err(reason) => json!({ "not_simulated": reason.to_string() }),
    };
    let candidate = |(algorithm, choice): &Candidate| match choice {
        Ok(choice) => json!({
            "algorithm": algorithm,
            "predicted_us": microseconds(choice),
            "lanes": choice.channels(),
            "chunk_bytes": choice.chunk_bytes(),
        }),
        Err(reason) => json!({ "algorithm": algorithm, "ruled_out": reason }),
    };
    value["bytes"] = json!(analysis.bytes);
    value["algorithm"] = json!(analysis.choice);
    if let Some(savings) = &analysis.savings {
        value["compression"] = json!(savings);
    }
    value["candidates"] = analysis.candidates.iter().map(candidate).collect();
    value
}

/// The predicted time, rounded to nanoseconds as the simulated one is.
fn microseconds(choice: &Choice) -> f64 {
    duration(choice.seconds()).as_secs_f64() * 1e6
}
