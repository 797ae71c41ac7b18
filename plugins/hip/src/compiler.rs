//! Compiles the kernels with hiprtc.

use std::ffi::{CStr, CString, c_char, c_int};
use std::path::{Path, PathBuf};
use std::ptr::null_mut;

use anyccl_gpu::call;
use anyccl_kernel::HEADERS;
use anyccl_plugin_api::{Error, Result};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use sha2::{Digest, Sha256};

use crate::api::*;
use crate::runtime::Runtime;

const SOURCE: &str = include_str!("../kernel/kernel.hip");
/// The most flags in one launch.
pub const FLAG_BATCH: usize = 63;

/// What code is compiled for.
#[derive(Clone, Debug)]
pub struct Target {
    /// With its features, such as `gfx90a:sramecc+:xnack-`.
    pub architecture: String,
    /// The threads that run in lockstep.
    pub wavefront: c_int,
}

pub struct Compiler {
    functions: CompilerFunctions,
    /// Tells one installation's code from another's.
    identity: String,
    _library: Library,
}

/// Reads a text or the code out of a program.
type Getters = (
    unsafe extern "C" fn(hiprtcProgram, *mut usize) -> hiprtcResult,
    unsafe extern "C" fn(hiprtcProgram, *mut c_char) -> hiprtcResult,
);

impl Compiler {
    /// The hiprtc that belongs to the runtime.
    pub fn beside(runtime: &Runtime) -> Result<Self> {
        let name = format!("libhiprtc.so.{}", runtime.release());
        let folder = runtime.folder().unwrap_or_default();
        let beside = [folder.join(&name), folder.join("libhiprtc.so")];
        let file = beside.into_iter().find(|file| file.exists());
        Self::load(&file.unwrap_or(PathBuf::from(name)), runtime.version)
    }

    /// A file name that changes with all that the code depends on.
    pub fn name_of_code(&self, target: &Target) -> String {
        let inputs = (&self.identity, options(target), SOURCE, HEADERS);
        let digest = Sha256::digest(format!("{inputs:?}"));
        format!("hip-{digest:.32x}")
    }

    pub fn compile(&self, target: &Target) -> Result<Vec<u8>> {
        self.compile_source(SOURCE, target)
    }

    fn compile_source(&self, source: &str, target: &Target) -> Result<Vec<u8>> {
        let names = HEADERS.map(|h| h.0);
        let headers = HEADERS.map(|h| h.1);
        let (_names, mut names) = c_strings(&names)?;
        let (_headers, mut headers) = c_strings(&headers)?;
        let (_options, mut options) = c_strings(&options(target))?;
        let (_source, source) = c_strings(&[source])?;
        let name = c"anyccl.hip".as_ptr();
        let count = HEADERS.len() as c_int;
        let names = names.as_mut_ptr();
        let headers = headers.as_mut_ptr();
        let mut program = null_mut();
        let table = &self.functions;
        // SAFETY: the arrays have the stated lengths, and outlive the program.
        unsafe {
            call!(self.hiprtcCreateProgram(&mut program, source[0], name, count, headers, names))?;
            let count = options.len() as c_int;
            let options = options.as_mut_ptr();
            let code = match call!(self.hiprtcCompileProgram(program, count, options)) {
                Ok(()) => self.read(program, (table.hiprtcGetCodeSize, table.hiprtcGetCode)),
                Err(error) => {
                    let getters = (table.hiprtcGetProgramLogSize, table.hiprtcGetProgramLog);
                    let log = self.read(program, getters).unwrap_or_default();
                    Err(Error::failed(format!(
                        "cannot compile the kernels for {}: {error}; this ROCm may be older than \
                         the GPU\n{}",
                        target.architecture,
                        String::from_utf8_lossy(&log).trim_end_matches('\0')
                    )))
                }
            };
            (table.hiprtcDestroyProgram)(&mut program);
            code
        }
    }

    fn load(file: &Path, version: c_int) -> Result<Self> {
        let missing = |reason| {
            Error::unavailable(format!(
                "ROCm's hiprtc is missing or broken: {reason}; install all of the HIP runtime"
            ))
        };
        // SAFETY: its initialisers have no precondition. It stays for good, since LLVM leaves exit
        // handlers behind.
        let library =
            unsafe { Library::open(Some(file), RTLD_NOW | RTLD_LOCAL | libc::RTLD_NODELETE) };
        let library = library.map_err(|error| missing(error.to_string()))?;
        // SAFETY: it is hiprtc, and stays beside its functions.
        let functions = unsafe { CompilerFunctions::load(&library) };
        Ok(Self {
            functions: functions.map_err(|name| missing(format!("it lacks {name}")))?,
            identity: format!("{} {version}", file.display()),
            _library: library,
        })
    }

    /// # Safety
    ///
    /// The program must be live, and the getters those of one thing.
    unsafe fn read(&self, program: hiprtcProgram, (size, get): Getters) -> Result<Vec<u8>> {
        let mut bytes = 0;
        // SAFETY: the program is live, and the buffer has the size that `size` gave and room for a
        // terminator.
        unsafe {
            self.check("asking hiprtc for a size", size(program, &mut bytes))?;
            let mut data = vec![0u8; bytes + 1];
            let code = get(program, data.as_mut_ptr().cast());
            self.check("reading from hiprtc", code)?;
            data.truncate(bytes);
            Ok(data)
        }
    }

    fn check(&self, what: &str, code: hiprtcResult) -> Result<()> {
        if code == HIPRTC_SUCCESS {
            return Ok(());
        }
        // SAFETY: hiprtc gives a static, terminated string for any code.
        let text = unsafe { CStr::from_ptr((self.functions.hiprtcGetErrorString)(code)) };
        let text = text.to_string_lossy();
        Err(Error::failed(format!("{what} failed: {text}")))
    }
}

fn options(target: &Target) -> Vec<String> {
    let fixed = [
        "-std=c++17",
        "-O3",
        "-fno-strict-aliasing",
        "-ffp-contract=off",
        "-fno-gpu-flush-denormals-to-zero",
        "-fhip-fp32-correctly-rounded-divide-sqrt",
    ];
    let chosen = [
        format!("--offload-arch={}", target.architecture),
        format!("-DWAVEFRONT={}", target.wavefront),
        format!("-DFLAG_BATCH={FLAG_BATCH}"),
    ];
    // `GPU_ENABLE_WGP_MODE=0` would choose a mode whose barriers leave stores in flight.
    let radeons = ["gfx10", "gfx11", "gfx120"];
    let has_modes = radeons
        .iter()
        .any(|name| target.architecture.starts_with(name));
    let fixed = fixed.into_iter().chain(has_modes.then_some("-mno-cumode"));
    fixed.map(String::from).chain(chosen).collect()
}

/// The strings, and pointers to them.
fn c_strings(texts: &[impl AsRef<str>]) -> Result<(Vec<CString>, Vec<*const c_char>)> {
    let owned = texts.iter().map(|text| CString::new(text.as_ref()));
    let owned: Vec<_> = owned.collect::<Result<_, _>>().map_err(Error::invalid)?;
    let pointers = owned.iter().map(|text| text.as_ptr()).collect();
    Ok((owned, pointers))
}

#[cfg(test)]
mod tests {
    use anyccl_conformance::hip::installed;

    use super::*;

    fn real_compiler() -> Option<Compiler> {
        Some(Compiler::load(&installed("rocm")?.join("lib/libhiprtc.so.6"), 6).unwrap())
    }

    fn target(architecture: &str, wavefront: c_int) -> Target {
        let architecture = architecture.into();
        Target {
            architecture,
            wavefront,
        }
    }

    /// The numbers that follow a key in the code's MessagePack metadata, one for each kernel.
    fn metadata(code: &[u8], key: &str) -> Vec<u16> {
        let places = (0..code.len()).filter(|&at| code[at..].starts_with(key.as_bytes()));
        let number = |at: usize| match code[at + key.len()..] {
            [0xcc, byte, ..] | [byte @ ..0x80, ..] => byte.into(),
            [0xcd, high, low, ..] => u16::from_be_bytes([high, low]),
            _ => u16::MAX,
        };
        places.map(number).collect()
    }

    #[test]
    fn real_hiprtc_compiles_the_kernels_for_three_generations() {
        let Some(compiler) = real_compiler() else {
            return;
        };
        let targets = [
            (target("gfx90a:sramecc+:xnack-", 64), 0x3f),
            (target("gfx942:sramecc+:xnack-", 64), 0x4c),
            (target("gfx1100", 32), 0x41),
        ];
        for (target, machine) in targets {
            let code = compiler.compile(&target).unwrap();
            // An ELF file for AMD GPUs, whose flags start with the model.
            assert_eq!(
                (&code[..4], code[18], code[48]),
                (&b"\x7fELF"[..], 224, machine)
            );
            assert_eq!(
                metadata(&code, ".wavefront_size"),
                [target.wavefront as u16; 4]
            );
            assert_eq!(metadata(&code, ".max_flat_workgroup_size"), [512; 4]);
            // A thread's copy of the arguments would take 1 or 4 KiB.
            let scratch = metadata(&code, ".private_segment_fixed_size");
            assert!(
                scratch.iter().all(|&bytes| bytes < 512),
                "{target:?}: {scratch:?}"
            );
        }
    }

    #[test]
    fn a_radeon_is_never_compiled_in_cu_mode() {
        let Some(compiler) = real_compiler() else {
            return;
        };
        let chosen = options(&target("gfx1201", 32));
        assert!(chosen.iter().any(|option| option == "-mno-cumode"));
        let source = "#if __AMDGCN_CUMODE__\n#error in CU mode\n#endif\n__global__ void empty() {}";
        compiler
            .compile_source(source, &target("gfx1100", 32))
            .unwrap();
    }

    #[test]
    fn a_failure_carries_the_log_and_each_target_has_its_own_code() {
        let Some(compiler) = real_compiler() else {
            return;
        };
        let targets = [target("gfx942:xnack-", 64), target("gfx942:xnack+", 64)];
        let [first, second] = targets
            .each_ref()
            .map(|target| compiler.name_of_code(target));
        assert_ne!(first, second);
        let error = compiler
            .compile_source("#error torn", &targets[0])
            .unwrap_err();
        let said = |text| error.message.contains(text);
        assert!(said("kernels for gfx942") && said("torn"), "{error}");
    }
}
