//! Which GPUs of other machines a GPU reaches over NVLink. The CUDA driver does not tell, but NVML does.

use std::ffi::{CString, c_char, c_int, c_uint, c_void};
use std::ptr;
use std::sync::{Arc, LazyLock};

use libloading::Library;

use crate::nccl::settings::is_fabric_banned;
use crate::{Gpu, SharedBuffer};

const STATE_COMPLETED: u8 = 3;

/// `nvmlGpuFabricInfo_v2_t`.
#[derive(Default)]
#[repr(C)]
struct FabricInfo {
    version: c_uint,
    cluster: [u8; 16],
    status: c_int,
    clique: c_uint,
    state: u8,
    health: c_uint,
}

/// An NVLink domain: GPUs that can map one another's memory by fabric handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FabricDomain([u8; 16], u32);

impl FabricDomain {
    /// The domain of `gpu`, if it has one and this process may export memory to it.
    pub fn of(gpu: &Arc<Gpu>) -> Option<Self> {
        if is_fabric_banned() || !gpu.offers_fabric() {
            return None;
        }
        // A driver with no IMEX channel offers fabric handles, and then refuses them.
        SharedBuffer::alloc_on_fabric(gpu, 1).ok()?;
        let FabricInfo { cluster, status, clique, state, .. } = ask_nvml(gpu.uuid().ok()?)?;
        // The switches of a single machine belong to no cluster.
        (state == STATE_COMPLETED && status == 0 && cluster != [0; 16]).then_some(Self(cluster, clique))
    }
}

/// NVML numbers GPUs whatever `CUDA_VISIBLE_DEVICES` says, so it is asked by UUID.
fn ask_nvml(uuid: u128) -> Option<FabricInfo> {
    type Plain = unsafe extern "C" fn() -> c_int;
    type Find = unsafe extern "C" fn(*const c_char, *mut *mut c_void) -> c_int;
    type Describe = unsafe extern "C" fn(*mut c_void, *mut FabricInfo) -> c_int;
    // SAFETY: it is part of NVIDIA's driver, whose initialisers have no preconditions.
    static NVML: LazyLock<Option<Library>> = LazyLock::new(|| unsafe { Library::new("libnvidia-ml.so.1") }.ok());

    let (nvml, digits) = (NVML.as_ref()?, format!("{uuid:032x}"));
    let parts = [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &digits[part]);
    let name = CString::new(format!("GPU-{}", parts.join("-"))).ok()?;
    let mut info = FabricInfo { version: size_of::<FabricInfo>() as c_uint | 2 << 24, ..FabricInfo::default() };
    // SAFETY: these are the signatures in nvml.h. NVML counts its users, so the shutdown undoes only this start.
    unsafe {
        let (start, stop) = (nvml.get::<Plain>(b"nvmlInit_v2").ok()?, nvml.get::<Plain>(b"nvmlShutdown").ok()?);
        let find = nvml.get::<Find>(b"nvmlDeviceGetHandleByUUID").ok()?;
        let (describe, mut device) = (nvml.get::<Describe>(b"nvmlDeviceGetGpuFabricInfoV").ok()?, ptr::null_mut());
        if start() != 0 {
            return None;
        }
        let is_known = find(name.as_ptr(), &mut device) == 0 && describe(device, &mut info) == 0;
        stop();
        is_known.then_some(info)
    }
}
