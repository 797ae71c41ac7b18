//! Checks and times one case, in the same way for each library.

use std::time::{Duration, Instant};

use anyccl::{Communicator, Device, Stream};
use anyccl_conformance::graph::{Graph, Mode};
use anyhow::{Result, ensure};

use super::Arguments;
use super::case::Case;
use super::check::{Addresses, Buffers};
use super::exchange::Exchange;
use super::library::Library;

/// How long a round should take, when the user gives no number of calls.
const ROUND: Duration = Duration::from_millis(50);
const FEWEST_CALLS: u32 = 2;
/// Well short of what fills a GPU's launch queue.
const MOST_CALLS: u32 = 200;

/// Those whose runtimes `Graph` can call.
pub const GRAPH_PLUGINS: [&str; 2] = ["cuda", "hip"];

/// One library's figures for a case, in place or out of place. They are the same on all ranks.
pub struct Measurement {
    /// The median of each figure over the rounds.
    pub timing: Timing,
    /// The time of the first such call, with its planning and any links that it makes.
    pub first_seconds: f64,
    /// The calls in a round.
    pub calls: u32,
    /// Wrong elements and changed guard bytes, over all ranks.
    pub wrong: u64,
    /// The bytes that all ranks put into links in a timed call, and those that compression saved.
    pub bytes_sent: u64,
    pub bytes_saved: u64,
    /// The bytes that all ranks sent or received with no copy of their own.
    pub zero_copy_bytes: u64,
}

/// The figures of one round.
#[derive(Clone, Copy)]
pub struct Timing {
    /// The time of one call on the slowest rank.
    pub seconds: f64,
    /// The same until the call is enqueued. Where the two are close, the host sets the pace.
    pub enqueue_seconds: f64,
    /// How many cores the ranks' processes keep busy, all together.
    pub cores: f64,
}

/// What a rank measures with.
pub struct Meter<'a> {
    pub arguments: &'a Arguments,
    pub communicator: &'a Communicator,
    pub stream: Stream,
    pub buffers: &'a mut Buffers,
    pub exchange: Exchange<'a>,
}

impl Meter<'_> {
    /// Gives a measurement for each library. All ranks call it together.
    pub fn measure(
        &mut self,
        libraries: &[&dyn Library],
        case: &Case,
        in_place: bool,
    ) -> Result<Vec<Measurement>> {
        let buffers = self.buffers.addresses(case, in_place);
        let mut measurements = Vec::new();
        for &library in libraries {
            self.buffers.fill(case, in_place)?;
            self.exchange.barrier()?;
            let start = Instant::now();
            library.prepare(case, buffers, self.stream)?;
            let preparing = self.exchange.share([start.elapsed().as_nanos() as u64])?;
            let preparing = preparing.as_flattened().iter().fold(0, |a, &b| b.max(a));
            let first = self.time(library, case, buffers, 1)?;
            let own_wrong = self.buffers.count_wrong(case, in_place)?;
            let counts = self.exchange.share([own_wrong])?;

            self.buffers.fill_for_timing(case, in_place)?;
            let usual = if case.bytes() > 1 << 20 { 1 } else { 5 };
            let warm = match self.arguments.warmup.unwrap_or(usual) {
                0 => first,
                calls => self.time(library, case, buffers, calls)?,
            };
            let fitting = (ROUND.as_secs_f64() / warm.seconds) as u32;
            let fitting = fitting.clamp(FEWEST_CALLS, MOST_CALLS);
            measurements.push(Measurement {
                timing: warm,
                first_seconds: preparing as f64 / 1e9 + first.seconds,
                calls: self.arguments.iters.unwrap_or(fitting),
                // The counts came through the library under test, which may hide this rank's own.
                wrong: own_wrong.max(counts.as_flattened().iter().sum()),
                bytes_sent: 0,
                bytes_saved: 0,
                zero_copy_bytes: 0,
            });
        }

        let mut rounds = vec![Vec::new(); libraries.len()];
        let before = self.traffic()?;
        for _ in 0..self.arguments.rounds() {
            for (i, &library) in libraries.iter().enumerate() {
                // Sums of sums end as infinities, which compress well.
                if in_place {
                    self.buffers.fill_for_timing(case, in_place)?;
                }
                rounds[i].push(self.time(library, case, buffers, measurements[i].calls)?);
            }
        }
        let after = self.traffic()?;
        let ours = &mut measurements[0];
        let calls = u64::from(ours.calls) * u64::from(self.arguments.rounds());
        [ours.bytes_sent, ours.bytes_saved, ours.zero_copy_bytes] =
            [0, 1, 2].map(|i| (after[i] - before[i]) / calls);
        for (measurement, rounds) in measurements.iter_mut().zip(rounds) {
            measurement.timing = Timing {
                seconds: median(rounds.iter().map(|round| round.seconds)),
                enqueue_seconds: median(rounds.iter().map(|round| round.enqueue_seconds)),
                cores: median(rounds.iter().map(|round| round.cores)),
            };
        }
        Ok(measurements)
    }

    /// The bytes that all ranks have sent so far, saved by compression, and left uncopied.
    fn traffic(&mut self) -> Result<[u64; 3]> {
        let own = [
            self.communicator.statistics().bytes_sent,
            self.communicator.bytes_saved(),
            self.communicator.zero_copy_bytes(),
        ];
        let all = self.exchange.share(own)?;
        Ok([0, 1, 2].map(|i| all.iter().map(|rank| rank[i]).sum()))
    }

    /// Times a round of so many calls.
    ///
    /// Between its two barriers ranks only enqueue and wait, and outside them no call is running.
    /// So nothing else that a rank asks of a shared GPU can hold up a collective, or wait for one.
    fn time(
        &mut self,
        library: &dyn Library,
        case: &Case,
        buffers: Addresses,
        calls: u32,
    ) -> Result<Timing> {
        let (device, stream) = (self.communicator.device(), self.stream);
        // SAFETY: the buffers fit the largest case. The stream is synchronised below, and after
        // an error the process ends without freeing them.
        let enqueue =
            || (0..calls).try_for_each(|_| unsafe { library.enqueue(case, buffers, stream) });
        let graph = self
            .arguments
            .graph
            .then(|| capture(device, stream, enqueue));
        let graph = graph.transpose()?.flatten();
        let run = || {
            let Some(graph) = &graph else {
                return enqueue();
            };
            // SAFETY: the graph has the same stream and buffers.
            unsafe { graph.replay(stream) };
            Ok(())
        };
        // A graph's first launch also uploads it. A single call may be the one that is checked.
        if self.arguments.graph && calls > 1 {
            self.exchange.barrier()?;
            run()?;
            // SAFETY: the stream belongs to the rank's device, and outlives the meter.
            unsafe { device.synchronize(stream) }?;
        }
        self.exchange.barrier()?;
        let busy_before = processor_time();
        let start = Instant::now();
        run()?;
        let enqueued = start.elapsed();
        // SAFETY: the stream belongs to the rank's device, and outlives the meter.
        unsafe { device.synchronize(stream) }?;
        let whole = start.elapsed();
        let busy = (processor_time() - busy_before) / self.exchange.ranks_in_process();
        let nanoseconds = [enqueued, whole, busy].map(|time| time.as_nanos() as u64);
        library.check()?;
        let all = self.exchange.share(nanoseconds)?;
        let slowest = |i: usize| all.iter().map(|rank| rank[i]).fold(1, u64::max);
        Ok(Timing {
            seconds: slowest(1) as f64 / 1e9 / f64::from(calls),
            enqueue_seconds: slowest(0) as f64 / 1e9 / f64::from(calls),
            cores: all.iter().map(|rank| rank[2]).sum::<u64>() as f64 / slowest(1) as f64,
        })
    }
}

/// A CPU rank has no graph, and makes its calls as usual.
fn capture(
    device: &Device,
    stream: Stream,
    enqueue: impl FnOnce() -> Result<()>,
) -> Result<Option<Graph>> {
    if device.is_host() {
        return Ok(None);
    }
    let plugin = device.plugin();
    ensure!(
        GRAPH_PLUGINS.contains(&plugin),
        "--graph captures only on {GRAPH_PLUGINS:?}, and not on {device}"
    );
    let mut outcome = Ok(());
    // SAFETY: the stream is the rank's, whose device is this thread's current one.
    let graph =
        unsafe { Graph::capture(plugin, stream, Mode::ThreadLocal, || outcome = enqueue()) };
    outcome.map(|()| Some(graph))
}

/// The processor time of all threads of this process, in the kernel too.
fn processor_time() -> Duration {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}
