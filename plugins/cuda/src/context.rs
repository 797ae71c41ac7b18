//! A device's primary context, which the application's runtime uses too.

use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr::null_mut;

use anyccl_gpu::{Context, Hardware, Registry, call};
use anyccl_plugin_api::abi::{BUS_COHERENT, BusProperties, Stream};
use anyccl_plugin_api::{Error, Result};
use anyccl_vendor::{NCCL, Product};
use cudarc::driver::sys::CUdevice_attribute::{self, *};
use cudarc::driver::sys::{CUcontext, CUdevice, CUresult, CUstream, CUstreamCaptureMode};

use crate::driver::{Code, Driver};
use crate::{peers, properties};

/// Volta is the first whose threads can wait for each other within a warp.
const OLDEST_MAJOR: u32 = 7;

/// One reference to a primary context.
pub struct Primary {
    pub driver: &'static Driver,
    pub device: CUdevice,
    pub handle: CUcontext,
}

// SAFETY: any thread may use a context, several at once.
unsafe impl Send for Primary {}
// SAFETY: the driver locks a context itself, and the fields never change.
unsafe impl Sync for Primary {}

/// While this lives, the context is current, and the thread's calls disturb no graph capture.
pub struct Entered<'a> {
    driver: &'a Driver,
    pub device: CUdevice,
    pushed: bool,
    capture_mode: CUstreamCaptureMode,
    this_thread: PhantomData<*mut ()>,
}

pub(crate) fn raw_stream(stream: Stream) -> CUstream {
    std::ptr::without_provenance_mut(stream.0)
}

impl Context for Primary {
    type Entered<'a> = Entered<'a>;

    const NAME: &str = "CUDA";
    const LIBRARY: &Product = &NCCL;

    fn registry() -> &'static Registry<Self> {
        static REGISTRY: Registry<Primary> = Registry::empty();
        &REGISTRY
    }

    fn count() -> Result<u32> {
        Driver::get()?.device_count()
    }

    fn open(ordinal: u32) -> Result<Self> {
        let driver = Driver::get()?;
        let (mut device, mut handle) = (0, null_mut());
        // SAFETY: the pointers are writable.
        unsafe {
            call!(driver.cuDeviceGet(&mut device, ordinal.cast_signed()))?;
            call!(driver.cuDevicePrimaryCtxRetain(&mut handle, device))?;
        }
        let context = Self {
            driver,
            device,
            handle,
        };
        let major = context.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        if major < OLDEST_MAJOR {
            return Err(Error::unavailable(format!(
                "CUDA device {device} has compute capability {major}, and anyccl needs \
                 {OLDEST_MAJOR} (Volta) or later"
            )));
        }
        Ok(context)
    }

    fn multiprocessors(&self) -> Result<u32> {
        self.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
    }

    fn hardware(&self) -> Result<Hardware> {
        properties::describe(self)
    }

    fn make_current(&self) -> Result<()> {
        let driver = self.driver;
        // SAFETY: the context is retained.
        unsafe { call!(driver.cuCtxSetCurrent(self.handle)) }
    }

    fn enter(&self) -> Result<Entered<'_>> {
        let driver = self.driver;
        let mut current = null_mut();
        let mut entered = Entered {
            driver,
            device: self.device,
            pushed: false,
            capture_mode: CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
            this_thread: PhantomData,
        };
        // SAFETY: the pointers are writable, and the context is retained.
        unsafe {
            call!(driver.cuCtxGetCurrent(&mut current))?;
            if current != self.handle {
                call!(driver.cuCtxPushCurrent_v2(self.handle))?;
                entered.pushed = true;
            }
            call!(driver.cuThreadExchangeStreamCaptureMode(&mut entered.capture_mode))?;
        }
        Ok(entered)
    }

    fn peer_link(&self, id: &str) -> Result<u32> {
        peers::link(self, id)
    }

    fn bus(&self) -> Result<BusProperties> {
        // Only over NVLink to the processor does a GPU use the host's page tables.
        let shares =
            self.attribute(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES)?;
        Ok(BusProperties {
            flags: u32::from(shares != 0) * BUS_COHERENT,
            flush_register: 0,
        })
    }

    fn reach(&self, owner: &Self) -> Result<()> {
        if owner.handle == self.handle {
            return Ok(());
        }
        let entered = self.enter()?;
        // SAFETY: the owner's context is retained, and the flags must be zero.
        let code = unsafe { (entered.functions.cuCtxEnablePeerAccess)(owner.handle, 0) };
        if code == CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED as Code {
            return Ok(());
        }
        entered.check("cuCtxEnablePeerAccess", code)
    }
}

impl Primary {
    pub fn attribute(&self, attribute: CUdevice_attribute) -> Result<u32> {
        let driver = self.driver;
        let mut value = 0;
        // SAFETY: the pointer is writable.
        unsafe { call!(driver.cuDeviceGetAttribute(&mut value, attribute, self.device)) }?;
        Ok(value.cast_unsigned())
    }
}

impl Drop for Primary {
    fn drop(&mut self) {
        // SAFETY: this undoes `open`. It fails only while the process ends.
        unsafe { (self.driver.functions.cuDevicePrimaryCtxRelease_v2)(self.device) };
    }
}

impl Deref for Entered<'_> {
    type Target = Driver;

    fn deref(&self) -> &Driver {
        self.driver
    }
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        let functions = &self.driver.functions;
        // SAFETY: these undo `enter`, on the same thread, and so cannot fail unless it did.
        unsafe {
            (functions.cuThreadExchangeStreamCaptureMode)(&mut self.capture_mode);
            if self.pushed {
                (functions.cuCtxPopCurrent_v2)(&mut null_mut());
            }
        }
    }
}
