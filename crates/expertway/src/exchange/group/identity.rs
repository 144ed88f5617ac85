//! How ranks tell whether they have a process, a machine or a GPU in common.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::os::unix::net::UnixListener;
use std::sync::LazyLock;
use std::{env, fs, io};

use expertway_jit::peer_access_ban;
use rustix::process::geteuid;

use crate::base::{Error, Result};
use crate::exchange::intranode::rendezvous::{Contact, random};
use crate::exchange::intranode::socket;
use crate::runtime::Device;

/// More of a setting than this might not fit in a rank's first message.
const BAN_CHARS: usize = 40;

pub(super) fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

/// A number that no other process has, not even a forked child or one in another container.
fn process_id() -> u64 {
    static SALT: LazyLock<u64> = LazyLock::new(|| random().unwrap_or_default());
    *SALT ^ u64::from(std::process::id())
}

fn label() -> Option<String> {
    env::var("EXPERTWAY_NODE").ok().filter(|name| !name.is_empty())
}

fn machine() -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let network = fs::read_link("/proc/self/ns/net").unwrap_or_default();
    format!("{} {} uid:{}", boot.trim(), network.display(), geteuid().as_raw())
}

/// Ranks of one name try to share memory. It is `EXPERTWAY_NODE`, or else the kernel, network namespace and user.
pub fn machine_name() -> String {
    label().unwrap_or_else(machine)
}

/// Opens this rank's socket, and says how to reach it. `node` takes the place of `EXPERTWAY_NODE`.
pub(super) fn introduce(device: &Device, node: Option<u64>) -> Result<(UnixListener, Contact)> {
    let open = || -> io::Result<_> {
        let name = random()?;
        Ok((socket::listen(name)?, name, random()?))
    };
    let (listener, socket, password) =
        open().map_err(|error| Error::Group(format!("cannot open a local socket: {error}").into()))?;
    let contact = Contact {
        process: process_id(),
        socket,
        password,
        machine: hash(machine()),
        label: node.or_else(|| label().map(hash)),
        gpu: device.gpu().map(|cuda| cuda.gpu().uuid()).transpose()?.map(hash),
        ban: device.gpu().and_then(|_| peer_access_ban()).map(|ban| ban.chars().take(BAN_CHARS).collect()),
        domain: None,
    };
    Ok((listener, contact))
}
