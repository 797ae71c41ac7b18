//! What a rank can find wrong by itself: settings, plugins, drivers, its device, and limits.

use std::fs;
use std::path::Path;

use anyccl::{Device, Runtime};
use anyhow::{Result, ensure};
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

use super::finding::Finding;

pub const STUCK_DRIVER: &str = "a GPU's driver may be stuck; see nvidia-smi or rocm-smi, and dmesg";

/// The PCI vendors of GPUs, their plugins, and what those need.
const GPUS: [(&str, &str, &str); 2] = [("0x10de", "cuda", NVIDIA), ("0x1002", "hip", ROCM)];
const NVIDIA: &str = "NVIDIA's driver; a container needs --gpus";
const ROCM: &str = "ROCm; the user needs access to /dev/kfd and /dev/dri";
const RDMA: [&str; 2] = ["ib", "roce"];

/// This process's limits. `None` is no limit.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Limits {
    pub open_files: Option<u64>,
    pub locked_bytes: Option<u64>,
    pub threads: Option<u64>,
    pub address_bytes: Option<u64>,
}

/// The devices to place the ranks on, and how many there are.
pub fn devices(runtime: &Runtime, mut asked: Vec<String>) -> (Vec<String>, u32) {
    let count = |plugin: &str| runtime.device_count(plugin).unwrap_or(0);
    if asked.is_empty() {
        let chosen = runtime.settings().device.as_deref();
        let gpu = || GPUS.iter().map(|gpu| gpu.1).find(|gpu| count(gpu) > 0);
        asked.push(chosen.or_else(gpu).unwrap_or("cpu").into());
    }
    let count = match &asked[..] {
        [plugin] if !plugin.contains(':') => count(plugin),
        several => several.len() as u32,
    };
    (asked, count)
}

/// Gives the device to measure with, which is the processor if `device` does not work.
pub fn check(
    runtime: &Runtime,
    device: Result<Device>,
    ranks: u32,
) -> Result<(Device, Vec<Finding>)> {
    let host = runtime.settings().host();
    let warnings = runtime.slips().into_iter();
    let warnings =
        warnings.map(|warning| Finding::warning(host, warning, "correct it or remove it"));
    let mut findings: Vec<_> = warnings.collect();
    for (path, reason) in runtime.skipped_files() {
        // A plugin's missing libraries matter only if its hardware is here, which is checked below.
        if !reason.contains("cannot open shared object") {
            let what = format!("{} is skipped: {reason}", path.display());
            let fix = "install it again, or remove it";
            findings.push(Finding::warning(host, what, fix));
        }
    }
    let transports = runtime.transport_names().unwrap_or_else(|error| {
        let what = format!("it has no transports: {error}");
        findings.push(Finding::problem(host, what, super::WRONG_SETTING));
        Vec::new()
    });
    let has_rdma = transports.iter().any(|name| RDMA.contains(&name.as_str()));
    findings.extend(drivers(runtime, Path::new("/sys"), has_rdma));

    let device = device.and_then(try_out).or_else(|error| {
        let what = format!("a rank's device does not work, so cpu stands in: {error:#}");
        let fix = "`anyccl info` lists the devices, and why a plugin has none";
        findings.push(Finding::problem(host, what, fix));
        runtime.device("cpu", 0)
    })?;
    findings.extend(Limits::here().check(host, ranks, has_rdma));
    Ok((device, findings))
}

fn try_out(device: Device) -> Result<Device> {
    let written = Vec::from_iter(1..=4096u64);
    let mut read = vec![0; written.len()];
    let mut buffer = device.alloc(written.len())?;
    buffer.write(0, &written)?;
    buffer.read(0, &mut read)?;
    ensure!(read == written, "{device} changed what was copied to it");
    Ok(device)
}

/// Hardware that is there but cannot be used. A job may have been given none of it, so these are
/// only warnings.
fn drivers(runtime: &Runtime, sys: &Path, has_rdma: bool) -> Vec<Finding> {
    let host = runtime.settings().host();
    let entries = |folder| sys.join(folder).read_dir().into_iter().flatten().flatten();
    let gpus = entries("bus/pci/devices").filter_map(|device| {
        let read = |name| fs::read_to_string(device.path().join(name)).ok();
        // Display controllers and processing accelerators.
        read("class").filter(|class| class.starts_with("0x03") || class.starts_with("0x12"))?;
        read("vendor")
    });
    let gpus: Vec<_> = gpus.collect();
    let mut findings = Vec::new();
    for (vendor, plugin, needs) in GPUS {
        if gpus.iter().any(|found| found.trim() == vendor)
            && let Err(error) = runtime.device_count(plugin)
        {
            let what = format!("it has a GPU that {plugin} cannot use: {error}");
            let fix =
                format!("run from the tree that `make install` lays out, and install {needs}");
            findings.push(Finding::warning(host, what, fix));
        }
    }
    if !has_rdma && entries("class/infiniband").next().is_some() {
        let why =
            RDMA.map(|name| format!("{name}: {}", runtime.why_unused(name).unwrap_or_default()));
        let what = format!("it has RDMA hardware that is not used ({})", why.join("; "));
        let fix = "install rdma-core, bring the port up (see ibv_devinfo), and give a container \
                   /dev/infiniband";
        findings.push(Finding::warning(host, what, fix));
    }
    findings
}

impl Limits {
    /// A runtime has already raised the soft limit on open files.
    pub fn here() -> Self {
        use rustix::thread::{CapabilitySet, capabilities};
        let may_lock =
            capabilities(None).is_ok_and(|s| s.effective.contains(CapabilitySet::IPC_LOCK));
        Self {
            open_files: getrlimit(Resource::Nofile).current,
            locked_bytes: getrlimit(Resource::Memlock).current.filter(|_| !may_lock),
            threads: getrlimit(Resource::Nproc).current,
            address_bytes: getrlimit(Resource::As).current,
        }
    }

    fn check(&self, host: &str, ranks: u32, has_rdma: bool) -> Vec<Finding> {
        // Each direction of a pair may have several sockets.
        let files = 1024.max(8 * u64::from(ranks));
        let locked = if has_rdma { 1 << 30 } else { 0 };
        let check = |limit: Option<u64>, needed: u64, what: &str, name: &str| {
            let limit = limit.filter(|&limit| limit < needed)?;
            let what = format!("it may have only {limit} {what}, and a job may need {needed}");
            let fix = format!(
                "raise {name} in /etc/security/limits.conf, or Limit{} in the launcher's systemd \
                 unit, or the container's --ulimit",
                name.to_uppercase()
            );
            let is_mild = matches!(name, "nproc" | "as");
            Some(Finding::problem(host, what, fix).only_warning_if(is_mild))
        };
        let findings = [
            check(self.open_files, files, "open files", "nofile"),
            check(
                self.locked_bytes,
                locked,
                "bytes of locked memory",
                "memlock",
            ),
            check(self.threads, 1024, "processes and threads", "nproc"),
            check(self.address_bytes, 1 << 40, "bytes of address space", "as"),
        ];
        findings.into_iter().flatten().collect()
    }
}

#[cfg(test)]
mod tests {
    use anyccl::Settings;

    use super::*;

    #[test]
    fn locked_memory_matters_only_with_rdma_and_open_files_grow_with_the_ranks() {
        let limits = Limits {
            open_files: Some(4096),
            locked_bytes: Some(64 << 10),
            ..Limits::default()
        };
        assert_eq!(limits.check("a", 8, false), []);
        let found = limits.check("a", 1024, true);
        assert!(found[0].fix.contains("nofile") && found[1].fix.contains("LimitMEMLOCK"));
    }

    #[test]
    fn hardware_that_no_plugin_serves_is_named() {
        let runtime = Runtime::new(Settings::load_with(&[("ANYCCL_PLUGIN_PATH", "")]).unwrap());
        let runtime = runtime.unwrap();
        let sys = tempfile::tempdir().unwrap();
        let add = |address: &str, vendor, class| {
            let device = sys.path().join("bus/pci/devices").join(address);
            fs::create_dir_all(&device).unwrap();
            fs::write(device.join("vendor"), vendor).unwrap();
            fs::write(device.join("class"), class).unwrap();
        };
        add("bridge", "0x10de\n", "0x068000\n");
        assert_eq!(drivers(&runtime, sys.path(), false), []);
        add("gpu", "0x1002\n", "0x120000\n");
        fs::create_dir_all(sys.path().join("class/infiniband/mlx5_0")).unwrap();
        let found = drivers(&runtime, sys.path(), false);
        assert!(found[0].fix.contains("ROCm") && found[1].fix.contains("rdma-core"));
        assert_eq!(drivers(&runtime, sys.path(), true).len(), 1);
    }
}
