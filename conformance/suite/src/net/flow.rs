//! Messages that both ends know in advance, so that every completion and byte can be checked.

use anyccl_plugin_api::Result;
use anyccl_plugin_api::abi::{Completion, LINK_SLOTS};

use super::table::{Connection, Handle, NO_REGION};
use crate::compare::assert_elements;
use crate::pages::{Pages, difference, fill};
use crate::wait::eventually;

const GUARD: usize = 128;
/// No message holds this byte.
pub(super) const POISON: u8 = 0xfe;

#[derive(Clone)]
pub(super) struct Script {
    /// The lengths of the messages, which repeat.
    pub sizes: Vec<usize>,
    pub count: usize,
    /// The most operations that an end has pending.
    pub window: usize,
    /// How much larger than its message a receiver's buffer is.
    pub slack: isize,
    /// The capacity that `test` gets.
    pub batch: usize,
    pub is_aligned: bool,
    pub is_registered: bool,
    pub seed: usize,
}

/// One end, with a ring of buffers between guards.
pub(super) struct End<'a> {
    /// Dropped before the memory.
    pub connection: Connection<'a>,
    pub memory: Pages,
    pub script: Script,
    pub posted: usize,
    pub done: usize,
    prepared: usize,
    region: Handle,
    sends: bool,
}

pub(super) struct Flow<'a> {
    pub sender: End<'a>,
    pub receiver: End<'a>,
}

impl Script {
    pub fn of(sizes: &[usize], count: usize) -> Self {
        Self {
            sizes: sizes.to_vec(),
            count,
            window: LINK_SLOTS.min(count),
            slack: 0,
            batch: LINK_SLOTS,
            is_aligned: true,
            is_registered: true,
            seed: 0,
        }
    }

    fn size(&self, n: usize) -> usize {
        self.sizes[n % self.sizes.len()]
    }

    /// Tags use all 64 bits, and are in no order.
    fn tag(&self, n: usize) -> u64 {
        ((n + self.seed) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }

    fn stride(&self) -> usize {
        let longest = self.sizes.iter().max().unwrap() + self.slack.max(0) as usize;
        longest.next_multiple_of(GUARD) + 3 * GUARD
    }
}

impl<'a> End<'a> {
    pub fn sender(connection: Connection<'a>, script: &Script) -> Self {
        Self::new(connection, script, true).unwrap()
    }

    pub fn receiver(connection: Connection<'a>, script: &Script) -> Self {
        Self::new(connection, script, false).unwrap()
    }

    pub fn new(connection: Connection<'a>, script: &Script, sends: bool) -> Result<Self> {
        let mut end = Self {
            connection,
            memory: Pages::new(script.window * script.stride()),
            script: script.clone(),
            posted: 0,
            done: 0,
            prepared: 0,
            region: NO_REGION,
            sends,
        };
        if script.is_registered {
            end.register()?;
        }
        Ok(end)
    }

    /// Goes on in other memory, and frees the old region. Nothing may be pending.
    pub fn move_house(&mut self) {
        self.connection.deregister();
        self.memory = Pages::new(self.memory.bytes);
        self.register().unwrap();
    }

    fn register(&mut self) -> Result<()> {
        let address = self.memory.address();
        let bytes = self.memory.bytes;
        // SAFETY: the memory outlives the connection.
        self.region = unsafe { self.connection.register(address, bytes) }?;
        Ok(())
    }

    pub fn is_done(&self) -> bool {
        self.done == self.script.count
    }

    /// Posts what the window and the plugin take.
    pub fn post(&mut self) -> Result<()> {
        while self.posted < self.script.count.min(self.done + self.script.window) {
            let n = self.posted;
            let (offset, bytes) = self.place(n);
            if self.prepared == n {
                self.prepared += 1;
                let slot = self.memory.part(offset - GUARD, bytes + 2 * GUARD);
                slot.fill(POISON);
                if self.sends {
                    fill(&mut slot[GUARD..][..bytes], n + self.script.seed);
                }
            }
            let at = self.memory.address() + offset as u64;
            let tag = self.script.tag(n);
            // SAFETY: the buffer is left alone until its operation completes.
            let taken = unsafe {
                match self.sends {
                    true => self.connection.send(at, bytes, self.region, tag),
                    false => self.connection.receive(at, bytes, self.region),
                }
            };
            if !taken? {
                break;
            }
            self.posted += 1;
        }
        Ok(())
    }

    /// Tests once, checks what has completed, and returns whether there was any.
    pub fn poll(&mut self) -> Result<bool> {
        let completions = self.connection.test(self.script.batch)?;
        completions.iter().for_each(|&each| self.complete(each));
        Ok(!completions.is_empty())
    }

    /// Posts and polls, and returns whether the script has ended.
    pub fn turn(&mut self) -> Result<bool> {
        if let Err(error) = self.post() {
            // What completed before the failure is still to be reported.
            while self.poll()? {}
            return Err(error);
        }
        self.poll().map(|_| self.is_done())
    }

    /// Runs this end alone to the end of its script.
    pub fn finish(&mut self) {
        eventually("all of an end's messages complete", || self.turn().unwrap());
    }

    pub fn assert_guards(&mut self, n: usize) {
        let (offset, bytes) = self.place(n);
        for (side, guard) in [("before", offset - GUARD), ("after", offset + bytes)] {
            let what =
                format_args!("a buffer of {bytes} bytes was written out of bounds, {side} it");
            assert_elements(what, self.memory.part(guard, GUARD), &[POISON; GUARD]);
        }
    }

    /// The offset and size of the buffer of message `n`.
    fn place(&self, n: usize) -> (usize, usize) {
        let (skew, slack) = match self.sends {
            true => (n * 5, 0),
            false => (n * 3 + 1, self.script.slack),
        };
        let skew = if self.script.is_aligned { 0 } else { skew % 64 };
        let offset = n % self.script.window * self.script.stride() + GUARD + skew;
        (offset, self.script.size(n).saturating_add_signed(slack))
    }

    fn complete(&mut self, completion: Completion) {
        let n = self.done;
        let what = if self.sends { "send" } else { "receive" };
        assert!(n < self.posted, "a {what} completed that was never posted");
        let ((offset, capacity), size) = (self.place(n), self.script.size(n));
        assert!(
            size <= capacity,
            "{size} bytes were received into {capacity}"
        );
        let tag = self.script.tag(n);
        let bytes = size as u64;
        assert!(
            completion == Completion { tag, bytes },
            "{what} {n} has tag {tag:#x} and {bytes} bytes, but completed with tag {:#x} and {} \
             bytes: it was lost, reordered or cut",
            completion.tag,
            completion.bytes
        );
        self.assert_guards(n);
        let buffer = self.memory.part(offset, size);
        if let Some(difference) = difference(buffer, n + self.script.seed) {
            panic!("when {what} {n} completed, its data was wrong: {difference}");
        }
        // The buffer is ours again.
        buffer.fill(POISON);
        self.done += 1;
    }
}

impl<'a> Flow<'a> {
    pub fn new(from: Connection<'a>, to: Connection<'a>, script: &Script) -> Self {
        Self {
            sender: End::sender(from, script),
            receiver: End::receiver(to, script),
        }
    }

    /// The two ends, with the sender first or last.
    pub fn ends(&mut self, sender_is_first: bool) -> [&mut End<'a>; 2] {
        match sender_is_first {
            true => [&mut self.sender, &mut self.receiver],
            false => [&mut self.receiver, &mut self.sender],
        }
    }

    /// Turns both ends, and returns whether the script has ended.
    pub fn turn(&mut self) -> bool {
        self.sender.turn().unwrap() & self.receiver.turn().unwrap()
    }

    /// Has both ends go on for that many more messages.
    pub fn extend(&mut self, count: usize) {
        self.sender.script.count += count;
        self.receiver.script.count += count;
    }

    pub fn finish(&mut self) {
        // The deadline starts anew with each completion.
        while !self.turn() {
            let before = (self.sender.done, self.receiver.done);
            let what = format!(
                "another message completes, after {} sends and {} receives",
                before.0, before.1
            );
            eventually(&what, || {
                self.turn() || (self.sender.done, self.receiver.done) != before
            });
        }
    }
}
