//! A `dlopen` that answers a request for NCCL or RCCL with the library that `anyccl run` has
//! preloaded. Preloading alone does not reach a program that opens one by its path.
//!
//! An auditor (rtld-audit(7)) could do this without assembly, but beside one, glibc has no room
//! for the thread-local storage of libraries such as jemalloc.
#![cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]

use std::arch::naked_asm;
use std::ffi::{CStr, c_char, c_int, c_void};

/// Each library's name without a version, and its soname, by which the loader finds the preloaded.
const LIBRARIES: [(&[u8], &CStr); 2] = [
    (b"libnccl.so", c"libnccl.so.2"),
    (b"librccl.so", c"librccl.so.1"),
];

/// A path that starts like this is opened as it is. The plugins reach the real library that way.
const VERBATIM: &[u8] = b"/./";

/// It is returned in two registers.
#[repr(C)]
struct Call {
    name: *const c_char,
    dlopen: *mut c_void,
}

/// It jumps to the real one, which takes the RPATH and `$ORIGIN` of the code that it returns to.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlopen(name: *const c_char, flags: c_int) -> *mut c_void {
    #[cfg(target_arch = "x86_64")]
    naked_asm!("push rsi", "call {}", "pop rsi", "mov rdi, rax", "jmp rdx", sym redirect);
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        "stp x1, x30, [sp, #-16]!",
        "bl {}",
        "mov x16, x1",
        "ldp x1, x30, [sp], #16",
        "br x16",
        sym redirect
    );
}

unsafe extern "C" fn redirect(name: *const c_char) -> Call {
    // SAFETY: `dlopen` takes a C string or null.
    let path = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) }.to_bytes());
    Call {
        name: path.and_then(replacement).map_or(name, CStr::as_ptr),
        // SAFETY: the name is a C string, and the C library comes after a preloaded one.
        dlopen: unsafe { libc::dlsym(libc::RTLD_NEXT, c"dlopen".as_ptr()) },
    }
}

fn replacement(path: &[u8]) -> Option<&'static CStr> {
    if path.starts_with(VERBATIM) {
        return None;
    }
    let file = path.rsplit(|&byte| byte == b'/').next()?;
    LIBRARIES.into_iter().find_map(|(stem, soname)| {
        let mut version = file.strip_prefix(stem)?.iter();
        version
            .all(|c| b".0123456789".contains(c))
            .then_some(soname)
    })
}
