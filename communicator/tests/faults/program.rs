//! What each rank of a round does. It says, each after the time:
//!
//! | Line | When |
//! |---|---|
//! | `stage N` | It starts to join, to make a call, or to destroy |
//! | `failed KIND MESSAGE` | Joining or a call has failed |
//! | `aborted SECONDS` | `abort` has returned, on another thread |
//! | `ended` | Its communicator is gone |

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::{env, thread};

use anyccl::{Buffer, Call, Cancel, Collective, Communicator, Group, Rank, Result, Runtime};

use crate::process::{exchange_id, hear, now, say};
use crate::round::{Round, Step};

pub fn run(round: &Round, rank: u32) {
    let devices = env::var("TEST_DEVICES").unwrap_or("cpu".into());
    let device = devices.split(',').cycle().nth(rank as usize).unwrap();
    let runtime = Runtime::from_env().unwrap();
    let rank = Rank(rank);
    let device = runtime.device(device, 0).unwrap();
    let id = exchange_id(&runtime, rank);
    let cancel = Cancel::default();
    let is_aborted = AtomicBool::new(false);
    let joined = Mutex::new(None::<Communicator>);
    let abort = || {
        if let Some(comm) = joined.lock().unwrap().as_ref() {
            let start = now();
            comm.abort();
            report(format_args!("aborted {}", now() - start));
        }
    };
    let work = || {
        report("stage 0");
        let comm =
            Communicator::join_cancellable(&runtime, &device, &id, rank, round.size, &cancel)?;
        *joined.lock().unwrap() = Some(comm.clone());
        if is_aborted.load(SeqCst) {
            abort();
        }
        if round.forks && rank == round.victim {
            fork_a_worker();
        }
        for (index, step) in round.calls.iter().enumerate() {
            make_and_check(&comm, index, step)?;
        }
        report(format_args!("stage {}", round.calls.len() + 1));
        Result::Ok(())
    };
    thread::scope(|scope| {
        // The process lives on until its parent lets go, so that its exit tells its peers nothing.
        scope.spawn(|| {
            while hear().is_some() {
                is_aborted.store(true, SeqCst);
                cancel.cancel();
                abort();
            }
            std::process::exit(0);
        });
        match std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)) {
            Ok(Ok(())) => {}
            Ok(Err::<_, anyccl::Error>(error)) => {
                report(format_args!("failed {:?} {error}", error.kind()))
            }
            Err(_) => std::process::exit(1),
        }
        let comm = joined.lock().unwrap().take();
        drop(comm);
        report("ended");
    });
}

fn report(line: impl std::fmt::Display) {
    say(format_args!(
        "{} {}",
        now(),
        line.to_string().replace('\n', " ")
    ));
}

/// As a data loader would. It ends when the round does.
fn fork_a_worker() {
    // SAFETY: the child makes only system calls, on memory of its own.
    unsafe {
        if libc::fork() == 0 {
            libc::close(libc::STDOUT_FILENO);
            libc::read(libc::STDIN_FILENO, [0u8].as_mut_ptr().cast(), 1);
            libc::_exit(0);
        }
    }
}

/// Panics if a wrong result is reported as success.
fn make_and_check(comm: &Communicator, index: usize, step: &Step) -> Result<()> {
    use Collective::*;
    let (me, size) = (comm.rank().0, comm.size());
    let next = (me + 1) % size;
    let last = (me + size - 1) % size;
    // The sum of what these ranks put into one block of their inputs.
    let block = |ranks: std::ops::Range<u32>, block: u32| {
        let value = |rank: u32, place: u32| {
            (place << 16 | (index as u32) << 8 | block << 4 | rank)
                .wrapping_mul(2_654_435_761)
                .rotate_left(13)
        };
        let sum = |place| {
            ranks
                .clone()
                .map(|rank| value(rank, place))
                .fold(0, u32::wrapping_add)
        };
        let mut values = Vec::from_iter((1..=251).map(sum)).repeat(step.count.div_ceil(251));
        values.truncate(step.count);
        values
    };
    let of = |rank: u32, number| block(rank..rank + 1, number);
    let each = |block: &dyn Fn(u32) -> Vec<u32>| Vec::from_iter((0..size).map(block)).concat();
    let input = match step.collective {
        ReduceScatter(_) | AllToAll | Scatter(_) => each(&|number| of(me, number)),
        _ => of(me, 0),
    };
    let expected = match step.collective {
        Reduce(_, root) | Gather(root) if root.0 != me => Vec::new(),
        AllReduce(_) | Reduce(..) => block(0..size, 0),
        ReduceScatter(_) => block(0..size, me),
        AllGather | Gather(_) => each(&|rank| of(rank, 0)),
        Broadcast(root) => of(root.0, 0),
        AllToAll => each(&|rank| of(rank, me)),
        Scatter(root) => of(root.0, me),
        _ => of(last, 0),
    };

    let mut source: Buffer<u32> = comm.device().alloc(input.len())?;
    let mut target: Buffer<u32> = comm.device().alloc(expected.len())?;
    source.write(0, &input)?;
    let mut group = Group::new();
    if let Send(_) = step.collective {
        group.add(comm, Call::send(&source, Rank(next)))?;
        group.add(comm, Call::receive(&mut target, Rank(last)))?;
    } else {
        group.add(
            comm,
            Call::new(step.collective.clone(), &source, &mut target),
        )?;
    }
    report(format_args!("stage {}", index + 1));
    match step.in_background {
        true => group.overlap(|_| ())?,
        false => group.run()?,
    }
    let mut output = vec![0; expected.len()];
    target.read(0, &mut output)?;
    assert!(
        output == expected,
        "rank {me} got a wrong result from {step:?}"
    );
    Ok(())
}
