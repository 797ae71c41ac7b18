//! The `cpu` device with faults. With the option `kernels`, it reduces by the GPUs' kernel source.
//! With `annex=false`, that source is not told of annexes, which the ABI allows.

use std::ffi::c_void;
use std::path::PathBuf;

use anyccl_cpu::Cpu;
use anyccl_kernel::Program;
use anyccl_plugin_api::abi::*;
use anyccl_plugin_api::{
    Addresses, Device, Error, Features, Float8, Fused, Host, Prepared, Registration, Relocatable,
    Result, export_device,
};

use crate::Fault::*;
use crate::emulated::{BLOCKS, Kernels};

export_device!("plain", Faulty; addresses, features, float8, options);
export_device!("emulated", Faulty, fused; features, prepared, registration, relocation);

struct Faulty {
    cpu: Cpu,
    kernels: Option<Kernels>,
    uses_annexes: bool,
}

/// Defines methods that pass the call on, unless the fault after them has them do nothing.
macro_rules! delegate {
    ($(
        [$($safety:tt)?] $name:ident($($argument:ident: $type:ty),*) -> $result:ty
            $(, $fault:ident => $value:expr)?;
    )*) => {$(
        $($safety)? fn $name(&self, $($argument: $type),*) -> Result<$result> {
            $(if $fault.is_on() {
                return Ok($value);
            })?
            // SAFETY: the handles and addresses are the inner CPU device's own, passed on
            // unchanged.
            $($safety)? { self.cpu.$name($($argument),*) }
        }
    )*};
}

impl anyccl_plugin_api::Options for Faulty {
    const OPTIONS: &[anyccl_plugin_api::PluginOption] = crate::options::SOUND;
}

impl Device for Faulty {
    fn count() -> Result<u32> {
        Ok(u32::from(!silently_absent.is_on()))
    }

    fn current() -> Option<u32> {
        None
    }

    fn open(host: &Host, ordinal: u32) -> Result<Self> {
        let kernels = host.setting::<PathBuf>("kernels")?;
        Ok(Self {
            cpu: Cpu::open(host, ordinal)?,
            kernels: kernels.as_deref().map(Kernels::load).transpose()?,
            uses_annexes: host.setting("annex")?.unwrap_or(true),
        })
    }

    fn properties(&self) -> Result<DeviceProperties> {
        let mut properties = self.cpu.properties()?;
        properties.lanes = BLOCKS;
        properties.host_speed *= u64::from(!no_speed.is_on());
        if id_of_the_process.is_on() {
            properties.id = std::process::id().to_string().as_str().into();
        }
        Ok(properties)
    }

    fn make_current(&self) -> Result<()> {
        Ok(())
    }

    fn alloc(&self, kind: MemoryKind, bytes: u64) -> Result<Allocation> {
        let mut allocation = self.cpu.alloc(kind, bytes)?;
        allocation.device += 16 * u64::from(misaligned_memory.is_on());
        Ok(allocation)
    }

    unsafe fn copy(&self, stream: Stream, to: u64, from: u64, bytes: u64) -> Result<()> {
        if bytes == 0 && crashes_when_empty.is_on() {
            crate::crash();
        }
        let bytes = bytes.max(if copies_too_much.is_on() { 4 } else { 0 });
        // SAFETY: both ranges outlive the copy, and the suite has room around its short copies.
        unsafe { self.cpu.copy(stream, to, from, bytes) }
    }

    unsafe fn reduce(&self, stream: Stream, reduction: &Reduction) -> Result<()> {
        // SAFETY: the operands outlive the reduction, and the suite has room around them.
        unsafe {
            if let Some(kernels) = &self.kernels {
                self.stream_synchronize(stream)?;
                return kernels.reduce(reduction);
            }
            self.cpu.reduce(stream, &misread(*reduction))?;
            corrupt_result(reduction);
        }
        Ok(())
    }

    unsafe fn wait_flags(&self, stream: Stream, flags: &[Flag]) -> Result<()> {
        let mask = match (ignores_waits.is_on(), compares_low_bits.is_on()) {
            (true, _) => 0,
            (_, true) => u32::MAX.into(),
            _ => u64::MAX,
        };
        let mut flags = flags.to_vec();
        flags.iter_mut().for_each(|flag| flag.value &= mask);
        let stream = Stream(if waits_on_the_host.is_on() {
            0
        } else {
            stream.0
        });
        // SAFETY: the stream is live or zero, and the flags' words outlive the wait.
        unsafe { self.cpu.wait_flags(stream, &flags) }
    }

    delegate! {
        [unsafe] free(kind: MemoryKind, allocation: &Allocation) -> (), leaks_memory => ();
        [unsafe] map_host(host: *mut c_void, bytes: u64) -> u64;
        [unsafe] unmap_host(host: *mut c_void) -> ();
        [] stream_create() -> Stream;
        [unsafe] stream_destroy(stream: Stream) -> ();
        [unsafe] stream_synchronize(stream: Stream) -> ();
        [] event_create() -> Event;
        [unsafe] event_destroy(event: Event) -> ();
        [unsafe] event_record(event: Event, stream: Stream) -> ();
        [unsafe] event_query(event: Event) -> bool, events_always_reached => true;
        [unsafe] event_wait(event: Event, stream: Stream) -> (), ignores_event_waits => ();
        [unsafe] write_flags(stream: Stream, flags: &[Flag]) -> ();
    }
}

impl Addresses for Faulty {
    fn is_device_memory(_: u64) -> bool {
        claims_all_memory.is_on()
    }
}

impl Float8 for Faulty {
    fn use_native(&self) -> Result<u32> {
        match only_claims_fnuz.is_on() {
            true => Ok(FLOAT8_FNUZ),
            false => Ok(FLOAT8_OCP),
        }
    }
}

impl Features for Faulty {
    const FLAGS: u64 = anyccl_kernel::FEATURES;
}

/// It runs before the call returns, which the rules that enqueue behind a wait do not allow.
impl Fused for Faulty {
    unsafe fn launch(&self, stream: Stream, submission: &Submission) -> Result<()> {
        // SAFETY: with no relocations, the two contracts are the same.
        unsafe { self.launch_relocatable(stream, submission, &[]) }
    }
}

impl Relocatable for Faulty {
    unsafe fn launch_relocatable(
        &self,
        stream: Stream,
        submission: &Submission,
        relocations: &[Relocation],
    ) -> Result<()> {
        let relocations = if ignores_forwardings.is_on() {
            &[]
        } else {
            relocations
        };
        // SAFETY: the submission's arrays have their stated lengths, and its addresses outlive this
        // call.
        unsafe { self.run(stream, &mut self.program(submission, relocations, &[])?) }
    }
}

/// Only its kernel takes part.
impl Registration for Faulty {
    fn identify(&self, _: u64, _: u64) -> Result<MemoryProperties> {
        Err(Error::unsupported("it does not know its allocations"))
    }

    fn export_memory(&self, _: u64) -> Result<(IpcHandle, u64)> {
        Err(Error::unsupported("it shares no memory"))
    }
}

impl Prepared for Faulty {
    type Launch = Program;

    unsafe fn prepare(&self, submission: &Submission, buffers: &[u8]) -> Result<Program> {
        // SAFETY: the submission's arrays have their stated lengths.
        unsafe { self.program(submission, &[], buffers) }
    }

    unsafe fn launch_prepared(
        &self,
        stream: Stream,
        program: &mut Program,
        arguments: &LaunchArguments,
    ) -> Result<()> {
        let mut arguments = *arguments;
        arguments.shifts[1] *= u64::from(!ignores_a_shift.is_on());
        arguments.signature *= u32::from(!drops_prepared_signatures.is_on());
        program.set(&arguments);
        // SAFETY: the shifted addresses outlive this call.
        unsafe { self.run(stream, program) }
    }
}

impl Faulty {
    /// # Safety
    ///
    /// The stream must be live, and the program's addresses valid.
    unsafe fn run(&self, stream: Stream, program: &mut Program) -> Result<()> {
        let kernels = self.kernels.as_ref().expect("the option kernels");
        // SAFETY: the stream is live, and the addresses are valid.
        unsafe {
            self.stream_synchronize(stream)?;
            kernels.execute(program)
        }
    }

    /// # Safety
    ///
    /// The submission's arrays must have the lengths that it states.
    unsafe fn program(
        &self,
        submission: &Submission,
        relocations: &[Relocation],
        buffers: &[u8],
    ) -> Result<Program> {
        // SAFETY: the arrays have their lengths, and so have their copies.
        unsafe {
            let mut ends =
                std::slice::from_raw_parts(submission.ends, submission.end_count).to_vec();
            let hidden = [
                (END_GUARDED, ignores_guards.is_on()),
                (END_OPEN_PLACES, ignores_open_places.is_on()),
                (END_HOLDS, runs_on_after_a_fault.is_on()),
                (END_HAS_ANNEX, !self.uses_annexes || recalls_nothing.is_on()),
            ];
            for (flag, _) in hidden.iter().filter(|(_, is_hidden)| *is_hidden) {
                ends.iter_mut().for_each(|end| end.flags &= !flag);
            }
            if overruns_the_annex.is_on() {
                // The suite has room after its annexes.
                let annexed = ends.iter_mut().filter(|end| end.flags & END_HAS_ANNEX != 0);
                annexed.for_each(|end| end.payload += 128);
            }
            let mut loops =
                std::slice::from_raw_parts(submission.loops, submission.loop_count).to_vec();
            if drops_signatures.is_on() {
                loops.iter_mut().for_each(|each| each.signature = 0);
            }
            let mut operands =
                std::slice::from_raw_parts(submission.operands, submission.operand_count).to_vec();
            for operand in &mut operands {
                let is_hidden = match ends.get(operand.end as usize) {
                    Some(end) if end.flags & END_PRODUCES != 0 => {
                        copies_what_it_should_lend.is_on()
                    }
                    Some(end) if end.flags & END_HAS_ANNEX != 0 => lends_to_nobody.is_on(),
                    _ => ignores_loans.is_on(),
                };
                operand.flags &= !(u32::from(is_hidden) * OPERAND_LENT);
            }
            let changed = Submission {
                operands: operands.as_ptr(),
                ends: ends.as_ptr(),
                loops: loops.as_ptr(),
                ..*submission
            };
            Program::new(&changed, relocations, buffers, BLOCKS, false)
        }
    }
}

/// # Safety
///
/// The scale's address must be valid.
unsafe fn misread(mut reduction: Reduction) -> Reduction {
    if reads_scale_early.is_on() {
        let address = std::mem::take(&mut reduction.arithmetic.scale_address);
        // SAFETY: the address holds the scale, which in that rule has eight bytes.
        reduction.arithmetic.scale = unsafe { *(address as *const u64) };
    }
    if reduces_backwards.is_on() {
        reduction.sources[..reduction.source_count as usize].reverse();
    }
    if ignores_weights.is_on() {
        (reduction.sources.iter_mut()).for_each(|source| source.flags %= OPERAND_WEIGHT);
    }
    if cuts_huge_work.is_on() {
        reduction.count %= 1 << 20;
    }
    reduction.count += u64::from(writes_out_of_bounds.is_on() && reduction.source_count == 2);
    reduction.divisor *= u32::from(!ignores_divisor.is_on());
    reduction
}

/// # Safety
///
/// With a fault, the reduction must be done, and its operands aligned.
unsafe fn corrupt_result(reduction: &Reduction) {
    let from = reduction.sources[0].address as *const u32;
    let to = reduction.destinations[0].address;
    let indices = 0..reduction.count as usize;
    // SAFETY: both operands hold `count` elements of the type that is matched.
    unsafe {
        match reduction.arithmetic.data_type {
            DataType::F32 if flushes_subnormals.is_on() => {
                let all = indices.map(|index| &mut *(to as *mut f32).add(index));
                all.filter(|value| value.is_subnormal())
                    .for_each(|value| *value = 0.0);
            }
            DataType::Bf16 if rounds_down.is_on() => {
                for index in indices.filter(|&index| f32::from_bits(*from.add(index)).is_finite()) {
                    *(to as *mut u16).add(index) = (*from.add(index) >> 16) as u16;
                }
            }
            _ => {}
        }
    }
}
