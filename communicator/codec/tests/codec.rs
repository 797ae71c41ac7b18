//! The codec gives back every bit, comes near the entropy, and refuses what it did not write.

use anyccl_codec::{Capacity, Codec, Credit, Damaged, Instructions, Trial};
use half::{bf16, f16};
use proptest::collection::vec;
use proptest::prelude::*;

/// Turns a number into the bytes of an element.
type Format = fn(f64) -> Vec<u8>;

const BF16: Format = |x| bf16::from_f64(x).to_le_bytes().into();
const F16: Format = |x| f16::from_f64(x).to_le_bytes().into();
const F32: Format = |x| (x as f32).to_le_bytes().into();
const F64: Format = |x| x.to_le_bytes().into();
const AUTOCAST: Format = |x| bf16::from_f64(x).to_f32().to_le_bytes().into();
const E5M2: Format = |x| vec![f16::from_f64(x).to_le_bytes()[1]];
const TOKENS: Format = |x| ((x.abs() * 1e5) as u64 % 50_257).to_le_bytes().into();
const FORMATS: [Format; 7] = [BF16, F16, F32, F64, AUTOCAST, E5M2, TOKENS];

/// Normal numbers, in rows whose scales differ by up to so many powers of two.
fn tensor(format: Format, bytes: usize, octaves: i32, seed: u64) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(seed);
    let (mut data, mut scale) = (Vec::new(), 0.0);
    for index in 0.. {
        if data.len() >= bytes {
            break;
        }
        if index % 768 == 0 {
            scale = 0.5f64.powi(random.i32(0..=octaves));
        }
        let radius = (-2.0 * (1.0 - random.f64()).ln()).sqrt();
        data.extend(format(
            scale * radius * (std::f64::consts::TAU * random.f64()).cos(),
        ));
    }
    data.truncate(bytes);
    data
}

/// A stretch of a chunk: a tensor with some awkward values, a run, or noise.
fn stretch() -> impl Strategy<Value = Vec<u8>> {
    let bytes = || prop_oneof![0usize..300, 0usize..20_000, 0usize..300_000];
    let floats = (0..FORMATS.len(), bytes(), 0..40, 1usize..5000, any::<u64>());
    let floats = floats.prop_map(|(format, bytes, octaves, period, seed)| {
        let format = FORMATS[format];
        let mut data = tensor(format, bytes, octaves, seed);
        let width = format(0.0).len();
        let mut awkward = [0.0, -0.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN]
            .map(format)
            .to_vec();
        // A NaN with a payload, and a denormal.
        awkward.extend([vec![0xff; width], 1u64.to_le_bytes()[..width].into()]);
        let places = data.chunks_exact_mut(width).step_by(period);
        for (place, value) in places.zip(awkward.iter().cycle().skip(seed as usize % 7)) {
            place.copy_from_slice(value);
        }
        data
    });
    let run = (vec(any::<u8>(), 1..9), bytes());
    let run = run.prop_map(|(unit, bytes)| unit.into_iter().cycle().take(bytes).collect());
    let noise = (bytes(), any::<u8>(), any::<u64>()).prop_map(|(bytes, mask, seed)| {
        let mut random = fastrand::Rng::with_seed(seed);
        (0..bytes).map(|_| random.u8(..) & mask).collect()
    });
    prop_oneof![4 => floats, 1 => run, 1 => noise]
}

fn chunk() -> impl Strategy<Value = Vec<u8>> {
    vec(stretch(), 0..4).prop_map(|stretches| stretches.concat())
}

fn ratio(chunk: &[u8]) -> f64 {
    Codec::default().encode(chunk).len() as f64 / chunk.len() as f64
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(200))]

    #[test]
    fn all_instructions_give_the_same_frame_and_every_bit_back(chunk in chunk(), earlier in stretch()) {
        let frame = Codec::default().encode(&chunk).to_vec();
        prop_assert!(frame.len() <= chunk.len() + 8 + chunk.len() / 10_000);
        for instructions in Instructions::available() {
            let mut codec = Codec::new(instructions);
            // Nothing of it may show in the next frame.
            codec.encode(&earlier);
            prop_assert!(codec.encode(&chunk) == frame, "{}", instructions.name());
            let mut found = vec![0xa5; chunk.len()];
            prop_assert_eq!(codec.decode(&frame, &mut found), Ok(()));
            prop_assert!(found == chunk, "{}", instructions.name());
        }
    }

    #[test]
    fn a_changed_cut_or_longer_frame_is_refused(chunk in chunk(), seed: u64) {
        let frame = Codec::default().encode(&chunk).to_vec();
        let mut random = fastrand::Rng::with_seed(seed);
        let mut out = vec![0; chunk.len()];
        for instructions in Instructions::available() {
            let mut codec = Codec::new(instructions);
            // The forms and their numbers are mostly near the start.
            for reach in [4, 40, frame.len(), frame.len()] {
                let (mut changed, place) = (frame.clone(), random.usize(..reach.min(frame.len())));
                changed[place] ^= 1 << random.u8(..8);
                prop_assert_eq!(codec.decode(&changed, &mut out), Err(Damaged));
                prop_assert_eq!(codec.decode(&frame[..place], &mut out), Err(Damaged));
            }
            prop_assert_eq!(codec.decode(&[&frame[..], &[0]].concat(), &mut out), Err(Damaged));
            prop_assert_eq!(codec.decode(&frame, &mut vec![0; chunk.len() + 1]), Err(Damaged));
            prop_assert_eq!(codec.decode_in_place(&mut out, chunk.len() + 1), Err(Damaged));
        }
    }

    /// Small bytes are the names of forms, so these nest deeply.
    #[test]
    fn made_up_frames_are_refused(start in vec(0u8..8, 0..60), rest in 0u8..8, lines in 0usize..5000) {
        let frame = [start, vec![rest; 400_000]].concat();
        for instructions in Instructions::available() {
            let outcome = Codec::new(instructions).decode(&frame, &mut vec![0; 64 * lines]);
            prop_assert_eq!(outcome, Err(Damaged));
        }
    }
}

#[test]
fn every_sixteen_bit_pattern_survives_among_ordinary_numbers() {
    let mut chunk = tensor(BF16, 16 << 16, 0, 1);
    for (place, bits) in chunk.chunks_mut(16).zip(0..=u16::MAX) {
        place[..2].copy_from_slice(&bits.to_le_bytes());
    }
    for instructions in Instructions::available() {
        let (mut codec, mut slot) = (Codec::new(instructions), chunk.clone());
        let frame = codec.encode(&chunk).to_vec();
        slot[..frame.len()].copy_from_slice(&frame);
        codec.decode_in_place(&mut slot, frame.len()).unwrap();
        assert!(slot == chunk && frame.len() < chunk.len() * 9 / 10);
    }
}

#[test]
fn each_width_is_found_and_coded_near_its_entropy() {
    // The exponent of a normal number has 2.55 bits of entropy, and the other bits have one each.
    let bits = [8.0, 11.0, 24.0, 53.0, 8.0, 3.0].map(|others| others + 2.55);
    for (format, bits) in FORMATS.into_iter().zip(bits.into_iter().chain([17.0])) {
        let width = format(0.0).len();
        // A chunk of plain bytes may start within an element.
        for skipped in [0, 2] {
            let found = ratio(&tensor(format, 1 << 20, 0, 2)[skipped..]) * 8.0 * width as f64;
            assert!(
                found < bits + 0.3 + 0.02 * 8.0 * width as f64,
                "{found} bits for {bits}"
            );
        }
    }
}

#[test]
fn weights_after_a_header_of_odd_length_cost_little_more() {
    assert!(ratio(&tensor(BF16, 1 << 20, 0, 5)[1..]) < 0.69);
}

#[test]
fn rows_of_different_scales_cost_little_more() {
    assert!(ratio(&tensor(BF16, 1 << 20, 20, 3)) < 0.69);
}

#[test]
fn zeros_cost_almost_nothing() {
    assert!(ratio(&[0; 1 << 20]) < 0.003);
    // The gradient of an embedding, of which one row in 16 was used.
    let mut rows = tensor(F32, 3072 * 512, 0, 4);
    for rows in rows.chunks_mut(16 * 3072) {
        rows[3072..].fill(0);
    }
    assert!(ratio(&rows) < 0.06);
}

/// Of 1,000 chunks of 256 KiB: how many are encoded, and how many of those are sent as frames.
fn decisions(credit: &mut Credit, ratio: f64, speed: f64, is_alone: bool) -> (usize, usize) {
    let bytes = 256 << 10;
    let trial = Trial {
        bytes,
        frame_bytes: (bytes as f64 * ratio) as usize,
        seconds: bytes as f64 / 6e9,
        is_alone,
    };
    let capacity = Capacity {
        speed,
        threads: 2.0,
        coders: 2.0,
        copies: true,
    };
    let (mut tried, mut sent) = (0, 0);
    for _ in 0..1000 {
        if credit.allows(bytes, capacity) {
            tried += 1;
            sent += usize::from(credit.settle(trial, capacity));
        }
    }
    (tried, sent)
}

#[test]
fn a_link_compresses_where_that_pays_and_otherwise_seldom_tries() {
    let fresh = |ratio, speed, is_alone| decisions(&mut Credit::default(), ratio, speed, is_alone);
    assert_eq!(fresh(0.67, 125e6, true), (1000, 1000));
    assert_eq!(fresh(0.84, 1.25e9, false), (1000, 1000));
    assert_eq!(fresh(0.34, 12.5e9, false), (0, 0));
    for (ratio, speed, is_alone) in [
        (1.0, 1.25e9, false),
        (0.84, 1.25e9, true),
        (0.67, 2.5e9, false),
    ] {
        let (tried, sent) = fresh(ratio, speed, is_alone);
        let share_of_time = tried as f64 / 6e9 / (1000.0 / speed);
        assert!(
            sent == 0 && tried > 0 && share_of_time < 0.012,
            "{tried} at {speed}"
        );
    }
}

#[test]
fn a_link_follows_its_data_from_noise_to_weights_and_back() {
    let credit = &mut Credit::default();
    assert_eq!(decisions(credit, 1.0, 1.25e9, false).1, 0);
    assert!(decisions(credit, 0.67, 1.25e9, false).1 > 950);
    assert!(decisions(credit, 1.0, 1.25e9, false).0 < 300);
}

#[test]
fn a_rank_whose_cores_are_the_limit_gains_nothing() {
    let trial = Trial {
        bytes: 1_000_000,
        frame_bytes: 670_000,
        seconds: 0.00007,
        is_alone: false,
    };
    let gain = |threads| {
        trial.gain(Capacity {
            speed: 800e6,
            threads,
            coders: 1.0,
            copies: true,
        })
    };
    assert!(gain(0.7) < 0.0 && gain(1.4) > 0.0);
}

#[test]
fn trials_that_were_interrupted_do_not_stop_a_link() {
    let (mut credit, bytes) = (Credit::default(), 256 << 10);
    let capacity = Capacity {
        speed: 1.25e9,
        threads: 2.0,
        coders: 2.0,
        copies: true,
    };
    for chunk in 0..1000 {
        assert!(credit.allows(bytes, capacity), "chunk {chunk}");
        let trial = Trial {
            bytes,
            frame_bytes: bytes / 3,
            seconds: if chunk % 10 == 0 || chunk % 10 == 9 {
                0.004
            } else {
                0.00005
            },
            is_alone: false,
        };
        assert_eq!(credit.settle(trial, capacity), chunk > 0);
    }
}

#[test]
fn a_coder_that_is_slower_than_the_wire_gains_nothing_though_cores_are_left() {
    let trial = Trial {
        bytes: 1_000_000,
        frame_bytes: 340_000,
        seconds: 0.00045,
        is_alone: false,
    };
    let gain = |coders| {
        trial.gain(Capacity {
            speed: 1.25e9,
            threads: 4.0,
            coders,
            copies: true,
        })
    };
    assert!(gain(1.0) < 0.0 && gain(3.0) > 0.0);
}
