//! The table of a [`Vendor`].

use std::ffi::c_void;
use std::slice::from_raw_parts;
use std::sync::atomic::AtomicU32;

use super::argument::Out;
use super::{drop_handle, entry, give, into_handle, run};
use crate::abi::{Status, Text, VendorCall, VendorId, VendorTable};
use crate::{Vendor, VendorLibrary};

type Communicator<D> = <<D as Vendor>::Library as VendorLibrary>::Communicator;

/// The table of [`Vendor`].
pub const fn vendor<D: Vendor>() -> VendorTable {
    VendorTable {
        alias: entry!(D: Vendor, |device, out: Out<Text>| {
            give(out, || Ok(device.library().alias()))
        }),
        load: entry!(D: Vendor, |device, out: Out<Text>| give(out, || device.library().load())),
        unique_id: entry!(D: Vendor, |device, out: Out<VendorId>| {
            give(out, || device.library().unique_id())
        }),
        join: entry!(D: Vendor, |device, id: &VendorId, rank: u32, size: u32,
                                 cancel: *const u32, out: Out<*mut c_void>| {
            // SAFETY: the word outlives the call, and the core changes it only atomically.
            let cancel = unsafe { AtomicU32::from_ptr(cancel.cast_mut()) };
            give(out, || device.library().join(id, rank, size, cancel).map(into_handle))
        }),
        submit: submit::<D>,
        check: check::<D>,
        abort: abort::<D>,
        leave: drop_handle::<Communicator<D>>,
    }
}

unsafe extern "C" fn submit<D: Vendor>(calls: *const VendorCall, count: usize) -> Status {
    // SAFETY: the core passes that many calls, which keep the table's contract.
    run(|| unsafe {
        let calls = from_raw_parts(calls, count).iter();
        D::Library::submit(calls.map(|call| (&*call.communicator.cast(), *call)))
    })
}

unsafe extern "C" fn check<D: Vendor>(communicator: *mut c_void) -> Status {
    // SAFETY: the core passes what `join` made.
    run(|| D::Library::check(unsafe { &*communicator.cast() }))
}

unsafe extern "C" fn abort<D: Vendor>(communicator: *mut c_void) -> Status {
    // SAFETY: the core passes what `join` made.
    run(|| D::Library::abort(unsafe { &*communicator.cast() }))
}
