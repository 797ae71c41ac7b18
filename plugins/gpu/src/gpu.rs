//! A GPU with the kernels loaded. All of a process's ranks on it share one, since loading a module
//! waits for running kernels, which may be waiting for the rank that is loading.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use anyccl_kernel::layout::{MAX_THREADS, ServeArguments};
use anyccl_kernel::{EXECUTE, Grid, Program, REDUCE, ReduceArguments, SERVE};
use anyccl_plugin_api::abi::{
    BusProperties, FLOAT8_OCP, Flag, IpcHandle, MemoryKind, OPTION_LIBRARY, Stream,
};
use anyccl_plugin_api::{Error, Host, PluginOption, Result};
use anyccl_vendor::Product;
use parking_lot::Mutex;

use crate::staging::Staging;
use crate::{Hardware, Kernel, Kernels, Memory, Module, Streams, Verb, alloc};

/// An option of every GPU plugin.
pub const BLOCKS: PluginOption = PluginOption::integer(
    c"blocks",
    c"The most blocks, 1 to 32, that one rank's kernel takes. Unset: 32",
);
/// An option of every GPU plugin.
pub const VENDOR_LIBRARY: PluginOption = PluginOption::new(
    c"vendor_library",
    OPTION_LIBRARY,
    c"The file of the real NCCL or RCCL. Unset: it is searched for",
);

/// How the application uses a runtime. Asking loads and starts nothing.
pub trait Usage {
    /// The calling thread's GPU, if the application uses the runtime.
    fn current() -> Option<u32>;
    /// Whether the application may use the runtime, although this thread has no GPU.
    fn is_loaded() -> bool;
    /// Whether the address is in a GPU's own memory, and not managed.
    fn is_device_memory(address: u64) -> bool;
}

/// One GPU of a runtime.
pub trait Context: Usage + Sized + Send + Sync + 'static {
    /// While it lives, the GPU is the thread's current one, and no call disturbs a graph capture.
    type Entered<'a>: Memory + Streams + Kernels;

    /// The runtime's name, as in `NAME_VISIBLE_DEVICES`.
    const NAME: &str;
    /// The vendor's collective library.
    const LIBRARY: &Product;
    /// The plugin's options, which must include [`BLOCKS`] and [`VENDOR_LIBRARY`].
    const OPTIONS: &[PluginOption] = &[BLOCKS, VENDOR_LIBRARY];

    /// The plugin's one registry, which must be a static.
    fn registry() -> &'static Registry<Self>;
    /// Counts the GPUs, or says why there are none.
    fn count() -> Result<u32>;
    /// Takes one of the `count` GPUs, if it can run the kernels.
    fn open(ordinal: u32) -> Result<Self>;
    /// How many blocks, each of the most threads, surely run side by side.
    fn multiprocessors(&self) -> Result<u32>;
    /// Describes the GPU.
    fn hardware(&self) -> Result<Hardware>;
    /// The `FLOAT8_*` format that the vendor's collective library has on it.
    fn native_float8(&self, _host: &Host) -> Result<u32> {
        Ok(FLOAT8_OCP)
    }
    /// Makes it the thread's current GPU for good.
    fn make_current(&self) -> Result<()>;
    /// Makes it the thread's current GPU for a while.
    fn enter(&self) -> Result<Self::Entered<'_>>;
    /// The `PEER_LINK_*` to the GPU with that id, which may be hidden from this process.
    fn peer_link(&self, id: &str) -> Result<u32>;
    /// What a NIC's access to its memory takes.
    fn bus(&self) -> Result<BusProperties>;
    /// Whether fences keep even its ordinary memory coherent with other devices.
    fn is_coherent(&self) -> bool {
        true
    }
    /// Lets it use the memory of another GPU of this process.
    fn reach(&self, owner: &Self) -> Result<()>;
}

/// What all of a process's ranks on one runtime share.
pub struct Registry<C: Context> {
    /// By ordinal. A lock for each GPU lets several load side by side.
    open: Mutex<BTreeMap<u32, Entry<C>>>,
    /// What this process has shared, by address.
    pub(crate) shared: Mutex<BTreeMap<u64, Shared<C>>>,
}

/// Memory that this process has shared.
pub(crate) struct Shared<C: Context> {
    pub handle: IpcHandle,
    /// Keeps the context alive, even if the rank that shared has closed its device.
    pub owner: Arc<Gpu<C>>,
    pub references: usize,
}

type Entry<C> = Arc<Mutex<Weak<Gpu<C>>>>;

pub(crate) struct Gpu<C: Context> {
    pub context: C,
    pub multiprocessors: u32,
    module: Option<Module>,
    reduce: Kernel,
    execute: Kernel,
    serve: Kernel,
    staging: Staging,
}

impl<C: Context> Registry<C> {
    /// A registry with no GPU open.
    pub const fn empty() -> Self {
        Self {
            open: Mutex::new(BTreeMap::new()),
            shared: Mutex::new(BTreeMap::new()),
        }
    }
}

impl<C: Context> Gpu<C> {
    pub fn open(host: &Host, ordinal: u32) -> Result<Arc<Self>> {
        let count = C::count()?;
        if ordinal >= count {
            let name = C::NAME;
            return Err(Error::invalid(format!(
                "there is no {name} device {ordinal}, as this process sees {count}; \
                 check {name}_VISIBLE_DEVICES"
            )));
        }
        let open = &C::registry().open;
        let entry = open.lock().entry(ordinal).or_default().clone();
        let mut entry = entry.lock();
        if let Some(gpu) = entry.upgrade() {
            return Ok(gpu);
        }
        let gpu = Arc::new(Self::load(host, C::open(ordinal)?)?);
        *entry = Arc::downgrade(&gpu);
        Ok(gpu)
    }

    /// # Safety
    ///
    /// The stream must be live, and the addresses valid until the kernel has run.
    pub unsafe fn reduce(
        &self,
        entered: &C::Entered<'_>,
        stream: Stream,
        arguments: &ReduceArguments,
    ) -> Result<()> {
        let grid = arguments.grid(self.multiprocessors);
        // SAFETY: these are the arguments that `reduce` declares, the stream is live, and their
        // addresses outlive the kernel.
        unsafe { entered.launch(self.reduce, grid, stream, arguments) }
    }

    /// # Safety
    ///
    /// The stream must be live, and the program's addresses valid for as long as it can run.
    pub unsafe fn execute(&self, stream: Stream, program: &Program) -> Result<()> {
        let entered = self.context.enter()?;
        let grid = program.grid();
        // SAFETY: `Program` lays out the arguments of `execute`, the stream is live, and the
        // program's addresses outlive the kernel.
        let run = |words: &[u64]| unsafe { entered.launch(self.execute, grid, stream, words) };
        match program.arguments() {
            Some(words) => run(words),
            // SAFETY: the stream is live, and is the one that `run` launches on.
            None => unsafe { self.staging.launch(&entered, stream, program, run) },
        }
    }

    /// # Safety
    ///
    /// The stream must be live, and all that the mailbox names valid for as long as it can be used.
    pub unsafe fn serve(&self, stream: Stream, arguments: &ServeArguments) -> Result<()> {
        let grid = Grid {
            blocks: 1,
            threads: MAX_THREADS,
        };
        // SAFETY: these are the arguments that `serve` declares, and the stream is live.
        unsafe { (self.context.enter()?).launch(self.serve, grid, stream, arguments) }
    }

    fn load(host: &Host, context: C) -> Result<Self> {
        let mut gpu = Self {
            multiprocessors: context.multiprocessors()?,
            context,
            module: None,
            reduce: Kernel::default(),
            execute: Kernel::default(),
            serve: Kernel::default(),
            staging: Staging::default(),
        };
        let entered = gpu.context.enter()?;
        let module = *gpu.module.insert(entered.load(host)?);
        // SAFETY: the module is loaded.
        unsafe {
            gpu.reduce = entered.kernel(module, REDUCE)?;
            gpu.execute = entered.kernel(module, EXECUTE)?;
            gpu.serve = entered.kernel(module, SERVE)?;
        }
        gpu.warm_up(&entered)?;
        drop(entered);
        Ok(gpu)
    }

    /// Uses each operation once, so that the runtime sets up nothing while a stream is waiting.
    fn warm_up(&self, entered: &C::Entered<'_>) -> Result<()> {
        let stream = entered.stream_create()?;
        let ran = alloc(entered, MemoryKind::Host, 16).and_then(|address| {
            let flag = [Flag { address, value: 1 }];
            let copy = ReduceArguments::copy(address + 8, address, 8);
            // SAFETY: the stream and the memory are ours, and outlive the work.
            unsafe {
                let ran = (entered.enqueue_flags(stream, Verb::Write, &flag))
                    .and_then(|()| entered.enqueue_flags(stream, Verb::Wait, &flag))
                    .and_then(|()| self.reduce(entered, stream, &copy));
                ran.and(entered.stream_synchronize(stream))
                    .and(entered.free(MemoryKind::Host, address))
            }
        });
        // SAFETY: the stream is ours, and its work is done.
        ran.and(unsafe { entered.stream_destroy(stream) })
    }
}

impl<C: Context> Drop for Gpu<C> {
    fn drop(&mut self) {
        // Failures mean that the context is broken or the process is ending, and can be left.
        let Ok(entered) = self.context.enter() else {
            return;
        };
        // SAFETY: a device is closed only once its work is done.
        unsafe {
            self.staging.free(&entered);
            let _ = self.module.map(|module| entered.unload(module));
        }
    }
}
