//! Real calls through the core, with the shipped plugins as peers.

use anyccl::{
    Buffer, Call, Collective, Communicator, DataType, Group, Op, Rank, Runtime, Settings, UniqueId,
};

use crate::options::{options, variable_prefix};
use crate::peer::Peer;
use crate::plugin::{is_net, subject};
use crate::rule::rules;
use crate::wait::limit;

rules! { Collectives;
    1 Fresh(among_threads) "Every collective is right among three threads: a device beside `cpu` ranks over `shm` and over `tcp`, or `cpu` ranks over a net.";
    2 Plain(among_processes) "Every collective is right when one of three ranks is another process, and both processes use the plugin.";
    3 Plain(a_death_is_an_error) "When the other process is killed, a call that waits for it fails instead of hanging.";
}

const COUNTS: [usize; 3] = [1, 1000, 70_001];
const ROOT: Rank = Rank(2);
const POISON: i32 = -1;

/// A runtime that finds the file under test, and no other of its name.
struct Host {
    runtime: Runtime,
    transport: &'static str,
}

impl Host {
    /// A net plugin takes the place of `transport`.
    fn new(transport: &'static str, executor: &str) -> Self {
        let name = &subject().name;
        let folder = tempfile::tempdir().unwrap();
        let file = std::path::absolute(options().file.as_ref().unwrap()).unwrap();
        let link = folder.path().join(file.file_name().unwrap());
        std::os::unix::fs::symlink(file, link).unwrap();

        let transport = if is_net() { name } else { transport };
        let path = folder.path().to_string_lossy();
        let timeout = limit().as_secs_f64().to_string();
        let variable = |option: String| variable_prefix(name) + &option.to_uppercase();
        let own = options().of_plugin(name).into_iter();
        let own = Vec::from_iter(own.map(|(option, value)| (variable(option), value)));
        let mut variables = vec![
            ("ANYCCL_PLUGIN_PATH", &*path),
            ("ANYCCL_TRANSPORTS", transport),
            ("ANYCCL_EXECUTOR", executor),
            ("ANYCCL_TIMEOUT", &timeout),
            ("ANYCCL_SILENCE_TIMEOUT", &timeout),
        ];
        variables.extend(own.iter().map(|(name, value)| (&**name, &**value)));
        let runtime = Runtime::new(Settings::load_with(&variables).unwrap()).unwrap();
        // A process that ends at a failure could not remove the folder, so load the file now.
        drop(runtime.device_count(name));
        Self { runtime, transport }
    }

    fn join(&self, id: &UniqueId, rank: u32, size: u32, uses_plugin: bool) -> Communicator {
        let device = match uses_plugin && !is_net() {
            true => self.runtime.device(&subject().name, options().device),
            false => self.runtime.device("cpu", 0),
        };
        let comm =
            Communicator::join(&self.runtime, &device.unwrap(), id, Rank(rank), size).unwrap();
        let route = comm.topology().route(Rank(rank), Rank((rank + 1) % size));
        assert_eq!(
            route.transport, self.transport,
            "the core chose another transport"
        );
        comm
    }

    /// Runs the first ranks of three as threads. Only the first has the device under test, since
    /// threads on one GPU need more of its runtime than the ABI promises.
    fn run(&self, id: &UniqueId, ranks: u32) {
        std::thread::scope(|scope| {
            for rank in 0..ranks {
                scope.spawn(move || every_collective(&self.join(id, rank, 3, rank == 0)));
            }
        });
    }
}

fn among_threads() {
    let setups = [("shm", "auto"), ("tcp", "auto"), ("shm", "basic")];
    for &(transport, executor) in &setups[..if is_net() { 1 } else { 3 }] {
        let host = Host::new(transport, executor);
        host.run(&host.runtime.unique_id().unwrap(), 3);
    }
}

/// Starts a second process, and gives it the id of a new communicator.
fn invite(host: &Host, body: impl FnOnce(&UniqueId, &mut Peer)) -> (UniqueId, Peer) {
    let mut peer = Peer::start(|first| {
        first.send(&[]);
        let id = UniqueId::from_bytes(&first.receive_array()).unwrap();
        body(&id, first);
    });
    peer.receive();
    let id = host.runtime.unique_id().unwrap();
    peer.send(&id.to_bytes());
    (id, peer)
}

fn among_processes() {
    let host = Host::new("shm", "auto");
    let (id, peer) = invite(&host, |id, _| every_collective(&host.join(id, 2, 3, true)));
    host.run(&id, 2);
    peer.finish();
}

fn a_death_is_an_error() {
    let host = Host::new("shm", "auto");
    let sum = |comm: &Communicator, data: &mut Buffer<i32>| {
        comm.run(Call::in_place(Collective::AllReduce(Op::Sum), data))
    };
    let (id, mut peer) = invite(&host, |id, first| {
        let comm = host.join(id, 1, 2, false);
        sum(&comm, &mut comm.device().alloc(1000).unwrap()).unwrap();
        first.send(&[]);
        first.receive();
    });
    let comm = host.join(&id, 0, 2, true);
    let mut data = comm.device().alloc(1000).unwrap();
    sum(&comm, &mut data).unwrap();
    peer.receive();
    std::thread::scope(|scope| {
        let call = scope.spawn(|| sum(&comm, &mut data));
        std::thread::sleep(crate::wait::A_WHILE);
        drop(peer);
        let outcome = call.join().unwrap();
        let error = outcome.expect_err("a call succeeded without its peer");
        assert_eq!(error.kind(), anyccl::ErrorKind::Remote, "{error}");
    });
}

fn every_collective(comm: &Communicator) {
    use Collective::*;
    let room = 3 * COUNTS[2] + 64;
    let [mut input, mut output] = [(); 2].map(|()| comm.device().alloc::<i32>(room).unwrap());
    let all = [
        AllReduce(Op::Sum),
        Reduce(Op::Sum, ROOT),
        ReduceScatter(Op::Sum),
        AllGather,
        Broadcast(ROOT),
        AllToAll,
        Gather(ROOT),
        Scatter(ROOT),
    ];
    let rank = comm.rank().index();
    let mut round = 0;
    for count in COUNTS {
        for collective in &all {
            // One seed for each call, so that what an earlier one left behind is wrong.
            round += 1;
            let inputs = [0, 1, 2].map(|rank| elements(3 * round + rank, 3 * count));
            let mut expected = definition(collective, &inputs, rank);
            expected.extend([POISON; 64]);
            input.write(0, &inputs[rank]).unwrap();
            output.write(0, &vec![POISON; expected.len()]).unwrap();

            let from = input.address();
            let to = output.address();
            // SAFETY: both buffers hold three blocks, and outlive the group.
            let call =
                unsafe { Call::raw(collective.clone(), from, to, count as u64, DataType::I32) };
            let mut group = Group::new();
            group.add(comm, call).unwrap();
            // On a host device, the second way goes through a stream.
            let outcome = match (round + round / all.len()) % 2 {
                0 => group.run(),
                _ => group.overlap(|_| ()),
            };
            outcome.unwrap_or_else(|error| panic!("{collective:?} of {count} failed: {error}"));

            let mut found = vec![0; expected.len()];
            output.read(0, &mut found).unwrap();
            assert!(
                found == expected,
                "{collective:?} of {count} is wrong on rank {rank}"
            );
        }
    }
    comm.barrier().unwrap();
}

fn elements(seed: usize, count: usize) -> Vec<i32> {
    let period = crate::fused::pattern(seed, 1009).into_iter();
    period.map(u32::cast_signed).cycle().take(count).collect()
}

/// What a rank's output must become.
fn definition(collective: &Collective, inputs: &[Vec<i32>; 3], rank: usize) -> Vec<i32> {
    let count = inputs[0].len() / 3;
    let inputs = inputs.each_ref();
    let blocks = |block: usize| inputs.map(|input| &input[block * count..][..count]);
    let sum = |[a, b, c]: [&[i32]; 3]| {
        Vec::from_iter((0..count).map(|at| a[at].wrapping_add(b[at]).wrapping_add(c[at])))
    };
    match collective {
        Collective::Reduce(..) | Collective::Gather(_) if rank != ROOT.index() => Vec::new(),
        Collective::AllReduce(_) | Collective::Reduce(..) => sum(blocks(0)),
        Collective::ReduceScatter(_) => sum(blocks(rank)),
        Collective::AllGather | Collective::Gather(_) => blocks(0).concat(),
        Collective::AllToAll => blocks(rank).concat(),
        Collective::Broadcast(root) => blocks(0)[root.index()].to_vec(),
        Collective::Scatter(root) => blocks(rank)[root.index()].to_vec(),
        other => unreachable!("{other:?}"),
    }
}
