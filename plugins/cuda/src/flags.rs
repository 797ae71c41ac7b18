//! Flags, as stream memory operations. They occupy no multiprocessor while they wait, so the GPU
//! can turn to another process at once.

use anyccl_gpu::call;
use anyccl_plugin_api::Result;
use anyccl_plugin_api::abi::{Flag, Stream};
use cudarc::driver::sys::{
    CUstreamBatchMemOpParams, CUstreamBatchMemOpType, CUstreamWaitValue_flags,
    CUstreamWriteValue_flags,
};

use crate::context::{Entered, raw_stream};

/// The most operations that the driver takes in one call.
const BATCH: usize = 255;

/// # Safety
///
/// The stream must be live, and the flags valid until it has passed them.
pub(crate) unsafe fn write(entered: &Entered, stream: Stream, flags: &[Flag]) -> Result<()> {
    let operation = |flag: &Flag| {
        let mut operation = CUstreamBatchMemOpParams { pad: [0; 6] };
        operation.writeValue.operation = CUstreamBatchMemOpType::CU_STREAM_MEM_OP_WRITE_VALUE_64;
        operation.writeValue.address = flag.address;
        operation.writeValue.__bindgen_anon_1.value64 = flag.value;
        // By default a system-wide barrier precedes the write, and publishes all before it.
        operation.writeValue.flags = CUstreamWriteValue_flags::CU_STREAM_WRITE_VALUE_DEFAULT as u32;
        operation
    };
    // SAFETY: each operation stores to a flag that stays mapped until the live stream has passed
    // it.
    unsafe { enqueue(entered, stream, flags.iter().map(operation).collect()) }
}

/// # Safety
///
/// As for [`write`].
pub(crate) unsafe fn wait(entered: &Entered, stream: Stream, flags: &[Flag]) -> Result<()> {
    let operation = |flag: &Flag| {
        let mut operation = CUstreamBatchMemOpParams { pad: [0; 6] };
        operation.waitValue.operation = CUstreamBatchMemOpType::CU_STREAM_MEM_OP_WAIT_VALUE_64;
        operation.waitValue.address = flag.address;
        operation.waitValue.__bindgen_anon_1.value64 = flag.value;
        operation.waitValue.flags = CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ as u32;
        operation
    };
    // SAFETY: each operation reads a flag that stays mapped until the live stream has passed it.
    unsafe { enqueue(entered, stream, flags.iter().map(operation).collect()) }
}

/// # Safety
///
/// As for [`write`].
unsafe fn enqueue(
    entered: &Entered,
    stream: Stream,
    mut operations: Vec<CUstreamBatchMemOpParams>,
) -> Result<()> {
    operations.chunks_mut(BATCH).try_for_each(|batch| {
        let (stream, count) = (raw_stream(stream), batch.len() as u32);
        // SAFETY: the batch has `count` operations, whose addresses outlive them, and the stream is
        // live.
        unsafe {
            call!(
                entered,
                cuStreamBatchMemOp_v2(stream, count, batch.as_mut_ptr(), 0)
            )
        }
    })
}
