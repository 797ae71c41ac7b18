//! `ncclRedOp_t`: the built-in operators, and those that a program makes for one communicator.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::{AtomicU32, Ordering};

use anyccl::{DataType, Error, Op, Result, Scalar};
use parking_lot::Mutex;

use crate::argument::{self, In, Out};
use crate::handle::Handle;
use crate::runtime::host_addresses;

#[derive(Default)]
pub struct Operators(Mutex<BTreeMap<c_int, (DataType, Scalar)>>);

impl Operators {
    /// The result is a copy, so the operator may be destroyed before the call is launched.
    #[inline]
    pub fn resolve(&self, op: c_int, data_type: DataType) -> Result<Op> {
        match op {
            0 => Ok(Op::Sum),
            1 => Ok(Op::Product),
            2 => Ok(Op::Max),
            3 => Ok(Op::Min),
            4 => Ok(Op::Average),
            _ => self.resolve_custom(op, data_type),
        }
    }

    pub fn destroy(&self, op: c_int) -> Result<()> {
        let removed = self.0.lock().remove(&op);
        removed.map(drop).ok_or_else(|| unknown(op))
    }

    fn resolve_custom(&self, op: c_int, data_type: DataType) -> Result<Op> {
        let &(made_for, scalar) = self.0.lock().get(&op).ok_or_else(|| unknown(op))?;
        if made_for != data_type {
            return Err(Error::argument(format!(
                "the operator was made for {}, not for {}",
                made_for.name(),
                data_type.name()
            )));
        }
        Ok(Op::PreMulSum(scalar))
    }
}

pub fn create_pre_mul_sum(
    out: &Out<c_int>,
    scalar: In<u8>,
    data_type: c_int,
    residence: c_int,
    handle: Handle,
) -> Result<()> {
    let entry = handle.find()?;
    if entry.comm.query(|comm| comm.device().is_host()) == Ok(true) {
        host_addresses()?.check("scalar", scalar.address())?;
    }
    out.check("op")?;
    let data_type = argument::data_type(data_type)?;
    let scalar = match residence {
        _ if scalar.is_null() => return Err(Error::argument("scalar is NULL")),
        // SAFETY: the caller keeps the scalar in place while calls with this operator run.
        ON_DEVICE => unsafe { Scalar::on_device(scalar.address()) },
        ON_HOST => {
            // SAFETY: the scalar is one element.
            let bytes = unsafe { scalar.read("scalar", data_type.bytes() as usize) }?;
            let push = |bits: u64, &byte: &u8| bits << 8 | u64::from(byte);
            Scalar::bits(bytes.iter().rfold(0, push))
        }
        _ => {
            let text = format!("{residence} is not an ncclScalarResidence_t");
            return Err(Error::argument(text));
        }
    };
    let mut operators = entry.operators.0.lock();
    let mut op = next_number();
    while operators.contains_key(&op) {
        op = next_number();
    }
    operators.insert(op, (data_type, scalar));
    out.set("op", op)
}

const ON_DEVICE: c_int = 0;
const ON_HOST: c_int = 1;

/// Numbers are shared by all communicators and take long to come round, so that a destroyed
/// operator, or another communicator's, is noticed.
fn next_number() -> c_int {
    const FIRST: c_int = 1 << 30;
    static MADE: AtomicU32 = AtomicU32::new(0);
    // Relaxed: the count publishes nothing.
    FIRST + (MADE.fetch_add(1, Ordering::Relaxed) % FIRST.cast_unsigned()).cast_signed()
}

fn unknown(op: c_int) -> Error {
    Error::argument(format!(
        "{op} is not an operator that was made for this communicator and still exists"
    ))
}
