//! Real calls through the core, with the shipped plugins as peers.

use anyccl::{
    Buffer, Call, Collective, Communicator, DataType, Group, Op, Rank, Runtime, Settings, UniqueId,
};

use crate::compare::{assert_elements, assert_is};
use crate::device::limits::limits;
use crate::options::{options, variable_prefix};
use crate::peer::Peer;
use crate::plugin::{is_net, subject};
use crate::rule::rules;
use crate::wait::limit;

rules! { Collectives;
    1 Fresh(among_threads) "Every collective is right among three threads: a device beside `cpu` ranks over `shm` and over `tcp`, or `cpu` ranks over a net.";
    2 Plain(among_processes) "Every collective is right when one of three ranks is another process, and both processes use the plugin.";
    3 Plain(a_death_is_an_error) "When the other process is killed, a call that waits for it fails instead of hanging.";
    4 Fresh(among_eight_processes) "Every collective is right among eight processes that all use the plugin, on two of its devices if it has two.";
}

const COUNTS: [usize; 3] = [1, 1000, 70_001];
const ROOT: Rank = Rank(2);
const POISON: i32 = -1;

/// Like `unwrap`, but a failure gives only the core's own words.
trait OrFail<T> {
    fn or_fail(self) -> T;
}

impl<T> OrFail<T> for anyccl::Result<T> {
    fn or_fail(self) -> T {
        self.unwrap_or_else(|error| panic!("a call failed: {error}"))
    }
}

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

        let transport = match is_net() {
            true => name,
            false if limits().maps_host() => transport,
            false => "tcp",
        };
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
        let runtime = Runtime::new(Settings::load_with(&variables).or_fail()).or_fail();
        // A process that ends at a failure could not remove the folder, so load the file now.
        drop(runtime.device_count(name));
        Self { runtime, transport }
    }

    fn join(&self, id: &UniqueId, rank: u32, size: u32, uses_plugin: bool) -> Communicator {
        self.join_on(id, rank, size, uses_plugin.then_some(options().device))
    }

    /// Joins on that device of a device plugin's, and otherwise on the CPU.
    fn join_on(&self, id: &UniqueId, rank: u32, size: u32, ordinal: Option<u32>) -> Communicator {
        let device = match ordinal.filter(|_| !is_net()) {
            Some(ordinal) => self.runtime.device(&subject().name, ordinal),
            None => self.runtime.device("cpu", 0),
        };
        let comm =
            Communicator::join(&self.runtime, &device.or_fail(), id, Rank(rank), size).or_fail();
        let route = comm.topology().route(Rank(rank), Rank((rank + 1) % size));
        assert_is("the core's transport", route.transport, self.transport);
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
        host.run(&host.runtime.unique_id().or_fail(), 3);
    }
}

/// Starts a second process, and gives it the id of a new communicator.
fn invite(host: &Host, body: impl FnOnce(&UniqueId, &mut Peer)) -> (UniqueId, Peer) {
    let mut peer = Peer::start(|first| {
        first.send(&[]);
        let id = UniqueId::from_bytes(&first.receive_array()).or_fail();
        body(&id, first);
    });
    peer.receive();
    let id = host.runtime.unique_id().or_fail();
    peer.send(&id.to_bytes());
    (id, peer)
}

fn among_processes() {
    let host = Host::new("shm", "auto");
    let (id, peer) = invite(&host, |id, _| every_collective(&host.join(id, 2, 3, true)));
    host.run(&id, 2);
    peer.finish();
}

fn among_eight_processes() {
    const RANKS: u8 = 8;
    let host = Host::new("shm", "auto");
    let devices = match is_net() {
        true => 1,
        false => host.runtime.device_count(&subject().name).or_fail(),
    };
    let run = |id: &UniqueId, rank: u32| {
        let ordinal = (options().device + rank % 2) % devices;
        every_collective(&host.join_on(id, rank, RANKS.into(), Some(ordinal)));
    };
    let start = |_| {
        Peer::start(|first| {
            first.send(&[]);
            let [rank] = first.receive_array();
            run(
                &UniqueId::from_bytes(&first.receive_array()).or_fail(),
                rank.into(),
            );
        })
    };
    let mut peers = Vec::from_iter((1..RANKS).map(start));
    peers.iter_mut().for_each(|peer| drop(peer.receive()));
    let id = host.runtime.unique_id().or_fail();
    for (rank, peer) in (1..).zip(&mut peers) {
        peer.send(&[rank]);
        peer.send(&id.to_bytes());
    }
    run(&id, 0);
    peers.into_iter().for_each(Peer::finish);
}

fn a_death_is_an_error() {
    let host = Host::new("shm", "auto");
    let sum = |comm: &Communicator, data: &mut Buffer<i32>| {
        comm.run(Call::in_place(Collective::AllReduce(Op::Sum), data))
    };
    let (id, mut peer) = invite(&host, |id, first| {
        let comm = host.join(id, 1, 2, false);
        sum(&comm, &mut comm.device().alloc(1000).or_fail()).or_fail();
        first.send(&[]);
        first.receive();
    });
    let comm = host.join(&id, 0, 2, true);
    let mut data = comm.device().alloc(1000).or_fail();
    sum(&comm, &mut data).or_fail();
    peer.receive();
    std::thread::scope(|scope| {
        let call = scope.spawn(|| sum(&comm, &mut data));
        std::thread::sleep(crate::wait::A_WHILE);
        drop(peer);
        let outcome = call.join().unwrap();
        let Err(error) = outcome else {
            panic!("a call succeeded without its peer")
        };
        let blames_peer = error.kind() == anyccl::ErrorKind::Remote;
        assert!(
            blames_peer,
            "the failure is not put down to the peer: {error}"
        );
    });
}

fn every_collective(comm: &Communicator) {
    use Collective::*;
    let (rank, size) = (comm.rank().index(), comm.size() as usize);
    let room = size * COUNTS[2] + 64;
    let [mut input, mut output] = [(); 2].map(|()| comm.device().alloc::<i32>(room).or_fail());
    let all = [
        ("an all-reduce", AllReduce(Op::Sum)),
        ("a reduce", Reduce(Op::Sum, ROOT)),
        ("a reduce-scatter", ReduceScatter(Op::Sum)),
        ("an all-gather", AllGather),
        ("a broadcast", Broadcast(ROOT)),
        ("an all-to-all", AllToAll),
        ("a gather", Gather(ROOT)),
        ("a scatter", Scatter(ROOT)),
    ];
    let mut round = 0;
    for count in COUNTS {
        for (name, collective) in &all {
            // Each call has its own inputs, so that what an earlier one left behind is wrong.
            round += 1;
            let period = |rank, block| period((round * size + rank) * size + block);
            let blocks = |periods: Vec<Vec<i32>>| repeat_each(&periods, count);
            let own = blocks((0..size).map(|block| period(rank, block)).collect());
            let mut expected = blocks(definition(collective, period, rank, size));
            expected.extend([POISON; 64]);
            input.write(0, &own).or_fail();
            output.write(0, &[POISON].repeat(expected.len())).or_fail();

            let from = input.address();
            let to = output.address();
            // SAFETY: both buffers hold a block for each rank, and outlive the group.
            let call =
                unsafe { Call::raw(collective.clone(), from, to, count as u64, DataType::I32) };
            let mut group = Group::new();
            group.add(comm, call).or_fail();
            // On a host device, the second way goes through a stream.
            let outcome = match (round + round / all.len()) % 2 {
                0 => group.run(),
                _ => group.overlap(|_| ()),
            };
            let what = format!("{name} of {count} i32 among {size} ranks");
            outcome.unwrap_or_else(|error| panic!("{what} failed: {error}"));

            let mut found = vec![0; expected.len()];
            output.read(0, &mut found).or_fail();
            let what = format_args!("{what} is wrong on rank {rank}");
            assert_elements(what, &found, &expected);
        }
    }
    comm.barrier().or_fail();
}

/// What a block of an input repeats. Its length is prime, so that no chunk size hides a mistake.
fn period(seed: usize) -> Vec<i32> {
    bytemuck::pod_collect_to_vec(&crate::fused::pattern(seed, 1009))
}

/// Blocks of `count` elements, one for each period.
fn repeat_each(periods: &[Vec<i32>], count: usize) -> Vec<i32> {
    let mut all = Vec::new();
    for period in periods {
        all.extend_from_slice(&period.repeat(count.div_ceil(period.len()))[..count]);
    }
    all
}

/// What each block of a rank's output must repeat, given that of each rank's blocks of input.
fn definition(
    collective: &Collective,
    input: impl Fn(usize, usize) -> Vec<i32>,
    rank: usize,
    size: usize,
) -> Vec<Vec<i32>> {
    let blocks = |block| Vec::from_iter((0..size).map(|rank| input(rank, block)));
    let add = |a: Vec<i32>, b: Vec<i32>| a.iter().zip(b).map(|(a, b)| a.wrapping_add(b)).collect();
    let sum = |block| Vec::from_iter(blocks(block).into_iter().reduce(add));
    match collective {
        Collective::Reduce(..) | Collective::Gather(_) if rank != ROOT.index() => Vec::new(),
        Collective::AllReduce(_) | Collective::Reduce(..) => sum(0),
        Collective::ReduceScatter(_) => sum(rank),
        Collective::AllGather | Collective::Gather(_) => blocks(0),
        Collective::AllToAll => blocks(rank),
        Collective::Broadcast(root) => vec![input(root.index(), 0)],
        Collective::Scatter(root) => vec![input(root.index(), rank)],
        _ => unreachable!("the suite makes no other call"),
    }
}
