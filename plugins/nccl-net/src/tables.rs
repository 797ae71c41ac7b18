//! NCCL's network plugin interface, versions 6 to 12, as far as it is used.

use std::ffi::{c_char, c_int, c_ulong, c_void};

pub type Pointer = *mut c_void;
/// An `ncclResult_t`.
pub type Code = c_int;

pub const HANDLE_BYTES: usize = 128;
/// How many requests a connection must be able to hold, from version 7 on.
pub const MAX_REQUESTS: usize = 32;
pub const PTR_HOST: c_int = 1;
pub const PTR_CUDA: c_int = 2;
pub const PTR_DMABUF: c_int = 4;
/// The `netDeviceType` of a plugin that needs none of NCCL's kernels.
pub const DEVICE_HOST: c_int = 0;

type Out = *mut Pointer;
type Logger = unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, ...);
type Profiler = extern "C" fn(Out, c_int, Pointer, i64, Pointer) -> Code;

/// What every version starts with. The type parameters are what has changed between them.
#[repr(C)]
pub struct Table<Init, Listen, Connect, Send, Receive, Accept = Accept7, Size = usize> {
    pub name: *const c_char,
    pub init: Option<Init>,
    pub devices: Option<unsafe extern "C" fn(*mut c_int) -> Code>,
    pub get_properties: Option<unsafe extern "C" fn(c_int, Pointer) -> Code>,
    pub listen: Option<Listen>,
    pub connect: Option<Connect>,
    pub accept: Option<Accept>,
    pub reg_mr: Option<unsafe extern "C" fn(Pointer, Pointer, Size, c_int, Out) -> Code>,
    pub reg_mr_dma_buf: Option<RegisterDmaBuf>,
    pub dereg_mr: Option<unsafe extern "C" fn(Pointer, Pointer) -> Code>,
    pub isend: Option<Send>,
    pub irecv: Option<Receive>,
    pub iflush: Option<unsafe extern "C" fn(Pointer, c_int, Out, *mut c_int, Out, Out) -> Code>,
    pub test: Option<unsafe extern "C" fn(Pointer, *mut c_int, *mut c_int) -> Code>,
    pub close_send: Option<unsafe extern "C" fn(Pointer) -> Code>,
    pub close_recv: Option<unsafe extern "C" fn(Pointer) -> Code>,
    pub close_listen: Option<unsafe extern "C" fn(Pointer) -> Code>,
    /// Version 6 ends before this.
    pub get_device_mr: Pointer,
    pub irecv_consumed: Option<unsafe extern "C" fn(Pointer, c_int, Pointer) -> Code>,
}

pub type V6 = Table<Init8, Listen8, Connect6, Send8<c_int>, Receive8<c_int>, Accept6, c_int>;
pub type V7 = Table<Init8, Listen8, Connect8, Send8<c_int>, Receive8<c_int>, Accept7, c_int>;
pub type V8 = Table<Init8, Listen8, Connect8, Send8<c_int>, Receive8<c_int>>;
pub type V9 = Table<Init8, Listen8, Connect8, Send8<usize>, Receive8<usize>>;
pub type V10 = Table<Init10, Listen8, Connect10, Send10, Receive10>;
/// Version 12 differs only in its properties.
pub type V11 = Table<Init11, Listen11, Connect11, Send10, Receive10>;

type RegisterDmaBuf = unsafe extern "C" fn(Pointer, Pointer, usize, c_int, u64, c_int, Out) -> Code;
type Init8 = unsafe extern "C" fn(Logger) -> Code;
type Init10 = unsafe extern "C" fn(Logger, Profiler) -> Code;
type Init11 = unsafe extern "C" fn(Out, u64, *mut Config, Logger, Profiler) -> Code;
type Listen8 = unsafe extern "C" fn(c_int, Pointer, Out) -> Code;
type Listen11 = unsafe extern "C" fn(Pointer, c_int, Pointer, Out) -> Code;
type Accept6 = unsafe extern "C" fn(Pointer, Out) -> Code;
type Accept7 = unsafe extern "C" fn(Pointer, Out, Out) -> Code;
type Connect6 = unsafe extern "C" fn(c_int, Pointer, Out) -> Code;
type Connect8 = unsafe extern "C" fn(c_int, Pointer, Out, Out) -> Code;
type Connect10 = unsafe extern "C" fn(c_int, *mut Config, Pointer, Out, Out) -> Code;
type Connect11 = unsafe extern "C" fn(Pointer, c_int, Pointer, Out, Out) -> Code;
type Send8<Size> = unsafe extern "C" fn(Pointer, Pointer, Size, c_int, Pointer, Out) -> Code;
type Send10 = unsafe extern "C" fn(Pointer, Pointer, usize, c_int, Pointer, Pointer, Out) -> Code;
type Receive8<Size> =
    unsafe extern "C" fn(Pointer, c_int, Out, *mut Size, *mut c_int, Out, Out) -> Code;
type Receive10 =
    unsafe extern "C" fn(Pointer, c_int, Out, *mut usize, *mut c_int, Out, Out, Out) -> Code;

#[repr(C)]
pub struct Config {
    pub traffic_class: c_int,
}

/// A device's properties. The type parameters are what later versions have put in.
#[repr(C)]
pub struct Properties<Flags, Tail> {
    pub name: *const c_char,
    pub pci_path: *const c_char,
    pub guid: u64,
    pub ptr_support: c_int,
    /// `regIsGlobal`, and then `forceFlush`.
    pub flags: Flags,
    /// In megabits a second.
    pub speed: c_int,
    pub port: c_int,
    /// In microseconds.
    pub latency: f32,
    pub max_comms: c_int,
    pub max_recvs: c_int,
    pub net_device_type: c_int,
    pub net_device_version: c_int,
    pub tail: Tail,
}

/// What follows the properties of version 8.
#[repr(C)]
pub struct Limits<const DEVICES: usize, const MORE: usize> {
    pub device_count: c_int,
    pub devices: [c_int; DEVICES],
    pub max_p2p_bytes: usize,
    pub max_coll_bytes: usize,
    pub more: [c_int; MORE],
}

/// Version 6 fills in all but the last two numbers.
pub type Properties7 = Properties<(), ()>;
pub type Properties8 = Properties<c_int, ()>;
/// Also that of version 10.
pub type Properties9 = Properties<[c_int; 2], Limits<4, 0>>;
pub type Properties11 = Properties<[c_int; 2], Limits<4, 1>>;
pub type Properties12 = Properties<[c_int; 2], Limits<8, 2>>;

#[cfg(test)]
mod tests;
