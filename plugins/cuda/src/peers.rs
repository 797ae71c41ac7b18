//! What joins two GPUs. CUDA knows only those that are visible, and NVML the others too.

use std::ffi::{CString, c_char, c_uint, c_void};
use std::ptr::null_mut;
use std::sync::LazyLock;

use anyccl_gpu::call;
use anyccl_plugin_api::Result;
use anyccl_plugin_api::abi::{PEER_LINK_FABRIC, PEER_LINK_NONE, PEER_LINK_PCI};
use cudarc::driver::sys::CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
use libloading::os::unix::Library;

use crate::context::Primary;
use crate::properties;

/// Values of `nvmlGpuP2PCapsIndex_t`.
const READ: c_uint = 0;
const NVLINK: c_uint = 2;

type Handle = *mut c_void;

/// Its functions give zero for success, and so does a status.
struct Nvml {
    by_uuid: unsafe extern "C" fn(*const c_char, *mut Handle) -> c_uint,
    status: unsafe extern "C" fn(Handle, Handle, c_uint, *mut c_uint) -> c_uint,
    _library: Library,
}

/// The `PEER_LINK_*` from a GPU to the one with that id.
pub(crate) fn link(gpu: &Primary, id: &str) -> Result<u32> {
    static NVML: LazyLock<Option<Nvml>> = LazyLock::new(|| Nvml::start("libnvidia-ml.so.1"));
    let (driver, own) = (gpu.driver, gpu.device);
    for ordinal in 0..driver.device_count()? {
        let (mut device, mut reaches, mut has_nvlink) = (0, 1, 1);
        // SAFETY: the pointer is writable.
        unsafe { call!(driver.cuDeviceGet(&mut device, ordinal.cast_signed())) }?;
        if properties::id(driver, device)? != id {
            continue;
        }
        if device != own {
            // Between GPUs, only NVLink carries all atomic operations.
            let atomics = CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
            // SAFETY: the pointers are writable.
            unsafe {
                call!(driver.cuDeviceCanAccessPeer(&mut reaches, own, device))?;
                call!(driver.cuDeviceGetP2PAttribute(&mut has_nvlink, atomics, own, device))?;
            }
        }
        return Ok(of(reaches != 0, has_nvlink != 0));
    }
    let own = properties::id(driver, own)?;
    Ok((NVML.as_ref().and_then(|nvml| nvml.link([&own, id]))).unwrap_or(PEER_LINK_NONE))
}

fn of(reaches: bool, has_nvlink: bool) -> u32 {
    match (reaches, has_nvlink) {
        (false, _) => PEER_LINK_NONE,
        (true, false) => PEER_LINK_PCI,
        (true, true) => PEER_LINK_FABRIC,
    }
}

impl Nvml {
    fn start(file: &str) -> Option<Self> {
        // SAFETY: its initialisers have no precondition, these are the functions' signatures, and
        // the library stays beside them.
        unsafe {
            let library = Library::new(file).ok()?;
            let init = *library
                .get::<unsafe extern "C" fn() -> c_uint>(b"nvmlInit_v2")
                .ok()?;
            (init() == 0).then_some(Self {
                by_uuid: *library.get(b"nvmlDeviceGetHandleByUUID").ok()?,
                status: *library.get(b"nvmlDeviceGetP2PStatus").ok()?,
                _library: library,
            })
        }
    }

    /// `None` if it does not know both GPUs, as in a container that has only one.
    fn link(&self, ids: [&str; 2]) -> Option<u32> {
        let [own, peer] = ids.map(|id| {
            let (id, mut handle) = (CString::new(id).ok()?, null_mut());
            // SAFETY: the text is terminated, and the pointer writable.
            (unsafe { (self.by_uuid)(id.as_ptr(), &mut handle) } == 0).then_some(handle)
        });
        let (own, peer) = (own?, peer?);
        let has = |ability| {
            let mut status = 1;
            // SAFETY: the handles are NVML's, and the pointer is writable.
            unsafe { (self.status)(own, peer, ability, &mut status) == 0 && status == 0 }
        };
        Some(of(has(READ), has(NVLINK)))
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    /// The GPUs `a` to `d`, of which `b` has NVLink to `a`, and `c` PCIe.
    const STAND_IN: &str = "
        int nvmlInit_v2(void) { return 0; }
        int nvmlDeviceGetHandleByUUID(const char *id, long *out) { return (*out = *id) > 'd'; }
        int nvmlDeviceGetP2PStatus(long own, long peer, int ability, int *status) {
          return *status = peer == 'b' || (peer == 'c' && ability == 0) ? 0 : 5, 0;
        }";

    #[test]
    fn nvml_tells_the_link_to_a_hidden_gpu() {
        let folder = tempfile::tempdir().unwrap();
        let [source, file] = ["nvml.c", "nvml.so"].map(|name| folder.path().join(name));
        std::fs::write(&source, STAND_IN).unwrap();
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "-o"]).args([&file, &source]);
        assert!(cc.status().unwrap().success());
        let nvml = Nvml::start(file.to_str().unwrap()).unwrap();
        let links = ["b", "c", "d", "e"].map(|peer| nvml.link(["a", peer]));
        let known = [PEER_LINK_FABRIC, PEER_LINK_PCI, PEER_LINK_NONE].map(Some);
        assert_eq!(links[..], [&known[..], &[None]].concat());
    }
}
