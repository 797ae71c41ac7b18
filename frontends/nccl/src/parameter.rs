//! NCCL's parameter calls, which read anyccl's settings. Their values are text.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::io::{self, Write};

use anyccl::{Error, Result, SettingReport, parse_bytes};

use crate::argument::{In, Out};
use crate::runtime;

/// `ncclParamHandle_t`: a key's place among all keys, from 1.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Parameter(usize);

pub fn bind(out: &Out<Parameter>, key: In<c_char>) -> Result<()> {
    out.set("out", Parameter::named(key)?)
}

pub fn get_integer<T: TryFrom<u64>>(parameter: Parameter, out: &Out<T>) -> Result<()> {
    let (key, value) = parameter.read()?;
    let number = parse_bytes(&value).ok();
    let number = number.and_then(|number| T::try_from(number).ok());
    let number = number.ok_or_else(|| {
        let type_name = std::any::type_name::<T>();
        Error::argument(format!("{key} is {value:?}, which is no {type_name}"))
    })?;
    out.set("out", number)
}

pub fn get_text(parameter: Parameter, out: &Out<*const c_char>) -> Result<()> {
    thread_local!(static KEPT: RefCell<CString> = RefCell::default());
    KEPT.set(c_text(parameter.read()?.1));
    out.set("out", KEPT.with_borrow(|text| text.as_ptr()))
}

/// Copies the text with its terminator, as NCCL does for a parameter that is a string.
pub fn get_bytes(
    parameter: Parameter,
    out: &Out<u8>,
    room: c_int,
    used: &Out<c_int>,
) -> Result<()> {
    used.set("len", 0)?;
    out.check("out")?;
    let (key, value) = parameter.read()?;
    let bytes = c_text(value).into_bytes_with_nul();
    let needed = length_of(&bytes)?;
    if needed > room {
        let text = format!("{key} takes {needed} bytes, but maxLen is {room}");
        return Err(Error::argument(text));
    }
    for (index, byte) in bytes.into_iter().enumerate() {
        // SAFETY: the buffer has `room` bytes.
        unsafe { out.at(index) }.set("out", byte)?;
    }
    used.set("len", needed)
}

pub fn get_by_key(key: In<c_char>, out: &Out<*const c_char>, length: &Out<c_int>) -> Result<()> {
    thread_local!(static KEPT: RefCell<CString> = RefCell::default());
    out.set("value", std::ptr::null())?;
    length.set("valueLen", 0)?;
    KEPT.set(c_text(Parameter::named(key)?.read()?.1));
    KEPT.with_borrow(|text| {
        out.set("value", text.as_ptr())?;
        length.set("valueLen", length_of(text.as_bytes())?)
    })
}

pub fn list_keys(out: &Out<*const *const c_char>, length: &Out<c_int>) -> Result<()> {
    thread_local!(static KEPT: RefCell<(Vec<CString>, Vec<*const c_char>)> = RefCell::default());
    let keys = Vec::from_iter(all()?.into_iter().map(|(key, _)| c_text(key)));
    let table = Vec::from_iter(keys.iter().map(|key| key.as_ptr()));
    KEPT.set((keys, table));
    KEPT.with_borrow(|(_, table)| {
        out.set("table", table.as_ptr())?;
        length.set("tableLen", length_of(table)?)
    })
}

/// Prints to standard output, as NCCL does.
pub fn dump() -> Result<()> {
    let line = |each: SettingReport| format!("{}={} ({})\n", each.name, each.value, each.origin);
    let text = String::from_iter(runtime::settings()?.report().into_iter().map(line));
    // The call has no result in which to report a closed output.
    let _ = io::stdout().write_all(text.as_bytes());
    Ok(())
}

impl Parameter {
    fn named(key: In<c_char>) -> Result<Self> {
        let key = key.text("key")?;
        let place = all()?.iter().position(|(each, _)| *each == key);
        let unknown = || Error::argument(format!("{key:?} is not a setting of anyccl's"));
        Ok(Self(place.ok_or_else(unknown)? + 1))
    }

    /// Returns its key and its value.
    fn read(self) -> Result<(String, String)> {
        let found = all()?.into_iter().nth(self.0.wrapping_sub(1));
        found.ok_or_else(|| Error::argument("the handle is not from ncclParamBind"))
    }
}

/// Each setting's value under its own name, and again under NCCL's if it has one.
fn all() -> Result<Vec<(String, String)>> {
    let report = runtime::settings()?.report().into_iter();
    let pairs = report.flat_map(|setting| {
        let keys = [setting.name].into_iter().chain(setting.alias);
        keys.map(move |key| (key, setting.value.clone()))
    });
    Ok(pairs.collect())
}

/// A settings file can put a zero into a value, which C would take for its end.
fn c_text(text: String) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

fn length_of<T>(items: &[T]) -> Result<c_int> {
    c_int::try_from(items.len()).map_err(|_| Error::argument("the value is too long for an int"))
}
