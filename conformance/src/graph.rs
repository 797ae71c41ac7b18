//! Graphs, made as an application makes them: by its own calls to CUDA or HIP.

use std::ffi::{c_uint, c_void};
use std::ptr::null_mut;

use anyccl_plugin_api::abi::Stream;
use libloading::os::unix::{Library, RTLD_LAZY};

/// Who may not do what during a capture.
#[derive(Clone, Copy, Debug)]
pub enum Mode {
    /// No thread may make a call that could wait.
    Global,
    /// The capturing thread may not.
    ThreadLocal,
}

/// An instance of a graph, which is all that is left of it.
pub struct Graph {
    plugin: String,
    instance: *mut c_void,
}

/// Calls the function that both runtimes have by this name and type, and panics if it fails.
macro_rules! call {
    ($plugin:expr, $name:literal($($argument:expr => $type:ty),*)) => {{
        let name = match ($plugin, $name) {
            ("cuda", "StreamBeginCapture") => "cuStreamBeginCapture_v2".into(),
            ("cuda", "EventCreateWithFlags") => "cuEventCreate".into(),
            ("cuda", "EventDestroy") => "cuEventDestroy_v2".into(),
            ("cuda", name) => format!("cu{name}"),
            (_, name) => format!("hip{name}"),
        };
        type Function = unsafe extern "C" fn($($type),*) -> c_uint;
        let function = runtime($plugin).get::<Function>(name.as_bytes());
        assert_eq!(function.unwrap()($($argument),*), 0, "{name}");
    }};
}

/// The runtime that an open device of the plugin has loaded.
pub fn runtime(plugin: &str) -> Library {
    find(plugin).expect("a GPU runtime")
}

/// The plugin whose runtime is loaded. HIP comes first, since it can run on top of CUDA.
pub fn loaded_runtime() -> Option<&'static str> {
    ["hip", "cuda"]
        .into_iter()
        .find(|name| find(name).is_some())
}

fn find(plugin: &str) -> Option<Library> {
    let names: &[&str] = match plugin {
        "cuda" => &["libcuda.so.1"],
        "hip" => &["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"],
        _ => return None,
    };
    // SAFETY: no initialiser runs, since nothing is loaded.
    let open = |name| unsafe { Library::open(Some(name), RTLD_LAZY | libc::RTLD_NOLOAD) }.ok();
    names.iter().find_map(open)
}

/// Makes the later work of `after` follow what is now in `before`, which forks or joins a capture.
///
/// # Safety
///
/// The streams must be live ones of the plugin's device that is current on this thread.
pub unsafe fn follow(plugin: &str, before: Stream, after: Stream) {
    type Event = *mut c_void;
    const WITHOUT_TIMING: c_uint = 2;
    let mut event = null_mut();
    // SAFETY: the streams are live, and the pointer is writable.
    unsafe {
        call!(plugin, "EventCreateWithFlags"(&mut event => *mut Event, WITHOUT_TIMING => c_uint));
        call!(plugin, "EventRecord"(event => Event, before => Stream));
        call!(plugin, "StreamWaitEvent"(after => Stream, event => Event, 0 => c_uint));
        call!(plugin, "EventDestroy"(event => Event));
    }
}

/// Allocates and frees memory in a stream of CUDA's. A graph with such nodes allows fewer changes.
///
/// # Safety
///
/// The stream must be a live one of the device that is current on this thread.
pub unsafe fn allocate_in(stream: Stream) {
    let mut address = 0;
    // SAFETY: the stream is live, and the pointer is writable.
    unsafe {
        call!("cuda", "MemAllocAsync"(&mut address => *mut u64, 256 => usize, stream => Stream));
        call!("cuda", "MemFreeAsync"(address => u64, stream => Stream));
    }
}

impl Graph {
    /// Captures what `record` enqueues.
    ///
    /// # Safety
    ///
    /// The stream must be a live one of the plugin's device that is current on this thread.
    pub unsafe fn capture(plugin: &str, stream: Stream, mode: Mode, record: impl FnOnce()) -> Self {
        let mut graph = null_mut();
        let mut instance = null_mut();
        // SAFETY: the stream is live on this thread's device, and the pointers are writable.
        unsafe {
            call!(plugin, "StreamBeginCapture"(stream => Stream, mode as c_uint => c_uint));
            record();
            call!(plugin, "StreamEndCapture"(stream => Stream, &mut graph => *mut *mut c_void));
            call!(plugin, "GraphInstantiateWithFlags"(
                &mut instance => *mut *mut c_void, graph => *mut c_void, 0 => u64
            ));
            call!(plugin, "GraphDestroy"(graph => *mut c_void));
        }
        let plugin = plugin.to_owned();
        Self { plugin, instance }
    }

    /// Enqueues the graph.
    ///
    /// # Safety
    ///
    /// As for `capture`, and all that the graph uses must be valid until it has run.
    pub unsafe fn replay(&self, stream: Stream) {
        // SAFETY: the instance lives as long as `self`, the stream is live, and what the graph uses
        // outlives the replay.
        unsafe {
            call!(&*self.plugin, "GraphLaunch"(self.instance => *mut c_void, stream => Stream))
        }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the instance is live.
        unsafe { call!(&*self.plugin, "GraphExecDestroy"(self.instance => *mut c_void)) }
    }
}
