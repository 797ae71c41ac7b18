//! Which device plugin a program gets, on a host that has both GPU runtimes.

use std::path::Path;
use std::process::Command;

use anyccl::{Runtime, Settings};
use anyccl_conformance::hip::stand_in;
use anyccl_conformance::program::{assert_tests_pass, plugin_folder, this_program};
use anyccl_cpu as _;
use libloading::Library;

/// Makes the test program an application that takes these steps, and expects this plugin.
const SCENARIO: &str = "TEST_SCENARIO";

/// As much of NVIDIA's driver as it takes to be counted, and to give a thread a context.
const DRIVER: &str = "
    static int started, current;
    int cuInit(unsigned flags) { started = 1; return 0; }
    int cuCtxSetCurrent(void *context) { current = context != 0; return 0; }
    int cuCtxGetDevice(int *device) { *device = 0; return !started ? 3 : !current ? 201 : 0; }
    int cuDriverGetVersion(int *version) { *version = 12000; return 0; }
    int cuDeviceGetCount(int *count) { *count = 1; return 0; }
";

/// What `libcudart_static.a` of CUDA 12 and 13 leaves in a stripped program, before its first call.
const STATIC_RUNTIME: &str = r#"
    void *dlvsym(void *, const char *, const char *);
    void *find(void) { return dlvsym(0, "dlopen", "GLIBC_2.2.5"); }
    const char *error_name(void) { return "cudaErrorInsufficientDriver"; }
    int has_error_names(void) { return 0; }
"#;

/// Asks the plugin what it takes the program for, and exits with zero for a GPU program.
const ASKER: &str = r#"
    #include <anyccl_plugin.h>
    #include <dlfcn.h>
    int main(int count, char **words) {
      const AnycclPlugin *(*entry)(uint32_t) = dlsym(dlopen(words[1], RTLD_NOW), "anyccl_plugin_cuda");
      int32_t ordinal;
      entry(1)->device->current(&ordinal);
      return ordinal == ANYCCL_RUNTIME_LOADED ? 0 : 7;
    }
"#;

#[test]
fn an_executable_that_is_linked_with_cuda_is_known_before_its_first_call() {
    let folder = plugin_folder(&["cuda"]);
    build_driver(folder.path());
    std::fs::write(folder.path().join("asker.c"), ASKER).unwrap();
    let include = concat!("-I", env!("CARGO_MANIFEST_DIR"), "/../plugin-api/include");
    for (linked, status) in [
        ("-s", 7),
        ("-s runtime.c", 0),
        ("-s -no-pie runtime.c", 0),
        ("-Wl,--no-as-needed libcuda.so.1", 0),
    ] {
        let mut cc = compiler(folder.path(), &format!("-o asker asker.c {linked} -ldl"));
        assert!(cc.arg(include).status().unwrap().success());
        let mut asker = Command::new(folder.path().join("asker"));
        asker.arg(folder.path().join("libanyccl_cuda.so"));
        let found = asker.env("LD_LIBRARY_PATH", folder.path()).status();
        assert_eq!(found.unwrap().code(), Some(status), "{linked}");
    }
}

#[test]
fn the_runtime_in_use_beats_one_that_is_loaded_or_installed() {
    if let Ok(scenario) = std::env::var(SCENARIO) {
        return play(&scenario);
    }
    let Some(environment) = stand_in() else {
        return;
    };
    let folder = plugin_folder(&["cuda", "hip"]);
    build_driver(folder.path());
    for scenario in [
        "-> cpu",
        "count-both -> cpu",
        "load-hip -> hip",
        "start-cuda -> cuda",
        "load-cuda-driver -> cpu",
        "load-static-cuda -> cuda",
        "count-both load-static-cuda -> cuda",
        "load-static-cuda use-hip -> hip",
        "start-cuda use-hip -> hip",
        "load-hip use-cuda -> cuda",
        "load-hip count-both use-cuda -> cuda",
        "load-hip count-both start-cuda use-second-hip -> hip",
        "load-hip start-cuda -> both cuda and hip; set ANYCCL_DEVICE",
        "use-hip use-cuda -> both cuda and hip; set ANYCCL_DEVICE",
    ] {
        let mut program = this_program();
        program.arg("the_runtime_in_use");
        program.envs(environment.clone()).env(SCENARIO, scenario);
        program
            .env("LD_LIBRARY_PATH", folder.path())
            .env_remove("ANYCCL_DEVICE");
        assert_tests_pass(program.env("ANYCCL_PLUGIN_PATH", folder.path()), 1);
    }
}

fn play(scenario: &str) {
    let runtime = Runtime::new(Settings::load().unwrap()).unwrap();
    let hip = Path::new(&std::env::var_os("ROCM_PATH").unwrap()).join("lib/libamdhip64.so.7");
    let call = |file: &Path, name: &str, argument: usize| {
        // SAFETY: both are stand-ins, and each of these functions takes one word at most.
        unsafe {
            let library = Box::leak(Box::new(Library::new(file).unwrap()));
            library
                .get::<extern "C" fn(usize) -> u32>(name.as_bytes())
                .unwrap()(argument)
        }
    };
    let (steps, expected) = scenario.split_once("-> ").unwrap();
    let cuda = Path::new("libcuda.so.1");
    for step in steps.split_whitespace() {
        let code = match step {
            "load-hip" => call(&hip, "hipGetLastError", 0),
            "use-hip" => call(&hip, "hipSetDevice", 0),
            "use-second-hip" => call(&hip, "hipSetDevice", 1),
            "load-cuda-driver" => call(cuda, "cuCtxSetCurrent", 0),
            "load-static-cuda" => call(Path::new("libkernels.so"), "has_error_names", 0),
            "start-cuda" => call(cuda, "cuInit", 0),
            "use-cuda" => call(cuda, "cuInit", 0) + call(cuda, "cuCtxSetCurrent", 1),
            _ => {
                3 - ["cuda", "hip"]
                    .iter()
                    .map(|name| runtime.device_count(name).unwrap())
                    .sum::<u32>()
            }
        };
        assert_eq!(code, 0, "{step}");
    }
    // Choosing starts runtimes, which must not change the next choice.
    for _ in 0..2 {
        match runtime.device_plugin() {
            Ok(name) => assert_eq!(name, expected),
            Err(error) => assert!(
                expected.len() > 4 && error.to_string().contains(expected),
                "{error}"
            ),
        }
    }
}

/// Every other function that the plugin looks for fails.
fn build_driver(folder: &Path) {
    let wanted = include_str!("../../plugins/cuda/src/driver.rs")
        .split(|c: char| c != '_' && !c.is_alphanumeric());
    let is_function = |word: &&str| {
        word.strip_prefix("cu")
            .is_some_and(|rest| rest.starts_with(char::is_uppercase))
    };
    let names: std::collections::BTreeSet<_> = wanted.filter(is_function).collect();
    let others = names
        .iter()
        .filter(|name| !DRIVER.contains(&format!("{name}(")));
    let others: String = others
        .map(|name| format!("int {name}(void) {{ return 801; }}\n"))
        .collect();
    std::fs::write(folder.join("driver.c"), format!("{DRIVER}{others}")).unwrap();
    std::fs::write(folder.join("runtime.c"), STATIC_RUNTIME).unwrap();
    for arguments in [
        "-shared -fPIC -Wl,-soname,libcuda.so.1 -o libcuda.so.1 driver.c",
        "-shared -fPIC -s -o libkernels.so runtime.c -ldl",
    ] {
        assert!(compiler(folder, arguments).status().unwrap().success());
    }
}

fn compiler(folder: &Path, arguments: &str) -> Command {
    let mut compiler = Command::new("cc");
    compiler.args(arguments.split(' ')).current_dir(folder);
    compiler
}
