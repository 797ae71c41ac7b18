//! The net `recorded-tcp`: `tcp`'s own tables, with a few functions wrapped.
//!
//! It takes only `LINK_SLOTS` pending operations on a connection, as the ABI allows. So a job ends
//! only if the core can bear that.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::{LazyLock, Mutex};

use anyccl_plugin_api::Builtin;
use anyccl_plugin_api::abi::*;

use super::Peak;

anyccl_plugin_api::export::inventory::submit!(Builtin {
    name: "recorded-tcp",
    entry,
    extension: no_extension,
});

pub static MESSAGE_BYTES: Peak = Peak::new();
pub static CONNECTIONS: Peak = Peak::new();

/// What each listener has accepted, and what each connection has pending, by their handles.
static COUNTS: LazyLock<Mutex<HashMap<usize, usize>>> = LazyLock::new(Mutex::default);

type Handle = *mut c_void;

fn tcp() -> (&'static Plugin, &'static NetTable, &'static MessageTable) {
    let tcp = Builtin::all()
        .find(|builtin| builtin.name == "tcp")
        .unwrap();
    // SAFETY: `tcp` has all three tables, and they are static.
    unsafe {
        let root = &*(tcp.entry)(ABI_LEVEL);
        (root, &*root.net, &*(*root.net).messages)
    }
}

extern "C" fn entry(_level: u32) -> *const Plugin {
    let (root, net, messages) = tcp();
    let messages = Box::leak(Box::new(MessageTable {
        isend,
        irecv,
        test,
        ..*messages
    }));
    let net = Box::leak(Box::new(NetTable {
        accept,
        unlisten,
        disconnect,
        messages,
        ..*net
    }));
    Box::leak(Box::new(Plugin { net, ..*root }))
}

extern "C" fn no_extension(_: *const std::ffi::c_char, _: u32) -> *const c_void {
    std::ptr::null()
}

fn with_count<T>(handle: Handle, change: impl FnOnce(&mut usize) -> T) -> T {
    change(COUNTS.lock().unwrap().entry(handle.addr()).or_default())
}

fn post(connection: Handle, bytes: u64, call: impl FnOnce() -> Status) -> Status {
    MESSAGE_BYTES.note(bytes as usize);
    if with_count(connection, |pending| *pending == LINK_SLOTS) {
        return STATUS_WOULD_BLOCK;
    }
    let status = call();
    with_count(connection, |pending| {
        *pending += usize::from(status == STATUS_OK)
    });
    status
}

unsafe extern "C" fn accept(
    context: Handle,
    listener: Handle,
    greeting: *mut Greeting,
    connection: *mut Handle,
) -> Status {
    // SAFETY: these are the core's own arguments.
    let status = unsafe { (tcp().1.accept)(context, listener, greeting, connection) };
    with_count(listener, |accepted| {
        *accepted += usize::from(status == STATUS_OK);
        CONNECTIONS.note(*accepted);
    });
    status
}

unsafe extern "C" fn unlisten(context: Handle, listener: Handle) {
    with_count(listener, std::mem::take);
    // SAFETY: these are the core's own arguments.
    unsafe { (tcp().1.unlisten)(context, listener) }
}

unsafe extern "C" fn disconnect(context: Handle, connection: Handle) {
    with_count(connection, std::mem::take);
    // SAFETY: these are the core's own arguments.
    unsafe { (tcp().1.disconnect)(context, connection) }
}

unsafe extern "C" fn isend(
    context: Handle,
    connection: Handle,
    data: *const c_void,
    bytes: u64,
    region: Handle,
    tag: u64,
) -> Status {
    // SAFETY: these are the core's own arguments.
    let call = || unsafe { (tcp().2.isend)(context, connection, data, bytes, region, tag) };
    post(connection, bytes, call)
}

unsafe extern "C" fn irecv(
    context: Handle,
    connection: Handle,
    data: *mut c_void,
    capacity: u64,
    region: Handle,
) -> Status {
    // SAFETY: these are the core's own arguments.
    let call = || unsafe { (tcp().2.irecv)(context, connection, data, capacity, region) };
    post(connection, capacity, call)
}

unsafe extern "C" fn test(
    context: Handle,
    connection: Handle,
    completions: *mut Completion,
    capacity: usize,
    count: *mut usize,
) -> Status {
    // SAFETY: these are the core's own arguments, and a success has stored the count.
    unsafe {
        let status = (tcp().2.test)(context, connection, completions, capacity, count);
        if status == STATUS_OK {
            with_count(connection, |pending| *pending -= *count);
        }
        status
    }
}
