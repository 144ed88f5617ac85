//! NCCL's variables: those that Expertway obeys too, and those that its transfers need.

use std::path::PathBuf;
use std::{env, fs};

use crate::system::variable;

/// No `ncclConfig_t` has a field for the first. The field for the second, from NCCL 2.31 on, orders only communicators
/// that all set it, which PyTorch's do not. So both are set for the whole process.
const DEFAULTS: [(&str, &str); 2] = [
    // A registered transfer is framed differently, so both ends would have to register, in every capture.
    ("NCCL_GRAPH_REGISTER", "0"),
    // From NCCL 2.26 on, the kernels of all communicators then start in the order of the host's calls.
    ("NCCL_LAUNCH_ORDER_IMPLICIT", "1"),
];

/// A variable's value in the environment or, failing that, in the first of NCCL's files that has it.
fn setting(name: &str) -> Option<String> {
    let own = variable("NCCL_CONF_FILE").or_else(|| Some(env::home_dir()?.join(".nccl.conf")));
    let in_file = |file: PathBuf| {
        let text = fs::read_to_string(file).ok()?;
        text.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
    };
    env::var(name).ok().or_else(|| own.into_iter().chain(["/etc/nccl.conf".into()]).find_map(in_file))
}

/// The number that `text` starts with, if any. NCCL reads numbers with `strtol`.
fn number(text: &str) -> Option<libc::c_long> {
    let (text, mut end) = (std::ffi::CString::new(text).ok()?, std::ptr::null_mut());
    // SAFETY: the text ends in a NUL, and it writes one pointer.
    let number = unsafe { libc::strtol(text.as_ptr(), &mut end, 0) };
    (end.cast_const() != text.as_ptr()).then_some(number)
}

/// The setting, written `NAME=value`, with which the user has forbidden one GPU to access another's memory.
pub fn peer_access_ban() -> Option<String> {
    let ban =
        |name, bans: fn(&str) -> bool| setting(name).filter(|text| bans(text)).map(|text| format!("{name}={text}"));
    let is_local = |level: &str| level == "LOC" || level.starts_with('0') && number(level) == Some(0);
    ban("NCCL_P2P_DISABLE", |text| number(text) == Some(1)).or_else(|| ban("NCCL_P2P_LEVEL", is_local))
}

/// Whether the user has forbidden NVLink between machines.
pub(crate) fn is_fabric_banned() -> bool {
    setting("NCCL_MNNVL_ENABLE").is_some_and(|text| number(&text) == Some(0))
}

/// Sets what the user has not. NCCL reads each variable once in a process, when it first needs it.
pub(super) fn set_defaults() {
    for (name, value) in DEFAULTS.into_iter().filter(|(name, _)| setting(name).is_none()) {
        // SAFETY: Rust's own readers take the same lock. A thread of C that reads the environment just now runs the risk
        // that it runs whenever Python or NCCL sets a variable; NCCL offers no other way.
        unsafe { env::set_var(name, value) };
    }
}
