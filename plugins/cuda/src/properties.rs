//! What a GPU is called, and what it is made of.

use anyccl_gpu::{Hardware, call, text};
use anyccl_plugin_api::Result;
use cudarc::driver::sys::CUdevice_attribute::{self, *};
use cudarc::driver::sys::{CUdevice, CUuuid};

use crate::driver::Driver;

/// From V100 to H100, NVLink carries at least this fraction of the memory's bandwidth.
const NVLINK_FRACTION: u64 = 10;

pub(crate) fn describe(
    driver: &Driver,
    device: CUdevice,
    attribute: impl Fn(CUdevice_attribute) -> Result<u32>,
) -> Result<Hardware> {
    // SAFETY: `text` gives a buffer of that length.
    let (name, pci_address) = unsafe {
        (
            text(|buffer, length| call!(driver, cuDeviceGetName(buffer, length, device)))?,
            text(|buffer, length| call!(driver, cuDeviceGetPCIBusId(buffer, length, device)))?,
        )
    };
    let number = |which| attribute(which).map(u64::from);
    Ok(Hardware {
        name,
        pci_address,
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
    unsafe { call!(driver, cuDeviceGetUuid_v2(&mut uuid, device)) }?;
    let digits = uuid.bytes.iter().enumerate().map(|(index, byte)| {
        let dash = if matches!(index, 0 | 4 | 6 | 8 | 10) {
            "-"
        } else {
            ""
        };
        format!("{dash}{byte:02x}")
    });
    Ok(format!("GPU{}", digits.collect::<String>()))
}
