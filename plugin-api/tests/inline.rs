//! Both ends of a link hold references to its control block while payloads are copied into it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use anyccl_plugin_api::abi::{INLINE_BYTES, LinkControl};

#[test]
fn an_inline_payload_may_be_written_while_the_consumer_holds_the_link() {
    // SAFETY: it holds only numbers.
    let control: LinkControl = unsafe { std::mem::zeroed() };
    let slot = &control.slots[0];
    let payload = [7; INLINE_BYTES];
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let inline = slot.tiny.as_ptr().cast::<u8>().cast_mut();
            // SAFETY: the bytes are in cells, and nobody reads them before the stamp.
            unsafe { inline.copy_from_nonoverlapping(payload.as_ptr(), INLINE_BYTES) };
            slot.stamp.store(1, Release);
        });
        while slot.stamp.load(Acquire) == 0 {
            std::thread::yield_now();
        }
        assert_eq!(slot.tiny.each_ref().map(|byte| byte.load(Relaxed)), payload);
    });
}
