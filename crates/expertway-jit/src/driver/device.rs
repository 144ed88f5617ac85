//! Questions about devices.

use std::ffi::{CStr, c_int, c_uint};

use super::api::Driver;
use crate::{Arch, Error, Gpu, GpuInfo, Result};

/// `CUdevice_attribute`.
#[derive(Clone, Copy)]
enum Attribute {
    ClockRate = 13,
    MultiprocessorCount = 16,
    MemoryClockRate = 36,
    GlobalMemoryBusWidth = 37,
    L2CacheSize = 38,
    ComputeCapabilityMajor = 75,
    ComputeCapabilityMinor = 76,
    MaxSharedMemoryPerMultiprocessor = 81,
    MaxSharedMemoryPerBlockOptin = 97,
    HandleTypeFabricSupported = 128,
}

impl Gpu {
    /// The device's name in every process. Its ordinal depends on `CUDA_VISIBLE_DEVICES`.
    pub fn uuid(&self) -> Result<u128> {
        let mut uuid = [0; 16];
        // SAFETY: writes one UUID.
        self.with_context(|driver| unsafe { driver.cuDeviceGetUuid(&mut uuid, driver.current_device()?) })?;
        Ok(u128::from_be_bytes(uuid))
    }

    /// Whether the device knows fabric handles. A driver before CUDA 12.3 does not know the question.
    pub(crate) fn offers_fabric(&self) -> bool {
        let offers = |driver: &Driver| driver.attribute(driver.current_device()?, Attribute::HandleTypeFabricSupported);
        self.with_context(offers).is_ok_and(|offers| offers != 0)
    }
}

impl Driver {
    pub(crate) fn device_count(&self) -> Result<usize> {
        let mut count = 0;
        if self.has_devices {
            // SAFETY: writes one integer.
            unsafe { self.cuDeviceGetCount(&mut count) }?;
        }
        Ok(count as usize)
    }

    pub(crate) fn device(&self, ordinal: usize) -> Result<c_int> {
        let count = self.device_count()?;
        if ordinal >= count {
            return Err(Error::NoSuchGpu { ordinal, count });
        }
        let mut device = 0;
        // SAFETY: writes one integer.
        unsafe { self.cuDeviceGet(&mut device, ordinal as c_int) }?;
        Ok(device)
    }

    /// The device of the current context.
    pub(super) fn current_device(&self) -> Result<c_int> {
        let mut device = 0;
        // SAFETY: writes one integer.
        unsafe { self.cuCtxGetDevice(&mut device) }.map(|()| device)
    }

    fn attribute(&self, device: c_int, attribute: Attribute) -> Result<u32> {
        let mut value = 0;
        // SAFETY: writes one integer.
        unsafe { self.cuDeviceGetAttribute(&mut value, attribute as c_uint, device) }.map(|()| value as u32)
    }

    pub(crate) fn can_map(&self, device: c_int, peer: c_int) -> bool {
        let mut can = 0;
        // SAFETY: writes one integer.
        unsafe { self.cuDeviceCanAccessPeer(&mut can, device, peer) }.is_ok() && can != 0
    }

    /// The device as it is, however old, and whatever `EXPERTWAY_ARCH` says.
    pub(crate) fn device_info(&self, device: c_int) -> Result<GpuInfo> {
        let get = |attribute| self.attribute(device, attribute);
        let mut name = [0u8; 256];
        let mut memory_bytes = 0;
        // SAFETY: each writes no more than the room it is given.
        unsafe {
            self.cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int - 1, device)?;
            self.cuDeviceTotalMem(&mut memory_bytes, device)?;
        }
        let arch = Arch(10 * get(Attribute::ComputeCapabilityMajor)? + get(Attribute::ComputeCapabilityMinor)?);
        Ok(GpuInfo {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            arch,
            source_arch: arch,
            sms: get(Attribute::MultiprocessorCount)?,
            smem_per_block: get(Attribute::MaxSharedMemoryPerBlockOptin)?,
            smem_per_sm: get(Attribute::MaxSharedMemoryPerMultiprocessor)?,
            l2_bytes: get(Attribute::L2CacheSize)?.into(),
            memory_bytes: memory_bytes as u64,
            // Only reports use these, so a device that does not know them still works.
            clock_khz: get(Attribute::ClockRate).unwrap_or(0),
            memory_clock_khz: get(Attribute::MemoryClockRate).unwrap_or(0),
            memory_bus_bits: get(Attribute::GlobalMemoryBusWidth).unwrap_or(0),
        })
    }
}
