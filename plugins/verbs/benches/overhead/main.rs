//! The transport's own cost: one thread drives both ends of a connection, on a NIC that costs nothing.

mod nic;

use std::ptr::NonNull;
use std::time::{Duration, Instant};

use anyccl_plugin_api::abi::{Completion, Credentials, Greeting, LINK_SLOTS};
use anyccl_plugin_api::{Host, Messages, Net, Result};
use anyccl_verbs::InfiniBand;

const SIZES: [usize; 3] = [8, 64 << 10, 512 << 10];
const DURATION: Duration = Duration::from_millis(500);
/// 400 Gbit/s, in bytes a second.
const WIRE: f64 = 50e9;

fn main() -> Result<()> {
    println!("queue pairs    bytes    ns a message    share of a core at 400 Gbit/s");
    for queues in ["1", "4"] {
        let host = Host::default().with("interfaces", "lo=127.0.0.1");
        let net = InfiniBand::on(
            &host.with("qps_per_connection", queues),
            vec![Ok(Box::new(nic::Nic))],
        )?;
        for bytes in SIZES {
            let seconds = seconds_a_message(&net, bytes)?;
            let share = 100.0 * seconds * WIRE / bytes as f64;
            println!(
                "{queues:>11} {bytes:8} {:15.0} {share:31.1}%",
                seconds * 1e9
            );
        }
    }
    Ok(())
}

fn seconds_a_message(net: &InfiniBand, bytes: usize) -> Result<f64> {
    let credentials = Credentials {
        key: [1; _],
        flags: 0,
    };
    let mut memory = vec![0; bytes];
    let buffer = NonNull::from(&mut memory[..]);
    let (mut listener, address) = net.listen(0, &credentials)?;
    let mut sender = net.connect(0, &credentials, &address, &Greeting { bytes: [0; _] })?;
    while !net.established(&mut sender)? {}
    let mut receiver = loop {
        if let Some((receiver, _)) = net.accept(&mut listener)? {
            break receiver;
        }
    };
    // SAFETY: the memory outlives the connections, and this NIC never touches it.
    unsafe {
        let source = net.register_memory(&mut sender, buffer)?;
        let target = net.register_memory(&mut receiver, buffer)?;
        let mut completions = [Completion::default(); LINK_SLOTS];
        let (start, mut count) = (Instant::now(), 0);
        // One at a time, so that no two share a doorbell or a poll.
        while count % 1024 != 0 || start.elapsed() < DURATION {
            assert!(net.irecv(&mut receiver, buffer, Some(&target))?);
            assert_eq!(net.test(&mut receiver, &mut completions)?, 0);
            assert!(net.isend(&mut sender, buffer, Some(&source), count)?);
            while net.test(&mut sender, &mut completions)? == 0 {}
            assert_eq!(net.test(&mut receiver, &mut completions)?, 1);
            assert_eq!(
                (completions[0].tag, completions[0].bytes),
                (count, bytes as u64)
            );
            count += 1;
        }
        Ok(start.elapsed().as_secs_f64() / count as f64)
    }
}
