//! One copy of nvJitLink, opened at run time.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::Path;
use std::ptr;

use crate::locate::keep_open;
use crate::nvrtc::calls::{CStrings, Output, Program, Strings};
use crate::{Target, Version};

const INPUT_LTOIR: c_int = 3;
pub(super) const OPTIONS: [&str; 4] = ["-lto", "-no-cache", "-verbose", "-Xptxas=-v"];

/// LTO-IR, and the name that messages give it.
pub(super) type Input<'a> = (&'a CStr, &'a [u8]);

/// An open nvJitLink library.
#[derive(Debug)]
pub(super) struct JitLink {
    pub version: Version,
    create: unsafe extern "C" fn(*mut Program, u32, Strings) -> c_int,
    add: unsafe extern "C" fn(Program, c_int, *const c_void, usize, *const c_char) -> c_int,
    complete: unsafe extern "C" fn(Program) -> c_int,
    destroy: unsafe extern "C" fn(*mut Program) -> c_int,
    errors: Output,
    log: Output,
    cubin: Output,
}

impl JitLink {
    /// Opens that very file, even if another of its soname is loaded. It binds its own symbols itself.
    pub fn open(path: &Path) -> Result<Self, libloading::Error> {
        let library = keep_open(path)?;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: each symbol is given its signature in nvJitLink.h.
        unsafe {
            type GetVersion = unsafe extern "C" fn(*mut c_uint, *mut c_uint) -> c_int;
            library.get::<GetVersion>(b"nvJitLinkVersion")?(&mut major, &mut minor);
            Ok(Self {
                version: Version(major, minor),
                create: *library.get(b"nvJitLinkCreate")?,
                add: *library.get(b"nvJitLinkAddData")?,
                complete: *library.get(b"nvJitLinkComplete")?,
                destroy: *library.get(b"nvJitLinkDestroy")?,
                errors: Output::bind(library, "nvJitLinkGetErrorLog")?,
                log: Output::bind(library, "nvJitLinkGetInfoLog")?,
                cubin: Output::bind(library, "nvJitLinkGetLinkedCubin")?,
            })
        }
    }

    /// Whether it can read `input`, which takes milliseconds to learn. LTO-IR from a later compiler is refused.
    pub fn accepts(&self, target: Target, input: Input) -> Result<(), String> {
        self.with_inputs(target, &[input], |_| Ok(()))
    }

    /// Links the inputs to a cubin, which comes with the log.
    pub fn link(&self, target: Target, inputs: &[Input]) -> Result<(Vec<u8>, String), String> {
        // SAFETY: the handle is live, and from this library.
        self.with_inputs(target, inputs, |link| unsafe {
            let status = (self.complete)(link);
            let image = if status == 0 { self.cubin.fetch(link) } else { Vec::new() };
            if image.is_empty() {
                return Err(status);
            }
            Ok((image, text(&self.log.fetch(link))))
        })
    }

    /// Begins a link, and hands it to `finish`. A failure is given in the linker's words.
    fn with_inputs<T>(
        &self,
        target: Target,
        inputs: &[Input],
        finish: impl FnOnce(Program) -> Result<T, c_int>,
    ) -> Result<T, String> {
        let arch = format!("-arch={target}");
        let options = CStrings::new(OPTIONS.into_iter().chain([arch.as_str()])).map_err(|error| error.to_string())?;
        let check = |status| if status == 0 { Ok(()) } else { Err(status) };
        let mut link = ptr::null_mut();
        // SAFETY: the options and inputs outlive the handle, which is destroyed once. A failed creation may leave
        // one too, to hold its log.
        unsafe {
            let result = check((self.create)(&mut link, options.len() as u32, options.pointers.as_ptr()))
                .and_then(|()| {
                    inputs.iter().try_for_each(|(name, ltoir)| {
                        check((self.add)(link, INPUT_LTOIR, ltoir.as_ptr().cast(), ltoir.len(), name.as_ptr()))
                    })
                })
                .and_then(|()| finish(link));
            let mut errors = String::new();
            if !link.is_null() {
                errors = text(&self.errors.fetch(link));
                (self.destroy)(&mut link);
            }
            result.map_err(|status| match errors.lines().find(|line| !line.trim().is_empty()) {
                Some(first) => first.trim().to_owned(),
                None => format!("it returned status {status}"),
            })
        }
    }
}

fn text(log: &[u8]) -> String {
    String::from_utf8_lossy(log).replace('\0', "")
}
