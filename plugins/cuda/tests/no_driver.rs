//! What the plugin does before it has a GPU. It is one test, as the first step needs a fresh
//! process.

use anyccl_cuda::Cuda;
use anyccl_plugin_api::abi::{STATUS_INVALID, STATUS_UNAVAILABLE};
use anyccl_plugin_api::{Device, Host};

#[test]
fn nothing_is_loaded_unasked_and_failures_give_their_reason() {
    assert_eq!(Cuda::current(), None);
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    assert!(!maps.contains("libcuda.so"));

    let error = Cuda::open(&Host::default().with("blocks", "33"), 0)
        .err()
        .unwrap();
    assert_eq!(error.status, STATUS_INVALID);
    assert!(error.message.contains("must be 1 to 32"), "{error}");

    let (ordinal, status, reason) = match Cuda::count() {
        Ok(count) => (count, STATUS_INVALID, "there is no CUDA device"),
        Err(_) => (0, STATUS_UNAVAILABLE, "NVIDIA driver"),
    };
    let error = Cuda::open(&Host::default(), ordinal).err().unwrap();
    assert_eq!(error.status, status);
    assert!(error.message.contains(reason), "{error}");
    // The plugin's own use of the driver is not the application's.
    assert_eq!(Cuda::current(), None);
}
