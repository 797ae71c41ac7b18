//! One rank, from joining the others to its last result.

use std::time::{Duration, Instant};

use anyccl::{Communicator, Device, Rank, Runtime, Stream, UniqueId};
use anyhow::{Result, ensure};

use super::Job;
use super::beside::Nccl;
use super::check::Buffers;
use super::exchange::{Exchange, MOST_WORDS, ThreadBarrier};
use super::library::{self, Library};
use super::measure::Meter;
use super::report::{Memory, Report, Row};
use super::usage::Baseline;
use crate::launch::children::fail;

/// What a rank is given.
pub struct RankContext<'a> {
    pub job: &'a Job<'a>,
    pub runtime: &'a Runtime,
    pub id: UniqueId,
    pub barrier: &'a ThreadBarrier,
    pub rank: Rank,
    pub device: Device,
    pub stream: Stream,
}

impl RankContext<'_> {
    /// Runs every case, and counts the wrong values. Any other failure ends the process.
    pub fn run(&self) -> u64 {
        let job = self.job;
        let device = &self.device;
        self.or_fail(device.make_current());
        let largest = job.cases.iter().map(|case| case.bytes()).max().unwrap_or(0);
        let offset = job.arguments.offset;
        let data = job.arguments.data.clone();
        let mut buffers = self.or_fail(Buffers::new(device, self.rank, largest, offset, data));
        let words = MOST_WORDS * job.ranks as usize;
        let [mut input, mut output] = [(); 2].map(|()| self.or_fail(device.alloc(words)));

        self.barrier.wait();
        let baseline = Baseline::take();
        self.barrier.wait();
        let start = Instant::now();
        let joined = Communicator::join(self.runtime, device, &self.id, self.rank, job.ranks);
        let communicator = self.or_fail(joined);
        let start_up = start.elapsed();
        let register = |buffer| self.or_fail(communicator.register(buffer));
        let _registrations = job.arguments.register.then(|| buffers.both().map(register));
        let mut meter = Meter {
            arguments: job.arguments,
            communicator: &communicator,
            stream: self.stream,
            buffers: &mut buffers,
            exchange: match self.barrier.threads == job.ranks {
                true => Exchange::Threads(self.barrier, self.rank),
                false => Exchange::Processes {
                    communicator: &communicator,
                    input: &mut input,
                    output: &mut output,
                },
            },
        };
        let wrong = self.or_fail(self.sweep(start_up, &mut meter, &baseline));
        self.or_fail(communicator.finalize());
        self.barrier.wait();
        wrong
    }

    fn sweep(&self, start_up: Duration, meter: &mut Meter, baseline: &Baseline) -> Result<u64> {
        let (job, communicator) = (self.job, meter.communicator);
        let fingerprints = meter.exchange.share([job.fingerprint()])?;
        ensure!(
            fingerprints.iter().all(|each| *each == fingerprints[0]),
            "the ranks were started with different arguments"
        );
        let beside = (job.beside.as_ref())
            .map(|file| Nccl::join(file, communicator, &mut meter.exchange))
            .transpose()?;
        let mut libraries: Vec<&dyn Library> = vec![communicator];
        libraries.extend(beside.iter().map(|nccl| nccl as &dyn Library));
        let mut report = (self.rank == Rank(0))
            .then(|| Report::start(job, communicator.topology(), start_up, beside.as_ref()))
            .transpose()?;

        if job.arguments.measure_network {
            communicator.measure_network()?;
        }
        let mut wrong = 0;
        for case in &job.cases {
            let in_place = case.in_place(self.rank).is_some() && !job.arguments.out_of_place;
            let row = Row {
                case: *case,
                out_of_place: meter.measure(&libraries, case, false)?,
                in_place: match in_place {
                    true => meter.measure(&libraries, case, true)?,
                    false => Vec::new(),
                },
                algorithm: library::algorithm(communicator, case)?,
            };
            wrong += row.wrong();
            if let Some(report) = &mut report {
                report.add(&row)?;
            }
        }

        // With a second library in the process, the growth would not be anyccl's alone.
        let growth = baseline.growth().filter(|_| beside.is_none());
        let own = [
            communicator.statistics().link_bytes,
            growth.map_or(u64::MAX, |bytes| bytes / u64::from(self.barrier.threads)),
        ];
        let memory = |[link_bytes, resident]: [u64; 2]| Memory {
            link_bytes,
            resident_bytes: (resident != u64::MAX).then_some(resident),
        };
        let memory: Vec<_> = meter.exchange.share(own)?.into_iter().map(memory).collect();
        if let Some(report) = report {
            let network = communicator.network();
            report.finish(&network, &memory, baseline.added_threads(), wrong)?;
        }
        // No rank may end the job, as a wrong value does, before the report is out.
        meter.exchange.barrier()?;
        beside.map_or(Ok(()), Nccl::destroy)?;
        Ok(wrong)
    }

    /// Ends the process before anything is dropped: freeing GPU memory waits for every kernel, and
    /// another thread's kernel may be waiting for this rank.
    pub fn or_fail<T>(&self, result: Result<T, impl Into<anyhow::Error>>) -> T {
        result.unwrap_or_else(|error| {
            let mut error = error.into();
            // A communicator's errors already say where they began.
            if !error.to_string().starts_with("rank ") {
                error = error.context(self.rank);
            }
            fail(self.job.arguments.child_rank, &error)
        })
    }
}
