//! The real NCCL, or any library with its interface, driven through the same cases as anyccl.

mod api;
mod find;

use std::collections::HashSet;
use std::ffi::c_int;
use std::ops::Range;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, fs, ptr};

use anyccl::planner::{Reducer, Topology};
use anyccl::{Communicator, Rank, Stream};
use anyhow::{Context, Result, ensure};

use super::case::Case;
use super::check::Addresses;
use super::environment;
use super::exchange::Exchange;
use super::library::Library;
use crate::names::Kind;
use api::{Api, Handle, Id};
pub use find::{File, find};

/// `ncclScalarHostImmediate`.
const SCALAR_ON_HOST: c_int = 1;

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
        let api = {
            // The environment belongs to the whole process, so its ranks take turns.
            static TURN: Mutex<()> = Mutex::new(());
            let _turn = TURN.lock();
            // That rendezvous address was for anyccl. NCCL's id goes through the exchange.
            environment::set("NCCL_COMM_ID", None);
            // Otherwise one thread may still be connecting while another's kernel waits for it.
            if own_host_ids && is_thread && env::var_os("NCCL_RUNTIME_CONNECT").is_none() {
                environment::set("NCCL_RUNTIME_CONNECT", Some("0"));
            }
            let api = match own_host_ids && is_thread && rank != Rank(0) {
                true => load_copy(&file.path)?,
                false => Api::load(&file.path)?,
            };
            if own_host_ids {
                pose_as_host(&api, rank)?;
            }
            api
        };
        exchange.barrier()?;

        let id = match rank {
            Rank(0) => unique_id(&api)?,
            _ => Id::default(),
        };
        let id = Id(exchange.share(id.0)?[0]);
        let start = Instant::now();
        let handle = init_rank(&api, id, rank, ours.size())?;
        let start_up = start.elapsed();
        let mut code = 0;
        // SAFETY: `code` is writable.
        api.check(unsafe { (api.version)(&mut code) }, "give its version")?;
        Ok(Self {
            file,
            version: format!("{}.{}.{}", code / 10000, code / 100 % 100, code % 100),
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
        let result = unsafe { (self.api.destroy)(self.handle) };
        self.api.check(result, "destroy a communicator")
    }

    /// Runs `call` with the case's `ncclRedOp_t`.
    fn with_op(&self, case: &Case, call: impl FnOnce(c_int) -> c_int) -> Result<c_int> {
        let api = &self.api;
        let built_in = match case.reducer {
            Reducer::Sum => 0,
            Reducer::Product => 1,
            Reducer::Max => 2,
            Reducer::Min => 3,
            Reducer::Average => 4,
            Reducer::PreMulSum => {
                let mut op = 0;
                let mut scalar = case.scalar(self.rank);
                let data_type = case.data_type as c_int;
                // SAFETY: the handle is live, and the scalar's low bytes are an element.
                let made = unsafe {
                    (api.create_op)(&mut op, &mut scalar, data_type, SCALAR_ON_HOST, self.handle)
                };
                api.check(made, "make an operator")?;
                let result = call(op);
                // SAFETY: NCCL has copied what it needs of the operator.
                let freed = unsafe { (api.destroy_op)(op, self.handle) };
                api.check(freed, "free an operator")?;
                return Ok(result);
            }
        };
        Ok(call(built_in))
    }

    /// Enqueues a collective that is a group of sends and receives, as in nccl-tests.
    ///
    /// # Safety
    ///
    /// As for `Library::enqueue`.
    unsafe fn send_and_receive(
        &self,
        case: &Case,
        buffers: Addresses,
        stream: Stream,
    ) -> Result<c_int> {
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
        let data_type = case.data_type as c_int;
        // SAFETY: the handle is live. Every range lies within the case's sizes, and this function
        // demands buffers of those sizes that stay untouched until the stream is synchronised.
        unsafe {
            api.check((api.group_start)(), "start a group")?;
            for (call, base, messages) in [
                (api.send, buffers.input, sends),
                (api.receive, buffers.output, receives),
            ] {
                for (peer, Range { start, end }) in messages {
                    let at = base + start * case.data_type.bytes();
                    let peer = peer.0 as c_int;
                    let result = call(at, end - start, data_type, peer, self.handle, stream);
                    api.check(result, "send or receive")?;
                }
            }
            Ok((api.group_end)())
        }
    }
}

impl Library for Nccl<'_> {
    unsafe fn enqueue(&self, case: &Case, buffers: Addresses, stream: Stream) -> Result<()> {
        let api = &self.api;
        let handle = self.handle;
        let Addresses { input, output } = buffers;
        let count = case.count;
        let data_type = case.data_type as c_int;
        let root = case.root.0 as c_int;
        // SAFETY: the handle is live until `destroy` consumes `self`, and `Library::enqueue`
        // demands buffers that fit the case and stay untouched until the stream is synchronised.
        let result = unsafe {
            match case.kind {
                Kind::AllReduce => self.with_op(case, |op| {
                    (api.all_reduce)(input, output, count, data_type, op, handle, stream)
                })?,
                Kind::Reduce => self.with_op(case, |op| {
                    (api.reduce)(input, output, count, data_type, op, root, handle, stream)
                })?,
                Kind::ReduceScatter => self.with_op(case, |op| {
                    (api.reduce_scatter)(input, output, count, data_type, op, handle, stream)
                })?,
                Kind::Broadcast => {
                    (api.broadcast)(input, output, count, data_type, root, handle, stream)
                }
                Kind::AllGather => {
                    (api.all_gather)(input, output, count, data_type, handle, stream)
                }
                // NCCL has none, so programs sum one byte. The input always has that to spare.
                Kind::Barrier => (api.all_reduce)(input, input, 1, 0, 0, handle, stream),
                _ => self.send_and_receive(case, buffers, stream)?,
            }
        };
        api.check(result, "enqueue a call")
    }

    fn check(&self) -> Result<()> {
        let mut state = 0;
        // SAFETY: the handle is live, and `state` is writable.
        let result = unsafe { (self.api.async_error)(self.handle, &mut state) };
        self.api.check(result.max(state), "finish a call")
    }
}

fn share_a_gpu(topology: &Topology) -> bool {
    let members = topology.ranks().map(|rank| topology.member(rank));
    let mut seen = HashSet::new();
    let mut gpus = members.filter(|member| !member.device.is_host);
    gpus.any(|member| !seen.insert((&member.host, &member.device.id)))
}

/// The loader shares a library's globals, its host identity among them, unless the files differ.
fn load_copy(path: &Path) -> Result<Api> {
    let load = || {
        let folder = tempfile::tempdir()?;
        let copy = folder.path().join("libnccl.so.2");
        fs::copy(path, &copy)?;
        Api::load(&copy)
    };
    load().context("cannot load a copy of NCCL from the temporary folder; try another TMPDIR")
}

/// NCCL reads `NCCL_HOSTID` once, when it makes its first communicator.
fn pose_as_host(api: &Api, rank: Rank) -> Result<()> {
    environment::set("NCCL_HOSTID", Some(&format!("anyccl-bench-{}", rank.0)));
    let alone = init_rank(api, unique_id(api)?, Rank(0), 1)?;
    // SAFETY: the handle is live, and is not used again.
    api.check(unsafe { (api.destroy)(alone) }, "destroy a communicator")
}

fn unique_id(api: &Api) -> Result<Id> {
    let mut id = Id::default();
    // SAFETY: `id` is writable.
    api.check(unsafe { (api.unique_id)(&mut id) }, "make an id")?;
    Ok(id)
}

fn init_rank(api: &Api, id: Id, rank: Rank, ranks: u32) -> Result<Handle> {
    let mut handle = ptr::null_mut();
    // SAFETY: `handle` is writable.
    let result = unsafe { (api.init_rank)(&mut handle, ranks as c_int, id, rank.0 as c_int) };
    api.check(result, "make a communicator")?;
    Ok(handle)
}
