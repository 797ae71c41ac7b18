//! What an NCCL plugin logs. Its warnings explain its result codes, which are all that it returns.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int, c_ulong};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyccl_plugin_api::Host;

const WARN: c_int = 2;
/// Once a plugin has started, an older warning belongs to another call.
pub const RECENT: Duration = Duration::from_secs(2);
const MOST_WARNINGS: usize = 8;

pub static HOST: OnceLock<Host> = OnceLock::new();

thread_local! {
    /// This thread's last warnings, oldest first.
    static WARNINGS: RefCell<Vec<(String, Instant)>> = const { RefCell::new(Vec::new()) };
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

/// This thread's warnings of up to that age, as the end of a message. Any of them may be the cause:
/// harmless ones come before it, and after it each caller says that it has failed too.
pub fn take_warnings(age: Duration) -> String {
    let all = WARNINGS.try_with(RefCell::take).unwrap_or_default();
    let recent = all.iter().filter(|(_, at)| at.elapsed() < age);
    match Vec::from_iter(recent.map(|(text, _)| format!("\"{text}\""))) {
        quoted if quoted.is_empty() => String::new(),
        quoted => format!(", after it warned {}", quoted.join(", then ")),
    }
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
        let _ = WARNINGS.try_with(|warnings| {
            let mut warnings = warnings.borrow_mut();
            // One for each port or attempt must not push out the others.
            warnings.retain(|(text, _)| text != line);
            if warnings.len() == MOST_WARNINGS {
                warnings.remove(0);
            }
            warnings.push((line.into(), Instant::now()));
        });
    }
}
