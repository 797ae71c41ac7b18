//! A bad call is refused by name, and leaves the communicator as it was.

use anyccl::{Call, Collective, DataType, ErrorKind, Op, Rank, Scalar};

use crate::cluster::{Cluster, assert_error};

#[test]
fn bad_calls_are_refused_and_harm_nothing() {
    Cluster::on_cpu(2).run(|comm| {
        let refused =
            |call, words| assert_error(&comm.run(call), ErrorKind::InvalidArgument, words);
        let memory = [0f32; 8];
        let start = memory.as_ptr() as u64;
        let raw = |input, output, count| {
            // SAFETY: each of these calls is refused before it touches memory.
            unsafe {
                Call::raw(
                    Collective::AllReduce(Op::Sum),
                    input,
                    output,
                    count,
                    DataType::F32,
                )
            }
        };
        refused(raw(0, start, 1), "the input is null");
        refused(raw(start, 0, 1), "the output is null");
        refused(raw(start, start, u64::MAX / 2), "too large");
        refused(Call::send(&memory, Rank(2)), "no rank 2 among 2");

        let mut outputs = [[0f32; 3]; 7];
        let [a, b, c, d, e, f, g] = &mut outputs;
        refused(
            Call::in_place(Collective::Broadcast(Rank(9)), a),
            "no rank 9",
        );
        refused(
            Call::new(Collective::AllGather, &memory, b),
            "the output has 3 elements",
        );
        refused(
            Call::in_place(Collective::ReduceScatter(Op::Sum), c),
            "has 3 elements",
        );
        refused(Call::in_place(Collective::AllToAll, d), "has 3 elements");
        let wrong_type = Collective::AllReduce(Op::PreMulSum(Scalar::of(2f64)));
        refused(Call::in_place(wrong_type, e), "the scalar is f64");
        let sends = vec![0..1, 1..2];
        let receives = vec![0..1, 3..4];
        refused(
            Call::new(Collective::AllToAllV { sends, receives }, &memory, f),
            "needs 4",
        );

        let sends = vec![0..2, 1..3];
        let receives = vec![0..2, 1..3];
        refused(
            Call::new(Collective::AllToAllV { sends, receives }, &memory, g),
            "overlap",
        );

        let unmatched = comm.send(&memory, comm.rank());
        assert_error(&unmatched, ErrorKind::InvalidUsage, "sends itself");

        let mut data = [1, 2];
        comm.all_reduce(&mut data, Op::Sum).unwrap();
        assert_eq!(data, [2, 4]);
    });
}

#[test]
fn a_buffer_refuses_what_does_not_fit() {
    Cluster::of(1).run(|comm| {
        let mut buffer = comm.device().alloc::<u32>(200_000).unwrap();
        assert_error(
            &buffer.write(199_999, &[1, 2]),
            ErrorKind::InvalidArgument,
            "do not fit",
        );
        assert!(comm.device().alloc::<u64>(usize::MAX).is_err());
        let mut contents = vec![1; 200_000];
        buffer.read(0, &mut contents).unwrap();
        assert!(contents.iter().all(|&element| element == 0));
    });
}
