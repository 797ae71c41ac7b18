//! Loads the C++ part, and with it the SYCL runtime. A process that opens no SYCL device loads
//! neither.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyccl_plugin_api::abi::TEXT_BYTES;
use anyccl_plugin_api::{Error, Result};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

/// The address of a C++ object.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Handle(pub usize);

/// As in bridge.cpp.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Zeroable)]
pub struct Description {
    pub name: [u8; TEXT_BYTES],
    pub pci_address: [u8; TEXT_BYTES],
    pub uuid: [u8; 16],
    pub is_gpu: bool,
    pub is_level_zero: bool,
    pub has_f64: bool,
    pub reaches_all_memory: bool,
    pub registers_memory: bool,
}

macro_rules! declare {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        /// The functions of bridge.cpp. Their callers promise that each handle is a live object of
        /// the type that it has there, and that memory lasts for as long as it is used.
        pub struct Bridge {
            /// Whether the application had loaded the runtime first.
            is_shared: bool,
            $($name: unsafe extern "C" fn($($type),*) -> *const c_char,)*
        }

        impl Bridge {
            fn bind(library: &Library, is_shared: bool) -> Result<Self, libloading::Error> {
                let symbol = |name| format!("anyccl_sycl_{name}").into_bytes();
                // SAFETY: bridge.cpp defines these types, and the library is never unloaded.
                unsafe {
                    Ok(Self {
                        is_shared,
                        $($name: *library.get(&symbol(stringify!($name)))?,)*
                    })
                }
            }

            $(pub unsafe fn $name(&self, $($argument: $type),*) -> Result<()> {
                // SAFETY: the handles are live, and the result is null or terminated text.
                unsafe { check(stringify!($name), (self.$name)($($argument),*)) }
            })*
        }
    };
}

declare! {
    count(count: &mut u32, are_gpus: &mut bool);
    context_has(context: Handle, ordinal: u32, has: &mut bool);
    open(ordinal: u32, context: Handle, description: &mut Description, device: &mut Handle);
    close(device: Handle);
    load(device: Handle, spirv: *const u8, bytes: usize, names: *const *const c_char, count: usize);
    alloc(device: Handle, on_host: bool, bytes: u64, address: &mut u64);
    free(device: Handle, address: u64);
    register_memory(device: Handle, memory: *mut c_void, bytes: u64);
    unregister_memory(device: Handle, memory: *mut c_void);
    queue_create(device: Handle, queue: &mut Handle);
    queue_destroy(queue: Handle);
    queue_fits(device: Handle, queue: Handle, fits: &mut bool);
    flush(queue: Handle);
    launch(device: Handle, queue: Handle, kernel: u32, data: *const u8, bytes: usize, items: u64);
    copy(queue: Handle, to: u64, from: u64, bytes: u64);
    event_record(queue: Handle, event: &mut Handle);
    event_destroy(event: Handle);
    event_query(event: Handle, is_complete: &mut bool);
    event_synchronize(event: Handle);
    event_wait(queue: Handle, event: Handle);
    gate_create(device: Handle, gate: &mut Handle);
    gate_destroy(gate: Handle);
    gate_close(device: Handle, gate: Handle);
    gate_hold(gate: Handle, queue: Handle, barrier: &mut Handle);
    gate_open(gate: Handle);
}

static BRIDGE: OnceLock<Result<Bridge>> = OnceLock::new();

/// The drivers of Intel's GPUs, for Level Zero and for OpenCL.
const GPU_DRIVERS: [&str; 2] = ["libze_intel_gpu.so", "libigdrcl.so"];

impl Bridge {
    /// The bridge to the runtime that the process has loaded, or else to the newest one.
    pub fn get() -> Result<&'static Self> {
        BRIDGE.get_or_init(find).as_ref().map_err(Clone::clone)
    }

    /// How many devices there are, and whether they are GPUs.
    pub fn devices(&self) -> Result<(u32, bool)> {
        let (mut count, mut are_gpus) = (0, false);
        // SAFETY: it takes no handle.
        unsafe { self.count(&mut count, &mut are_gpus) }.map_err(Error::unavailable)?;
        Ok((count, are_gpus))
    }

    /// Whether the application has started the runtime, and that has a GPU. Many programs load the
    /// runtime for the CPU's sake, and their ranks must stay on the `cpu` plugin.
    pub fn application_has_gpu() -> bool {
        let names = loaded_libraries();
        let is_driver = |name: &String| GPU_DRIVERS.iter().any(|driver| name.starts_with(driver));
        let has_gpu = |bridge: &Self| bridge.is_shared && matches!(bridge.devices(), Ok((_, true)));
        runtime_version(&names).is_some()
            && names.iter().any(is_driver)
            && Self::get().is_ok_and(has_gpu)
    }
}

fn find() -> Result<Bridge> {
    let folder = own_folder().join("sycl");
    let loaded = runtime_version(&loaded_libraries());
    let files = folder.read_dir().into_iter().flatten().flatten();
    let version = |name: &str| number_after("bridge-", name);
    let mut versions = Vec::from_iter(files.filter_map(|file| version(file.file_name().to_str()?)));
    // Two runtimes in one process would not know each other's queues and memory.
    versions.retain(|&version| loaded.is_none_or(|loaded| loaded == version));
    versions.sort_unstable();

    let mut reasons = Vec::new();
    for version in versions.into_iter().rev() {
        let file = folder.join(format!("bridge-{version}.so"));
        // SAFETY: the file is a part of this plugin.
        let library = unsafe { Library::open(Some(file), RTLD_NOW | RTLD_LOCAL) };
        // Never unloaded: the runtime has threads and exit handlers.
        match library.and_then(|it| Bridge::bind(&ManuallyDrop::new(it), loaded.is_some())) {
            Ok(bridge) => return Ok(bridge),
            Err(error) => reasons.push(error.to_string()),
        }
    }
    let folder = folder.display();
    Err(Error::unavailable(match loaded {
        _ if !reasons.is_empty() => format!(
            "the SYCL runtime cannot be loaded: {}; put its folder in LD_LIBRARY_PATH",
            reasons.join("; ")
        ),
        Some(version) => format!(
            "this program uses libsycl.so.{version}, and {folder} has no bridge-{version}.so; \
             install anyccl with SYCL_ROOT set to that runtime"
        ),
        None => {
            format!("{folder} has no bridge to a SYCL runtime; install anyccl with SYCL_ROOT set")
        }
    }))
}

fn runtime_version(libraries: &[String]) -> Option<u32> {
    (libraries.iter()).find_map(|name| number_after("libsycl.so.", name))
}

fn number_after(prefix: &str, name: &str) -> Option<u32> {
    name.strip_prefix(prefix)?.split('.').next()?.parse().ok()
}

/// The file names of all that the process has loaded. Unlike `dlopen`, this searches no disk.
fn loaded_libraries() -> Vec<String> {
    unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, names: *mut c_void) -> c_int {
        // SAFETY: the loader gives a terminated path, and `names` is the vector below.
        let (path, names) = unsafe { (CStr::from_ptr((*info).dlpi_name), &mut *names.cast()) };
        let path = path.to_string_lossy();
        Vec::<String>::extend(names, path.rsplit('/').next().map(String::from));
        0
    }
    let mut names = Vec::<String>::new();
    // SAFETY: `add` touches only that vector.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut names).cast()) };
    names
}

fn own_folder() -> PathBuf {
    // SAFETY: null pointers are a valid `Dl_info`, and `dladdr` gives a terminated path.
    let path = unsafe {
        let mut info = std::mem::zeroed::<libc::Dl_info>();
        (libc::dladdr(own_folder as *const c_void, &mut info) != 0)
            .then(|| CStr::from_ptr(info.dli_fname).to_string_lossy())
    };
    let path = Path::new(path.as_deref().unwrap_or_default());
    // The plugin may be a link to where it was built or installed.
    let path = path.canonicalize().unwrap_or_else(|_| path.into());
    path.with_file_name("")
}

/// # Safety
///
/// `failure` must be null or terminated.
unsafe fn check(name: &str, failure: *const c_char) -> Result<()> {
    if failure.is_null() {
        return Ok(());
    }
    // SAFETY: it is not null.
    let text = unsafe { CStr::from_ptr(failure) }.to_string_lossy();
    Err(Error::failed(format!("SYCL: {name} failed: {text}")))
}
