//! Finds out whether the program is linked with CUDA, before it has made any call of CUDA's.
//!
//! nvcc links the runtime statically by default. That loads nothing until its first call and
//! exports no symbol, even from a library, so it shows only in the text that it brings along.

use std::ffi::{c_int, c_void};

use libc::{Elf64_Phdr, PF_R, PF_W, PT_DYNAMIC, PT_LOAD, dl_phdr_info};

/// The runtime imports this, and little else does. It saves searching the large libraries.
const RUNTIME_IMPORT: &str = "dlvsym";
/// The runtime has this in the table of `cudaGetErrorName`, which stripping leaves alone.
const RUNTIME_TEXT: &str = "cudaErrorInsufficientDriver";

const DT_NULL: usize = 0;
const DT_STRTAB: usize = 5;
const DT_STRSZ: usize = 10;

/// Whether any loaded file holds CUDA's runtime, or the executable itself is linked with `driver`.
/// A library that is linked with the driver means little: an MPI may be, whatever its program does.
pub(crate) fn links_cuda(mut driver: &str) -> bool {
    unsafe extern "C" fn visit(object: *mut dl_phdr_info, _: usize, driver: *mut c_void) -> c_int {
        // SAFETY: the loader keeps the object during the call, and `driver` is the one given below.
        let (object, driver) = unsafe { (Object(&*object), *driver.cast::<&str>()) };
        let names = object.dynamic_names().unwrap_or_default();
        let has_runtime = contains(names, RUNTIME_IMPORT)
            && object.constants().any(|data| contains(data, RUNTIME_TEXT));
        (has_runtime || object.is_executable() && contains(names, driver)).into()
    }
    // SAFETY: `visit` only reads. The first result that is not zero ends the walk, and is returned.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut driver).cast()) != 0 }
}

/// A loaded executable or library.
struct Object<'a>(&'a dl_phdr_info);

impl Object<'_> {
    fn is_executable(&self) -> bool {
        // SAFETY: it only reads the auxiliary vector.
        self.0.dlpi_phdr as u64 == unsafe { libc::getauxval(libc::AT_PHDR) }
    }

    /// The names of the libraries and symbols that it imports and exports.
    fn dynamic_names(&self) -> Option<&[u8]> {
        let dynamic = self.segments().find(|each| each.p_type == PT_DYNAMIC)?;
        let (words, _) = self.contents(dynamic).as_chunks();
        let (entries, _) = words.as_chunks::<2>();
        let value = |wanted| {
            let entries = entries.iter().map(|entry| entry.map(usize::from_ne_bytes));
            let mut entries = entries.take_while(|&[tag, _]| tag != DT_NULL);
            entries.find_map(|[tag, value]| (tag == wanted).then_some(value))
        };
        let address = value(DT_STRTAB)?;
        let bytes = value(DT_STRSZ)?;
        // The loader may or may not have added the object's base to it.
        let addresses = [address, address.wrapping_add(self.0.dlpi_addr as usize)];
        let is_mapped = |&address: &usize| {
            self.segments().any(|each| {
                let offset = address.wrapping_sub(self.start(each));
                each.p_type == PT_LOAD && offset.saturating_add(bytes) <= each.p_filesz as usize
            })
        };
        let address = addresses.into_iter().find(is_mapped)?;
        // SAFETY: the loader itself reads this table, and nothing writes it.
        Some(unsafe { std::slice::from_raw_parts(address as *const u8, bytes) })
    }

    /// Its segments that never change.
    fn constants(&self) -> impl Iterator<Item = &[u8]> {
        let loaded = self.segments().filter(|each| each.p_type == PT_LOAD);
        let constant = loaded.filter(|each| each.p_flags & (PF_R | PF_W) == PF_R);
        constant.map(|segment| self.contents(segment))
    }

    fn segments(&self) -> impl Iterator<Item = &Elf64_Phdr> {
        // SAFETY: the loader describes an array.
        unsafe { std::slice::from_raw_parts(self.0.dlpi_phdr, self.0.dlpi_phnum.into()) }.iter()
    }

    fn start(&self, segment: &Elf64_Phdr) -> usize {
        self.0.dlpi_addr.wrapping_add(segment.p_vaddr) as usize
    }

    fn contents(&self, segment: &Elf64_Phdr) -> &[u8] {
        let start = self.start(segment) as *const u8;
        // SAFETY: the callers' segments are mapped and readable, and nothing writes them any more.
        unsafe { std::slice::from_raw_parts(start, segment.p_filesz as usize) }
    }
}

fn contains(data: &[u8], text: &str) -> bool {
    memchr::memmem::find(data, format!("{text}\0").as_bytes()).is_some()
}
