//! The table of driver entry points, each asked for at the version that introduced its signature.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;
use std::sync::OnceLock;

use libloading::Library;

use crate::{Error, Result, Version};

/// A `CUcontext`, `CUstream`, `CUmodule` or other opaque pointer.
pub(crate) type Handle = *mut c_void;

const ERROR_NO_DEVICE: c_int = 100;

/// A borrowed `CUstream`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream(pub *mut c_void);

// SAFETY: a stream may be used from any thread, and whatever uses this pointer is itself unsafe.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

impl Stream {
    /// The context's default stream.
    pub const DEFAULT: Stream = Stream(ptr::null_mut());
}

/// `CUlaunchConfig`.
#[repr(C)]
pub(crate) struct LaunchConfig {
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub smem_bytes: c_uint,
    pub stream: Handle,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: c_uint,
}

/// `CUlaunchAttribute`, whose value is a 64-byte union.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub(crate) struct LaunchAttribute {
    pub id: c_uint,
    pub padding: c_uint,
    pub value: [c_uint; 16],
}

const _: () = assert!(size_of::<LaunchConfig>() == 56 && size_of::<LaunchAttribute>() == 72);

/// `CUmemLocation`.
#[repr(C)]
pub(crate) struct Location {
    pub kind: c_uint,
    pub device: c_int,
}

/// `CUmemAllocationProp`.
#[repr(C)]
pub(crate) struct Allocation {
    pub kind: c_uint,
    pub handle_kinds: c_uint,
    pub location: Location,
    pub unused: [u64; 2],
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub(crate) struct Access {
    pub location: Location,
    pub flags: c_uint,
}

/// Declares [`Driver`], with one method per entry point that turns its absence or failure into an [`Error`].
macro_rules! entry_points {
    ($($version:literal $name:ident($($argument:ident: $type:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub(crate) struct Driver {
            pub version: Version,
            /// False when the driver is sound but sees no GPU, and so refuses every call.
            pub has_devices: bool,
            $($name: Option<unsafe extern "C" fn($($type),*) -> c_int>,)*
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl Driver {
            /// # Safety
            /// `find` returns null, or the entry point of that name with its signature at that version.
            unsafe fn resolve(version: Version, find: impl Fn(&str, c_int) -> Handle) -> Self {
                Self {
                    version,
                    has_devices: true,
                    // SAFETY: the caller's promise; a null pointer is `None`.
                    $($name: unsafe {
                        std::mem::transmute::<Handle, Option<unsafe extern "C" fn($($type),*) -> c_int>>(
                            find(concat!(stringify!($name), "\0"), $version),
                        )
                    },)*
                }
            }

            $(
                /// # Safety
                /// As the CUDA driver API documents for this entry point.
                #[inline]
                pub(crate) unsafe fn $name(&self, $($argument: $type),*) -> Result<()> {
                    let Some(entry) = self.$name else {
                        let needed = Version::from_driver($version);
                        return Err(Error::MissingEntryPoint { entry: stringify!($name), needed, found: self.version });
                    };
                    // SAFETY: the caller's promise.
                    match unsafe { entry($($argument),*) } {
                        0 => Ok(()),
                        code => Err(self.failure(stringify!($name), code)),
                    }
                }
            )*
        }
    };
}

entry_points! {
    2000 cuInit(flags: c_uint);
    6000 cuGetErrorName(code: c_int, text: *mut *const c_char);
    6000 cuGetErrorString(code: c_int, text: *mut *const c_char);

    2000 cuDeviceGetCount(count: *mut c_int);
    2000 cuDeviceGet(device: *mut c_int, ordinal: c_int);
    2000 cuDeviceGetName(name: *mut c_char, capacity: c_int, device: c_int);
    11040 cuDeviceGetUuid(uuid: *mut [u8; 16], device: c_int);
    2000 cuDeviceGetAttribute(value: *mut c_int, attribute: c_uint, device: c_int);
    3020 cuDeviceTotalMem(bytes: *mut usize, device: c_int);
    4000 cuDeviceCanAccessPeer(can: *mut c_int, device: c_int, peer: c_int);
    7000 cuDevicePrimaryCtxRetain(context: *mut Handle, device: c_int);

    4000 cuCtxGetCurrent(context: *mut Handle);
    4000 cuCtxPushCurrent(context: Handle);
    4000 cuCtxPopCurrent(context: *mut Handle);
    2000 cuCtxGetDevice(device: *mut c_int);
    2000 cuCtxSynchronize();
    12000 cuCtxGetId(context: Handle, id: *mut u64);

    2000 cuModuleLoadData(module: *mut Handle, image: *const c_void);
    2000 cuModuleUnload(module: Handle);
    2000 cuModuleGetFunction(function: *mut Handle, module: Handle, name: *const c_char);
    2020 cuFuncGetAttribute(value: *mut c_int, attribute: c_uint, function: Handle);
    9000 cuFuncSetAttribute(function: Handle, attribute: c_uint, value: c_int);
    11060 cuLaunchKernelEx(config: *const LaunchConfig, function: Handle, params: *mut Handle, extra: *mut Handle);
    12000 cuTensorMapEncodeTiled(
        map: *mut c_void, data_type: c_uint, rank: u32, address: *mut c_void, dims: *const u64, strides: *const u64,
        box_dims: *const u32, element_strides: *const u32, interleave: c_uint, swizzle: c_uint, l2_promotion: c_uint,
        fill: c_uint
    );

    3020 cuMemAlloc(address: *mut Handle, bytes: usize);
    3020 cuMemFree(address: Handle);
    3020 cuMemcpyHtoDAsync(to: u64, from: *const c_void, bytes: usize, stream: Handle);
    3020 cuMemcpyDtoHAsync(to: *mut c_void, from: u64, bytes: usize, stream: Handle);
    3020 cuMemcpyDtoDAsync(to: u64, from: u64, bytes: usize, stream: Handle);
    3020 cuMemsetD8Async(to: u64, byte: u8, bytes: usize, stream: Handle);
    2020 cuMemHostAlloc(address: *mut *mut c_void, bytes: usize, flags: c_uint);
    2000 cuMemFreeHost(address: *mut c_void);
    6050 cuMemHostRegister(address: *mut c_void, bytes: usize, flags: c_uint);
    4000 cuMemHostUnregister(address: *mut c_void);
    3020 cuMemHostGetDevicePointer(address: *mut u64, host: *mut c_void, flags: c_uint);

    10020 cuMemGetAllocationGranularity(bytes: *mut usize, allocation: *const Allocation, option: c_uint);
    10020 cuMemCreate(handle: *mut u64, bytes: usize, allocation: *const Allocation, flags: u64);
    10020 cuMemRelease(handle: u64);
    10020 cuMemExportToShareableHandle(shared: *mut c_void, handle: u64, kind: c_uint, flags: u64);
    10020 cuMemImportFromShareableHandle(handle: *mut u64, shared: usize, kind: c_uint);
    10020 cuMemAddressReserve(address: *mut u64, bytes: usize, alignment: usize, hint: u64, flags: u64);
    10020 cuMemAddressFree(address: u64, bytes: usize);
    10020 cuMemMap(address: u64, bytes: usize, offset: usize, handle: u64, flags: u64);
    10020 cuMemUnmap(address: u64, bytes: usize);
    10020 cuMemSetAccess(address: u64, bytes: usize, access: *const Access, count: usize);

    2000 cuStreamCreate(stream: *mut Handle, flags: c_uint);
    5050 cuStreamCreateWithPriority(stream: *mut Handle, flags: c_uint, priority: c_int);
    4000 cuStreamDestroy(stream: Handle);
    2000 cuStreamSynchronize(stream: Handle);
    3020 cuStreamWaitEvent(stream: Handle, event: Handle, flags: c_uint);
    10000 cuStreamIsCapturing(stream: Handle, status: *mut c_uint);
    2000 cuEventCreate(event: *mut Handle, flags: c_uint);
    4000 cuEventDestroy(event: Handle);
    2000 cuEventRecord(event: Handle, stream: Handle);
    2000 cuEventQuery(event: Handle);
    2000 cuEventSynchronize(event: Handle);
    2000 cuEventElapsedTime(milliseconds: *mut f32, start: Handle, end: Handle);

    10010 cuThreadExchangeStreamCaptureMode(mode: *mut c_uint);
    10010 cuStreamBeginCapture(stream: Handle, mode: c_uint);
    10000 cuStreamEndCapture(stream: Handle, graph: *mut Handle);
    11040 cuGraphInstantiateWithFlags(executable: *mut Handle, graph: Handle, flags: u64);
    10000 cuGraphLaunch(executable: Handle, stream: Handle);
    10000 cuGraphDestroy(graph: Handle);
    10000 cuGraphExecDestroy(executable: Handle);
}

impl Driver {
    /// The process's driver, opened and initialised on first use.
    pub(crate) fn get() -> Result<&'static Self> {
        static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();
        DRIVER.get_or_init(Self::open).as_ref().map_err(Error::clone)
    }

    fn open() -> Result<Self> {
        type GetVersion = unsafe extern "C" fn(*mut c_int) -> c_int;
        type GetProcAddress = unsafe extern "C" fn(*const c_char, *mut Handle, c_int, u64, *mut c_uint) -> c_int;
        let no_driver = |error: libloading::Error| Error::NoDriver { reason: error.to_string() };

        // SAFETY: the driver's initialisers have no preconditions. It is never closed, so its functions stay valid.
        let library = &*Box::leak(Box::new(unsafe { Library::new("libcuda.so.1") }.map_err(no_driver)?));
        let mut code = 0;
        // SAFETY: this is the function's signature in every driver, and it may be called before `cuInit`.
        let status = unsafe { library.get::<GetVersion>(b"cuDriverGetVersion\0").map_err(no_driver)?(&mut code) };
        if status != 0 {
            return Err(Error::NoDriver { reason: format!("libcuda.so.1 is a stub: it gives error {status}") });
        }
        let version = Version::from_driver(code);
        // SAFETY: the suffix fixes the signature.
        let get_address = unsafe { library.get::<GetProcAddress>(b"cuGetProcAddress_v2\0") }.map_err(|_| {
            Error::MissingEntryPoint { entry: "cuGetProcAddress_v2", needed: Version(12, 0), found: version }
        })?;
        let find = |name: &str, introduced: c_int| {
            let (mut address, mut found) = (ptr::null_mut(), 0);
            // SAFETY: `name` ends in a NUL, and both outputs are live.
            let status = unsafe { get_address(name.as_ptr().cast(), &mut address, introduced, 0, &mut found) };
            if status == 0 { address } else { ptr::null_mut() }
        };
        // SAFETY: `cuGetProcAddress` gives each entry point the signature of the version asked for.
        let driver = unsafe { Self::resolve(version, find) };
        // SAFETY: zero is the only valid flag.
        match unsafe { driver.cuInit(0) } {
            Err(Error::Driver { code: ERROR_NO_DEVICE, .. }) => Ok(Self { has_devices: false, ..driver }),
            result => result.map(|()| driver),
        }
    }

    #[cold]
    fn failure(&self, call: &'static str, code: c_int) -> Error {
        let (mut name, mut description) = (ptr::null(), ptr::null());
        // Describing an unknown code fails too, and must not be described in turn.
        if !call.starts_with("cuGetError") {
            // SAFETY: each writes one pointer, which is null or a static string.
            let _ = unsafe { (self.cuGetErrorName(code, &mut name), self.cuGetErrorString(code, &mut description)) };
        }
        // SAFETY: as above.
        let read = |text: *const c_char| (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy());
        let [name, description] =
            [name, description].map(|text| read(text).unwrap_or("an unknown error".into()).into());
        Error::Driver { call, code, name, description }
    }
}
