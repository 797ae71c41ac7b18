//! Counters and the status, as the text that Python parses.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::time::Duration;

use anyccl::status::{Query, counters, prometheus, to_json};
use anyccl::{Error, Result};

use crate::handle::Handle;
use crate::{Outcome, Text, report};

/// It is set to text that lasts until the thread next asks for any.
type Reply = *const c_char;

/// One rank's counters, in JSON.
#[unsafe(no_mangle)]
extern "C" fn anyccl_py_counters(handle: &Handle, reply: &mut Reply) -> Outcome {
    give(reply, || Ok(to_json(&handle.comm()?.counters()?)))
}

/// Those of all ranks of this process, in JSON or as Prometheus text.
#[unsafe(no_mangle)]
extern "C" fn anyccl_py_all_counters(is_json: bool, reply: &mut Reply) -> Outcome {
    give(reply, || match is_json {
        true => Ok(to_json(&counters())),
        false => Ok(prometheus(&counters())),
    })
}

/// The status of this process's job, in JSON.
#[unsafe(no_mangle)]
extern "C" fn anyccl_py_status(timeout: f64, reply: &mut Reply) -> Outcome {
    give(reply, || {
        let query = Query {
            processes: vec![std::process::id()],
            timeout: Duration::try_from_secs_f64(timeout).map_err(Error::argument)?,
        };
        Ok(to_json(&query.status()?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn anyccl_py_set_name(handle: &Handle, name: Text) -> Outcome {
    report(|| handle.comm().map(|comm| comm.set_name(&name.read())))
}

fn give(reply: &mut Reply, make: impl FnOnce() -> Result<String>) -> Outcome {
    thread_local!(static LAST: RefCell<CString> = RefCell::default());
    report(|| {
        // Both formats escape every zero.
        let text = CString::new(make()?).unwrap_or_default();
        *reply = text.as_ptr();
        LAST.set(text);
        Ok(())
    })
}
