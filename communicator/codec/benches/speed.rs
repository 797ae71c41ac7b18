//! `cargo bench -p anyccl-codec -- FILE...` gives the codec's ratio and speed on one core, for each
//! file of raw tensors and each set of instructions.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyccl_codec::{Codec, Instructions};

const CHUNK: usize = 256 << 10;

fn main() -> std::io::Result<()> {
    println!(
        "Chunks of 256 KiB that are in the cache, as in a link. Speeds are GB/s of the tensor."
    );
    for path in std::env::args().skip(1).filter(|word| word != "--bench") {
        let data = std::fs::read(&path)?;
        for instructions in Instructions::available() {
            let mut codec = Codec::new(instructions);
            let (mut coded, mut times) = (0, [Duration::ZERO; 2]);
            let mut slot = Vec::new();
            for chunk in data.chunks(CHUNK) {
                slot.clear();
                slot.extend(chunk);
                let start = Instant::now();
                let frame = codec.encode(black_box(&slot));
                let bytes = frame.len().min(chunk.len());
                coded += bytes;
                let is_shorter = bytes < chunk.len();
                if is_shorter {
                    slot[..bytes].copy_from_slice(frame);
                }
                let middle = Instant::now();
                if is_shorter {
                    codec.decode_in_place(&mut slot, bytes).unwrap();
                }
                times = [times[0] + (middle - start), times[1] + middle.elapsed()];
                assert!(slot == chunk);
            }
            let [encode, decode] = times.map(|time| data.len() as f64 / time.as_secs_f64() / 1e9);
            let (name, ratio) = (instructions.name(), coded as f64 / data.len() as f64);
            println!(
                "{path} {name:>8}: {ratio:.3} of the size, encode {encode:.1}, decode {decode:.1}"
            );
        }
    }
    Ok(())
}
