//! The notes that a front end exchanges over the control plane, such as the tags of its messages.

use anyccl_planner::Rank;
use parking_lot::Mutex;

type Receiver = Box<dyn FnMut(Rank, Vec<u8>) + Send>;

/// What lies between the front end and the control thread.
#[derive(Default)]
pub(crate) struct Notes {
    outgoing: Mutex<Vec<(Rank, Vec<u8>)>>,
    incoming: Mutex<Incoming>,
}

#[derive(Default)]
struct Incoming {
    receiver: Option<Receiver>,
    /// What has come while there was no receiver.
    kept: Vec<(Rank, Vec<u8>)>,
}

impl Notes {
    pub fn send(&self, rank: Rank, note: &[u8]) {
        self.outgoing.lock().push((rank, note.to_vec()));
    }

    pub fn take_outgoing(&self) -> Vec<(Rank, Vec<u8>)> {
        std::mem::take(&mut self.outgoing.lock())
    }

    pub fn set_receiver(&self, mut receiver: Receiver) {
        let mut incoming = self.incoming.lock();
        for (rank, note) in incoming.kept.drain(..) {
            receiver(rank, note);
        }
        incoming.receiver = Some(receiver);
    }

    pub fn deliver(&self, rank: Rank, note: Vec<u8>) {
        let incoming = &mut *self.incoming.lock();
        match &mut incoming.receiver {
            Some(receiver) => receiver(rank, note),
            None => incoming.kept.push((rank, note)),
        }
    }
}
