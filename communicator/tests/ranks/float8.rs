//! 8-bit floats as NCCL's interface has them, on a GPU whose vendor's format is FNUZ.

use anyccl::{Communicator, ErrorKind, F8E4M3, Op, Runtime, Scalar};
use anyccl_conformance::reference::fnuz::{decode, encode};

use crate::cluster::{assert_error, on_threads, runtime};

/// Set where `hip` is a gfx942.
pub const ON_GFX942: &str = "TEST_ON_GFX942";

#[test]
fn ranks_of_one_format_reduce_in_it() {
    on_ranks(["hip", "hip"], |comm| {
        let own = |rank: u8, index: u8| index.wrapping_mul(1 + 6 * rank);
        let input: Vec<_> = (0..=u8::MAX)
            .map(|i| F8E4M3(own(comm.rank().0 as u8, i)))
            .collect();
        let value = |bits: u8| decode(anyccl::DataType::F8E4M3, bits.into());
        // The scalar is a half in this format, and one in OCP's.
        let halved = Op::PreMulSum(Scalar::bits(0x38));
        for (op, factor) in [(Op::Sum, 1.0), (Op::Average, 0.5), (halved, 0.5)] {
            let mut data = comm.device().alloc(input.len()).unwrap();
            data.write(0, &input).unwrap();
            comm.all_reduce(&mut data, op).unwrap();
            let mut found = input.clone();
            data.read(0, &mut found).unwrap();
            for (index, found) in (0..=u8::MAX).zip(found) {
                let exact = factor * (value(own(0, index)) + value(own(1, index)));
                let expected = encode(anyccl::DataType::F8E4M3, exact) as u8;
                assert_eq!(found.0, expected, "element {index} of {op:?}");
            }
        }
    });
}

#[test]
fn ranks_of_two_formats_move_them_but_refuse_to_reduce_them() {
    on_ranks(["cpu", "hip"], |comm| {
        let mut data = comm.device().alloc(1).unwrap();
        data.write(0, &[F8E4M3(0x80 + comm.rank().0 as u8)])
            .unwrap();
        let refused = comm.all_reduce(&mut data, Op::Max);
        assert_error(&refused, ErrorKind::InvalidArgument, "FNUZ on rank 1");
        comm.broadcast(&mut data, anyccl::Rank(0)).unwrap();
        let mut found = [F8E4M3(0)];
        data.read(0, &mut found).unwrap();
        assert_eq!(found, [F8E4M3(0x80)]);
    });
}

fn on_ranks(devices: [&'static str; 2], body: fn(Communicator)) {
    if std::env::var_os(ON_GFX942).is_none() {
        return eprintln!("skipped: {ON_GFX942} is not set");
    }
    let runtime = Runtime::new(runtime(&[]).settings().with_native_float8()).unwrap();
    let devices = devices.map(|name| runtime.device(name, 0).unwrap());
    let id = runtime.unique_id().unwrap();
    on_threads(2, format!("{devices:?}"), move |rank| {
        body(Communicator::join(&runtime, &devices[rank.index()], &id, rank, 2).unwrap());
    });
}
