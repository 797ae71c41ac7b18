//! One of the runtime's GPUs.

use std::ffi::{c_char, c_int};
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::OnceLock;

use anyccl_gpu::{Context, Hardware, Kernel, Registry, call, text};
use anyccl_plugin_api::abi::{
    BUS_FLUSHES_BY_WRITE, BusProperties, PEER_LINK_FABRIC, PEER_LINK_NONE, PEER_LINK_PCI, Stream,
};
use anyccl_plugin_api::{Host, PluginOption, Result};
use anyccl_vendor::{Product, RCCL};

use crate::api::*;
use crate::compiler::Target;
use crate::runtime::{self, Runtime};

/// By AMD's data sheets, from MI100 to MI300X one xGMI link carries about this fraction of the
/// memory's bandwidth, or more.
const XGMI_FRACTION: u64 = 80;

/// A GPU, which ROCm calls an agent.
pub struct Agent {
    runtime: &'static Runtime,
    pub ordinal: c_int,
    properties: hipDeviceProp_tR0600,
    /// The kernel that writes and waits for flags, once the code is loaded.
    pub flags: OnceLock<Kernel>,
}

// SAFETY: the only pointer is a register's address, which any thread may use.
unsafe impl Send for Agent {}
// SAFETY: no field that holds a pointer ever changes.
unsafe impl Sync for Agent {}

/// While this lives, the GPU is current, and the thread's calls disturb no graph capture.
pub struct Entered<'a> {
    pub agent: &'a Agent,
    previous: c_int,
    capture_mode: hipStreamCaptureMode,
    this_thread: PhantomData<*mut ()>,
}

impl Context for Agent {
    type Entered<'a> = Entered<'a>;

    const NAME: &str = "HIP";
    const LIBRARY: &Product = &RCCL;
    const OPTIONS: &[PluginOption] = &[
        anyccl_gpu::BLOCKS,
        anyccl_gpu::VENDOR_LIBRARY,
        PluginOption::new(
            c"cache",
            anyccl_plugin_api::abi::OPTION_PATH,
            c"The folder for compiled kernels. Unset: `anyccl` in `$XDG_CACHE_HOME` or `~/.cache`",
        ),
        PluginOption::choice(
            c"fp8",
            c"rccl,ocp,fnuz",
            c"The format of 8-bit floats in NCCL's interface: `rccl`, `ocp` or `fnuz`. Unset: `rccl`",
        ),
    ];

    fn registry() -> &'static Registry<Self> {
        static REGISTRY: Registry<Agent> = Registry::empty();
        &REGISTRY
    }

    fn count() -> Result<u32> {
        Ok(Runtime::get()?.devices)
    }

    fn open(ordinal: u32) -> Result<Self> {
        let runtime = Runtime::get()?;
        let ordinal = ordinal.cast_signed();
        // SAFETY: the structure holds only numbers and pointers.
        let mut properties = unsafe { std::mem::zeroed() };
        // SAFETY: the pointer is writable.
        unsafe { call!(runtime.hipGetDevicePropertiesR0600(&mut properties, ordinal)) }?;
        Ok(Self {
            runtime,
            ordinal,
            properties,
            flags: OnceLock::new(),
        })
    }

    fn multiprocessors(&self) -> Result<u32> {
        Ok(self.properties.multiProcessorCount.cast_unsigned())
    }

    fn hardware(&self) -> Result<Hardware> {
        let runtime = self.runtime;
        let properties = &self.properties;
        // SAFETY: `text` gives a buffer of that length.
        let pci_address = text(|buffer, length| unsafe {
            call!(runtime.hipDeviceGetPCIBusId(buffer, length, self.ordinal))
        })?;
        let uuid = properties.uuid.bytes.map(|byte| format!("{byte:02x}"));
        let number = |value: c_int| u64::from(value.cast_unsigned());
        let name = [&properties.name, &properties.gcnArchName].map(|name| string(name));
        Ok(Hardware {
            name: format!("{} ({})", name[0], name[1]),
            // Some models have no UUID, and the partitions of one GPU may have one address.
            id: format!("{pci_address}-{}", uuid.concat()),
            pci_address,
            // Each process has queues of its own, which run side by side.
            time_sliced: false,
            clock_khz: number(properties.clockRate),
            memory_khz: number(properties.memoryClockRate),
            bus_bits: number(properties.memoryBusWidth),
            peer_slowdown: XGMI_FRACTION,
        })
    }

    fn native_float8(&self, host: &Host) -> Result<u32> {
        crate::float8::format(host, &self.target().architecture)
    }

    fn make_current(&self) -> Result<()> {
        let runtime = self.runtime;
        // SAFETY: the runtime checks the ordinal.
        unsafe { call!(runtime.hipSetDevice(self.ordinal)) }?;
        runtime::CHOSEN.set(true);
        Ok(())
    }

    fn enter(&self) -> Result<Entered<'_>> {
        let runtime = self.runtime;
        let mut previous = 0;
        let mut capture_mode = hipStreamCaptureModeRelaxed;
        // SAFETY: the pointers are writable.
        unsafe {
            call!(runtime.hipGetDevice(&mut previous))?;
            call!(runtime.hipThreadExchangeStreamCaptureMode(&mut capture_mode))?;
        }
        let entered = Entered {
            agent: self,
            previous,
            capture_mode,
            this_thread: PhantomData,
        };
        if previous != self.ordinal {
            // SAFETY: the runtime checks the ordinal.
            unsafe { call!(runtime.hipSetDevice(self.ordinal)) }?;
        }
        Ok(entered)
    }

    fn peer_link(&self, id: &str) -> Result<u32> {
        let (runtime, own) = (self.runtime, self.ordinal);
        for ordinal in 0..runtime.devices {
            let other = Self::open(ordinal)?;
            if other.hardware()?.id != id {
                continue;
            }
            let (other, mut reaches, mut kind) = (other.ordinal, 1, HSA_AMD_LINK_INFO_TYPE_XGMI);
            // SAFETY: the pointers are writable.
            unsafe {
                if other != own {
                    call!(runtime.hipDeviceCanAccessPeer(&mut reaches, own, other))?;
                }
                if other != own && reaches != 0 {
                    call!(runtime.hipExtGetLinkTypeAndHopCount(own, other, &mut kind, &mut 0))?;
                }
            }
            return Ok(match (reaches, kind) {
                (0, _) => PEER_LINK_NONE,
                (_, HSA_AMD_LINK_INFO_TYPE_XGMI) => PEER_LINK_FABRIC,
                _ => PEER_LINK_PCI,
            });
        }
        // The kernel's driver also knows the GPUs that the runtime hides.
        let hive = |id: &str| {
            let address = id.split('-').next()?.to_lowercase();
            let file = format!("/sys/bus/pci/devices/{address}/xgmi_hive_info/xgmi_hive_id");
            std::fs::read(file).ok()
        };
        let own = hive(&self.hardware()?.id);
        Ok(match own.is_some() && own == hive(id) {
            true => PEER_LINK_FABRIC,
            false => PEER_LINK_NONE,
        })
    }

    fn bus(&self) -> Result<BusProperties> {
        // Other models have a cache between PCIe and their memory, which the host must flush.
        let is_uncached = self.is_coherent();
        let register = self.properties.hdpMemFlushCntl.expose_provenance() as u64;
        Ok(BusProperties {
            flags: BUS_FLUSHES_BY_WRITE,
            flush_register: if is_uncached { 0 } else { register },
        })
    }

    /// By LLVM's memory model, a fence of these writes back and invalidates coarse-grained lines too.
    fn is_coherent(&self) -> bool {
        let architecture = self.target().architecture;
        (["gfx90a", "gfx94", "gfx95"].iter()).any(|name| architecture.starts_with(name))
    }

    fn reach(&self, owner: &Self) -> Result<()> {
        if owner.ordinal == self.ordinal {
            return Ok(());
        }
        let entered = self.enter()?;
        // SAFETY: the runtime checks the ordinal, and the flags must be zero.
        let code = unsafe { (entered.functions.hipDeviceEnablePeerAccess)(owner.ordinal, 0) };
        match entered.check("hipDeviceEnablePeerAccess", code) {
            Err(_) if code == hipErrorPeerAccessAlreadyEnabled => Ok(()),
            outcome => outcome,
        }
    }
}

impl Agent {
    pub fn target(&self) -> Target {
        Target {
            architecture: string(&self.properties.gcnArchName),
            wavefront: self.properties.warpSize,
        }
    }
}

impl Deref for Entered<'_> {
    type Target = Runtime;

    fn deref(&self) -> &Runtime {
        self.agent.runtime
    }
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        let functions = &self.agent.runtime.functions;
        // SAFETY: these undo `enter`, on the same thread.
        unsafe {
            (functions.hipThreadExchangeStreamCaptureMode)(&mut self.capture_mode);
            if self.previous != self.agent.ordinal {
                (functions.hipSetDevice)(self.previous);
            }
        }
    }
}

fn string(text: &[c_char]) -> String {
    let bytes = text.iter().map(|byte| byte.to_ne_bytes()[0]);
    let bytes = bytes.take_while(|&byte| byte != 0);
    bytes.map(char::from).collect()
}

pub fn raw_stream(stream: Stream) -> hipStream_t {
    match stream.0 {
        // Early releases of ROCm 6 know the default stream only as zero.
        raw if raw == hipStreamLegacy => std::ptr::null_mut(),
        raw => std::ptr::without_provenance_mut(raw),
    }
}
