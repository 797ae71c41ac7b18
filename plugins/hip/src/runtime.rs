//! Finds, loads and starts the HIP runtime.

use std::cell::Cell;
use std::ffi::{CStr, OsStr, c_int};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use anyccl_gpu::{Awaited, Usage, already_loaded, call};
use anyccl_plugin_api::{Error, Result};
use libloading::os::unix::Library;

use crate::api::*;

/// PyTorch's wheels use the last of these names.
const NAMES: [&str; 3] = ["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"];
const RELEASES: [c_int; 2] = [6, 7];

static RUNTIME: OnceLock<Result<Runtime>> = OnceLock::new();
/// Whether this plugin loaded the runtime, which then says nothing about the application. It
/// publishes nothing. It is set before the load and read after a look for the library, and the
/// dynamic loader's lock orders those two.
static LOADED_HERE: AtomicBool = AtomicBool::new(false);
/// Likewise, whether this plugin started it. It publishes nothing, but whoever finds the runtime
/// started must see it, and the runtime promises no lock between the two.
static STARTED_HERE: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// Whether the application has chosen this thread's device through the plugin.
    pub static CHOSEN: Cell<bool> = const { Cell::new(false) };
}

/// The started runtime, which has a device.
pub struct Runtime {
    pub functions: Functions,
    /// As `HIP_VERSION` counts.
    pub version: c_int,
    pub devices: u32,
    _library: Library,
}

impl Runtime {
    /// Loads and starts the runtime, or says what is missing.
    pub fn get() -> Result<&'static Self> {
        let runtime = RUNTIME.get_or_init(Self::load);
        runtime.as_ref().map_err(Error::clone)
    }

    pub fn check(&self, function: &str, code: hipError_t) -> Result<()> {
        if code == hipSuccess {
            return Ok(());
        }
        self.forget_error();
        // SAFETY: the runtime gives a static, terminated string for any code.
        let text = unsafe { CStr::from_ptr((self.functions.hipGetErrorString)(code)) };
        let text = text.to_string_lossy();
        Err(Error::failed(format!(
            "{function} failed: {text} (HIP error {code})"
        )))
    }

    /// Clears the thread's last error, which the application would take for one of its own.
    pub fn forget_error(&self) {
        // SAFETY: it has no precondition.
        unsafe { (self.functions.hipGetLastError)() };
    }

    pub fn release(&self) -> c_int {
        self.version / 10_000_000
    }

    /// The folder that holds the runtime's file.
    pub fn folder(&self) -> Option<PathBuf> {
        // SAFETY: zeros are a valid `Dl_info`, and a loaded library's name is terminated.
        let file = unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            let found = libc::dladdr(self.functions.hipGetDevice as *const _, &mut info) != 0;
            found.then(|| CStr::from_ptr(info.dli_fname))?
        };
        let file = Path::new(OsStr::from_bytes(file.to_bytes()));
        file.parent().map(Path::to_owned)
    }

    fn load() -> Result<Self> {
        // The application's streams and memory belong to its own copy.
        let library = loaded().map_or_else(search, Ok)?;
        // SAFETY: it is the runtime, and stays beside its functions.
        let functions = unsafe { Functions::load(&library) };
        let functions = functions.map_err(|name| wrong_release(format!("it lacks {name}")))?;
        STARTED_HERE.store(!is_started(&functions), SeqCst);
        let mut runtime = Self {
            functions,
            version: 0,
            devices: 0,
            _library: library,
        };
        if let Err(error) = runtime.start() {
            // It may have left threads and exit handlers behind.
            std::mem::forget(runtime);
            return Err(error);
        }
        Ok(runtime)
    }

    fn start(&mut self) -> Result<()> {
        let (mut devices, mut version) = (0, 0);
        // SAFETY: the pointer is writable.
        let code = unsafe { (self.functions.hipGetDeviceCount)(&mut devices) };
        if code == hipErrorNoDevice || code == hipSuccess && devices == 0 {
            self.forget_error();
            return Err(no_device());
        }
        self.check("hipGetDeviceCount", code)
            .map_err(|error| Error::unavailable(format!("ROCm does not start: {error}")))?;
        self.devices = devices.cast_unsigned();
        // SAFETY: the pointer is writable.
        unsafe { call!(self.hipRuntimeGetVersion(&mut version)) }?;
        self.version = version;
        if !RELEASES.contains(&self.release()) {
            return Err(wrong_release(format!("it is release {}", self.release())));
        }
        Ok(())
    }
}

impl Usage for crate::context::Agent {
    fn current() -> Option<u32> {
        let library = loaded()?;
        // SAFETY: it is the runtime, and outlives its functions.
        let functions = unsafe { Functions::load(&library) }.ok()?;
        let mut device = 0;
        // SAFETY: the pointer is writable. Any call of HIP's would start it.
        let known = is_started(&functions)
            && unsafe { (functions.hipGetDevice)(&mut device) } == hipSuccess;
        // Every thread has device zero until it chooses another.
        let used = device != 0 || CHOSEN.get() || !STARTED_HERE.load(SeqCst);
        (known && used).then_some(device.cast_unsigned())
    }

    fn is_loaded() -> bool {
        loaded().is_some() && !LOADED_HERE.load(Relaxed)
    }

    fn is_device_memory(address: u64) -> bool {
        static FUNCTIONS: Awaited<(Functions, Library)> = Awaited::missing();
        let found = FUNCTIONS.get(|| {
            let library = loaded()?;
            // SAFETY: it is the runtime, and stays beside its functions.
            Some((unsafe { Functions::load(&library) }.ok()?, library))
        });
        let Some((functions, _)) = found.filter(|(functions, _)| is_started(functions)) else {
            return false;
        };
        // SAFETY: zeros are valid for every field, and the runtime takes any address.
        unsafe {
            let mut found: hipPointerAttribute_t = std::mem::zeroed();
            if (functions.hipPointerGetAttributes)(&mut found, address as _) != hipSuccess {
                // Early releases of ROCm 6 fail on memory that they do not know.
                (functions.hipGetLastError)();
                return false;
            }
            found.r#type == hipMemoryTypeDevice && found.isManaged == 0
        }
    }
}

fn loaded() -> Option<Library> {
    NAMES.into_iter().find_map(already_loaded)
}

fn is_started(functions: &Functions) -> bool {
    let mut version = 0u16;
    let out = (&raw mut version).cast();
    // SAFETY: that is the attribute's type. The layer below HIP fails cleanly until it is started.
    unsafe {
        (functions.hsa_system_get_info)(HSA_SYSTEM_INFO_VERSION_MAJOR, out) == HSA_STATUS_SUCCESS
    }
}

fn search() -> Result<Library> {
    let chosen = std::env::var_os("ROCM_PATH").filter(|path| !path.is_empty());
    let (folders, places) = match chosen.map(|path| Path::new(&path).join("lib")) {
        Some(folder) => (vec![folder.clone()], folder.display().to_string()),
        None => (
            vec![PathBuf::new(), "/opt/rocm/lib".into()],
            "the library path or /opt/rocm/lib".into(),
        ),
    };
    let mut broken = None;
    for file in folders.iter().flat_map(|f| NAMES.map(|name| f.join(name))) {
        LOADED_HERE.store(true, Relaxed);
        // SAFETY: the runtime's initialisers have no precondition.
        match unsafe { Library::new(&file) } {
            Ok(library) => return Ok(library),
            Err(error) if file.is_absolute() && file.exists() => broken = Some(error),
            Err(_) => {}
        }
    }
    LOADED_HERE.store(false, Relaxed);
    Err(Error::unavailable(match broken {
        Some(error) => format!("ROCm's libamdhip64 does not load: {error}"),
        None => format!(
            "no ROCm: no libamdhip64.so.6 or .7 loads from {places}; \
             install ROCm 6 or later, or set ROCM_PATH"
        ),
    }))
}

fn no_device() -> Error {
    let driver = File::options().read(true).write(true).open("/dev/kfd");
    let advice = match driver {
        Ok(_) => "check rocminfo, HIP_VISIBLE_DEVICES and ROCR_VISIBLE_DEVICES".into(),
        Err(error) => format!(
            "cannot open /dev/kfd: {error}; load the amdgpu driver, join the render group, \
             or give the container /dev/kfd and /dev/dri"
        ),
    };
    Error::unavailable(format!("ROCm finds no AMD GPU: {advice}"))
}

fn wrong_release(evidence: String) -> Error {
    Error::unavailable(format!(
        "cannot use this ROCm: {evidence}; install a release with HIP 6 or 7"
    ))
}
