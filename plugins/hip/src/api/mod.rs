//! All that the plugin uses of ROCm, under ROCm's names. Releases 6 and 7 agree on it.
//!
//! An enum is a plain number, so that it can hold a newer release's values. A field whose name
//! starts with `_` stands for fields that are not used.

#![expect(non_camel_case_types, non_snake_case, non_upper_case_globals)]

mod declare;
#[cfg(test)]
mod tests;

use std::ffi::{c_char, c_int, c_uint, c_ulonglong, c_void};

use libloading::os::unix::Library;

declare::declare! {
    types {
        hipError_t = c_uint;
        hipMemcpyKind = c_uint;
        hipMemoryType = c_uint;
        hipPointer_attribute = c_uint;
        hipStreamCaptureMode = c_uint;
        hipStreamCaptureStatus = c_uint;
        hiprtcResult = c_uint;
        hsa_status_t = c_uint;
        hsa_system_info_t = c_uint;
        hipEvent_t = *mut c_void;
        hipFunction_t = *mut c_void;
        hipGraphNode_t = *mut c_void;
        hipGraph_t = *mut c_void;
        hipGraphExec_t = *mut c_void;
        hipModule_t = *mut c_void;
        hipStream_t = *mut c_void;
        hipUserObject_t = *mut c_void;
        hiprtcProgram = *mut c_void;
        hipHostFn_t = unsafe extern "C" fn(*mut c_void);
    }
    constants {
        hipSuccess: hipError_t = 0;
        hipErrorNoDevice: hipError_t = 100;
        hipErrorNotReady: hipError_t = 600;
        hipErrorPeerAccessAlreadyEnabled: hipError_t = 704;
        hipMemcpyDefault: hipMemcpyKind = 4;
        hipMemoryTypeDevice: hipMemoryType = 2;
        hipMemoryTypeUnregistered: hipMemoryType = 0;
        hipStreamCaptureModeRelaxed: hipStreamCaptureMode = 2;
        hipStreamCaptureStatusNone: hipStreamCaptureStatus = 0;
        hipStreamCaptureStatusActive: hipStreamCaptureStatus = 1;
        hipDeviceMallocDefault: c_uint = 0;
        hipDeviceMallocUncached: c_uint = 3;
        hipHostMallocPortable: c_uint = 1;
        hipHostMallocMapped: c_uint = 2;
        hipHostMallocCoherent: c_uint = 0x4000_0000;
        hipHostRegisterPortable: c_uint = 1;
        hipHostRegisterMapped: c_uint = 2;
        hipIpcMemLazyEnablePeerAccess: c_uint = 1;
        hipStreamNonBlocking: c_uint = 1;
        hipStreamLegacy: usize = 1;
        hipStreamAddCaptureDependencies: c_uint = 0;
        hipStreamSetCaptureDependencies: c_uint = 1;
        hipEventDisableTiming: c_uint = 2;
        hipUserObjectNoDestructorSync: c_uint = 1;
        hipGraphUserObjectMove: c_uint = 1;
        HIP_POINTER_ATTRIBUTE_BUFFER_ID: hipPointer_attribute = 7;
        HIPRTC_SUCCESS: hiprtcResult = 0;
        HSA_STATUS_SUCCESS: hsa_status_t = 0;
        HSA_AMD_LINK_INFO_TYPE_XGMI: u32 = 4;
        HSA_SYSTEM_INFO_VERSION_MAJOR: hsa_system_info_t = 0;
    }
    struct hipIpcMemHandle_t {
        reserved: [c_char; 64],
    }
    struct hipUUID {
        bytes: [c_char; 16],
    }
    struct hipPointerAttribute_t {
        r#type: hipMemoryType,
        device: c_int,
        devicePointer: *mut c_void,
        _hostPointer: *mut c_void,
        isManaged: c_int,
        _allocationFlags: c_uint,
    }
    struct hipDeviceProp_tR0600 {
        name: [c_char; 256],
        uuid: hipUUID,
        _0: [u32; 9],
        warpSize: c_int,
        _1: [u32; 9],
        clockRate: c_int,
        _2: [u32; 9],
        multiProcessorCount: c_int,
        _3: [u64; 27],
        memoryClockRate: c_int,
        memoryBusWidth: c_int,
        _4: [u64; 68],
        gcnArchName: [c_char; 256],
        _5: [u64; 2],
        hdpMemFlushCntl: *mut c_uint,
        _6: [u64; 4],
    }
    functions Functions {
        hipRuntimeGetVersion(*mut c_int) -> hipError_t;
        hipGetErrorString(hipError_t) -> *const c_char;
        hipGetLastError() -> hipError_t;
        hipGetDeviceCount(*mut c_int) -> hipError_t;
        hipGetDevice(*mut c_int) -> hipError_t;
        hipSetDevice(c_int) -> hipError_t;
        hipGetDevicePropertiesR0600(*mut hipDeviceProp_tR0600, c_int) -> hipError_t;
        hipDeviceGetPCIBusId(*mut c_char, c_int, c_int) -> hipError_t;
        hipDeviceCanAccessPeer(*mut c_int, c_int, c_int) -> hipError_t;
        hipExtGetLinkTypeAndHopCount(c_int, c_int, *mut u32, *mut u32) -> hipError_t;
        hipDeviceEnablePeerAccess(c_int, c_uint) -> hipError_t;
        hipDeviceGetStreamPriorityRange(*mut c_int, *mut c_int) -> hipError_t;
        hipModuleLoadData(*mut hipModule_t, *const c_void) -> hipError_t;
        hipModuleUnload(hipModule_t) -> hipError_t;
        hipModuleGetFunction(*mut hipFunction_t, hipModule_t, *const c_char) -> hipError_t;
        hipModuleLaunchKernel(
            hipFunction_t, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, hipStream_t,
            *mut *mut c_void, *mut *mut c_void
        ) -> hipError_t;
        hipExtMallocWithFlags(*mut *mut c_void, usize, c_uint) -> hipError_t;
        hipFree(*mut c_void) -> hipError_t;
        hipHostMalloc(*mut *mut c_void, usize, c_uint) -> hipError_t;
        hipHostFree(*mut c_void) -> hipError_t;
        hipHostRegister(*mut c_void, usize, c_uint) -> hipError_t;
        hipHostUnregister(*mut c_void) -> hipError_t;
        hipHostGetDevicePointer(*mut *mut c_void, *mut c_void, c_uint) -> hipError_t;
        hipPointerGetAttributes(*mut hipPointerAttribute_t, *const c_void) -> hipError_t;
        hipPointerGetAttribute(*mut c_void, hipPointer_attribute, *mut c_void) -> hipError_t;
        hipMemGetAddressRange(*mut *mut c_void, *mut usize, *mut c_void) -> hipError_t;
        hipMemcpyAsync(*mut c_void, *const c_void, usize, hipMemcpyKind, hipStream_t) -> hipError_t;
        hipIpcGetMemHandle(*mut hipIpcMemHandle_t, *mut c_void) -> hipError_t;
        hipIpcOpenMemHandle(*mut *mut c_void, hipIpcMemHandle_t, c_uint) -> hipError_t;
        hipIpcCloseMemHandle(*mut c_void) -> hipError_t;
        hipStreamCreateWithPriority(*mut hipStream_t, c_uint, c_int) -> hipError_t;
        hipExtStreamCreateWithCUMask(*mut hipStream_t, u32, *const u32) -> hipError_t;
        hipStreamDestroy(hipStream_t) -> hipError_t;
        hipStreamSynchronize(hipStream_t) -> hipError_t;
        hipStreamWaitEvent(hipStream_t, hipEvent_t, c_uint) -> hipError_t;
        hipStreamGetCaptureInfo_v2(
            hipStream_t, *mut hipStreamCaptureStatus, *mut c_ulonglong, *mut hipGraph_t,
            *mut *const hipGraphNode_t, *mut usize
        ) -> hipError_t;
        hipStreamUpdateCaptureDependencies(
            hipStream_t, *mut hipGraphNode_t, usize, c_uint
        ) -> hipError_t;
        hipThreadExchangeStreamCaptureMode(*mut hipStreamCaptureMode) -> hipError_t;
        hipEventCreateWithFlags(*mut hipEvent_t, c_uint) -> hipError_t;
        hipEventDestroy(hipEvent_t) -> hipError_t;
        hipEventRecord(hipEvent_t, hipStream_t) -> hipError_t;
        hipEventQuery(hipEvent_t) -> hipError_t;
        hipGraphCreate(*mut hipGraph_t, c_uint) -> hipError_t;
        hipGraphDestroy(hipGraph_t) -> hipError_t;
        hipGraphInstantiateWithFlags(*mut hipGraphExec_t, hipGraph_t, c_ulonglong) -> hipError_t;
        hipGraphLaunch(hipGraphExec_t, hipStream_t) -> hipError_t;
        hipGraphExecDestroy(hipGraphExec_t) -> hipError_t;
        hipGraphAddEventRecordNode(
            *mut hipGraphNode_t, hipGraph_t, *const hipGraphNode_t, usize, hipEvent_t
        ) -> hipError_t;
        hipGraphAddEventWaitNode(
            *mut hipGraphNode_t, hipGraph_t, *const hipGraphNode_t, usize, hipEvent_t
        ) -> hipError_t;
        hipUserObjectCreate(
            *mut hipUserObject_t, *mut c_void, hipHostFn_t, c_uint, c_uint
        ) -> hipError_t;
        hipGraphRetainUserObject(hipGraph_t, hipUserObject_t, c_uint, c_uint) -> hipError_t;
        hsa_system_get_info(hsa_system_info_t, *mut c_void) -> hsa_status_t;
        hsa_amd_portable_export_dmabuf(*const c_void, usize, *mut c_int, *mut u64) -> hsa_status_t;
    }
    functions CompilerFunctions {
        hiprtcGetErrorString(hiprtcResult) -> *const c_char;
        hiprtcCreateProgram(
            *mut hiprtcProgram, *const c_char, *const c_char, c_int, *mut *const c_char,
            *mut *const c_char
        ) -> hiprtcResult;
        hiprtcCompileProgram(hiprtcProgram, c_int, *mut *const c_char) -> hiprtcResult;
        hiprtcGetProgramLogSize(hiprtcProgram, *mut usize) -> hiprtcResult;
        hiprtcGetProgramLog(hiprtcProgram, *mut c_char) -> hiprtcResult;
        hiprtcGetCodeSize(hiprtcProgram, *mut usize) -> hiprtcResult;
        hiprtcGetCode(hiprtcProgram, *mut c_char) -> hiprtcResult;
        hiprtcDestroyProgram(*mut hiprtcProgram) -> hiprtcResult;
    }
}
