//! A connection between two simulated hosts.

use std::ptr::NonNull;
use std::time::{Duration, Instant};

use anyccl_plugin_api::abi::{Completion, Credentials, Greeting};
use anyccl_plugin_api::{Host, Messages, Net, Result};
use anyccl_verbs::{Connection, Rdma, Region};

use crate::fabric::Fabric;
use crate::nic::{Nic, plug};

pub const CREDENTIALS: Credentials = Credentials {
    key: [7; _],
    flags: 0,
};
pub const GREETING: Greeting = Greeting { bytes: [9; _] };
const MEMORY_BYTES: usize = 4 << 20;
/// What memory holds where no message belongs. No message has this byte.
const BLANK: u8 = 255;

/// The fabric numbers its NICs in order, the sender's first.
pub struct Link<const IS_ETHERNET: bool = true> {
    pub sender: End<IS_ETHERNET>,
    pub receiver: End<IS_ETHERNET>,
    pub fabric: Fabric,
}

pub struct End<const IS_ETHERNET: bool> {
    pub connection: Option<Connection>,
    pub region: Region,
    pub memory: Vec<u8>,
    pub net: Rdma<IS_ETHERNET>,
    completed: Vec<Completion>,
}

pub fn open<const IS_ETHERNET: bool>(
    fabric: &Fabric,
    nics: Vec<Nic>,
    options: &[(&str, &str)],
) -> Result<Rdma<IS_ETHERNET>> {
    // The first value of an option counts.
    let options = options.iter().chain(&[("interfaces", "lo=127.0.0.1")]);
    let host = options.fold(Host::default(), |host, (name, value)| {
        host.with(name, value)
    });
    let adapters = nics.into_iter().map(|nic| Ok(plug(fabric, nic)));
    Rdma::on(&host, adapters.collect())
}

/// The sender is established before the receiver is called at all.
pub fn connect<N: Net>([(from, own), (to, port)]: [(&N, usize); 2]) -> Result<[N::Connection; 2]> {
    let (mut listener, address) = to.listen(port, &CREDENTIALS)?;
    let mut sending = from.connect(own, &CREDENTIALS, &address, &GREETING)?;
    until(|| from.established(&mut sending).map(|is| is.then_some(())))?;
    let (receiving, greeting) = until(|| to.accept(&mut listener))?;
    assert_eq!(greeting, GREETING);
    Ok([sending, receiving])
}

#[track_caller]
pub fn until<T>(mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt()? {
            return Ok(value);
        }
        assert!(start.elapsed() < Duration::from_secs(60), "it hangs");
        std::thread::sleep(Duration::from_micros(100));
    }
}

pub fn pattern(seed: usize, bytes: usize) -> Vec<u8> {
    let period: Vec<_> = (0..251).map(|at| ((at + 17 * seed) % 251) as u8).collect();
    let mut pattern = period.repeat(bytes.div_ceil(251));
    pattern.truncate(bytes);
    pattern
}

impl Link {
    /// RoCE NICs of these speeds.
    pub fn of(sender: &[u64], receiver: &[u64]) -> Self {
        let mut nics: Vec<_> = (0..)
            .zip([sender, receiver].concat())
            .map(|(number, gigabits)| Nic::roce(number).with(|nic| nic.gigabits = gigabits))
            .collect();
        let theirs = nics.split_off(sender.len());
        Self::new(nics, theirs, &[])
    }
}

impl<const IS_ETHERNET: bool> Link<IS_ETHERNET> {
    pub fn new(sender: Vec<Nic>, receiver: Vec<Nic>, options: &[(&str, &str)]) -> Self {
        let fabric = Fabric::default();
        let nets = [sender, receiver].map(|nics| open(&fabric, nics, options).unwrap());
        Self::between(fabric, nets, 0)
    }

    pub fn between(fabric: Fabric, nets: [Rdma<IS_ETHERNET>; 2], port: usize) -> Self {
        Self::at(fabric, nets, [port; 2])
    }

    pub fn at(fabric: Fabric, [from, to]: [Rdma<IS_ETHERNET>; 2], ports: [usize; 2]) -> Self {
        let [sending, receiving] = connect([(&from, ports[0]), (&to, ports[1])]).unwrap();
        Self {
            sender: End::new(from, sending),
            receiver: End::new(to, receiving),
            fabric,
        }
    }

    /// Moves messages of these sizes, four at a time. Each buffer is checked and blanked as it
    /// comes back, and must stay blank.
    pub fn transfer(&mut self, sizes: &[usize]) -> Result<()> {
        let capacity = MEMORY_BYTES / 4;
        let at = |number: usize| number % 4 * capacity;
        let ([mut sent, mut freed], [mut posted, mut received]) = ([0; 2], [0; 2]);
        until(|| {
            while sent < sizes.len().min(freed + 4) {
                let message = pattern(sent, sizes[sent]);
                assert!(self.sender.send(at(sent), &message, !(sent as u64))?);
                sent += 1;
            }
            while posted < sizes.len().min(received + 4) {
                assert!(self.receiver.receive(at(posted), capacity)?);
                posted += 1;
            }
            let expected = |number: usize| Completion {
                tag: !(number as u64),
                bytes: sizes[number] as u64,
            };
            // As in the core, an end with nothing pending is not called.
            while freed < sent
                && let Some(completion) = self.sender.test()?
            {
                assert_eq!(completion, expected(freed));
                self.sender.memory[at(freed)..][..sizes[freed]].fill(BLANK);
                freed += 1;
            }
            while received < posted
                && let Some(completion) = self.receiver.test()?
            {
                assert_eq!(completion, expected(received));
                let buffer = &mut self.receiver.memory[at(received)..][..sizes[received]];
                assert!(*buffer == pattern(received, sizes[received]), "{received}");
                buffer.fill(BLANK);
                received += 1;
            }
            Ok((freed.min(received) == sizes.len()).then_some(()))
        })?;
        self.fabric.lock().release_stragglers();
        assert!(
            self.receiver.memory == vec![BLANK; MEMORY_BYTES],
            "a late write"
        );
        Ok(())
    }
}

impl<const IS_ETHERNET: bool> End<IS_ETHERNET> {
    fn new(net: Rdma<IS_ETHERNET>, mut connection: Connection) -> Self {
        let mut memory = vec![BLANK; MEMORY_BYTES];
        // SAFETY: the memory is dropped after the region.
        let region = unsafe { net.register_memory(&mut connection, (&mut memory[..]).into()) };
        Self {
            connection: Some(connection),
            region: region.unwrap(),
            memory,
            net,
            completed: Vec::new(),
        }
    }

    pub fn send(&mut self, at: usize, message: &[u8], tag: u64) -> Result<bool> {
        let buffer = &mut self.memory[at..][..message.len()];
        buffer.copy_from_slice(message);
        let connection = self.connection.as_mut().unwrap();
        // SAFETY: the memory is dropped after the connection.
        unsafe { (self.net).isend(connection, buffer.into(), Some(&self.region), tag) }
    }

    pub fn receive(&mut self, at: usize, capacity: usize) -> Result<bool> {
        let buffer = NonNull::from(&mut self.memory[at..][..capacity]);
        let connection = self.connection.as_mut().unwrap();
        // SAFETY: the memory is dropped after the connection.
        unsafe { self.net.irecv(connection, buffer, Some(&self.region)) }
    }

    pub fn test(&mut self) -> Result<Option<Completion>> {
        if self.completed.is_empty() {
            let (connection, mut room) =
                (self.connection.as_mut().unwrap(), [Default::default(); 3]);
            let count = self.net.test(connection, &mut room)?;
            self.completed.extend(room[..count].iter().rev());
        }
        Ok(self.completed.pop())
    }

    pub fn wait(&mut self) -> Result<Completion> {
        until(|| self.test())
    }
}
