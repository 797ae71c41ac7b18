//! The real NCCL, or any library with its interface, driven through the same cases as anyccl.

mod find;

use std::collections::HashSet;
use std::ops::Range;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, fs, ptr};

use anyccl::planner::{Reducer, Topology};
use anyccl::{Communicator, DataType, Rank, Stream};
use anyccl_plugin_api::abi::{VendorCall, VendorId, VendorOperation};
use anyccl_vendor::{Api, Handle};
use anyhow::{Context, Result, ensure};

use super::case::Case;
use super::check::Addresses;
use super::environment;
use super::exchange::Exchange;
use super::library::Library;
use crate::names::Kind;
pub use find::{File, find};
use find::{InitRank, load};

/// One rank's NCCL communicator.
pub struct Nccl<'a> {
    pub file: &'a File,
    /// Such as `2.28.9`.
    pub version: String,
    /// Whether each rank poses as a host, which is the only way that NCCL lets ranks share a GPU.
    pub own_host_ids: bool,
    /// How long the communicator took to make.
    pub start_up: Duration,
    api: Api,
    handle: Handle,
    rank: Rank,
}

impl<'a> Nccl<'a> {
    /// Gives the ranks of `ours` a communicator in `file`, each on its thread's current device.
    pub fn join(file: &'a File, ours: &Communicator, exchange: &mut Exchange) -> Result<Self> {
        let rank = ours.rank();
        ensure!(
            !(file.is_real && ours.device().is_host()),
            "NCCL has no CPU ranks; use --beside nccl with --devices cuda"
        );
        let own_host_ids = share_a_gpu(ours.topology());
        let is_thread = matches!(exchange, Exchange::Threads(..));
        exchange.barrier()?;
        let (api, init) = {
            // The environment belongs to the whole process, so its ranks take turns.
            static TURN: Mutex<()> = Mutex::new(());
            let _turn = TURN.lock();
            // That rendezvous address was for anyccl. NCCL's id goes through the exchange.
            environment::set("NCCL_COMM_ID", None);
            // Each call must be enqueued when it returns.
            environment::set("NCCL_COMM_BLOCKING", None);
            // Otherwise one thread may still be connecting while another's kernel waits for it.
            if own_host_ids && is_thread && env::var_os("NCCL_RUNTIME_CONNECT").is_none() {
                environment::set("NCCL_RUNTIME_CONNECT", Some("0"));
            }
            let (api, init) = match own_host_ids && is_thread && rank != Rank(0) {
                true => load_copy(&file.path)?,
                false => load(&file.path)?,
            };
            if own_host_ids {
                pose_as_host(&api, init, rank)?;
            }
            (api, init)
        };
        exchange.barrier()?;

        let id = match rank {
            Rank(0) => bytemuck::cast(api.unique_id()?.bytes),
            _ => [0u64; 16],
        };
        let bytes = bytemuck::cast(exchange.share(id)?[0]);
        let start = Instant::now();
        let handle = init_rank(&api, init, VendorId { bytes }, rank, ours.size())?;
        let start_up = start.elapsed();
        Ok(Self {
            file,
            version: api.version(),
            own_host_ids,
            start_up,
            api,
            handle,
            rank,
        })
    }

    /// This is not done in `Drop`, since after a failure it could wait for ever.
    pub fn destroy(self) -> Result<()> {
        // SAFETY: the handle is live, and is not used again.
        let result = unsafe { (self.api.calls.destroy)(self.handle) };
        Ok(self.api.check(result, "destroy a communicator")?)
    }

    /// Enqueues a collective that is a group of sends and receives, as in nccl-tests.
    ///
    /// # Safety
    ///
    /// As for `Library::enqueue`.
    unsafe fn send_and_receive(&self, case: &Case, whole: VendorCall) -> Result<()> {
        let api = &self.api;
        let rank = self.rank;
        let root = case.root;
        let one = |peer| vec![(peer, 0..case.count)];
        let blocks = || case.peers().map(|peer| (peer, case.block(peer))).collect();
        let each = |ranges: Vec<Range<u64>>| case.peers().zip(ranges).collect();
        let (sends, receives): (Vec<_>, Vec<_>) = match case.kind {
            Kind::Gather if rank == root => (one(root), blocks()),
            Kind::Gather => (one(root), vec![]),
            Kind::Scatter if rank == root => (blocks(), one(root)),
            Kind::Scatter => (vec![], one(root)),
            Kind::AllToAll => (blocks(), blocks()),
            Kind::AllToAllV => (each(case.sends(rank)), each(case.receives(rank))),
            _ => (one(case.next(rank)), one(case.previous(rank))),
        };
        // SAFETY: the handle is live. Every range lies within the case's sizes, and this function
        // demands buffers of those sizes that stay untouched until the stream is synchronised.
        unsafe {
            api.check((api.calls.group_start)(), "start a group")?;
            for (operation, messages) in [
                (VendorOperation::Send, sends),
                (VendorOperation::Receive, receives),
            ] {
                for (peer, Range { start, end }) in messages {
                    let offset = start * case.data_type.bytes();
                    let call = VendorCall {
                        operation,
                        rank: peer.0,
                        count: end - start,
                        input: whole.input + offset,
                        output: whole.output + offset,
                        ..whole
                    };
                    api.enqueue(self.handle, &call, 0)?;
                }
            }
            Ok(api.check((api.calls.group_end)(), "enqueue a call")?)
        }
    }
}

impl Library for Nccl<'_> {
    unsafe fn enqueue(&self, case: &Case, buffers: Addresses, stream: Stream) -> Result<()> {
        let mut call = VendorCall {
            communicator: ptr::null_mut(),
            stream,
            operation: VendorOperation::AllReduce,
            reducer: case.reducer.into(),
            data_type: case.data_type,
            rank: case.root.0,
            count: case.count,
            input: buffers.input,
            output: buffers.output,
            scale: 0,
            scale_address: 0,
        };
        match case.kind {
            Kind::AllReduce => {}
            Kind::Reduce => call.operation = VendorOperation::Reduce,
            Kind::ReduceScatter => call.operation = VendorOperation::ReduceScatter,
            Kind::Broadcast => call.operation = VendorOperation::Broadcast,
            Kind::AllGather => call.operation = VendorOperation::AllGather,
            // NCCL has none, so programs sum one byte. The input always has that to spare.
            Kind::Barrier => {
                (call.output, call.count, call.data_type) = (call.input, 1, DataType::I8)
            }
            // SAFETY: it demands no more than this method does.
            _ => return unsafe { self.send_and_receive(case, call) },
        }
        let scalar = (case.reducer == Reducer::PreMulSum).then(|| case.scalar(self.rank));
        // SAFETY: the handle is live until `destroy` consumes `self`, and `Library::enqueue`
        // demands buffers that fit the case and stay untouched until the stream is synchronised.
        Ok(unsafe { self.api.enqueue(self.handle, &call, scalar.unwrap_or(0)) }?)
    }

    fn check(&self) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { self.api.is_ready(self.handle, "finish a call") }?;
        Ok(())
    }
}

fn share_a_gpu(topology: &Topology) -> bool {
    let members = topology.ranks().map(|rank| topology.member(rank));
    let mut seen = HashSet::new();
    let mut gpus = members.filter(|member| !member.device.is_host);
    gpus.any(|member| !seen.insert((&member.host, &member.device.id)))
}

/// The loader shares a library's globals, its host identity among them, unless the files differ.
fn load_copy(path: &Path) -> Result<(Api, InitRank)> {
    let load = || {
        let folder = tempfile::tempdir()?;
        let copy = folder.path().join("libnccl.so.2");
        fs::copy(path, &copy)?;
        load(&copy)
    };
    load().context("cannot load a copy of NCCL from the temporary folder; try another TMPDIR")
}

/// NCCL reads `NCCL_HOSTID` once, when it makes its first communicator.
fn pose_as_host(api: &Api, init: InitRank, rank: Rank) -> Result<()> {
    environment::set("NCCL_HOSTID", Some(&format!("anyccl-bench-{}", rank.0)));
    let alone = init_rank(api, init, api.unique_id()?, Rank(0), 1)?;
    // SAFETY: the handle is live, and is not used again.
    let result = unsafe { (api.calls.destroy)(alone) };
    Ok(api.check(result, "destroy a communicator")?)
}

fn init_rank(api: &Api, init: InitRank, id: VendorId, rank: Rank, ranks: u32) -> Result<Handle> {
    let mut handle = 0;
    // SAFETY: `handle` is writable.
    let result = unsafe { init(&mut handle, ranks.cast_signed(), id, rank.0.cast_signed()) };
    api.check(result, "make a communicator")?;
    Ok(handle)
}
