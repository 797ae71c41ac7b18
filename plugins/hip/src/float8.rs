//! The format that `ncclFloat8e4m3` and `ncclFloat8e5m2` have on an AMD GPU.

use anyccl_plugin_api::abi::{FLOAT8_FNUZ, FLOAT8_OCP};
use anyccl_plugin_api::{Error, Host, Result};

/// The `FLOAT8_*` format that the option `fp8` chooses for a GPU such as `gfx942:xnack-`.
pub fn format(host: &Host, architecture: &str) -> Result<u32> {
    match host.setting::<String>("fp8")?.as_deref() {
        None | Some("rccl") => Ok(of_rccl(architecture)),
        Some("ocp") => Ok(FLOAT8_OCP),
        Some("fnuz") => Ok(FLOAT8_FNUZ),
        Some(other) => Err(Error::invalid(format!(
            "option fp8 is {other:?}, but must be rccl, ocp or fnuz"
        ))),
    }
}

/// RCCL's `rccl_float8.h` takes OCP's formats where the hardware has them. gfx942 has FNUZ, and
/// GPUs without 8-bit floats get that too, in software.
fn of_rccl(architecture: &str) -> u32 {
    let before_ocp = ["gfx90", "gfx94", "gfx10", "gfx11"];
    match before_ocp.iter().any(|old| architecture.starts_with(old)) {
        true => FLOAT8_FNUZ,
        false => FLOAT8_OCP,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_gpus_that_have_ocps_formats_use_them() {
        for fnuz in ["gfx908", "gfx90a:xnack-", "gfx942", "gfx1030", "gfx1100"] {
            assert_eq!(of_rccl(fnuz), FLOAT8_FNUZ, "{fnuz}");
        }
        for ocp in ["gfx950:sramecc+", "gfx1200", "gfx1201", "gfx1250"] {
            assert_eq!(of_rccl(ocp), FLOAT8_OCP, "{ocp}");
        }
    }
}
