//! The structs that NVSHMEM's start takes, as its headers lay them out.

use std::ffi::{c_int, c_void};
use std::ptr;

const UNSET: c_int = -1;

/// The id as the library takes it: it begins with an `int`, its version.
#[repr(C, align(4))]
pub(super) struct UniqueId(pub [u8; 128]);

/// `nvshmemx_uniqueid_args_v1`.
#[repr(C)]
struct UniqueIdArgs {
    version: c_int,
    id: *const UniqueId,
    pe: c_int,
    pes: c_int,
}

/// `nvshmemx_init_args_v2`.
#[repr(C)]
struct InitArgs {
    version: c_int,
    unique_id: UniqueIdArgs,
    /// Unset, it is the device of the current context.
    cuda_device: c_int,
    reserved: [u8; 92],
}

/// `nvshmemx_init_attr_v2`.
#[repr(C)]
pub(super) struct InitAttributes {
    version: c_int,
    mpi_comm: *mut c_void,
    args: InitArgs,
}

const _: () = assert!(size_of::<UniqueIdArgs>() == 24 && size_of::<InitArgs>() == 128);
const _: () = assert!(size_of::<InitAttributes>() == 144);

/// What a struct's `version` field holds.
pub(super) const fn version_of<T>(revision: c_int) -> c_int {
    (revision << 16) + size_of::<T>() as c_int
}

impl InitAttributes {
    /// `NVSHMEMX_INIT_ATTR_INITIALIZER`.
    pub const INITIAL: Self = Self {
        version: version_of::<Self>(2),
        mpi_comm: ptr::null_mut(),
        args: InitArgs {
            version: version_of::<InitArgs>(2),
            unique_id: UniqueIdArgs { version: version_of::<UniqueIdArgs>(1), id: ptr::null(), pe: UNSET, pes: UNSET },
            cuda_device: UNSET,
            reserved: [0; 92],
        },
    };
}
