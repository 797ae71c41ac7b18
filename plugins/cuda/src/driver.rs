//! The driver's functions, loaded at run time.
//!
//! cudarc supplies the types, and vouches for the signatures. Its own wrappers are not called: they
//! panic on a missing symbol, and return an enum that cannot hold a newer driver's error codes.

use std::ffi::{CStr, c_char, c_int, c_uint, c_ulonglong, c_void};
use std::sync::OnceLock;

use anyccl_gpu::{Awaited, Usage, already_loaded, call};
use anyccl_plugin_api::{Error, Result};
use cudarc::driver::sys::{self, *};
use libloading::os::unix::Library;

use crate::program::links_cuda;

/// What a driver function returns.
pub type Code = u32;

pub(crate) const SUCCESS: Code = CUresult::CUDA_SUCCESS as Code;
const LIBRARY: &str = "libcuda.so.1";
const RUNTIMES: [&str; 3] = ["libcudart.so.13", "libcudart.so.12", "libcudart.so.11.0"];
/// CUDA 12.0 is the first whose stream waits need no option of the kernel module.
const OLDEST_VERSION: c_int = 12_000;

static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();

/// The started driver.
pub struct Driver {
    pub functions: Functions,
    error_string: unsafe extern "C" fn(Code, *mut *const c_char) -> Code,
    /// Whether the application had loaded the driver before this plugin did.
    found_loaded: bool,
    _library: Library,
}

impl Driver {
    /// Loads and starts the driver, or says why there is none.
    pub fn get() -> Result<&'static Self> {
        let driver = DRIVER.get_or_init(Self::load);
        driver.as_ref().map_err(Error::clone)
    }

    pub fn check(&self, function: &str, code: Code) -> Result<()> {
        if code == SUCCESS {
            return Ok(());
        }
        let mut text = std::ptr::null();
        // SAFETY: the driver stores null or a static, terminated string.
        let text = unsafe {
            (self.error_string)(code, &mut text);
            text.as_ref().map(|text| CStr::from_ptr(text))
        };
        let text = text.unwrap_or(c"unknown error").to_string_lossy();
        Err(Error::failed(format!(
            "{function} failed: {text} (CUDA error {code})"
        )))
    }

    pub fn device_count(&self) -> Result<u32> {
        let mut count = 0;
        // SAFETY: the pointer is writable.
        unsafe { call!(self.cuDeviceGetCount(&mut count)) }?;
        Ok(count.cast_unsigned())
    }

    fn load() -> Result<Self> {
        let found_loaded = already_loaded(LIBRARY).is_some();
        // SAFETY: the driver's initialisers have no precondition.
        let library = unsafe { Library::new(LIBRARY) }.map_err(|error| {
            Error::unavailable(format!(
                "no NVIDIA driver: {error}; install one, or give the container its GPUs"
            ))
        })?;
        let driver = Self {
            // SAFETY: cudarc vouches for the signatures, and the library stays beside them.
            functions: unsafe { Functions::load(&library) }?,
            // SAFETY: this is the function's signature, with a plain code for the enum, and the
            // library stays beside it.
            error_string: unsafe { symbol(&library, "cuGetErrorString") }?,
            found_loaded,
            _library: library,
        };
        let mut version = 0;
        // SAFETY: the pointer is writable, and the flags must be zero.
        let started =
            unsafe { call!(driver.cuDriverGetVersion(&mut version)).and(call!(driver.cuInit(0))) };
        started.map_err(|error| {
            Error::unavailable(format!(
                "the NVIDIA driver does not start: {error}; \
                 check nvidia-smi and CUDA_VISIBLE_DEVICES"
            ))
        })?;
        if version < OLDEST_VERSION {
            return Err(too_old(format!("it has API version {version}")));
        }
        Ok(driver)
    }
}

impl Usage for crate::context::Primary {
    fn current() -> Option<u32> {
        let (code, device) = ask_for_device()?;
        (code == SUCCESS).then_some(device)
    }

    fn is_loaded() -> bool {
        let ours = matches!(DRIVER.get(), Some(Ok(driver)) if !driver.found_loaded);
        let no_context = CUresult::CUDA_ERROR_INVALID_CONTEXT as Code;
        let started = ask_for_device().is_some_and(|(code, _)| code == no_context);
        let has_runtime = || RUNTIMES.into_iter().find_map(already_loaded).is_some();
        started && !ours || has_runtime() || links_cuda(LIBRARY)
    }

    fn is_device_memory(address: u64) -> bool {
        type Query =
            unsafe extern "C" fn(c_uint, *mut CUpointer_attribute, *mut *mut c_void, u64) -> Code;
        static QUERY: Awaited<(Query, Library)> = Awaited::missing();
        let found = QUERY.get(|| {
            let library = already_loaded(LIBRARY)?;
            // SAFETY: that is the function's signature, and the library stays beside it.
            let query = unsafe { symbol(&library, "cuPointerGetAttributes") }.ok()?;
            Some((query, library))
        });
        let Some((query, _)) = found else {
            return false;
        };
        let mut attributes = [
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED,
        ];
        let mut values: [c_uint; 2] = [0; 2];
        let mut places = values
            .each_mut()
            .map(|value| std::ptr::from_mut(value).cast());
        // SAFETY: neither attribute is larger than its place. It fails cleanly before `cuInit`.
        let code = unsafe { query(2, attributes.as_mut_ptr(), places.as_mut_ptr(), address) };
        code == SUCCESS && values == [CUmemorytype::CU_MEMORYTYPE_DEVICE as c_uint, 0]
    }
}

fn ask_for_device() -> Option<(Code, u32)> {
    let library = already_loaded(LIBRARY)?;
    let mut device: CUdevice = 0;
    // SAFETY: that is the function's signature. It fails cleanly before `cuInit`.
    let code = unsafe {
        let get: unsafe extern "C" fn(*mut CUdevice) -> Code =
            symbol(&library, "cuCtxGetDevice").ok()?;
        get(&mut device)
    };
    Some((code, device.cast_unsigned()))
}

/// # Safety
///
/// `F` must be the function's type, and must not be called once the library is unloaded.
unsafe fn symbol<F: Copy>(library: &Library, name: &str) -> Result<F> {
    // SAFETY: `F` is the function's type, and is called only while the library is loaded.
    let found = unsafe { library.get::<F>(name.as_bytes()) };
    found
        .map(|function| *function)
        .map_err(|_| too_old(format!("it lacks {name}")))
}

fn too_old(evidence: String) -> Error {
    Error::unavailable(format!(
        "the NVIDIA driver is too old: {evidence}; install release 525 (CUDA 12.0) or later"
    ))
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*);)*) => {
        #[expect(non_snake_case, reason = "the driver's names")]
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> Code,)*
        }

        impl Functions {
            /// # Safety
            ///
            /// The library must be the driver, and must stay loaded.
            unsafe fn load(library: &Library) -> Result<Self> {
                $(const _: unsafe fn($($argument),*) -> CUresult = sys::$name;)*
                // SAFETY: each signature is cudarc's, as the line above proves.
                unsafe { Ok(Self { $($name: symbol(library, stringify!($name))?,)* }) }
            }
        }
    };
}

functions! {
    cuInit(c_uint);
    cuDriverGetVersion(*mut c_int);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
    cuDeviceGetName(*mut c_char, c_int, CUdevice);
    cuDeviceGetPCIBusId(*mut c_char, c_int, CUdevice);
    cuDeviceGetUuid_v2(*mut CUuuid, CUdevice);
    cuDeviceCanAccessPeer(*mut c_int, CUdevice, CUdevice);
    cuDeviceGetP2PAttribute(*mut c_int, CUdevice_P2PAttribute, CUdevice, CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuDevicePrimaryCtxRelease_v2(CUdevice);
    cuCtxGetCurrent(*mut CUcontext);
    cuCtxSetCurrent(CUcontext);
    cuCtxPushCurrent_v2(CUcontext);
    cuCtxPopCurrent_v2(*mut CUcontext);
    cuCtxEnablePeerAccess(CUcontext, c_uint);
    cuModuleLoadData(*mut CUmodule, *const c_void);
    cuModuleUnload(CUmodule);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuLaunchKernel(
        CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream,
        *mut *mut c_void, *mut *mut c_void
    );
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemFree_v2(CUdeviceptr);
    cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
    cuMemFreeHost(*mut c_void);
    cuMemHostRegister_v2(*mut c_void, usize, c_uint);
    cuMemHostUnregister(*mut c_void);
    cuMemHostGetDevicePointer_v2(*mut CUdeviceptr, *mut c_void, c_uint);
    cuPointerGetAttributes(c_uint, *mut CUpointer_attribute, *mut *mut c_void, CUdeviceptr);
    cuMemcpyAsync(CUdeviceptr, CUdeviceptr, usize, CUstream);
    cuMemGetHandleForAddressRange(
        *mut c_void, CUdeviceptr, usize, CUmemRangeHandleType, c_ulonglong
    );
    cuIpcGetMemHandle(*mut CUipcMemHandle, CUdeviceptr);
    cuIpcOpenMemHandle_v2(*mut CUdeviceptr, CUipcMemHandle, c_uint);
    cuIpcCloseMemHandle(CUdeviceptr);
    cuStreamCreate(*mut CUstream, c_uint);
    cuStreamDestroy_v2(CUstream);
    cuStreamSynchronize(CUstream);
    cuStreamWaitEvent(CUstream, CUevent, c_uint);
    cuStreamBatchMemOp_v2(CUstream, c_uint, *mut CUstreamBatchMemOpParams, c_uint);
    cuStreamGetCaptureInfo_v2(
        CUstream, *mut CUstreamCaptureStatus, *mut cuuint64_t, *mut CUgraph,
        *mut *const CUgraphNode, *mut usize
    );
    cuStreamUpdateCaptureDependencies(CUstream, *mut CUgraphNode, usize, c_uint);
    cuThreadExchangeStreamCaptureMode(*mut CUstreamCaptureMode);
    cuEventCreate(*mut CUevent, c_uint);
    cuEventDestroy_v2(CUevent);
    cuEventRecord(CUevent, CUstream);
    cuEventRecordWithFlags(CUevent, CUstream, c_uint);
    cuEventQuery(CUevent);
    cuUserObjectCreate(*mut CUuserObject, *mut c_void, CUhostFn, c_uint, c_uint);
    cuGraphAddEventRecordNode(*mut CUgraphNode, CUgraph, *const CUgraphNode, usize, CUevent);
    cuGraphAddDependencies(CUgraph, *const CUgraphNode, *const CUgraphNode, usize);
    cuGraphRemoveDependencies(CUgraph, *const CUgraphNode, *const CUgraphNode, usize);
    cuGraphRetainUserObject(CUgraph, CUuserObject, c_uint, c_uint);
}
