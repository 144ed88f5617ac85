//! The calling conventions that NVRTC and nvJitLink have in common.

use std::ffi::{CString, c_char, c_int, c_void};
use std::thread;

use libloading::Library;

use crate::{Error, Result};

/// The compiler recurses as deep as templates nest, and expects a main thread's stack or more.
const STACK_BYTES: usize = 64 << 20;

/// The handle of one compile or link.
pub(crate) type Program = *mut c_void;
pub(crate) type Strings = *const *const c_char;

pub(crate) fn on_large_stack<T: Send>(compile: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| {
        thread::Builder::new()
            .stack_size(STACK_BYTES)
            .spawn_scoped(scope, compile)
            .map_err(|error| Error::system("start a thread to compile on", error))?
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// The pair of functions that fetches one of a program's outputs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Output {
    size: unsafe extern "C" fn(Program, *mut usize) -> c_int,
    read: unsafe extern "C" fn(Program, *mut c_char) -> c_int,
}

impl Output {
    /// # Safety
    /// The library's functions `name` and `nameSize` are such a pair.
    pub unsafe fn bind(library: &'static Library, name: &str) -> Result<Self, libloading::Error> {
        // SAFETY: the caller's promise.
        unsafe {
            Ok(Self { size: *library.get(format!("{name}Size").as_bytes())?, read: *library.get(name.as_bytes())? })
        }
    }

    /// Empty if the program has no such output.
    ///
    /// # Safety
    /// `program` is live, and from the same library.
    pub unsafe fn fetch(self, program: Program) -> Vec<u8> {
        let mut size = 0;
        // SAFETY: the caller's promise; the buffer has the size that the library asks for.
        unsafe {
            if (self.size)(program, &mut size) != 0 || size == 0 {
                return Vec::new();
            }
            let mut bytes = vec![0; size];
            if (self.read)(program, bytes.as_mut_ptr().cast()) == 0 { bytes } else { Vec::new() }
        }
    }
}

/// An array of C strings.
pub(crate) struct CStrings {
    pub pointers: Vec<*const c_char>,
    _owned: Vec<CString>,
}

impl CStrings {
    pub fn new<'a>(texts: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        let owned = texts.into_iter().map(CString::new).collect::<Result<Vec<_>, _>>().map_err(|error| {
            Error::invalid("source", format!("text with a NUL at byte {}", error.nul_position()), "free of them")
        })?;
        Ok(Self { pointers: owned.iter().map(|text| text.as_ptr()).collect(), _owned: owned })
    }

    pub fn len(&self) -> c_int {
        self.pointers.len() as c_int
    }
}
