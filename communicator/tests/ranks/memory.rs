//! A GPU's memory as its runtime counts it: what links take, and what comes back.

use std::ffi::c_void;
use std::sync::{Arc, Barrier};
use std::time::Duration;

use anyccl::abi::Stream;
use anyccl::{Buffer, Call, Collective, Communicator, Device, ErrorKind, Group, Op, Rank};
use anyccl_conformance::graph::{Graph, Mode, runtime};

use crate::cluster::{Cluster, assert_error};

/// Long enough for another thread to have begun its wait. A longer delay only weakens a test.
const MOMENT: Duration = Duration::from_millis(200);

#[test]
fn freeing_does_not_wait_for_a_replay_whose_peer_is_in_the_process() {
    on_two_ranks(&[], |comm, meet| {
        let device = comm.device();
        let [own, other] = [(); 2].map(|()| device.stream().unwrap());
        let mut data = device.alloc::<u32>(4).unwrap();
        data.write(0, &[1; 4]).unwrap();
        let [first, second] = [(); 2].map(|()| device.alloc::<u8>(64).unwrap());
        sum(comm, &mut data, own.raw());
        comm.finalize().unwrap();
        meet.wait();
        if comm.rank() == Rank(1) {
            for _ in 0..2 {
                meet.wait();
                sum(comm, &mut data, own.raw());
                comm.finalize().unwrap();
            }
            meet.wait();
            return;
        }
        let graph = capture(comm, &mut data, own.raw());
        // The first buffer goes while a call runs, and so is freed together with the second.
        sum(comm, &mut data, own.raw());
        drop(first);
        meet.wait();
        comm.finalize().unwrap();
        // The program's own work holds up the first free, until the replay has begun.
        let blocker = block(device, other.raw());
        std::thread::scope(|scope| {
            scope.spawn(|| drop(second));
            std::thread::sleep(MOMENT);
            // SAFETY: the stream and the buffer outlive the wait below.
            unsafe { graph.replay(own.raw()) };
            blocker.wait();
            meet.wait();
        });
        own.synchronize().unwrap();
        let mut sums = [0; 4];
        data.read(0, &mut sums).unwrap();
        assert_eq!(sums, [8; 4]);
        meet.wait();
    });
}

#[test]
fn an_allocation_waits_for_memory_that_was_freed_during_a_call() {
    on_two_ranks(&[], |comm, meet| {
        let (own, mut data) = connected(comm, meet);
        if comm.rank() == Rank(0) {
            let large = most_of_the_memory(comm.device());
            let larger = large.len() + 4096;
            sum(comm, &mut data, own.raw());
            drop(large);
            meet.wait();
            comm.device().alloc::<u8>(larger).unwrap();
        } else {
            meet.wait();
            std::thread::sleep(MOMENT);
            sum(comm, &mut data, own.raw());
        }
        comm.finalize().unwrap();
        meet.wait();
    });
}

#[test]
fn an_allocation_does_not_wait_for_ever_for_a_peer_that_waits_for_it() {
    on_two_ranks(&[("ANYCCL_WARN_AFTER", "0.2")], |comm, meet| {
        let (own, mut data) = connected(comm, meet);
        if comm.rank() == Rank(0) {
            let large = most_of_the_memory(comm.device());
            let bytes = large.len();
            sum(comm, &mut data, own.raw());
            drop(large);
            let refused = comm.device().alloc::<u8>(bytes);
            assert_error(
                &refused,
                ErrorKind::Device,
                "until the calls that are running",
            );
            meet.wait();
        } else {
            meet.wait();
            sum(comm, &mut data, own.raw());
        }
        comm.finalize().unwrap();
        meet.wait();
    });
}

#[test]
fn neither_freeing_nor_allocating_waits_for_a_stream_that_a_failure_holds() {
    on_two_ranks(&[("ANYCCL_WARN_AFTER", "1000")], |comm, meet| {
        let (own, mut data) = connected(comm, meet);
        if comm.rank() == Rank(1) {
            meet.wait();
            comm.abort();
            meet.wait();
            return;
        }
        let large = most_of_the_memory(comm.device());
        let bytes = large.len();
        sum(comm, &mut data, own.raw());
        meet.wait();
        while comm.check().is_ok() {
            std::thread::sleep(MOMENT);
        }
        drop(large);
        let refused = comm.device().alloc::<u8>(bytes);
        assert_error(&refused, ErrorKind::Device, "is aborted or destroyed");
        comm.abort();
        own.synchronize().unwrap();
        comm.device().alloc::<u8>(bytes).unwrap();
        meet.wait();
    });
}

#[test]
fn memory_that_a_graph_keeps_from_being_freed_is_used_again() {
    on_two_ranks(&[], |comm, meet| {
        let (own, mut data) = connected(comm, meet);
        if comm.rank() == Rank(0) {
            let device = comm.device();
            let graph = capture(comm, &mut data, own.raw());
            let mut large = most_of_the_memory(device);
            let bytes = large.len();
            large.write(7, &[1]).unwrap();
            drop(large);
            let mut seen = [1];
            let again = device.alloc::<u8>(bytes).unwrap();
            again.read(7, &mut seen).unwrap();
            assert_eq!(seen, [0]);
            drop(again);
            let refused = device.alloc::<u8>(bytes + 4096);
            assert_error(&refused, ErrorKind::Device, "until the graphs");
            drop(graph);
            // The runtime says in its own time that a graph is gone.
            while device.alloc::<u8>(bytes + 4096).is_err() {
                std::thread::sleep(MOMENT);
            }
        }
        meet.wait();
    });
}

#[test]
fn links_count_all_the_device_memory_that_they_take() {
    let Some(cluster) = on_gpu(4) else {
        return;
    };
    let meet = Barrier::new(4);
    let found = cluster.with("ANYCCL_CHUNK_BYTES", "16K").run(move |comm| {
        let mut data = comm.device().alloc::<u32>(1 << 16).unwrap();
        let free = || {
            meet.wait();
            let free = free_bytes(comm.device());
            meet.wait();
            free
        };
        // A runtime may take memory of its own for the first launch of a kernel.
        comm.barrier().unwrap();
        let before = free();
        comm.all_reduce(&mut data, Op::Sum).unwrap();
        comm.broadcast(&mut data, Rank(0)).unwrap();
        let gather = Call::in_place(Collective::AllGather, &mut data);
        comm.run(gather).unwrap();
        comm.barrier().unwrap();
        (before - free(), comm.statistics().link_bytes)
    });
    let taken = found[0].0;
    let counted = found.iter().map(|rank| rank.1).sum::<u64>();
    // One block of the runtime's for each pair of ranks, and some for scratch.
    assert!(taken <= counted.min(32 << 20), "{found:?}");
}

#[test]
fn a_suspension_gives_the_runtime_its_memory_back_beside_a_graph() {
    let found = on_two_ranks(&[], |comm, meet| {
        // A driver may take memory for each of its hardware queues, when a stream first copies there.
        let mut data = comm.device().alloc::<u32>(1 << 20).unwrap();
        (0..64).for_each(|_| data.write(0, &[0; 1024]).unwrap());
        meet.wait();
        let own = comm.device().stream().unwrap();
        sum(comm, &mut data, own.raw());
        let free = || {
            meet.wait();
            let free = free_bytes(comm.device());
            meet.wait();
            free as i64
        };
        let _graph = capture(comm, &mut data, own.raw());
        comm.finalize().unwrap();
        let before = free();
        let cycles = [(); 12].map(|()| {
            crate::suspension::suspend(comm).unwrap();
            let asleep = free() - before;
            crate::suspension::resume(comm).unwrap();
            (asleep, free() - before)
        });
        (cycles, comm.device().plugin() == "cuda")
    });
    // A rank that panicked would leave its graph, which keeps later tests from freeing memory.
    for (cycles, is_cuda) in found {
        // Each rank has at least one block of the runtime's for its rings.
        let frees_rings = cycles
            .iter()
            .all(|(asleep, awake)| asleep - awake >= 4 << 20);
        // NVIDIA's driver may keep a block or two of its own, but a leak would grow with every cycle.
        let is_exact = cycles.iter().all(|&(_, awake)| awake == 0);
        let does_not_grow = cycles[6].1 == cycles[11].1 && cycles[11].1 >= -(8 << 20);
        assert!(
            frees_rings && (is_exact || is_cuda && does_not_grow),
            "free bytes gained: {cycles:?}"
        );
    }
}

fn on_gpu(size: usize) -> Option<Cluster> {
    let cluster = Cluster::on_first_device(size).with("ANYCCL_VENDOR", "off");
    if !cluster.starts_with_a_gpu() {
        eprintln!("skipped: TEST_DEVICES does not start with a GPU");
        return None;
    }
    Some(cluster)
}

fn on_two_ranks<T: Send + 'static>(
    settings: &[(&str, &str)],
    body: fn(&Communicator, &Barrier) -> T,
) -> Vec<T> {
    let (Some(cluster), meet) = (on_gpu(2), Barrier::new(2)) else {
        return Vec::new();
    };
    let cluster = (settings.iter()).fold(cluster, |all, (name, value)| all.with(name, value));
    cluster.run(move |comm| {
        comm.device().make_current().unwrap();
        body(&comm, &meet)
    })
}

/// A stream and a buffer for `sum`, which has made its links and ended on both ranks.
fn connected(comm: &Communicator, meet: &Barrier) -> (anyccl::OwnedStream, Buffer<u32>) {
    let own = comm.device().stream().unwrap();
    let mut data = comm.device().alloc(4).unwrap();
    sum(comm, &mut data, own.raw());
    comm.finalize().unwrap();
    meet.wait();
    (own, data)
}

fn sum(comm: &Communicator, data: &mut Buffer<u32>, stream: Stream) {
    let mut group = Group::new();
    let call = Call::in_place(Collective::AllReduce(Op::Sum), data);
    // SAFETY: every test waits for the stream before it drops that or the buffer.
    unsafe {
        group.add_on(comm, call, stream).unwrap();
        group.enqueue().unwrap();
    }
}

fn capture(comm: &Communicator, data: &mut Buffer<u32>, stream: Stream) -> Graph {
    let record = || sum(comm, data, stream);
    // SAFETY: the stream is the current device's.
    unsafe { Graph::capture(comm.device().plugin(), stream, Mode::ThreadLocal, record) }
}

/// Two of these do not fit, even once all that an earlier test has left is freed.
fn most_of_the_memory(device: &Device) -> Buffer<u8> {
    device.alloc(free_bytes(device) as usize / 8 * 5).unwrap()
}

fn free_bytes(device: &Device) -> u64 {
    device.make_current().unwrap();
    let get: extern "C" fn(&mut u64, &mut u64) -> u32 =
        // SAFETY: that is the type of both.
        unsafe { function(device, "cuMemGetInfo_v2", "hipMemGetInfo") };
    let (mut free, mut total) = (0, 0);
    assert_eq!(get(&mut free, &mut total), 0);
    free
}

/// Holds a stream until the caller has come to the barrier.
fn block(device: &Device, stream: Stream) -> Arc<Barrier> {
    extern "C" fn wait(barrier: *const c_void) {
        // SAFETY: it comes from `into_raw` below, and the runtime calls this once.
        unsafe { Arc::from_raw(barrier.cast::<Barrier>()) }.wait();
    }
    let launch: extern "C" fn(Stream, extern "C" fn(*const c_void), *const c_void) -> u32 =
        // SAFETY: that is the type of both.
        unsafe { function(device, "cuLaunchHostFunc", "hipLaunchHostFunc") };
    let barrier = Arc::new(Barrier::new(2));
    assert_eq!(
        launch(stream, wait, Arc::into_raw(barrier.clone()).cast()),
        0
    );
    barrier
}

/// # Safety
///
/// `F` must be the type of the runtime's function.
unsafe fn function<F: Copy>(device: &Device, cuda: &str, hip: &str) -> F {
    let name = if device.plugin() == "cuda" { cuda } else { hip };
    // SAFETY: the type is right, and the plugin keeps the runtime loaded.
    *unsafe { runtime(device.plugin()).get::<F>(name.as_bytes()) }.unwrap()
}
