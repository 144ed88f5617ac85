//! Reads where a tensor lies through DLPack's C exchange API, which runs no Python code.

use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;

use expertway::DType;
use pyo3::{ffi, intern, prelude::*};

use crate::view::{FromRaw, MAX_RANK, memory};

const CAPSULE_NAME: &CStr = c"dlpack_exchange_api";
const MAJOR_VERSION: u32 = 1;
const DEVICE_CPU: i32 = 1;
const DEVICE_CUDA: i32 = 2;
const VECTOR_BYTES: usize = 16;
/// Without storage an address is a bare offset. Real ones are seldom this low, which spares most the test for that.
const LOW_ADDRESS: usize = 1 << 40;

/// `DLTensor`.
#[repr(C)]
struct RawTensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    rank: i32,
    type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

type Describe = unsafe extern "C" fn(*mut ffi::PyObject, *mut RawTensor) -> c_int;

/// The start of `DLPackExchangeAPI`.
#[repr(C)]
struct Table {
    major_version: u32,
    minor_version: u32,
    older_table: *const c_void,
    for_managed_tensors: [*const c_void; 3],
    describe: Option<Describe>,
}

/// A type of tensor's `dltensor_from_py_object_no_sync`.
#[derive(Clone, Copy)]
pub struct Exchange(Describe);

impl Exchange {
    /// `None` if the type lacks it, or has it in another major version.
    pub fn of(tensor_type: &Bound<'_, PyAny>) -> Option<Self> {
        let capsule = tensor_type.getattr("__dlpack_c_exchange_api__").ok()?;
        // SAFETY: a capsule of this name points to a table that lasts as long as the process, and starts with its version.
        unsafe {
            if ffi::PyCapsule_IsValid(capsule.as_ptr(), CAPSULE_NAME.as_ptr()) == 0 {
                return None;
            }
            let table = ffi::PyCapsule_GetPointer(capsule.as_ptr(), CAPSULE_NAME.as_ptr()).cast::<Table>();
            if (*table).major_version == MAJOR_VERSION { (*table).describe.map(Self) } else { None }
        }
    }

    /// `None` unless the tensor is strided memory of the CPU or a GPU, of a type and a rank that the library has.
    /// With `any_type`, another type counts as one of the library's that has its size.
    ///
    /// # Safety
    /// `tensor` is an instance of the type that this was made from.
    pub unsafe fn layout(self, tensor: &Bound<'_, PyAny>, any_type: bool) -> Option<Layout> {
        let mut raw = MaybeUninit::uninit();
        // SAFETY: the caller's promise.
        if unsafe { self.0(tensor.as_ptr(), raw.as_mut_ptr()) } != 0 {
            drop(PyErr::take(tensor.py()));
            return None;
        }
        // SAFETY: the call has filled it in.
        let raw = unsafe { raw.assume_init() };
        let rank = usize::try_from(raw.rank).ok().filter(|&rank| rank <= MAX_RANK && !raw.strides.is_null())?;
        let (mut shape, mut strides) = ([1; MAX_RANK], [1; MAX_RANK]);
        for dim in 0..rank {
            // SAFETY: both arrays have `rank` entries, and last until Python code next runs.
            let (size, stride) = unsafe { (*raw.shape.add(dim), *raw.strides.add(dim)) };
            (shape[dim], strides[dim]) = (size.try_into().ok()?, stride.try_into().ok()?);
        }
        let ordinal = match raw.device_type {
            DEVICE_CPU => -1,
            DEVICE_CUDA if raw.device_id >= 0 => raw.device_id as isize,
            _ => return None,
        };
        let dtype = raw.dtype().or_else(|| raw.dtype_of_its_size().filter(|_| any_type))?;
        let address = raw.data.expose_provenance() + raw.byte_offset as usize;
        let layout = Layout { ordinal, address, dtype, rank, shape, strides };
        let offset = || tensor.call_method0(intern!(tensor.py(), "storage_offset")).ok()?.extract::<usize>().ok();
        (address >= LOW_ADDRESS || layout.is_empty() || address > offset()? * dtype.bytes()).then_some(layout)
    }
}

impl RawTensor {
    /// The codes are those of `DLDataTypeCode`.
    fn dtype(&self) -> Option<DType> {
        Some(match (self.type_code, self.bits, self.lanes) {
            (0, 32, 1) => DType::I32,
            (0, 64, 1) => DType::I64,
            (1, 8, 1) => DType::U8,
            (2, 16, 1) => DType::F16,
            (2, 32, 1) => DType::F32,
            (4, 16, 1) => DType::BF16,
            (10, 8, 1) => DType::F8E4M3,
            (12, 8, 1) => DType::F8E5M2,
            _ => return None,
        })
    }

    fn dtype_of_its_size(&self) -> Option<DType> {
        let is_as_large = |dtype: &DType| self.lanes == 1 && 8 * dtype.bytes() == usize::from(self.bits);
        [DType::U8, DType::F16, DType::I32, DType::I64].into_iter().find(is_as_large)
    }
}

/// Where a tensor's elements lie.
#[derive(Clone, Copy)]
pub struct Layout {
    /// The GPU's, or -1.
    pub ordinal: isize,
    address: usize,
    pub dtype: DType,
    rank: usize,
    shape: [usize; MAX_RANK],
    strides: [usize; MAX_RANK],
}

impl Layout {
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    pub fn is_vector_aligned(&self) -> bool {
        self.address.is_multiple_of(VECTOR_BYTES)
    }

    /// The rows of a contiguous tensor, with their bytes taken for `dtype`.
    pub fn as_matrix(&self, dtype: DType) -> Self {
        let (&last, outer) = self.shape().split_last().unwrap_or((&1, &[]));
        let (rows, width) = (outer.iter().product(), last * self.dtype.bytes() / dtype.bytes());
        Self { dtype, rank: 2, shape: [rows, width, 1], strides: [width, 1, 1], ..*self }
    }

    pub fn is_contiguous(&self) -> bool {
        let mut dims = self.shape.iter().zip(&self.strides).rev();
        dims.try_fold(1usize, |dense, (&size, &step)| dense.checked_mul(size).filter(|_| size == 1 || step == dense))
            .is_some()
    }

    /// `None` if the library refuses the address.
    ///
    /// # Safety
    /// As for `from_raw`.
    pub unsafe fn view<T>(&self, from_raw: FromRaw<T>) -> Option<T> {
        let (shape, strides) = (&self.shape[..self.rank], &self.strides[..self.rank]);
        // SAFETY: the caller's promise.
        unsafe { from_raw(memory(self.ordinal), self.address, self.dtype, shape, Some(strides)) }.ok()
    }
}
