//! What a GPU is called, and what it is made of.

use anyccl_gpu::{Hardware, call, text};
use anyccl_plugin_api::Result;
use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::{CUdevice, CUuuid};

use crate::context::Primary;
use crate::driver::Driver;

/// From V100 to H100, NVLink carries at least this fraction of the memory's bandwidth.
const NVLINK_FRACTION: u64 = 10;

pub(crate) fn describe(gpu: &Primary) -> Result<Hardware> {
    let Primary { driver, device, .. } = *gpu;
    // SAFETY: `text` gives a buffer of that length.
    let name = text(|to, room| unsafe { call!(driver.cuDeviceGetName(to, room, device)) })?;
    // SAFETY: `text` gives a buffer of that length.
    let pci = text(|to, room| unsafe { call!(driver.cuDeviceGetPCIBusId(to, room, device)) })?;
    let number = |which| gpu.attribute(which).map(u64::from);
    Ok(Hardware {
        name,
        pci_address: pci,
        bus_bits: number(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?,
        memory_khz: number(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?,
        // Drivers before CUDA 12.3 do not know this attribute.
        time_sliced: number(CU_DEVICE_ATTRIBUTE_MPS_ENABLED) != Ok(1),
        id: id(driver, device)?,
        clock_khz: number(CU_DEVICE_ATTRIBUTE_CLOCK_RATE)?,
        peer_slowdown: NVLINK_FRACTION,
    })
}

/// The UUID, as nvidia-smi prints it.
pub(crate) fn id(driver: &Driver, device: CUdevice) -> Result<String> {
    let mut uuid = CUuuid { bytes: [0; 16] };
    // SAFETY: the pointer is writable.
    unsafe { call!(driver.cuDeviceGetUuid_v2(&mut uuid, device)) }?;
    let digits = |(index, byte)| match index {
        0 | 4 | 6 | 8 | 10 => format!("-{byte:02x}"),
        _ => format!("{byte:02x}"),
    };
    let digits: String = (0..).zip(uuid.bytes).map(digits).collect();
    Ok(format!("GPU{digits}"))
}
