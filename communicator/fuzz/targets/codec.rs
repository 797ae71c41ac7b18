//! Any bytes as a frame, and as a chunk.

#![no_main]

use std::cell::RefCell;

use anyccl_codec::{Codec, Instructions};

thread_local! {
    static CODECS: RefCell<Vec<Codec>> =
        RefCell::new(Instructions::available().into_iter().map(Codec::new).collect());
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&length, frame)) = bytes.split_first_chunk() else {
        return;
    };
    CODECS.with_borrow_mut(|codecs| {
        for codec in codecs {
            // The check comes last, so every form is read whatever it says.
            let _ = codec.decode(frame, &mut vec![0; usize::from(u16::from_le_bytes(length))]);
            let chunk = frame.repeat(1 + usize::from(length[0] % 8));
            let (frame, mut found) = (codec.encode(&chunk).to_vec(), vec![0; chunk.len()]);
            codec.decode(&frame, &mut found).unwrap();
            assert!(found == chunk);
        }
    });
});
