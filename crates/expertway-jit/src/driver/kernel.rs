//! Loading and launching one kernel.

use std::ffi::{CString, c_int, c_uint};
use std::sync::Arc;
use std::{fmt, ptr};

use super::api::{Driver, Handle, LaunchAttribute, LaunchConfig};
use crate::{Arch, Error, GpuInfo, Result, Stream};

const FUNCTION_STATIC_SMEM_BYTES: c_uint = 1;
const FUNCTION_MAX_DYNAMIC_SMEM_BYTES: c_uint = 8;
const LAUNCH_CLUSTER_DIMENSION: c_uint = 4;
const LAUNCH_PROGRAMMATIC_STREAM_SERIALIZATION: c_uint = 6;

/// The shape of a one-dimensional launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launch {
    /// Blocks in the grid. With none, nothing is launched.
    pub blocks: u32,
    /// Threads in a block.
    pub threads: u32,
    /// Dynamic shared memory of a block.
    pub smem_bytes: u32,
    /// Blocks in a cluster; 1 for no clusters.
    pub cluster: u32,
    /// Whether the kernel may start before its predecessor ends (programmatic dependent launch), in which case it
    /// must run `griddepcontrol.wait` before it touches their memory. Ignored on source paths before sm_90.
    pub overlap: bool,
}

/// A kernel loaded into a context.
#[derive(Clone)]
pub struct Kernel {
    driver: &'static Driver,
    pub(crate) module: Handle,
    function: Handle,
    can_overlap: bool,
    name: Arc<str>,
}

// SAFETY: a function handle may be launched from any thread, and is not changed after loading.
unsafe impl Send for Kernel {}
// SAFETY: as above.
unsafe impl Sync for Kernel {}

impl Kernel {
    /// # Safety
    /// `gpu`'s context is current, and `image` is a whole cubin or NUL-terminated PTX.
    pub(super) unsafe fn load(driver: &'static Driver, gpu: &GpuInfo, name: &str, image: &[u8]) -> Result<Self> {
        let entry = CString::new(name).map_err(|_| Error::invalid("name", format!("{name:?}"), "a C identifier"))?;
        let failed =
            |cause| Error::Kernel { kernel: name.into(), action: "did not load".into(), cause: Box::new(cause) };
        let (mut module, mut function, mut static_bytes) = (ptr::null_mut(), ptr::null_mut(), 0);
        // SAFETY: the caller's promise. The module is unloaded only if its function is not kept.
        unsafe {
            driver.cuModuleLoadData(&mut module, image.as_ptr().cast()).map_err(failed)?;
            // Under lazy loading, asking for the function is what loads it.
            driver
                .cuModuleGetFunction(&mut function, module, entry.as_ptr())
                .and_then(|()| driver.cuFuncGetAttribute(&mut static_bytes, FUNCTION_STATIC_SMEM_BYTES, function))
                .and_then(|()| {
                    let dynamic_bytes = gpu.smem_per_block as c_int - static_bytes;
                    driver.cuFuncSetAttribute(function, FUNCTION_MAX_DYNAMIC_SMEM_BYTES, dynamic_bytes)
                })
                .inspect_err(|_| drop(driver.cuModuleUnload(module)))
                .map_err(failed)?;
        }
        Ok(Self { driver, module, function, can_overlap: gpu.source_arch >= Arch::HOPPER, name: name.into() })
    }

    /// The name of its entry point.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Queues the kernel on `stream`, with a copy of `params` as its one argument.
    ///
    /// # Safety
    /// The caller holds [`Gpu::enter`](crate::Gpu::enter) of the GPU that loaded the kernel, and `stream` belongs to that context.
    /// `P` has the layout of the kernel's parameter, and the memory it points to stays valid until the kernel ends.
    #[inline]
    pub unsafe fn launch<P>(&self, launch: &Launch, stream: Stream, params: &P) -> Result<()> {
        if launch.blocks == 0 {
            return Ok(());
        }
        let mut attributes = [LaunchAttribute::default(); 2];
        let mut count = 0;
        let mut add = |id, value: &[c_uint]| {
            attributes[count].id = id;
            attributes[count].value[..value.len()].copy_from_slice(value);
            count += 1;
        };
        if launch.cluster > 1 {
            add(LAUNCH_CLUSTER_DIMENSION, &[launch.cluster, 1, 1]);
        }
        if launch.overlap && self.can_overlap {
            add(LAUNCH_PROGRAMMATIC_STREAM_SERIALIZATION, &[1]);
        }
        let config = LaunchConfig {
            grid: [launch.blocks, 1, 1],
            block: [launch.threads, 1, 1],
            smem_bytes: launch.smem_bytes,
            stream: stream.0,
            attributes: if count == 0 { ptr::null() } else { attributes.as_ptr() },
            attribute_count: count as c_uint,
        };
        let mut arguments: [Handle; 1] = [ptr::from_ref(params).cast_mut().cast()];
        // SAFETY: the caller's promise. The driver only reads the argument, and copies it before it returns.
        unsafe { self.driver.cuLaunchKernelEx(&config, self.function, arguments.as_mut_ptr(), ptr::null_mut()) }
            .map_err(|cause| Error::Kernel {
                kernel: self.name().into(),
                action: format!("did not start with {launch:?}"),
                cause: Box::new(cause),
            })
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Kernel").field(&self.name).finish()
    }
}
