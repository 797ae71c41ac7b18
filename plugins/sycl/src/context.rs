//! A device within a SYCL context, with the kernels loaded.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyccl_plugin_api::abi::{Flag, MemoryKind};
use anyccl_plugin_api::{Error, Result};
use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;

use crate::bridge::{Bridge, Description, Handle};
use crate::kernels::{BASE, DOUBLES, FLAGS_A_LAUNCH, Flags, Kernel, Module};

pub struct Context {
    pub bridge: &'static Bridge,
    pub device: Handle,
    pub description: Description,
}

/// A `sycl::queue` of the plugin's own.
pub struct Queue(&'static Bridge, pub Handle);

/// A `sycl::event`.
pub struct Marker(&'static Bridge, pub Handle);

impl Context {
    /// In the platform's default context. Compiling the kernels is slow, so they are kept for good.
    pub fn shared(ordinal: u32) -> Result<Arc<Self>> {
        static OPEN: Mutex<BTreeMap<u32, Arc<Context>>> = Mutex::new(BTreeMap::new());
        let mut open = OPEN.lock();
        if let Some(context) = open.get(&ordinal) {
            return Ok(context.clone());
        }
        // SAFETY: null stands for the default context.
        let context = unsafe { Self::new(ordinal, Handle(0)) }?;
        Ok(open.entry(ordinal).or_insert(context).clone())
    }

    /// # Safety
    ///
    /// `native` must be null or a live `sycl::context`.
    pub unsafe fn new(ordinal: u32, native: Handle) -> Result<Arc<Self>> {
        let bridge = Bridge::get()?;
        let (count, _) = bridge.devices()?;
        if ordinal >= count {
            return Err(Error::invalid(format!(
                "there is no SYCL device {ordinal}, as this process sees {count}; \
                 check ONEAPI_DEVICE_SELECTOR and ZE_AFFINITY_MASK"
            )));
        }
        let mut is_member = true;
        if native.0 != 0 {
            // SAFETY: the context is live.
            unsafe { bridge.context_has(native, ordinal, &mut is_member) }?;
        }
        if !is_member {
            let message = format!("SYCL device {ordinal} is not in that context");
            return Err(Error::invalid(message));
        }
        let (mut device, mut description) = (Handle(0), Description::zeroed());
        // SAFETY: the context is null or live.
        unsafe { bridge.open(ordinal, native, &mut description, &mut device) }?;
        let this = Self {
            bridge,
            device,
            description,
        };
        this.load(&BASE)?;
        if description.has_f64 {
            this.load(&DOUBLES)?;
        }
        Ok(Arc::new(this))
    }

    pub fn alloc(&self, kind: MemoryKind, bytes: u64) -> Result<u64> {
        let (on_host, mut address) = (kind == MemoryKind::Host, 0);
        let refusal =
            |reason: &str| Error::failed(format!("cannot allocate {bytes} bytes: {reason}"));
        // The runtime rounds sizes up, which must not wrap.
        if bytes > isize::MAX as u64 {
            return Err(refusal("no machine has that many"));
        }
        // SAFETY: the device is live.
        unsafe { self.bridge.alloc(self.device, on_host, bytes, &mut address) }
            .map_err(|error| refusal(&error.message))?;
        Ok(address)
    }

    pub fn queue(&self) -> Result<Queue> {
        let mut queue = Handle(0);
        // SAFETY: the device is live.
        unsafe { self.bridge.queue_create(self.device, &mut queue) }?;
        Ok(Queue(self.bridge, queue))
    }

    /// Marks the present end of a queue.
    ///
    /// # Safety
    ///
    /// The queue must be live.
    pub unsafe fn mark(&self, queue: Handle) -> Result<Marker> {
        let mut event = Handle(0);
        // SAFETY: the queue is live.
        unsafe { self.bridge.event_record(queue, &mut event) }?;
        let marker = Marker(self.bridge, event);
        // SAFETY: the queue is live.
        unsafe { self.bridge.flush(queue) }.map(|()| marker)
    }

    /// # Safety
    ///
    /// The queue must be a live one of this context, the argument the kernel's own, and its
    /// addresses valid until the kernel has run.
    pub unsafe fn launch(
        &self,
        queue: Handle,
        kernel: Kernel,
        argument: &impl Pod,
        items: u64,
    ) -> Result<()> {
        let argument = bytemuck::bytes_of(argument);
        let (start, bytes) = (argument.as_ptr(), argument.len());
        // SAFETY: the queue is live, and the runtime copies the argument during the call.
        unsafe { (self.bridge).launch(self.device, queue, kernel as u32, start, bytes, items) }
    }

    /// # Safety
    ///
    /// The queue must be a live one of this context, and the flags valid until they are stored.
    pub unsafe fn store_flags(&self, queue: Handle, flags: &[Flag]) -> Result<()> {
        // SAFETY: `Flags` is that kernel's argument.
        let store = |some| unsafe { self.launch(queue, Kernel::StoreFlags, &Flags::new(some), 1) };
        flags.chunks(FLAGS_A_LAUNCH).try_for_each(store)
    }

    fn load(&self, module: &Module) -> Result<()> {
        let names = Vec::from_iter(module.kernels.iter().map(|name| name.as_ptr()));
        let (spirv, bytes) = (module.spirv.as_ptr(), module.spirv.len());
        // SAFETY: the device is live and not shared yet, and both arrays have these lengths.
        unsafe { (self.bridge).load(self.device, spirv, bytes, names.as_ptr(), names.len()) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: all that uses the device holds this value.
        let _ = unsafe { self.bridge.close(self.device) };
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: this owns the queue.
        let _ = unsafe { self.0.queue_destroy(self.1) };
    }
}

impl Drop for Marker {
    fn drop(&mut self) {
        // SAFETY: this owns the event, and the runtime keeps what enqueued work needs of it.
        let _ = unsafe { self.0.event_destroy(self.1) };
    }
}
