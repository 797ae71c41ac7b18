//! The GPUs' kernel source, compiled as plain C++ and run on the calling thread.

use std::ffi::{CStr, c_char, c_void};
use std::path::Path;

use anyccl_kernel::layout::RECEIPT_BYTES;
use anyccl_kernel::{EXECUTE, Grid, Program, REDUCE, ReduceArguments};
use anyccl_plugin_api::abi::Reduction;
use anyccl_plugin_api::{Error, Result};
use libloading::Library;

pub const BLOCKS: u32 = 3;
/// This many of a GPU's threads become one, as switching between them is slow here.
const THINNING: u32 = 4;

/// A build of `plugins/kernel/tests/emulated/platform.cpp`.
pub struct Kernels(&'static Library);

/// The caller of an `unsafe` method promises that the work keeps the ABI's rules.
impl Kernels {
    pub fn load(file: &Path) -> Result<Self> {
        // SAFETY: the test has built it from our source.
        let library = unsafe { Library::new(file) }.map_err(Error::invalid)?;
        Ok(Self(Box::leak(Box::new(library))))
    }

    pub unsafe fn reduce(&self, reduction: &Reduction) -> Result<()> {
        if let Some(arguments) = ReduceArguments::new(reduction)? {
            // SAFETY: these are the arguments of `REDUCE`, and the reduction's addresses outlive
            // the run.
            unsafe { self.run(REDUCE, arguments.grid(1), &arguments) };
        }
        Ok(())
    }

    /// # Safety
    ///
    /// The program's addresses must be valid.
    pub unsafe fn execute(&self, program: &Program) -> Result<()> {
        let grid = program.grid();
        if let Some(arguments) = program.arguments() {
            // SAFETY: these are the arguments of `EXECUTE`, and the submission's addresses outlive
            // the run.
            unsafe { self.run(EXECUTE, grid, arguments) };
            return Ok(());
        }

        let mut staged = vec![0u128; RECEIPT_BYTES / 16];
        let (pairs, _) = program.segments().as_chunks();
        let join = |&[low, high]: &[u64; 2]| u128::from(high) << 64 | u128::from(low);
        staged.extend(pairs.iter().map(join));
        let mut workspace = program.needs_workspace().then(|| vec![0u128; pairs.len()]);
        let workspace = workspace.as_mut().map_or(0, |all| all.as_mut_ptr() as u64);
        let arguments = program.staged_arguments(staged.as_mut_ptr() as u64, workspace);
        // SAFETY: the submission's addresses and both buffers outlive the run.
        unsafe { self.run(EXECUTE, grid, &arguments) };
        let receipts = (0..grid.blocks).map(|block| 1 << (32 * block));
        assert_eq!(staged[0], receipts.sum::<u128>(), "a block left no receipt");
        Ok(())
    }

    /// # Safety
    ///
    /// The arguments must be the kernel's, and their addresses valid.
    unsafe fn run<T: ?Sized>(&self, kernel: &CStr, grid: Grid, arguments: &T) {
        type Run = unsafe extern "C" fn(*const c_char, *const c_void, usize, u32, u32);
        let start = std::ptr::from_ref(arguments).cast();
        let bytes = size_of_val(arguments);
        // SAFETY: that is the function's type, and `arguments` are the kernel's, with valid
        // addresses.
        unsafe {
            let run = self.0.get::<Run>(b"run").unwrap();
            let threads = grid.threads / THINNING;
            run(kernel.as_ptr(), start, bytes, grid.blocks, threads);
        }
    }
}
