//! Flags, as stream memory operations. They occupy no multiprocessor while they wait, so the GPU
//! can turn to another process at once.

use anyccl_plugin_api::abi::Flag;
use cudarc::driver::sys::{
    CUstreamBatchMemOpParams, CUstreamBatchMemOpType, CUstreamWaitValue_flags,
    CUstreamWriteValue_flags,
};

/// The most operations that the driver takes in one call.
pub(crate) const BATCH: usize = 255;

pub(crate) fn write_operation(flag: &Flag) -> CUstreamBatchMemOpParams {
    let mut operation = CUstreamBatchMemOpParams { pad: [0; 6] };
    operation.writeValue.operation = CUstreamBatchMemOpType::CU_STREAM_MEM_OP_WRITE_VALUE_64;
    operation.writeValue.address = flag.address;
    operation.writeValue.__bindgen_anon_1.value64 = flag.value;
    // By default a system-wide barrier precedes the write, and publishes all before it.
    operation.writeValue.flags = CUstreamWriteValue_flags::CU_STREAM_WRITE_VALUE_DEFAULT as u32;
    operation
}

pub(crate) fn wait_operation(flag: &Flag) -> CUstreamBatchMemOpParams {
    let mut operation = CUstreamBatchMemOpParams { pad: [0; 6] };
    operation.waitValue.operation = CUstreamBatchMemOpType::CU_STREAM_MEM_OP_WAIT_VALUE_64;
    operation.waitValue.address = flag.address;
    operation.waitValue.__bindgen_anon_1.value64 = flag.value;
    operation.waitValue.flags = CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ as u32;
    operation
}
