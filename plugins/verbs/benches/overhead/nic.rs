//! A NIC that costs next to nothing: it delivers at once, and moves no payload.

use std::collections::VecDeque;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use anyccl_verbs::adapter::*;
use parking_lot::Mutex;

/// Longer writes are payloads.
const ENTRY_BYTES: u32 = 64;

/// Every queue, by its number.
static QUEUES: Mutex<Vec<Arc<Mutex<Inbox>>>> = Mutex::new(Vec::new());

#[derive(Default)]
struct Inbox {
    receives: VecDeque<(u64, Span)>,
    completions: Vec<Done>,
}

pub struct Nic;

struct Pair {
    number: u32,
    own: Arc<Mutex<Inbox>>,
    peer: Arc<Mutex<Inbox>>,
}

impl Adapter for Nic {
    fn name(&self) -> &str {
        "free"
    }

    fn pci_folder(&self) -> Option<PathBuf> {
        None
    }

    fn port_count(&self) -> u8 {
        1
    }

    fn port(&self, _: u8) -> io::Result<PortState> {
        Ok(PortState {
            is_active: true,
            is_ethernet: false,
            needs_gid: false,
            lid: 1,
            mtu: 4096,
            longest: 1 << 30,
            speed: 50_000_000_000,
        })
    }

    fn gids(&self, _: u8) -> io::Result<Vec<Gid>> {
        Ok(vec![Gid {
            index: 0,
            bytes: [1; 16],
            is_roce_v2: false,
        }])
    }

    fn event(&self) -> Option<Event> {
        None
    }

    unsafe fn register(&self, _: Memory, _: Access) -> io::Result<Box<dyn Registration>> {
        Ok(Box::new(Nic))
    }

    fn queue(&self, _: u8, _: u16, _: u32, _: u32) -> io::Result<Box<dyn Queue>> {
        let (mut all, own) = (QUEUES.lock(), Arc::default());
        all.push(Arc::clone(&own));
        Ok(Box::new(Pair {
            number: all.len() as u32 - 1,
            own,
            peer: Arc::default(),
        }))
    }
}

impl Registration for Nic {
    fn local_key(&self) -> u32 {
        1
    }

    fn remote_key(&self) -> u32 {
        1
    }
}

impl Queue for Pair {
    fn number(&self) -> u32 {
        self.number
    }

    fn inline_bytes(&self) -> u32 {
        128
    }

    fn ece(&self) -> io::Result<Ece> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn set_ece(&mut self, _: Ece) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn connect(&mut self, route: &Route) -> io::Result<()> {
        self.peer = QUEUES.lock()[route.queue as usize].clone();
        Ok(())
    }

    unsafe fn post(&mut self, requests: &[Request]) -> io::Result<()> {
        let mut peer = self.peer.lock();
        for request in requests {
            let (target, immediate) = match request.verb {
                Verb::Send => (peer.receives[0].1.address, None),
                Verb::Write(remote, Some(value)) => (remote.address, Some(value)),
                _ => continue,
            };
            let entry = request.local.address as *const u8;
            // SAFETY: both are entries of connections that the benchmark keeps.
            unsafe { entry.copy_to_nonoverlapping(target as *mut u8, ENTRY_BYTES as usize) };
            let (id, _) = peer.receives.pop_front().expect("a posted receive");
            let outcome = Ok(immediate);
            peer.completions.push(Done { id, outcome });
        }
        drop(peer);
        let signalled = requests.iter().filter(|request| request.is_signalled);
        self.own
            .lock()
            .completions
            .extend(signalled.map(|request| Done {
                id: request.id,
                outcome: Ok(None),
            }));
        Ok(())
    }

    unsafe fn post_receive(&mut self, id: u64, buffer: Span) -> io::Result<()> {
        self.own.lock().receives.push_back((id, buffer));
        Ok(())
    }

    fn poll(&mut self, completions: &mut Vec<Done>) -> io::Result<()> {
        completions.append(&mut self.own.lock().completions);
        Ok(())
    }

    fn stop(&mut self) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
