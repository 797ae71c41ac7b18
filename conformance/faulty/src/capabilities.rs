//! Faults in a device's optional tables. Each replaces one function of a sound plugin.

use std::ffi::{CStr, c_char, c_void};
use std::sync::OnceLock;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use anyccl_plugin_api::abi::*;

use crate::Fault::*;

static SOUND: AtomicPtr<DeviceTable> = AtomicPtr::new(std::ptr::null_mut());
static SOUND_REGISTRATION: OnceLock<&RegistrationTable> = OnceLock::new();
static SOUND_ONE_SIDED: OnceLock<&OneSidedTable> = OnceLock::new();

type Context = *mut c_void;

/// A copy of `sound`, with the fault that is on.
pub fn with_fault(sound: &'static DeviceTable) -> *const DeviceTable {
    SOUND.store(std::ptr::from_ref(sound).cast_mut(), Relaxed);
    // SAFETY: the tables are static plain data, and each fault's base has the one that it changes.
    unsafe {
        let mut table = std::ptr::read(sound);
        match crate::FAULT.get() {
            Some(reaches_strangers) => copy(&mut table.ipc).reaches = reach_all,
            Some(attaches_other_memory | imports_other_memory) => {
                copy(&mut table.ipc).attach = attach_new
            }
            Some(misplaces_the_range) => copy(&mut table.dma_buf).export_range = export_later,
            Some(forgets_callbacks | releases_too_early) => {
                copy(&mut table.graphs).retain = retain_nothing
            }
            Some(ignores_waits_on_replay) => {
                copy(&mut table.graphs).wait_on_replay = wait_for_nothing
            }
            Some(takes_minima_for_maxima) => copy(&mut table.vendor).submit = submit_minima,
            Some(ignores_aborts) => copy(&mut table.vendor).abort = abort_nothing,
            _ => {}
        }
        Box::into_raw(Box::new(table))
    }
}

/// The extension `name`, of which the sound plugin has that table.
///
/// # Safety
///
/// The name must be terminated.
pub unsafe fn extension(name: *const c_char, sound: *const c_void) -> *const c_void {
    let mut bus = sound.cast::<BusTable>();
    let mut one_sided = sound.cast::<OneSidedTable>();
    let mut registration = sound.cast::<RegistrationTable>();
    // SAFETY: each table is used only as the type that has its name.
    unsafe {
        let is = |own| CStr::from_ptr(name) == own && !sound.is_null();
        match crate::FAULT.get() {
            Some(ignores_the_context) if is(ContextTable::NAME) => {
                let mut context = sound.cast::<ContextTable>();
                copy(&mut context).open = crate::limited::open_without_context;
                return context.cast();
            }
            Some(forgets_its_links) if is(BusTable::NAME) => {
                copy(&mut bus).peer_link = link_none;
                return bus.cast();
            }
            Some(shortens_tickets | serves_after_an_abort | serves_only_eagerly)
                if is(OneSidedTable::NAME) =>
            {
                SOUND_ONE_SIDED.get_or_init(|| &*one_sided);
                copy(&mut one_sided).serve = serve_wrongly;
                return one_sided.cast();
            }
            Some(numbers_memory_by_address) if is(RegistrationTable::NAME) => {
                copy(&mut registration).identify = identify_by_address
            }
            Some(exports_no_offset) if is(RegistrationTable::NAME) => {
                SOUND_REGISTRATION.get_or_init(|| &*registration);
                copy(&mut registration).export_memory = export_without_offset
            }
            _ => {}
        }
    }
    registration.cast()
}

/// # Safety
///
/// It must point to a table of plain data.
unsafe fn copy<T>(table: &mut *const T) -> &'static mut T {
    // SAFETY: plain data may be duplicated, and the copy is never freed.
    unsafe {
        let copy = Box::into_raw(Box::new(table.read()));
        *table = copy;
        &mut *copy
    }
}

unsafe extern "C" fn reach_all(_: Context, _: *const Text, reaches: *mut u32) -> Status {
    // SAFETY: the host passes a writable pointer.
    unsafe { *reaches = 1 };
    STATUS_OK
}

unsafe extern "C" fn link_none(_: Context, _: *const Text, link: *mut u32) -> Status {
    // SAFETY: the host passes a writable pointer.
    unsafe { *link = PEER_LINK_NONE };
    STATUS_OK
}

unsafe extern "C" fn identify_by_address(
    _: Context,
    allocation: u64,
    _: u64,
    properties: *mut MemoryProperties,
) -> Status {
    let flags = 0;
    // SAFETY: the host passes a writable pointer.
    unsafe { *properties = MemoryProperties { allocation, flags } };
    STATUS_OK
}

unsafe extern "C" fn export_without_offset(
    context: Context,
    address: u64,
    handle: *mut IpcHandle,
    offset: *mut u64,
) -> Status {
    // SAFETY: the sound function gets the host's own arguments, and writable pointers.
    unsafe {
        *offset = 0;
        (SOUND_REGISTRATION.wait().export_memory)(context, address, handle, &mut 0)
    }
}

unsafe extern "C" fn serve_wrongly(
    context: Context,
    stream: Stream,
    mailbox: u64,
    mut health: u64,
    mut ticket: u64,
) -> Status {
    let mut capture = 0;
    if shortens_tickets.is_on() {
        ticket &= u64::from(u32::MAX);
    }
    if serves_after_an_abort.is_on() {
        health += std::mem::offset_of!(Health, mismatch) as u64;
    }
    // SAFETY: the sound functions get the host's context and stream, and addresses of its memory.
    unsafe {
        let _ = ((*(*SOUND.load(Relaxed)).graphs).capture_id)(context, stream, &mut capture);
        match capture != 0 && serves_only_eagerly.is_on() {
            true => STATUS_OK,
            false => (SOUND_ONE_SIDED.wait().serve)(context, stream, mailbox, health, ticket),
        }
    }
}

unsafe extern "C" fn attach_new(
    context: Context,
    _: *const IpcHandle,
    address: *mut u64,
) -> Status {
    let mut handle = IpcHandle { bytes: [0; _] };
    // SAFETY: the sound `share` gets the host's context, and writable pointers.
    unsafe { ((*(*SOUND.load(Relaxed)).ipc).share)(context, 1 << 20, address, &mut handle) }
}

unsafe extern "C" fn export_later(
    context: Context,
    address: u64,
    bytes: u64,
    descriptor: *mut i32,
    offset: *mut u64,
) -> Status {
    // SAFETY: the sound function gets the host's own arguments.
    unsafe {
        let status = ((*(*SOUND.load(Relaxed)).dma_buf).export_range)(
            context, address, bytes, descriptor, offset,
        );
        *offset += 8;
        status
    }
}

unsafe extern "C" fn retain_nothing(_: Context, _: Stream, release: Callback) -> Status {
    if releases_too_early.is_on() {
        // SAFETY: any thread may call it.
        unsafe { (release.function)(release.data) };
    }
    STATUS_OK
}

extern "C" fn wait_for_nothing(_: Context, _: Event, _: Stream) -> Status {
    STATUS_OK
}

unsafe extern "C" fn submit_minima(calls: *const VendorCall, count: usize) -> Status {
    // SAFETY: the host passes that many calls, which stay valid with another operator.
    unsafe {
        let mut calls = std::slice::from_raw_parts(calls, count).to_vec();
        let maxima = calls
            .iter_mut()
            .filter(|call| call.reducer == VendorReducer::Max);
        maxima.for_each(|call| call.reducer = VendorReducer::Min);
        ((*(*SOUND.load(Relaxed)).vendor).submit)(calls.as_ptr(), count)
    }
}

extern "C" fn abort_nothing(_: *mut c_void) -> Status {
    STATUS_OK
}
