//! A fabric in memory, which panics at whatever a real NIC would refuse.
//!
//! Device memory is host memory at an address with [`DEVICE`] set, where a processor would fault.
//! What a NIC writes there shows only once that NIC has read from the device.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use anyccl_verbs::adapter::{Access, Done, Ece, Memory, Remote, Request, Route, Span, Verb};
use parking_lot::Mutex;

use crate::nic::Nic;

pub const DEVICE: u64 = 1 << 62;

pub type Fabric = Arc<Mutex<State>>;

#[derive(Default)]
pub struct State {
    pub nics: Vec<Nic>,
    pub queues: BTreeMap<u32, Pair>,
    /// By key, with their NIC.
    pub regions: BTreeMap<u32, (usize, Memory, Access)>,
    pub next_number: u32,
    /// Everything that was ever posted, and every route, with their NIC.
    pub requests: Vec<(usize, Request)>,
    pub routes: Vec<(usize, Route)>,
    /// Writes that a dead cable still holds, with the queue that they are bound for.
    stragglers: Vec<(u32, Remote, Vec<u8>)>,
    /// Writes on their way from a NIC to a device.
    unflushed: Vec<(usize, u64, Vec<u8>)>,
}

#[derive(Default)]
pub struct Pair {
    pub nic: usize,
    pub pkey: u16,
    pub route: Option<Route>,
    pub ece: Option<Ece>,
    pub has_set_ece: bool,
    pub is_stopped: bool,
    pub pending: VecDeque<Request>,
    pub receives: VecDeque<(u64, Span)>,
    /// Each with the number of places in the send queue that polling it frees.
    pub completions: Vec<(Done, u32)>,
    pub free_places: u32,
    pub unsignalled: u32,
}

/// How a cable dies.
#[derive(Clone, Copy, Debug)]
pub struct Cut {
    /// How many more requests cross it.
    pub after: u32,
    /// Whether the next still arrives, and only its acknowledgement is lost.
    pub loses_only_the_ack: bool,
}

impl State {
    /// Carries out all that can be.
    pub fn run(&mut self) {
        for number in Vec::from_iter(self.queues.keys().copied()) {
            while self.step(number) {}
        }
    }

    /// Delivers what dead cables held, wherever a queue still takes it.
    pub fn release_stragglers(&mut self) {
        for (number, target, bytes) in std::mem::take(&mut self.stragglers) {
            if let Some(pair) = self.queues.get(&number).filter(|pair| !pair.is_stopped) {
                self.write(pair.nic, target, bytes);
            }
        }
    }

    pub fn stop(&mut self, number: u32) {
        let pair = self.queues.get_mut(&number).unwrap();
        pair.is_stopped = true;
        let requests = pair.pending.drain(..).map(|request| request.id);
        for id in requests.chain(pair.receives.drain(..).map(|(id, _)| id)) {
            let outcome = Err("flushed".into());
            pair.completions.push((Done { id, outcome }, 0));
        }
    }

    /// The payload bytes that a NIC has been asked to write.
    pub fn bytes_from(&self, nic: usize) -> u64 {
        let own = self.requests.iter().filter(|(from, _)| *from == nic);
        let lengths = own.map(|(_, request)| u64::from(request.local.bytes));
        lengths.filter(|&bytes| bytes > 64).sum()
    }

    fn step(&mut self, number: u32) -> bool {
        let pair = &self.queues[&number];
        let Some(&request) = pair.pending.front() else {
            return false;
        };
        let from = pair.nic;
        let route = pair.route.expect("a connected queue");
        let peer = self.queues.get(&route.queue).filter(|p| !p.is_stopped);
        // A peer that has gone is as silent as one that is slow, for longer than a test lasts.
        let Some(peer) = peer.filter(|peer| peer.route.is_some()) else {
            return false;
        };
        let needs_a_receive = matches!(request.verb, Verb::Send | Verb::Write(_, Some(_)));
        if needs_a_receive && peer.receives.is_empty() {
            return false;
        }
        let to = peer.nic;
        let in_use = |pair: &Pair| pair.ece.filter(|_| pair.has_set_ece);
        assert_eq!(in_use(pair), in_use(peer), "the ends' options differ");
        let back = peer.route.expect("a connected peer");
        assert!(self.nics[from].reaches(&self.nics[to], &route), "{route:?}");
        let mirrored = (back.queue, back.mtu, back.first_packet);
        assert_eq!(mirrored, (number, route.mtu, route.first_packet));
        assert!(request.local.bytes <= self.nics[from].longest.min(self.nics[to].longest));

        let mut arrives = true;
        let mut is_acknowledged = true;
        for nic in if from == to {
            vec![from]
        } else {
            vec![from, to]
        } {
            match &mut self.nics[nic].cut {
                None => {}
                Some(Cut {
                    after: after @ 1.., ..
                }) => *after -= 1,
                Some(cut) => {
                    arrives &= std::mem::take(&mut cut.loses_only_the_ack);
                    is_acknowledged = false;
                }
            }
        }
        match request.verb {
            _ if arrives => self.deliver(from, route.queue, request),
            Verb::Write(target, _) => {
                let bytes = self.read(from, request.local);
                self.stragglers.push((route.queue, target, bytes));
            }
            _ => {}
        }
        let pair = self.queues.get_mut(&number).unwrap();
        pair.pending.pop_front();
        pair.unsignalled += 1;
        let (id, outcome) = (request.id, Ok(None));
        if !is_acknowledged {
            let outcome = Err("retry counter exceeded".into());
            pair.completions.push((Done { id, outcome }, 0));
            self.stop(number);
        } else if request.is_signalled {
            let freed = std::mem::take(&mut pair.unsignalled);
            pair.completions.push((Done { id, outcome }, freed));
        }
        true
    }

    fn deliver(&mut self, from: usize, queue: u32, request: Request) {
        let to = self.queues[&queue].nic;
        let bytes = self.read(from, request.local);
        let immediate = match request.verb {
            Verb::Read(Remote { address, key }) => {
                assert_eq!(self.check(to, key, address, 1), Access::DeviceTarget);
                let mut own = self.unflushed.iter().filter(|(nic, ..)| *nic == to);
                let is_fenced = own.next_back().is_some_and(|write| write.1 == address)
                    && !self.regions[&key].1.is_relaxed;
                if self.nics[to].flushes_by_write && !is_fenced {
                    return;
                }
                let own = self.unflushed.extract_if(.., |(nic, ..)| *nic == to);
                return own.for_each(|(_, address, bytes)| store(address, &bytes));
            }
            Verb::Write(target, None) => return self.write(to, target, bytes),
            Verb::Write(target, immediate) => {
                self.write(to, target, bytes);
                immediate
            }
            Verb::Send => {
                let (_, Span { address, key, .. }) = self.queues[&queue].receives[0];
                self.write(to, Remote { address, key }, bytes);
                None
            }
        };
        let peer = self.queues.get_mut(&queue).unwrap();
        let id = peer.receives.pop_front().unwrap().0;
        let outcome = Ok(immediate);
        peer.completions.push((Done { id, outcome }, 0));
    }

    fn read(&self, nic: usize, span: Span) -> Vec<u8> {
        self.check(nic, span.key, span.address, span.bytes.into());
        let start = (span.address & !DEVICE) as *const u8;
        // SAFETY: it lies in a region, whose owner keeps it valid.
        unsafe { std::slice::from_raw_parts(start, span.bytes as usize) }.to_vec()
    }

    fn write(&mut self, nic: usize, Remote { address, key }: Remote, bytes: Vec<u8>) {
        let access = self.check(nic, key, address, bytes.len() as u64);
        assert_ne!(access, Access::Source);
        match address & DEVICE {
            0 => store(address, &bytes),
            _ => self.unflushed.push((nic, address, bytes)),
        }
    }

    fn check(&self, nic: usize, key: u32, address: u64, bytes: u64) -> Access {
        let (owner, memory, access) = self.regions[&key];
        assert_eq!(owner, nic, "the key is another NIC's");
        assert!(memory.address <= address && address + bytes <= memory.address + memory.bytes);
        access
    }
}

fn store(address: u64, bytes: &[u8]) {
    // SAFETY: it lies in a region, whose owner keeps it valid.
    unsafe { ((address & !DEVICE) as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) }
}
