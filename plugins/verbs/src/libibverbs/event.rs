//! Asynchronous events.

use std::ffi::CStr;
use std::io;
use std::os::fd::BorrowedFd;

use ibverbs_sys as sys;

use super::Owned;
use crate::adapter::{Event, EventKind};

pub(super) fn never_block(context: &Owned<sys::ibv_context>) -> io::Result<()> {
    // SAFETY: an open context keeps its descriptor.
    let descriptor = unsafe { BorrowedFd::borrow_raw((*context.get()).async_fd) };
    Ok(rustix::io::ioctl_fionbio(descriptor, true)?)
}

pub(super) fn next(context: &Owned<sys::ibv_context>) -> Option<Event> {
    let mut event = sys::ibv_async_event::default();
    // SAFETY: the context is open, and the text static. An event's type says which member of its
    // union is set, and destroying that object waits for the acknowledgement.
    unsafe {
        if sys::ibv_get_async_event(context.get(), &mut event) != 0 {
            return None;
        }
        let text = CStr::from_ptr(sys::ibv_event_type_str(event.event_type)).to_string_lossy();
        let (kind, text) = match event.event_type {
            sys::IBV_EVENT_QP_FATAL | sys::IBV_EVENT_QP_REQ_ERR | sys::IBV_EVENT_QP_ACCESS_ERR => {
                let number = (*event.element.qp).qp_num;
                (
                    EventKind::QueueFailed(number),
                    format!("{text} (queue pair {number})"),
                )
            }
            sys::IBV_EVENT_DEVICE_FATAL => (EventKind::DeviceFailed, text.into()),
            sys::IBV_EVENT_CQ_ERR => (EventKind::Trouble, text.into()),
            sys::IBV_EVENT_PORT_ERR => (
                EventKind::Trouble,
                format!("{text} (port {})", event.element.port_num),
            ),
            _ => (EventKind::Notice, text.into()),
        };
        sys::ibv_ack_async_event(&mut event);
        Some(Event { text, kind })
    }
}
