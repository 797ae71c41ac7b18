//! What an NCCL plugin logs. Its warnings explain its result codes, which are all that it returns.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int, c_ulong};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyccl_plugin_api::Host;

const WARN: c_int = 2;
/// An older warning belongs to another call.
const RECENT: Duration = Duration::from_secs(2);

pub static HOST: OnceLock<Host> = OnceLock::new();

thread_local! {
    /// The first of this thread's recent warnings, which is the nearest to the cause.
    static WARNING: RefCell<Option<(String, Instant)>> = const { RefCell::new(None) };
}

unsafe extern "C" {
    #[link_name = "anyccl_nccl_net_logger"]
    pub fn logger(
        level: c_int,
        subsystems: c_ulong,
        file: *const c_char,
        line: c_int,
        format: *const c_char,
        ...
    );
}

/// What the plugin warned of in this thread's last call.
pub fn take_warning() -> Option<String> {
    let (text, at) = WARNING.try_with(RefCell::take).ok()??;
    (at.elapsed() < RECENT).then_some(text)
}

/// Plugins warn of what is no problem, such as absent hardware, since NCCL shows nothing by
/// default. So all is logged as information.
#[unsafe(no_mangle)]
unsafe extern "C" fn anyccl_nccl_net_line(level: c_int, line: *const c_char) {
    // SAFETY: `logger.c` passes terminated text.
    let line = unsafe { CStr::from_ptr(line) }.to_string_lossy();
    let line = line.trim();
    if let Some(host) = HOST.get() {
        let kind = if level == WARN { "warning: " } else { "" };
        host.info(format_args!("nccl-net: {kind}{line}"));
    }
    if level == WARN {
        let _ = WARNING.try_with(|warning| {
            let earlier = warning.take().filter(|(_, at)| at.elapsed() < RECENT);
            warning.replace(earlier.or_else(|| Some((line.into(), Instant::now()))))
        });
    }
}
