//! Makes what NICs have written visible to a GPU.
//!
//! A completion goes to host memory, and can overtake the data on its way to the device. A read
//! cannot, so each NIC that has written reads a byte back, through a queue connected to itself.
//! Some devices need a strictly ordered write before that, to memory that was lent for it.

use anyccl_plugin_api::{Error, Result};

use crate::adapter::{Done, Queue, Remote, Request, Span, Verb};
use crate::memory::Scratch;
use crate::options::Options;
use crate::port::Port;
use crate::region::{Keys, Refusal};
use crate::wire::ENTRY_BYTES;

#[derive(Default)]
pub(crate) struct Flush {
    /// One for each of the connection's ports, until it fails.
    readers: Vec<Option<Reader>>,
    /// A bit for each port that has yet to read, and for each whose read is under way.
    due: u8,
    reading: u8,
    /// Why a reader last failed.
    problem: String,
    completions: Vec<Done>,
}

struct Reader {
    /// Dropped before `sink`.
    queue: Box<dyn Queue>,
    sink: Scratch,
}

impl Flush {
    /// A spare port that makes no reader is added to `refusals`.
    pub fn new(ports: &[Port], options: &Options, refusals: &mut Vec<Refusal>) -> Result<Self> {
        let reader = |(index, port): (usize, &Port)| {
            let own = &port.address;
            let name = &port.address.name;
            let make = || {
                let sink = Scratch::new(&port.nic, ENTRY_BYTES)?;
                let mut queue = port.queue(2, 1)?;
                queue.connect(&own.route(own, queue.number(), 0, options))?;
                std::io::Result::Ok(Some(Reader { queue, sink }))
            };
            let failed = |e| Error::failed(format!("{name} makes no queue for flushes: {e}"));
            match make().map_err(failed) {
                Err(error) if own.is_spare => {
                    refusals.push((index, error));
                    Ok(None)
                }
                made => made,
            }
        };
        let readers = ports.iter().enumerate().map(reader);
        Ok(Self {
            readers: readers.collect::<Result<_>>()?,
            ..Self::default()
        })
    }

    /// Never reads through this port again.
    pub fn leave_out(&mut self, port: usize) {
        self.readers[port] = None;
    }

    pub fn is_idle(&self) -> bool {
        self.due | self.reading == 0
    }

    /// Starts a flush of the ports whose bits are set.
    pub fn begin(&mut self, ports: u8) {
        self.due = ports;
    }

    /// Returns whether the flush is over. `address` is on the device, and `keys` are its region's.
    pub fn advance(&mut self, address: u64, keys: &Keys, writes: bool) -> Result<bool> {
        for port in 0..self.readers.len() {
            let key = keys.remote_keys[port];
            let Err(problem) = self.advance_one(port, Remote { address, key }, writes) else {
                continue;
            };
            self.problem = problem.unwrap_or(std::mem::take(&mut self.problem));
            self.readers[port] = None;
            self.reading &= !(1 << port);
            // Its writes are as old as a time-out by now, and another port's read follows them.
            let Some(other) = self.readers.iter().position(Option::is_some) else {
                self.due |= 1 << port;
                let problem = &self.problem;
                return Err(Error::failed(format!("no port can flush: {problem}")));
            };
            self.due = self.due & !(1 << port) | 1 << other;
        }
        Ok(self.is_idle())
    }

    /// An error has no text if the reader had failed before.
    fn advance_one(&mut self, port: usize, at: Remote, writes: bool) -> Result<(), Option<String>> {
        let bit = 1 << port;
        if (self.due | self.reading) & bit == 0 {
            return Ok(());
        }
        let Reader { queue, sink } = self.readers[port].as_mut().ok_or(None)?;
        if self.reading & bit == 0 {
            let read = Request {
                id: 0,
                verb: Verb::Read(at),
                local: Span {
                    bytes: 1,
                    ..sink.span(0)
                },
                is_inline: false,
                is_signalled: true,
            };
            let write = Request {
                verb: Verb::Write(at, None),
                is_signalled: false,
                ..read
            };
            // SAFETY: the sink outlives the queue.
            unsafe { queue.post(&[write, read][usize::from(!writes)..]) }
                .map_err(|error| error.to_string())?;
            (self.due, self.reading) = (self.due & !bit, self.reading | bit);
        }
        (queue.poll(&mut self.completions)).map_err(|error| error.to_string())?;
        if let Some(done) = self.completions.pop() {
            done.outcome?;
            self.reading &= !bit;
        }
        Ok(())
    }
}
