//! NCCL, opened at run time: just enough of it to send and receive bytes.

pub(crate) mod settings;

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::Path;
use std::ptr;
use std::sync::{Arc, OnceLock};

use libloading::Library;

use crate::{Error, Gpu, Result, Stream, locate};

const OLDEST_VERSION: c_int = 22100;
const UINT8: c_int = 1;
const IN_PROGRESS: c_int = 7;

type Comm = *mut c_void;
type Move = unsafe extern "C" fn(*mut c_void, usize, c_int, c_int, Comm, *mut c_void) -> c_int;

/// What the ranks of one communicator have in common, `ncclUniqueId`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct NcclId(pub [u8; 128]);

/// `ncclConfig_t` of the oldest version. Later ones read only `size` bytes, and give their newer fields defaults.
#[repr(C)]
struct Config {
    size: usize,
    magic: c_uint,
    version: c_int,
    blocking: c_int,
    cluster_size_and_ctas: [c_int; 3],
    net_name: *const c_char,
    split_share: c_int,
    /// Later versions have a field here.
    padding: c_int,
}

impl Config {
    const UNSET: c_int = c_int::MIN;
    const NON_BLOCKING: Self = Self {
        size: size_of::<Self>(),
        magic: 0xcafe_beef,
        version: OLDEST_VERSION,
        blocking: 0,
        cluster_size_and_ctas: [Self::UNSET; 3],
        net_name: ptr::null(),
        split_share: Self::UNSET,
        padding: Self::UNSET,
    };
}

/// The library's entry points.
#[derive(Debug)]
pub struct Nccl {
    unique_id: unsafe extern "C" fn(*mut NcclId) -> c_int,
    init_rank: unsafe extern "C" fn(*mut Comm, c_int, NcclId, c_int, *mut Config) -> c_int,
    count: unsafe extern "C" fn(Comm, *mut c_int) -> c_int,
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
    ///
    /// Finding it also gives two of NCCL's variables safe defaults, for the whole process.
    pub fn get() -> Result<&'static Self> {
        static NCCL: OnceLock<Result<Nccl>> = OnceLock::new();
        let find = || {
            let mut reasons = String::new();
            for (_, path) in locate::libraries("libnccl") {
                match Self::at(&path) {
                    Ok(nccl) => {
                        settings::set_defaults();
                        return Ok(nccl);
                    }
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
                init_rank: *library.get(b"ncclCommInitRankConfig")?,
                count: *library.get(b"ncclCommCount")?,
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
        if status == 0 || status == IN_PROGRESS {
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

    /// Starts to connect. The communicator is ready once every rank has called this.
    pub fn connect(&'static self, gpu: &Arc<Gpu>, id: NcclId, rank: usize, ranks: usize) -> Result<Communicator> {
        let (_current, mut config, action) = (gpu.enter()?, Config::NON_BLOCKING, "connect the nodes");
        let mut new = Communicator { nccl: self, gpu: gpu.clone(), comm: ptr::null_mut(), pending: Some(action) };
        // SAFETY: the context is current, and it writes one handle before it returns.
        let status = unsafe { (self.init_rank)(&mut new.comm, ranks as c_int, id, rank as c_int, &mut config) };
        self.check(action, status).map(|()| new)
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

const REACH: &str = "reach another node";

/// A non-blocking `ncclComm_t`. A thread of NCCL carries out each call, and [`is_ready`](Self::is_ready) tells when it
/// has. NCCL allows one call at a time, which `&mut self` ensures.
///
/// Dropping it aborts it, which stops its kernels. That blocks while a graph that has captured a transfer lives.
#[derive(Debug)]
pub struct Communicator {
    nccl: &'static Nccl,
    gpu: Arc<Gpu>,
    /// Null if there is nothing to abort.
    comm: Comm,
    /// What the last call is for, until it is known to have succeeded.
    pending: Option<&'static str>,
}

// SAFETY: a communicator may be used from any thread.
unsafe impl Send for Communicator {}

impl Communicator {
    /// Starts to queue transfers that proceed together. They are on `stream` only once the communicator is ready.
    ///
    /// # Safety
    /// Until then nothing else is queued on `stream`, and the memory is valid until the stream has run them.
    pub unsafe fn transfer(&mut self, transfers: &[Transfer], stream: Stream) -> Result<()> {
        let (_current, nccl) = (self.gpu.enter()?, self.nccl);
        if self.pending.replace(REACH).is_some() {
            return Err(Error::system(REACH, "NCCL has not finished an earlier call"));
        }
        // SAFETY: the caller's promise. A group that has been started is always ended.
        unsafe {
            nccl.check(REACH, (nccl.group_start)())?;
            let queued = transfers.iter().try_for_each(|&Transfer { peer, sends, address, bytes }| {
                let call = if sends { nccl.send } else { nccl.receive };
                let address = ptr::with_exposed_provenance_mut(address);
                nccl.check(REACH, call(address, bytes, UINT8, peer as c_int, self.comm, stream.0))
            });
            queued.and(nccl.check(REACH, (nccl.group_end)()))
        }
    }

    fn status(&mut self) -> Result<c_int> {
        let (action, mut status) = (self.pending.unwrap_or(REACH), 0);
        // SAFETY: the communicator is live; it writes one integer.
        self.nccl.check(action, unsafe { (self.nccl.async_error)(self.comm, &mut status) })?;
        self.nccl.check(action, status).map(|()| status)
    }

    /// The error of a call that has failed or a connection that has broken, if any.
    pub fn check(&mut self) -> Result<()> {
        self.status().map(drop)
    }

    /// Whether the last call has been carried out. The thread that made it must ask until it has.
    pub fn is_ready(&mut self) -> Result<bool> {
        if self.status()? == IN_PROGRESS {
            return Ok(false);
        }
        if let Some(action) = self.pending {
            // Older releases keep a call's state in its thread's variables until the communicator's next call, and
            // PyTorch's calls on that thread would find it there.
            // SAFETY: the communicator is live and idle; it writes one integer.
            self.nccl.check(action, unsafe { (self.nccl.count)(self.comm, &mut 0) })?;
        }
        self.pending = None;
        Ok(true)
    }

    /// Lets what has been sent arrive, and may block as dropping does. One that is not ready is aborted.
    pub fn close(mut self) {
        if self.is_ready().is_ok_and(|is_ready| is_ready) {
            let _current = self.gpu.enter();
            // SAFETY: the communicator is live, and is not used again.
            unsafe { (self.nccl.destroy)(std::mem::replace(&mut self.comm, ptr::null_mut())) };
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if !self.comm.is_null() {
            let _current = self.gpu.enter();
            // SAFETY: the communicator is live, and is not used again.
            unsafe { (self.nccl.abort)(self.comm) };
        }
    }
}
