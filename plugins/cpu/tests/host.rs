//! What the `cpu` device promises beyond what every device does.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyccl_cpu::Cpu;
use anyccl_plugin_api::abi::{
    Arithmetic, DEVICE_IS_HOST, DataType, Flag, MemoryKind, OPERAND_SPENT, Operator, Reduction,
    STATUS_INVALID, Span, Stream,
};
use anyccl_plugin_api::{Device, Host};

const DEFAULT: Stream = Stream(0);

#[test]
fn the_default_stream_runs_at_once() {
    let cpu = open();
    assert_ne!(cpu.properties().unwrap().flags & DEVICE_IS_HOST, 0);
    let mut sum = [0.0; 2];
    let mut copied = [0.0f32; 2];
    let done = AtomicU64::new(0);
    let event = cpu.event_create().unwrap();
    // SAFETY: everything outlives the calls.
    unsafe {
        let reduction = add(&[1.0, 2.0], &[10.0, 20.0], &mut sum);
        cpu.reduce(DEFAULT, &reduction).unwrap();
        let to = copied.as_mut_ptr() as u64;
        let from = sum.as_ptr() as u64;
        cpu.copy(DEFAULT, to, from, 8).unwrap();
        cpu.write_flags(DEFAULT, &[flag(&done, 3)]).unwrap();
        cpu.event_record(event, DEFAULT).unwrap();
        assert!(cpu.event_query(event).unwrap());
        cpu.event_destroy(event).unwrap();
    }
    assert_eq!((copied, done.into_inner()), ([11.0, 22.0], 3));
}

#[test]
fn waits_on_the_default_stream_block_the_caller() {
    let cpu = open();
    let gate = AtomicU64::new(0);
    let done = AtomicU64::new(0);
    let stream = cpu.stream_create().unwrap();
    let event = cpu.event_create().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for value in 1..=2 {
                std::thread::sleep(Duration::from_millis(20));
                // Publishes nothing but itself.
                gate.store(value, Ordering::Relaxed);
            }
        });
        // SAFETY: the flags outlive the stream, and the handles are live until destroyed.
        unsafe {
            cpu.wait_flags(DEFAULT, &[flag(&gate, 1)]).unwrap();
            assert!(gate.load(Ordering::Relaxed) >= 1);
            cpu.wait_flags(stream, &[flag(&gate, 2)]).unwrap();
            cpu.write_flags(stream, &[flag(&done, 1)]).unwrap();
            cpu.event_record(event, stream).unwrap();
            cpu.event_wait(event, DEFAULT).unwrap();
            assert_eq!(done.load(Ordering::Relaxed), 1);
            cpu.event_destroy(event).unwrap();
            cpu.stream_destroy(stream).unwrap();
        }
    });
}

#[test]
fn empty_work_touches_no_address() {
    let cpu = open();
    let mut reduction = add(&[], &[], &mut []);
    (reduction.sources, reduction.destinations) = Default::default();
    // SAFETY: no byte is read or written.
    unsafe {
        assert_eq!(cpu.reduce(DEFAULT, &reduction), Ok(()));
        assert_eq!(cpu.copy(DEFAULT, 0, 64, 0), Ok(()));
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
fn the_callers_float_mode_is_ignored_and_kept() {
    /// Flush to zero, denormals are zero, round towards zero, and trap on overflow.
    const HOSTILE: u32 = 0x8000 | 0x40 | 0x6000 | (0x1f80 & !0x400);
    fn swap_mxcsr(new: u32) -> u32 {
        let mut old = 0u32;
        // SAFETY: this test does no arithmetic of its own while the mode is changed.
        unsafe { std::arch::asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &mut old, in(reg) &new) };
        old
    }

    let cpu = open();
    let tiny = f32::from_bits(1);
    let left = [tiny, 1.0, f32::MAX].repeat(30);
    let right = [tiny, 0.75 * f32::EPSILON, f32::MAX].repeat(30);
    let expected = [2, 0x3f80_0001, 0x7f80_0000].repeat(30);
    let created = cpu.stream_create().unwrap();
    for stream in [DEFAULT, created] {
        let mut sum = [0.0; 90];
        let reduction = add(&left, &right, &mut sum);
        let usual = swap_mxcsr(HOSTILE);
        // SAFETY: the operands outlive the work.
        let results = unsafe {
            [
                cpu.reduce(stream, &reduction),
                cpu.stream_synchronize(stream),
            ]
        };
        assert_eq!(swap_mxcsr(usual), HOSTILE);
        assert_eq!(results, [Ok(()), Ok(())]);
        assert_eq!(sum.map(f32::to_bits), *expected);
    }
    // SAFETY: its work is done.
    unsafe { cpu.stream_destroy(created) }.unwrap();
}

#[test]
fn the_lines_of_a_spent_source_are_written_only_on_amd() {
    let processors = std::fs::read_to_string("/proc/cpuinfo").unwrap();
    let is_amd = processors.contains("AuthenticAMD");
    let cpu = open();
    // A copy, a single pass, and stages.
    for (source_count, data_type) in [(1, DataType::U8), (2, DataType::U8), (2, DataType::F8E4M3)] {
        let ones = [f32::from_bits(0x0101_0101); 2048];
        let mut spent = ones;
        let mut kept = ones;
        let mut sum = ones;
        let mut reduction = add(&[], &[], &mut sum);
        reduction.sources[0].address = spent.as_mut_ptr() as u64;
        reduction.sources[0].flags = OPERAND_SPENT;
        reduction.sources[1].address = kept.as_mut_ptr() as u64;
        reduction.source_count = source_count;
        reduction.arithmetic.data_type = data_type;
        reduction.count = size_of_val(&sum) as u64;
        // SAFETY: the operands outlive the call.
        unsafe { cpu.reduce(DEFAULT, &reduction) }.unwrap();
        assert_eq!(sum.map(f32::to_bits), [source_count * 0x0101_0101; 2048]);
        assert_eq!(kept, ones);
        // A pass may start and end inside a line.
        for line in spent[16..2032].chunks(16) {
            assert_eq!(*line != ones[..16], is_amd, "{source_count} {data_type:?}");
        }
    }
}

#[test]
fn a_large_allocation_starts_on_a_huge_page() {
    let cpu = open();
    let allocation = cpu.alloc(MemoryKind::Device, (4 << 20) + 1).unwrap();
    assert_eq!(allocation.host % (2 << 20), 0);
    assert_eq!(allocation.host, allocation.device);
    // SAFETY: nothing uses it.
    unsafe { cpu.free(MemoryKind::Device, &allocation) }.unwrap();
}

#[test]
fn a_wrong_option_or_ordinal_says_what_is_right() {
    let refusal = |host, ordinal| Cpu::open(&host, ordinal).err().unwrap().message;
    let message = refusal(Host::default().with("instructions", "mmx"), 0);
    assert!(
        message.contains("portable, avx2, avx512 or neon"),
        "{message}"
    );
    let message = refusal(Host::default(), 1);
    assert!(message.contains("device 0"), "{message}");
}

#[test]
fn a_wrong_number_of_operands_is_an_error() {
    let cpu = open();
    for (source_count, destination_count) in [(0, 1), (9, 1), (1, 0), (1, 9)] {
        let reduction = Reduction {
            source_count,
            destination_count,
            ..add(&[], &[], &mut [])
        };
        // SAFETY: it has no elements.
        let error = unsafe { cpu.reduce(DEFAULT, &reduction) }.unwrap_err();
        assert_eq!(error.status, STATUS_INVALID);
    }
}

fn open() -> Cpu {
    Cpu::open(&Host::default(), 0).unwrap()
}

fn flag(word: &AtomicU64, value: u64) -> Flag {
    let address = word.as_ptr() as u64;
    Flag { address, value }
}

fn add(left: &[f32], right: &[f32], sum: &mut [f32]) -> Reduction {
    let [mut sources, mut destinations] = [[Span::default(); _]; 2];
    sources[0].address = left.as_ptr() as u64;
    sources[1].address = right.as_ptr() as u64;
    destinations[0].address = sum.as_mut_ptr() as u64;
    Reduction {
        arithmetic: Arithmetic {
            data_type: DataType::F32,
            operator: Operator::Sum,
            scale: 0,
            scale_address: 0,
        },
        count: sum.len() as u64,
        divisor: 0,
        source_count: 2,
        destination_count: 1,
        sources,
        destinations,
    }
}
