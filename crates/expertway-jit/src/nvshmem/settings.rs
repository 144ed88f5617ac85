//! The variables that our copy of NVSHMEM starts with. They are set only during its calls, since another copy in the
//! process reads the same ones.

use std::env;
use std::ffi::OsStr;

/// Runs a call that reads NVSHMEM's options, with our defaults for those that the user has not set.
pub(super) fn with_defaults<T>(call: impl FnOnce() -> T) -> T {
    let is_unset = |name: &str| env::var_os(name).is_none();
    // Without IBGDA, a thread of the host passes on every put. Where it cannot start, NVSHMEM goes on without it.
    let ibgda = is_unset("NVSHMEM_REMOTE_TRANSPORT").then_some("NVSHMEM_IB_ENABLE_IBGDA");
    // These serve only collectives, which we never call.
    let names = ["NVSHMEM_DISABLE_NCCL", "NVSHMEM_DISABLE_NVLS"].into_iter().chain(ibgda);
    with_variables(&Vec::from_iter(names.filter(|name| is_unset(name))), "1".as_ref(), call)
}

/// Runs `call` with each of these unset variables set to `value`.
pub(super) fn with_variables<T>(names: &[&str], value: &OsStr, call: impl FnOnce() -> T) -> T {
    // SAFETY: as safe as any change to `os.environ`: the hazard is a thread in C's `getenv` at this instant. NVSHMEM
    // has no call that takes these options.
    names.iter().for_each(|name| unsafe { env::set_var(name, value) });
    let result = call();
    // SAFETY: as above.
    names.iter().for_each(|name| unsafe { env::remove_var(name) });
    result
}
