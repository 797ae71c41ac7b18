//! Loading and launching kernels.

use std::ffi::{CStr, c_void};
use std::ptr::{null_mut, without_provenance_mut};

use anyccl_gpu::{Grid, Kernel, Kernels, Module, call};
use anyccl_kernel::layout::{ARGUMENT_WORDS, Header};
use anyccl_plugin_api::abi::Stream;
use anyccl_plugin_api::{Host, Result};

use crate::cache;
use crate::compiler::Compiler;
use crate::context::{Entered, raw_stream};

/// The size of the largest parameter that any of the kernels declares.
const ARGUMENT_BYTES: usize = size_of::<Header>() + 8 * ARGUMENT_WORDS;

impl Kernels for Entered<'_> {
    fn load(&self, host: &Host) -> Result<Module> {
        let compiler = Compiler::beside(self)?;
        let target = self.agent.target();
        let name = compiler.name_of_code(&target);
        let code = cache::get(host, &name, || {
            let architecture = &target.architecture;
            host.info(format_args!("compiling the kernels for {architecture}"));
            compiler.compile(&target)
        })?;
        // The runtime keeps the pointer, and may read the code again until the module is gone.
        let code = cache::keep(name, code);
        let mut module = null_mut();
        // SAFETY: the pointer is writable, and the code is whole.
        unsafe { call!(self.hipModuleLoadData(&mut module, code.as_ptr().cast())) }?;
        let module = Module(module.addr());
        // SAFETY: the module is loaded.
        let flags = unsafe { self.kernel(module, c"anyccl_flags") }?;
        self.agent.flags.get_or_init(|| flags);
        Ok(module)
    }

    unsafe fn unload(&self, module: Module) -> Result<()> {
        // SAFETY: `load` gave the module, and none of its kernels can still run.
        unsafe { call!(self.hipModuleUnload(without_provenance_mut(module.0))) }
    }

    unsafe fn kernel(&self, module: Module, name: &CStr) -> Result<Kernel> {
        let mut function = null_mut();
        let module = without_provenance_mut(module.0);
        // SAFETY: the module is loaded, and the name terminated.
        unsafe { call!(self.hipModuleGetFunction(&mut function, module, name.as_ptr())) }?;
        Ok(Kernel(function.addr()))
    }

    unsafe fn launch<T: ?Sized>(
        &self,
        kernel: Kernel,
        grid: Grid,
        stream: Stream,
        arguments: &T,
    ) -> Result<()> {
        // The runtime always reads all that the kernel declares.
        let mut padded = [0u64; ARGUMENT_BYTES / 8];
        let bytes = size_of_val(arguments);
        assert!(bytes <= ARGUMENT_BYTES);
        let mut whole: *mut c_void = padded.as_mut_ptr().cast();
        // SAFETY: both have that many bytes.
        unsafe { whole.copy_from_nonoverlapping(std::ptr::from_ref(arguments).cast(), bytes) };
        let kernel = without_provenance_mut(kernel.0);
        let stream = raw_stream(stream);
        let Grid { blocks, threads } = grid;
        // SAFETY: each kernel has one parameter, which the runtime copies during the call. The
        // stream is live, and the addresses in `arguments` outlive the kernel.
        unsafe {
            call!(self.hipModuleLaunchKernel(
                kernel,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                stream,
                &mut whole,
                null_mut()
            ))
        }
    }
}
