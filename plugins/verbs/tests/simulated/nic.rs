//! The simulated fabric's NICs, each with one port.

use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::path::PathBuf;
use std::time::Duration;

use anyccl_verbs::adapter::*;

use crate::fabric::{Cut, DEVICE, Fabric, Pair};
use crate::link::until;

const INLINE_BYTES: u32 = 128;

#[derive(Clone, Debug)]
pub struct Nic {
    pub name: String,
    pub gigabits: u64,
    pub is_active: bool,
    /// An InfiniBand port has one.
    pub lid: Option<u16>,
    pub needs_gid: bool,
    pub mtu: u32,
    pub longest: u32,
    pub gids: Vec<Gid>,
    pub pci_folder: Option<PathBuf>,
    pub takes_dma_bufs: bool,
    pub takes_peer_memory: bool,
    pub makes_queues: bool,
    pub has_routes: bool,
    /// Whether it has routes only within its /24.
    pub is_isolated: bool,
    /// How many more tries to connect a queue time out, as when ARP is slow.
    pub slow_routes: u32,
    /// Whether connecting a queue blocks, until this is false.
    pub blocks_routes: bool,
    /// Whether the next poll of a stopped queue finds nothing yet, and returns late.
    pub stalls_a_drain: bool,
    pub cut: Option<Cut>,
    /// What its queues offer.
    pub ece: Option<Ece>,
    /// Whether the device beside it sees relaxed writes only after a strictly ordered one.
    pub flushes_by_write: bool,
    pub events: Vec<Event>,
}

pub fn gid(index: u32, address: &str, is_roce_v2: bool) -> Gid {
    let bytes = match address.parse().unwrap() {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    };
    Gid {
        index,
        bytes,
        is_roce_v2,
    }
}

impl Nic {
    pub fn roce(number: u8) -> Self {
        Self {
            name: format!("nic{number}"),
            gigabits: 100,
            is_active: true,
            lid: None,
            needs_gid: false,
            mtu: 4096,
            longest: 1 << 30,
            gids: vec![gid(3, &format!("192.0.2.{number}"), true)],
            pci_folder: None,
            takes_dma_bufs: true,
            takes_peer_memory: true,
            makes_queues: true,
            has_routes: true,
            is_isolated: false,
            slow_routes: 0,
            blocks_routes: false,
            stalls_a_drain: false,
            cut: None,
            ece: None,
            flushes_by_write: false,
            events: Vec::new(),
        }
    }

    pub fn infiniband(number: u8) -> Self {
        Self {
            lid: Some(100 + u16::from(number)),
            gids: vec![gid(0, &format!("fe80::{number}"), false)],
            ..Self::roce(number)
        }
    }

    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn subnet(&self) -> &[u8] {
        &self.gids[0].bytes[6..8]
    }

    /// Whether a packet with this route gets from here to `other`.
    pub fn reaches(&self, other: &Self, route: &Route) -> bool {
        let by_gid = route.global.is_some_and(|(index, to)| {
            let is_ipv4 = |bytes| Ipv6Addr::from(bytes).to_ipv4_mapped().is_some();
            let from = self.gids.iter().find(|gid| gid.index == u32::from(index));
            from.is_some_and(|from| is_ipv4(from.bytes) == is_ipv4(to))
                && other.gids.iter().any(|gid| gid.bytes == to)
        });
        let is_addressed = match other.lid {
            Some(_) if self.subnet() != other.subnet() => {
                by_gid && other.gids.last().unwrap().bytes[4..6] == route.lid.to_be_bytes()
            }
            Some(lid) => route.lid == lid && (by_gid || !self.needs_gid && !other.needs_gid),
            None => by_gid,
        };
        is_addressed && route.mtu <= self.mtu.min(other.mtu)
    }
}

/// Plugs a NIC into the fabric.
pub fn plug(fabric: &Fabric, nic: Nic) -> Box<dyn Adapter> {
    let name = nic.name.clone();
    let mut state = fabric.lock();
    state.nics.push(nic);
    let fabric = fabric.clone();
    let index = state.nics.len() - 1;
    Box::new(Plugged {
        fabric,
        index,
        name,
    })
}

struct Plugged {
    fabric: Fabric,
    index: usize,
    name: String,
}

/// With its key.
struct Region(Fabric, u32);
/// With its number.
struct Handle(Fabric, u32);

impl Plugged {
    fn nic(&self) -> Nic {
        self.fabric.lock().nics[self.index].clone()
    }
}

impl Adapter for Plugged {
    fn name(&self) -> &str {
        &self.name
    }

    fn pci_folder(&self) -> Option<PathBuf> {
        self.nic().pci_folder
    }

    fn port_count(&self) -> u8 {
        1
    }

    fn port(&self, _: u8) -> io::Result<PortState> {
        let nic = self.nic();
        Ok(PortState {
            is_active: nic.is_active,
            is_ethernet: nic.lid.is_none(),
            needs_gid: nic.needs_gid,
            lid: nic.lid.unwrap_or(0),
            mtu: nic.mtu,
            longest: nic.longest,
            speed: nic.gigabits * 125_000_000,
        })
    }

    fn gids(&self, _: u8) -> io::Result<Vec<Gid>> {
        Ok(self.nic().gids)
    }

    fn event(&self) -> Option<Event> {
        self.fabric.lock().nics[self.index].events.pop()
    }

    unsafe fn register(&self, memory: Memory, access: Access) -> io::Result<Box<dyn Registration>> {
        let nic = self.nic();
        match (memory.address & DEVICE, memory.dma_buf) {
            (_, Some(_)) if !nic.takes_dma_bufs => return Err(refusal(libc::EOPNOTSUPP)),
            (DEVICE, None) if !nic.takes_peer_memory => return Err(refusal(libc::EFAULT)),
            _ => assert!(memory.bytes > 0),
        }
        let mut state = self.fabric.lock();
        state.next_number += 1;
        let key = state.next_number;
        state.regions.insert(key, (self.index, memory, access));
        Ok(Box::new(Region(self.fabric.clone(), key)))
    }

    fn queue(&self, _: u8, pkey: u16, requests: u32, _: u32) -> io::Result<Box<dyn Queue>> {
        if !self.nic().makes_queues {
            return Err(refusal(libc::EOPNOTSUPP));
        }
        let mut state = self.fabric.lock();
        state.next_number += 1;
        let pair = Pair {
            nic: self.index,
            pkey,
            ece: state.nics[self.index].ece,
            free_places: requests,
            ..Pair::default()
        };
        let number = state.next_number;
        state.queues.insert(number, pair);
        Ok(Box::new(Handle(self.fabric.clone(), number)))
    }
}

impl Registration for Region {
    fn local_key(&self) -> u32 {
        self.1
    }

    fn remote_key(&self) -> u32 {
        self.1
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.0.lock().regions.remove(&self.1);
    }
}

impl Queue for Handle {
    fn number(&self) -> u32 {
        self.1
    }

    fn inline_bytes(&self) -> u32 {
        INLINE_BYTES
    }

    fn ece(&self) -> io::Result<Ece> {
        (self.0.lock().queues[&self.1].ece).ok_or(refusal(libc::EOPNOTSUPP))
    }

    fn set_ece(&mut self, [vendor, options, _]: Ece) -> io::Result<()> {
        let mut state = self.0.lock();
        let pair = state.queues.get_mut(&self.1).unwrap();
        assert!(pair.route.is_none());
        let own = pair.ece.as_mut().filter(|own| own[0] == vendor);
        own.ok_or(refusal(libc::EINVAL))?[1] &= options;
        pair.has_set_ece = true;
        Ok(())
    }

    fn connect(&mut self, route: &Route) -> io::Result<()> {
        let nic = self.0.lock().queues[&self.1].nic;
        until(|| Ok((!self.0.lock().nics[nic].blocks_routes).then_some(()))).unwrap();
        let mut state = self.0.lock();
        if let left @ 1.. = &mut state.nics[nic].slow_routes {
            *left -= 1;
            return Err(refusal(libc::ETIMEDOUT));
        }
        let own = &state.nics[nic];
        let is_far = |(_, to): (u8, [u8; 16])| to[..15] != own.gids[0].bytes[..15];
        if !own.has_routes || own.is_isolated && route.global.is_some_and(is_far) {
            return Err(refusal(libc::ENETUNREACH));
        }
        state.routes.push((nic, *route));
        state.queues.get_mut(&self.1).unwrap().route = Some(*route);
        state.run();
        Ok(())
    }

    unsafe fn post(&mut self, requests: &[Request]) -> io::Result<()> {
        let state = &mut *self.0.lock();
        let pair = state.queues.get_mut(&self.1).unwrap();
        for &request in requests {
            let Span { address, bytes, .. } = request.local;
            assert!(!request.is_inline || bytes <= INLINE_BYTES && address & DEVICE == 0);
            pair.free_places = pair.free_places.checked_sub(1).expect("room in the queue");
            pair.pending.push_back(request);
            state.requests.push((pair.nic, request));
        }
        if pair.is_stopped {
            state.stop(self.1);
        }
        state.run();
        Ok(())
    }

    unsafe fn post_receive(&mut self, id: u64, buffer: Span) -> io::Result<()> {
        let mut state = self.0.lock();
        let pair = state.queues.get_mut(&self.1).unwrap();
        pair.receives.push_back((id, buffer));
        if pair.is_stopped {
            state.stop(self.1);
        }
        state.run();
        Ok(())
    }

    fn poll(&mut self, completions: &mut Vec<Done>) -> io::Result<()> {
        let mut state = self.0.lock();
        let Pair {
            nic, is_stopped, ..
        } = state.queues[&self.1];
        if is_stopped && std::mem::take(&mut state.nics[nic].stalls_a_drain) {
            drop(state);
            std::thread::sleep(Duration::from_millis(300));
            return Ok(());
        }
        let pair = state.queues.get_mut(&self.1).unwrap();
        for (done, freed) in pair.completions.drain(..) {
            pair.free_places += freed;
            completions.push(done);
        }
        Ok(())
    }

    fn stop(&mut self) -> io::Result<()> {
        self.0.lock().stop(self.1);
        Ok(())
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.0.lock().queues.remove(&self.1);
    }
}

fn refusal(code: i32) -> io::Error {
    io::Error::from_raw_os_error(code)
}
