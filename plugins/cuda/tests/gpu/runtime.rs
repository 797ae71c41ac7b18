//! Living beside the application's own use of CUDA.

use std::ptr::null_mut;

use anyccl_cuda::Cuda;
use anyccl_plugin_api::Device;
use anyccl_plugin_api::abi::Stream;
use anyccl_suite::device::take_turn;
use anyccl_suite::fused::{Arena, pattern};
use cudarc::driver::sys::{self, CUmemAttach_flags};

use crate::open;

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn only_make_current_changes_the_current_context() {
    let (_turn, cuda) = (take_turn(), open());
    let has_context = || {
        let mut context = null_mut();
        // SAFETY: the pointer is writable.
        unsafe { sys::cuCtxGetCurrent(&mut context) }
            .result()
            .unwrap();
        !context.is_null()
    };
    let on_a_new_thread = || {
        drop(Arena::new(&cuda));
        assert!(!has_context());
        cuda.make_current().unwrap();
        drop(Arena::new(&cuda));
        assert!(has_context());
        assert_eq!(Cuda::current(), Some(0));
    };
    std::thread::scope(|scope| scope.spawn(on_a_new_thread).join().unwrap());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn managed_memory_is_copied_on_every_kind_of_stream() {
    let (_turn, cuda) = (take_turn(), open());
    let arena = Arena::new(&cuda);
    let mut managed = 0;
    let global = CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32;
    cuda.make_current().unwrap();
    // SAFETY: the pointer is writable, and the memory is freed once its work is done.
    unsafe {
        sys::cuMemAllocManaged(&mut managed, 4000, global)
            .result()
            .unwrap();
        for stream in [0, 1, 2].map(Stream) {
            let values = pattern(stream.0, 1000);
            cuda.copy(stream, managed, arena.buffer(&values, 1), 4000)
                .unwrap();
            cuda.stream_synchronize(stream).unwrap();
            assert_eq!(
                std::slice::from_raw_parts(managed as *const u32, 1000),
                values
            );
        }
        sys::cuMemFree_v2(managed).result().unwrap();
    }
}
