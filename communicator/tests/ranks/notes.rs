//! The notes that a front end sends over the control plane.

use std::sync::{Barrier, mpsc};

use anyccl::{ErrorKind, Rank};

use crate::cluster::{Cluster, assert_error};

#[test]
fn notes_arrive_in_order_also_before_their_receiver_and_after_a_failure() {
    let turn = Barrier::new(2);
    Cluster::on_cpu(2).run(move |comm| {
        let peer = Rank(1 - comm.rank().0);
        let notes = [&b"first"[..], b"", &[0; 5000], b"last"];
        for note in &notes[..3] {
            comm.send_note(peer, note).unwrap();
        }
        for nobody in [comm.rank(), Rank(2)] {
            let result = comm.send_note(nobody, b"");
            assert_error(&result, ErrorKind::InvalidArgument, "cannot send a note");
        }
        comm.barrier().unwrap();
        turn.wait();
        comm.fail("a test");
        comm.send_note(peer, notes[3]).unwrap();

        let (sender, inbox) = mpsc::channel();
        comm.receive_notes(move |rank, note| sender.send((rank, note)).unwrap());
        for note in notes {
            assert_eq!(inbox.recv().unwrap(), (peer, note.to_vec()));
        }
        turn.wait();
    });
}
