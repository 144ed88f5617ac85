//! Local sockets with no file name, over which two processes of one user swap their windows.

use std::io;
use std::io::{ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    recvmsg, sendmsg,
};
use rustix::process::{Pid, PidfdFlags, geteuid, pidfd_open};

fn address(name: u64) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("expertway-{name:016x}"))
}

/// The process at the other end. Its id is 0 if it is in another namespace.
fn peer(socket: &UnixStream) -> Option<libc::ucred> {
    let (mut peer, mut bytes) = (libc::ucred { pid: 0, uid: 0, gid: 0 }, size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: the option is a `ucred`, for which there is room.
    let status = unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut bytes)
    };
    (status == 0).then_some(peer)
}

fn is_own_user(socket: &UnixStream) -> bool {
    peer(socket).is_some_and(|peer| peer.uid == geteuid().as_raw())
}

/// A file that becomes readable when the other process ends, if the system offers one.
pub(crate) fn end_of_peer(socket: &UnixStream) -> Option<OwnedFd> {
    let id = peer(socket)?.pid;
    // Some sandboxes answer with the caller's own id.
    pidfd_open(Pid::from_raw(id).filter(|_| id as u32 != std::process::id())?, PidfdFlags::empty()).ok()
}

pub(crate) fn listen(name: u64) -> io::Result<UnixListener> {
    let listener = UnixListener::bind_addr(&address(name)?)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

pub(crate) fn connect(name: u64) -> io::Result<UnixStream> {
    let socket = UnixStream::connect_addr(&address(name)?)?;
    if is_own_user(&socket) { Ok(socket) } else { Err(io::Error::other("it belongs to another user")) }
}

/// The next connection of this user that is waiting already.
pub(crate) fn accept(listener: &UnixListener) -> io::Result<Option<UnixStream>> {
    loop {
        match listener.accept() {
            Ok((socket, _)) if is_own_user(&socket) => return Ok(Some(socket)),
            Ok(_) => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
            Err(error) => return Err(error),
        }
    }
}

/// Sends `file`, with a number that tells the other side who this is.
pub(crate) fn send_file(socket: &UnixStream, password: u64, file: BorrowedFd<'_>) -> io::Result<()> {
    let (files, mut space) = ([file], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut extras = SendAncillaryBuffer::new(&mut space);
    extras.push(SendAncillaryMessage::ScmRights(&files));
    let bytes = password.to_le_bytes();
    retry_on_intr(|| sendmsg(socket, &[IoSlice::new(&bytes)], &mut extras, SendFlags::NOSIGNAL))?;
    Ok(())
}

/// Receives what [`send_file`] has sent.
pub(crate) fn receive_file(socket: &UnixStream, timeout: Duration) -> io::Result<(u64, OwnedFd)> {
    let (mut bytes, mut space) = ([0; 8], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut extras = RecvAncillaryBuffer::new(&mut space);
    socket.set_read_timeout(Some(timeout))?;
    retry_on_intr(|| recvmsg(socket, &mut [IoSliceMut::new(&mut bytes)], &mut extras, RecvFlags::CMSG_CLOEXEC))?;
    let file = extras.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    let missing = || io::Error::other("its window did not arrive; it has failed, or too many files are open here");
    Ok((u64::from_le_bytes(bytes), file.ok_or_else(missing)?))
}
