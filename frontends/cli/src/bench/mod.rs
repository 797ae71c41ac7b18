//! `anyccl bench`: times a collective as nccl-tests does, and checks every result.

mod arguments;
mod beside;
mod case;
mod check;
mod data;
mod environment;
mod exchange;
mod library;
mod measure;
mod rank;
mod report;
mod usage;

use std::{env, panic, thread};

use anyccl::{Communicator, Device, OwnedStream, Rank, Runtime, Settings, Stream, UniqueId};
use anyhow::{Context, Result, ensure};
use tracing::subscriber::NoSubscriber;

pub use arguments::Arguments;
pub use case::Case;
pub use check::sample;
pub use data::Data;
use exchange::ThreadBarrier;
pub use measure::GRAPH_PLUGINS;
use rank::RankContext;

use crate::exit_now;
use crate::launch::children::{self, fail};
use crate::launch::{Choice, Placement};

/// NCCL's start-up expects a main thread's stack, and Rust gives others a quarter of that.
const STACK_BYTES: usize = 16 << 20;

/// What all ranks of a run have in common.
struct Job<'a> {
    arguments: &'a Arguments,
    ranks: u32,
    cases: Vec<Case>,
    beside: Option<beside::File>,
}

impl Job<'_> {
    /// Ranks compare this at the start, since ranks that make different calls would hang.
    fn fingerprint(&self) -> u64 {
        let arguments = self.arguments;
        let calls = (arguments.iters, arguments.warmup, arguments.rounds());
        let columns = (
            arguments.out_of_place,
            arguments.graph,
            self.beside.is_some(),
        );
        let text = format!(
            "{:?}",
            (&self.cases, calls, columns, arguments.data.identity())
        );
        (text.bytes()).fold(0, |sum, byte| check::hash(sum ^ u64::from(byte)))
    }
}

pub fn main(arguments: &Arguments) -> Result<()> {
    match launch(arguments) {
        Err(error) if arguments.child_rank.is_some() => fail(arguments.child_rank, &error),
        result => result,
    }
}

fn launch(arguments: &Arguments) -> Result<()> {
    let Some(ranks) = arguments.ranks else {
        let launcher = anyccl::Launch::detect()?.context(
            "give -n to start ranks here, or run under torchrun, mpirun or srun: no launcher has \
             set a rank, as in RANK and WORLD_SIZE",
        )?;
        let (job, runtime) = prepare(arguments, launcher.size)?;
        let placement = Placement::new(&runtime, &arguments.devices, job.ranks)?;
        let device = placement.choose(launcher.rank, launcher.local_rank)?;
        let id = runtime.id_for(&launcher)?;
        return run_ranks(&job, &runtime, id, vec![(launcher.rank, device)]);
    };

    let (job, runtime) = prepare(arguments, ranks)?;
    let placement = Placement::new(&runtime, &arguments.devices, ranks)?;
    // Each process chooses every rank's device, so the parent finds a mistake before it starts any.
    let choose = |rank| Ok((Rank(rank), placement.choose(Rank(rank), rank)?));
    let mut devices = (0..ranks).map(choose).collect::<Result<Vec<_>>>()?;
    if let Some(own) = arguments.child_rank {
        devices.retain(|(rank, _)| rank.0 == own);
        return run_ranks(&job, &runtime, children::begin()?, devices);
    }
    check_start_up(&runtime)?;
    let id = runtime.unique_id()?;
    match arguments.threads {
        true => run_ranks(&job, &runtime, id, devices),
        false => children::run(ranks, id),
    }
}

fn prepare(arguments: &Arguments, ranks: u32) -> Result<(Job<'_>, Runtime)> {
    let cases = arguments.cases(ranks)?;
    let transports = arguments.transports.as_deref();
    let mut overrides = Vec::from_iter(transports.map(|list| ("ANYCCL_TRANSPORTS", list)));
    if arguments.ranks.is_some() {
        // Local ranks stay on loopback, whatever a cluster's variables say.
        overrides.push(("ANYCCL_SOCKET_IFNAME", "lo"));
        overrides.extend([("ANYCCL_COMM_ID", ""), ("NCCL_COMM_ID", "")]);
    }
    let settings = Settings::load_with(&overrides)?;

    // From here on, changes to the environment reach only other libraries.
    if arguments.ranks.is_some() && arguments.beside.is_some() {
        environment::set("NCCL_SOCKET_IFNAME", Some("lo"));
    }
    // Streams beyond a GPU's queues share one, where a rank's call would wait behind its peer's.
    if arguments.threads && env::var_os("CUDA_DEVICE_MAX_CONNECTIONS").is_none() {
        environment::set("CUDA_DEVICE_MAX_CONNECTIONS", Some("32"));
    }
    let job = Job {
        arguments,
        ranks,
        cases,
        beside: arguments.beside.as_ref().map(beside::find).transpose()?,
    };
    Ok((job, Runtime::new(settings)?))
}

/// Makes a communicator of one rank, so that a setting that fails every rank is reported once.
fn check_start_up(runtime: &Runtime) -> Result<()> {
    let _unlogged = tracing::subscriber::set_default(NoSubscriber::new());
    let device = runtime.device("cpu", 0)?;
    let id = runtime.unique_id()?;
    Communicator::join(runtime, &device, &id, Rank(0), 1)?;
    Ok(())
}

/// Streams that get their first work at once may get one hardware queue, and then wait for each other.
/// Calls take turns at that, but the replays of a graph do not.
fn give_first_work(device: &Device, stream: &OwnedStream) -> Result<()> {
    let bytes = device.alloc::<u8>(2)?;
    // SAFETY: the stream is this device's, and both bytes outlive the wait.
    unsafe { device.copy(stream.raw(), bytes.address() + 1, bytes.address(), 1) }?;
    Ok(stream.synchronize()?)
}

/// Runs this process's ranks, each on a thread.
fn run_ranks(
    job: &Job,
    runtime: &Runtime,
    id: UniqueId,
    devices: Vec<(Rank, Choice)>,
) -> Result<()> {
    let print_panic = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        print_panic(panic);
        exit_now();
    }));

    let barrier = ThreadBarrier::new(devices.len() as u32);
    let mut streams = Vec::new();
    let mut contexts = Vec::new();
    for (rank, choice) in devices {
        let device = runtime.device(&choice.plugin, choice.ordinal)?;
        let stream = (!device.is_host()).then(|| device.stream()).transpose()?;
        if let Some(stream) = stream.as_ref().filter(|_| job.arguments.graph) {
            give_first_work(&device, stream)?;
        }
        contexts.push(RankContext {
            job,
            runtime,
            id,
            barrier: &barrier,
            rank,
            device,
            stream: stream.as_ref().map_or(Stream(0), |stream| stream.raw()),
        });
        streams.push(stream);
    }
    let wrong = thread::scope(|scope| {
        let mut threads = Vec::new();
        for context in &contexts {
            let builder = thread::Builder::new().stack_size(STACK_BYTES);
            let started = builder.spawn_scoped(scope, || context.run());
            threads.push(context.or_fail(started.map_err(anyccl::Error::no_thread)));
        }
        let counts = threads.into_iter().filter_map(|thread| thread.join().ok());
        counts.max().unwrap_or(0)
    });
    ensure!(wrong == 0, "{wrong} values were wrong");
    Ok(())
}
