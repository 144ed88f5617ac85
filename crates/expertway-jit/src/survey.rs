//! What the machine has, for a report. Nothing here makes a context.

use std::{ffi::c_int, fs, path::PathBuf};

use crate::driver::api::Driver;
use crate::{Error, GpuInfo, Origin, Result, Version, locate, nccl};

/// The NVIDIA driver, and the GPUs it sees.
#[derive(Clone, Debug)]
pub struct DriverReport {
    /// The newest CUDA version it supports.
    pub cuda: Version,
    /// The kernel module's release, such as `580.65.06`, where the system tells.
    pub release: Option<String>,
    /// The GPUs, by ordinal.
    pub gpus: Vec<GpuReport>,
}

/// One GPU, whether or not the kernels run on it.
#[derive(Clone, Debug)]
pub struct GpuReport {
    /// Its facts, with `EXPERTWAY_ARCH` applied if it is usable.
    pub info: GpuInfo,
    /// Why it cannot be used, if so.
    pub problem: Option<Error>,
    /// The ordinals of the other GPUs whose memory it can map.
    pub peers: Vec<usize>,
}

impl DriverReport {
    /// Asks the driver.
    pub fn gather() -> Result<Self> {
        let driver = Driver::get()?;
        let devices = (0..driver.device_count()?).map(|ordinal| driver.device(ordinal)).collect::<Result<Vec<_>>>()?;
        let report = |&device: &c_int| {
            let info = driver.device_info(device)?;
            let usable = info.clone().for_kernels();
            let is_peer = |&peer: &usize| devices[peer] != device && driver.can_map(device, devices[peer]);
            let peers = (0..devices.len()).filter(is_peer).collect();
            Ok(GpuReport { problem: usable.as_ref().err().cloned(), info: usable.unwrap_or(info), peers })
        };
        Ok(Self {
            cuda: driver.version,
            release: fs::read_to_string("/sys/module/nvidia/version").ok().map(|text| text.trim().into()),
            gpus: devices.iter().map(report).collect::<Result<_>>()?,
        })
    }
}

/// A copy of NCCL.
#[derive(Clone, Debug)]
pub struct NcclReport {
    /// Where it is.
    pub path: PathBuf,
    /// How it was found.
    pub origin: Origin,
    /// Its version, such as `2.28.9`, or why it cannot be used.
    pub version: Result<String, String>,
}

impl NcclReport {
    /// The copy that would be used or, if none would do, the first.
    pub fn gather() -> Option<Self> {
        let usable = locate::libraries("libnccl").find(|(_, path)| nccl::open(path).is_ok());
        let (origin, path) = usable.or_else(|| locate::libraries("libnccl").next())?;
        let version = nccl::open(&path).map(|(_, version)| version);
        Some(Self { path, origin, version })
    }
}
