//! The calls that describe a communicator. None of them waits.

use std::ffi::c_int;

use anyccl::{Error, Result};

use crate::argument::Out;
use crate::config::Properties;
use crate::handle::Handle;
use crate::status::{self, Code};

/// `ncclTeam_t`: every `stride`th rank. The default is NCCL's answer when there is no such team.
#[repr(C)]
#[derive(Default)]
pub struct Team {
    size: c_int,
    rank: c_int,
    stride: c_int,
}

pub fn async_error(comm: Handle, out: &Out<Code>) -> Result<()> {
    let code = match comm.find()?.comm.poll() {
        Ok(false) => Code::SUCCESS,
        Ok(true) => Code::IN_PROGRESS,
        Err(error) => status::report("asynchronous error", &error),
    };
    out.set("asyncError", code)
}

pub fn properties(comm: Handle) -> Result<Properties> {
    comm.find()?.comm.query(|core| Properties {
        rank: core.rank().0.cast_signed(),
        size: core.size().cast_signed(),
        device: core.device().ordinal().cast_signed(),
        nvml_device: -1,
        one_sided: [core.check_one_sided().is_ok().into(), 0, 0, 0],
        ..Properties::default()
    })
}

pub fn memory(comm: Handle, statistic: c_int) -> Result<u64> {
    comm.find()?.comm.query(|core| {
        let (held, persistent) = (core.statistics().link_bytes, core.persistent_bytes());
        match statistic {
            0 => Ok(held.saturating_sub(persistent)),
            1 => Ok(core.is_suspended().into()),
            2 => Ok(persistent),
            3 => Ok(held),
            _ => Err(Error::argument(format!(
                "{statistic} is not an ncclCommMemStat_t"
            ))),
        }
    })?
}

pub fn world(comm: Handle) -> Result<Team> {
    let Properties { size, rank, .. } = properties(comm)?;
    let stride = 1;
    Ok(Team { size, rank, stride })
}

pub fn rank_in_world(comm: Handle, team: &Team, rank: c_int) -> Result<c_int> {
    let distance = rank.wrapping_sub(team.rank).wrapping_mul(team.stride);
    Ok(properties(comm)?.rank.wrapping_add(distance))
}
