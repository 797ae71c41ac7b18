//! The embedded PTX, and launches.

use std::ffi::{CStr, c_void};
use std::ptr::{null_mut, without_provenance_mut};

use anyccl_gpu::{Grid, Kernel, Kernels, Module, call};
use anyccl_plugin_api::abi::Stream;
use anyccl_plugin_api::{Host, Result};

use crate::context::{Entered, raw_stream};

const PTX: &str = concat!(include_str!("../kernel/kernel.ptx"), "\0");

impl Kernels for Entered<'_> {
    fn load(&self, _: &Host) -> Result<Module> {
        let mut module = null_mut();
        // SAFETY: the pointer is writable, and the text terminated.
        unsafe { call!(self.cuModuleLoadData(&mut module, PTX.as_ptr().cast())) }?;
        Ok(Module(module.addr()))
    }

    unsafe fn unload(&self, module: Module) -> Result<()> {
        // SAFETY: `load` gave the module, and none of its kernels can still run.
        unsafe { call!(self.cuModuleUnload(without_provenance_mut(module.0))) }
    }

    unsafe fn kernel(&self, module: Module, name: &CStr) -> Result<Kernel> {
        let mut function = null_mut();
        let module = without_provenance_mut(module.0);
        // SAFETY: the module is loaded, and the name terminated. Getting a function loads it, even
        // if the driver is lazy.
        unsafe { call!(self.cuModuleGetFunction(&mut function, module, name.as_ptr())) }?;
        Ok(Kernel(function.addr()))
    }

    unsafe fn launch<T: ?Sized>(
        &self,
        kernel: Kernel,
        Grid { blocks, threads }: Grid,
        stream: Stream,
        arguments: &T,
    ) -> Result<()> {
        // The driver's CU_LAUNCH_PARAM_* keys are macros, which cudarc lacks.
        let [end, buffer_pointer, buffer_size] = [0, 1, 2].map(without_provenance_mut);
        let mut bytes = size_of_val(arguments);
        let mut extra: [*mut c_void; 5] = [
            buffer_pointer,
            std::ptr::from_ref(arguments).cast_mut().cast(),
            buffer_size,
            (&raw mut bytes).cast(),
            end,
        ];
        let function = without_provenance_mut(kernel.0);
        let stream = raw_stream(stream);
        let extra = extra.as_mut_ptr();
        // SAFETY: the driver only reads `extra`, during the call. The stream is live, and the
        // addresses in `arguments` outlive the kernel.
        unsafe {
            call!(self.cuLaunchKernel(
                function,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                stream,
                null_mut(),
                extra
            ))
        }
    }
}
