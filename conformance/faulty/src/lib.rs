//! Plugins that each break one rule, for the tests of `anyccl conform`. They are never installed.
//!
//! This one file exports them all, so a link named `libanyccl_NAME.so` picks one. Each is a sound
//! base with one fault switched on. The bases are exported too: `plain`, `limited` and `emulated` are
//! devices, as are `hip` and `standin`, which need their stand-in libraries.
//! `awkward` and `shm` are nets.

mod awkward;
mod capabilities;
mod device;
mod emulated;
mod limited;
mod options;

use std::ffi::{c_char, c_void};
use std::sync::OnceLock;

use anyccl_plugin_api::Builtin;
use anyccl_plugin_api::abi::*;
use anyccl_plugin_api::export::{StableAbi, TypeLayout};
use {anyccl_hip as _, anyccl_shm as _, anyccl_standin as _};

/// A broken plugin.
#[derive(Clone, Copy, Debug)]
pub struct Broken {
    /// Its name.
    pub name: &'static str,
    /// The sound plugin that it is made of.
    pub base: &'static str,
    /// The rule that it breaks.
    pub rule: &'static str,
    /// Words that the failure must have.
    pub symptom: &'static str,
}

static FAULT: OnceLock<Fault> = OnceLock::new();

macro_rules! faults {
    ($($base:ident { $($name:ident $rule:literal $symptom:literal;)* })*) => {
        #[derive(Clone, Copy, PartialEq, Eq)]
        #[expect(non_camel_case_types, reason = "they are the names of plugins")]
        enum Fault {
            $($($name,)*)*
        }

        /// Every broken plugin.
        pub const BROKEN: &[Broken] = &[$($(Broken {
            name: stringify!($name),
            base: stringify!($base),
            rule: $rule,
            symptom: $symptom,
        },)*)*];

        $($(const _: () = {
            #[unsafe(export_name = concat!("anyccl_plugin_", stringify!($name)))]
            extern "C" fn entry(level: u32) -> *const Plugin {
                FAULT.get_or_init(|| Fault::$name);
                root(stringify!($base), level)
            }

            #[unsafe(export_name = concat!("anyccl_extension_", stringify!($name)))]
            unsafe extern "C" fn extension(name: *const c_char, version: u32) -> *const c_void {
                if Fault::offers_any_extension.is_on() {
                    return std::ptr::from_ref(&0usize).cast();
                }
                // SAFETY: the name is the host's, which is terminated.
                unsafe {
                    let of_base = || (builtin(stringify!($base)).extension)(name, version);
                    options::faulty(name, version).unwrap_or_else(|| capabilities::extension(name, of_base()))
                }
            }
        };)*)*
    };
}

faults! {
    plain {
        too_new "file.1" "gave level 2";
        wrong_layout "file.2" "its layout differs";
        null_function "file.3" "DeviceTable is null";
        silently_absent "file.4" "does not say why";
        offers_any_extension "file.5" "it gave version";
        misnames_an_option "options.1" "lower-case letters";
        claims_a_nets_role "options.2" "the role of a net";
        ignores_an_option "options.3" "with depth=no-such-value";
        no_speed "device.3" "`host_speed` must not be zero";
        id_of_the_process "device.4" "another process has another id";
        misaligned_memory "memory.1" "1 bytes of device memory gave";
        copies_too_much "memory.3" "copying 1 bytes";
        crashes_when_empty "memory.5" "in the plugin's `copy`";
        cuts_huge_work "memory.6" "a reduction of";
        leaks_memory "memory.7" "leaked";
        reduces_backwards "reduce.1" "of destination 0";
        ignores_divisor "reduce.4" "of destination 0";
        flushes_subnormals "reduce.5" "f32";
        rounds_down "reduce.7" "bf16";
        writes_out_of_bounds "reduce.9" "outside the destinations";
        ignores_weights "reduce.13" "of destination 0";
        ignores_waits "streams.2" "the stream passed";
        compares_low_bits "streams.2" "passed its second flag too early";
        reads_scale_early "streams.5" "read too early";
        events_always_reached "streams.6" "reached in a held stream";
        ignores_event_waits "streams.7" "passed an event";
        waits_on_the_host "streams.8" "it hung";
        claims_all_memory "extensions.1" "is called a device's";
        only_claims_fnuz "extensions.2" "widening the f8e4m3";
    }
    limited {
        overstates_its_streams "bounds.5" "two other streams are waiting";
        lacks_an_integer "limits.1" "i64, which is no float";
        skips_what_it_lacks "limits.2" "it lacks f16";
        measures_its_costs "limits.3" "`work_ns` was 200000, and then";
        ignores_the_context "limits.4" "a null context";
    }
    emulated {
        ignores_guards "fused.15" "`mismatch` is 0, not 1";
        overruns_the_annex "fused.18" "wrote past the annex";
        drops_signatures "fused.19" "tag was not reported";
        ignores_open_places "fused.20" "whether 0x71222 matches";
        runs_on_after_a_fault "fused.21" "ran on after a fault";
        ignores_forwardings "fused.22" "has not used the old link once";
        ignores_a_shift "fused.24" "has not written its own output";
        drops_prepared_signatures "fused.24" "has not its own signature";
        copies_what_it_should_lend "fused.25" "name other addresses";
        ignores_loans "fused.26" "read elsewhere";
        lends_to_nobody "fused.27" "has received other data";
        recalls_nothing "fused.28" "gave up";
    }
    hip {
        reaches_strangers "ipc.1" "a device of another host";
        attaches_other_memory "ipc.2" "lacks what the other side wrote";
        imports_other_memory "ipc.3" "lacks what the other side wrote";
        numbers_memory_by_address "ipc.4" "a part of it";
        exports_no_offset "ipc.5" "lacks what the other side wrote";
        misplaces_the_range "dma-buf.1" "bytes at 8 of";
        forgets_callbacks "graphs.2" "gave up";
        releases_too_early "graphs.2" "while the graph lived";
        ignores_waits_on_replay "graphs.3" "passed an event";
        shortens_tickets "extensions.4" "has stored the ticket 7";
        serves_after_an_abort "extensions.5" "the abort has not ended";
        serves_only_eagerly "graphs.7" "gave up";
        forgets_its_links "extensions.3" "`peer_link` gives 0";
    }
    standin {
        takes_minima_for_maxima "vendor.2" "maximum";
        ignores_aborts "vendor.3" "gave up";
    }
    awkward {
        bare_port "net.1" "port 0, `name` must not be empty, and `streams` must not be zero";
        garbles_greeting "net.2" "the greeting has changed";
        crashes_in_connect "net.2" "SIGSEGV";
        blocks_in_accept "net.4" "it hung";
        shows_the_key "net.10" "a part of the key";
        leaks_descriptors "net.11" "descriptors";
        leaks_threads "net.11" "threads";
        cuts_tags "messages.1" "but completed with tag";
        completes_receives_early "messages.1" "was wrong";
        overruns_buffers "messages.1" "out of bounds";
        refuses_empty "messages.2" "an empty message";
        reorders "messages.4" "lost, reordered or cut";
        drops "messages.4" "receive 4 has tag";
        completes_sends_early "messages.5" "was wrong";
        takes_too_few "messages.6" "took only 1";
        forgets_past_its_limit "messages.6" "was wrong";
        overfills_completions "messages.7" "than its capacity";
        sleeps_in_test "messages.8" "blocks";
        never_wakes "messages.10" "gave up";
        cuts_long_messages "messages.15" "were received into";
        writes_after_disconnect "messages.16" "after `disconnect`";
        fails_with_completions "messages.17" "together with a failure";
        raises_sigpipe "messages.18" "SIGPIPE";
        ignores_peer_loss "messages.18" "gave up";
        gives_no_reason "messages.18" "gives no reason";
        disconnects_to_register "messages.20" "has gone";
        counts_every_send "messages.21" "count as sent again";
        forgets_its_resends "messages.21" "the count fell";
        forgets_to_flush "direct.2" "arrived wrong";
        overruns_the_fence "direct.3" "arrived wrong";
        sends_in_the_clear "encrypts.2" "in the clear";
        invents_a_port "paths.1" "which does not exist";
        breaks_when_steered "paths.2" "has gone";
        flips_bits "collectives.1" "is wrong on rank";
    }
    shm { dirty_mapping "mapping.1" "is not zeroed";
        unshared_mapping "mapping.1" "not what the other end wrote";
    }
}

impl Fault {
    fn is_on(self) -> bool {
        FAULT.get() == Some(&self)
    }
}

fn builtin(base: &str) -> &'static Builtin {
    let base = Builtin::all().find(|builtin| builtin.name == base);
    base.expect("a base")
}

fn root(base: &str, level: u32) -> *const Plugin {
    let root = (builtin(base).entry)(level);
    if root.is_null() {
        return root;
    }
    // SAFETY: the tables are static plain data, and only the suite reads the null function.
    unsafe {
        let mut root = root.read();
        root.level = ABI_LEVEL + u32::from(Fault::too_new.is_on());
        if Fault::null_function.is_on() {
            let table = Box::into_raw(Box::new(root.device.read()));
            (&raw mut (*table).reduce).cast::<usize>().write(0);
            root.device = table;
        }
        if matches!(base, "hip" | "standin") {
            root.device = capabilities::with_fault(&*root.device);
        }
        if Fault::fails_with_completions.is_on() {
            let mut net = root.net.read();
            let mut messages = net.messages.read();
            SOUND.get_or_init(|| &*net.messages);
            messages.test = test_and_fail_at_once;
            net.messages = Box::into_raw(Box::new(messages));
            root.net = Box::into_raw(Box::new(net));
        }
        if base == "shm" {
            let mut net = root.net.read();
            SOUND_MAPPING.get_or_init(|| &*net.mapping);
            net.mapping = const { &MappingTable { map: map_wrongly } };
            root.net = Box::into_raw(Box::new(net));
        }
        Box::into_raw(Box::new(root))
    }
}

static SOUND: OnceLock<&MessageTable> = OnceLock::new();
static SOUND_MAPPING: OnceLock<&MappingTable> = OnceLock::new();

unsafe extern "C" fn map_wrongly(
    context: *mut c_void,
    connection: *mut c_void,
    bytes: u64,
    memory: *mut *mut c_void,
) -> Status {
    // SAFETY: the sound `map` gets the core's own arguments, and a mapping is not empty.
    unsafe {
        if Fault::unshared_mapping.is_on() {
            let layout = std::alloc::Layout::from_size_align(bytes as usize, 1 << 16).unwrap();
            *memory = std::alloc::alloc_zeroed(layout).cast();
            return STATUS_OK;
        }
        let status = (SOUND_MAPPING.wait().map)(context, connection, bytes, memory);
        if status == STATUS_OK && Fault::dirty_mapping.is_on() {
            *(*memory).cast::<u8>().add(bytes as usize - 1) = 1;
        }
        status
    }
}

/// Reports this call's completions with the next call's status, which the Rust traits cannot do.
unsafe extern "C" fn test_and_fail_at_once(
    context: *mut c_void,
    connection: *mut c_void,
    completions: *mut Completion,
    capacity: usize,
    count: *mut usize,
) -> Status {
    let test = SOUND.wait().test;
    // SAFETY: the sound `test` gets the core's own arguments, so `completions` has room for
    // `capacity` and `count` is writable.
    unsafe {
        _ = test(context, connection, completions, capacity, count);
        test(context, connection, completions, 0, &mut 0)
    }
}

#[unsafe(export_name = "anyccl_layout_wrong_layout")]
extern "C" fn another_layout(_level: u32) -> &'static TypeLayout {
    DeviceTable::LAYOUT
}

fn crash() {
    // SAFETY: it has no preconditions.
    unsafe { libc::raise(libc::SIGSEGV) };
}
