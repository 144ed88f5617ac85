//! NCCL, opened at run time: just enough of it to send and receive bytes.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;
use std::ptr;
use std::sync::{Arc, OnceLock};

use libloading::Library;

use crate::{Error, Gpu, Result, Stream, locate};

const OLDEST_VERSION: c_int = 22100;
const UINT8: c_int = 1;

type Comm = *mut c_void;
type Move = unsafe extern "C" fn(*mut c_void, usize, c_int, c_int, Comm, *mut c_void) -> c_int;

/// What the ranks of one communicator have in common, `ncclUniqueId`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct NcclId(pub [u8; 128]);

/// The library's entry points.
#[derive(Debug)]
pub struct Nccl {
    unique_id: unsafe extern "C" fn(*mut NcclId) -> c_int,
    init_rank: unsafe extern "C" fn(*mut Comm, c_int, NcclId, c_int) -> c_int,
    group_start: unsafe extern "C" fn() -> c_int,
    group_end: unsafe extern "C" fn() -> c_int,
    send: Move,
    receive: Move,
    async_error: unsafe extern "C" fn(Comm, *mut c_int) -> c_int,
    abort: unsafe extern "C" fn(Comm) -> c_int,
    destroy: unsafe extern "C" fn(Comm) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
}

/// The copy at `path` and its version, if that is new enough.
pub(crate) fn open(path: &Path) -> Result<(&'static Library, String), String> {
    let (library, mut code) = (locate::keep_open(path).map_err(|error| error.to_string())?, 0);
    // SAFETY: this is the signature in nccl.h; it writes one integer and needs no GPU.
    unsafe {
        let get_version = library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(b"ncclGetVersion");
        get_version.map_err(|error| error.to_string())?(&mut code)
    };
    // Releases up to 2.8 gave the minor version one digit.
    let major_unit = if code < 10_000 { 1000 } else { 10_000 };
    let version = format!("{}.{}.{}", code / major_unit, code % major_unit / 100, code % 100);
    if code < OLDEST_VERSION {
        return Err(format!("it is {version}, older than 2.21"));
    }
    Ok((library, version))
}

impl Nccl {
    /// The first copy that is new enough, in the order that NVRTC is searched in.
    pub fn get() -> Result<&'static Self> {
        static NCCL: OnceLock<Result<Nccl>> = OnceLock::new();
        let find = || {
            let mut reasons = String::new();
            for (_, path) in locate::libraries("libnccl") {
                match Self::at(&path) {
                    Ok(nccl) => return Ok(nccl),
                    Err(reason) => reasons += &format!("{}: {reason}; ", path.display()),
                }
            }
            let remedy = "install PyTorch for CUDA, or the wheel nvidia-nccl-cu12 or -cu13";
            Err(Error::system("find NCCL 2.21 or later, which GPUs of several nodes need", reasons + remedy))
        };
        NCCL.get_or_init(find).as_ref().map_err(Error::clone)
    }

    fn at(path: &Path) -> Result<Self, String> {
        let (library, _) = open(path)?;
        // SAFETY: each field has its function's signature in nccl.h, and the library is never closed.
        let resolve = || unsafe {
            Ok::<_, libloading::Error>(Self {
                unique_id: *library.get(b"ncclGetUniqueId")?,
                init_rank: *library.get(b"ncclCommInitRank")?,
                group_start: *library.get(b"ncclGroupStart")?,
                group_end: *library.get(b"ncclGroupEnd")?,
                send: *library.get(b"ncclSend")?,
                receive: *library.get(b"ncclRecv")?,
                async_error: *library.get(b"ncclCommGetAsyncError")?,
                abort: *library.get(b"ncclCommAbort")?,
                destroy: *library.get(b"ncclCommDestroy")?,
                error_string: *library.get(b"ncclGetErrorString")?,
            })
        };
        resolve().map_err(|error| error.to_string())
    }

    fn check(&self, action: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it gives a static string for any number.
        let reason = unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy();
        Err(Error::system(action, format!("NCCL reports: {reason}")))
    }

    /// One rank makes this, and gives it to all.
    pub fn new_id(&self) -> Result<NcclId> {
        let mut id = NcclId([0; 128]);
        // SAFETY: it writes one id.
        self.check("start NCCL", unsafe { (self.unique_id)(&mut id) }).map(|()| id)
    }

    /// Blocks until every rank has called it.
    pub fn connect(&'static self, gpu: &Arc<Gpu>, id: NcclId, rank: usize, ranks: usize) -> Result<Communicator> {
        let (_current, mut comm) = (gpu.enter()?, ptr::null_mut());
        // SAFETY: the context is current, and it writes one handle.
        let status = unsafe { (self.init_rank)(&mut comm, ranks as c_int, id, rank as c_int) };
        self.check("connect the nodes", status).map(|()| Communicator { nccl: self, gpu: gpu.clone(), comm })
    }
}

/// Bytes that go to another rank, or come from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    /// The other rank.
    pub peer: usize,
    /// Whether they go.
    pub sends: bool,
    /// Where they lie here.
    pub address: usize,
    /// Their number, which must be the same at both ends.
    pub bytes: usize,
}

/// An `ncclComm_t`. It is freed only by [`end`](Self::end), which may block.
#[derive(Clone, Debug)]
pub struct Communicator {
    nccl: &'static Nccl,
    gpu: Arc<Gpu>,
    comm: Comm,
}

// SAFETY: a communicator may be used from any thread, and every use is itself unsafe.
unsafe impl Send for Communicator {}
// SAFETY: as above.
unsafe impl Sync for Communicator {}

impl Communicator {
    /// Queues transfers that proceed together.
    ///
    /// # Safety
    /// It has not ended, no other thread is queueing, and the memory is valid until `stream` has run them.
    pub unsafe fn transfer(&self, transfers: &[Transfer], stream: Stream) -> Result<()> {
        let (_current, nccl) = (self.gpu.enter()?, self.nccl);
        // SAFETY: the caller's promise. A group that has been started is always ended.
        let statuses = unsafe {
            let started = (nccl.group_start)();
            let queued = transfers.iter().map(|&Transfer { peer, sends, address, bytes }| {
                let call = if sends { nccl.send } else { nccl.receive };
                call(ptr::with_exposed_provenance_mut(address), bytes, UINT8, peer as c_int, self.comm, stream.0)
            });
            [started, queued.fold(0, c_int::max), (nccl.group_end)()]
        };
        statuses.into_iter().try_for_each(|status| nccl.check("reach another node", status))
    }

    /// The error of a connection that has broken, if any.
    ///
    /// # Safety
    /// It has not ended.
    pub unsafe fn check(&self) -> Result<()> {
        let mut status = 0;
        // SAFETY: the caller's promise; it writes one integer.
        unsafe { (self.nccl.async_error)(self.comm, &mut status) };
        self.nccl.check("reach another node", status)
    }

    /// Lets what has been sent arrive or, with `abort`, stops the kernels. Either blocks while a graph that has captured
    /// a transfer lives.
    ///
    /// # Safety
    /// No clone starts a call afterwards.
    pub unsafe fn end(self, abort: bool) {
        let _current = self.gpu.enter();
        // SAFETY: the caller's promise.
        unsafe { (if abort { self.nccl.abort } else { self.nccl.destroy })(self.comm) };
    }
}
