//! The Unix socket: who may use it, when it may be claimed, and how descriptors cross it.

use std::fs::{self, File};
use std::io::{self, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use rustix::fs::Mode;
use rustix::io::retry_on_intr;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::Pid;

/// How long either side waits for an answer that takes no work.
pub(super) const PATIENCE: Duration = Duration::from_secs(20);
const MAX_DESCRIPTORS: usize = 8;

/// Writes to a peer that has gone fail, whatever the program does about `SIGPIPE`.
pub(super) struct Quiet<'a>(pub &'a UnixStream);

impl Write for Quiet<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(net::send(self.0, bytes, SendFlags::NOSIGNAL)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) fn connect(path: &Path) -> io::Result<UnixStream> {
    let (stream, address) = (UnixStream::from(new_socket()?), SocketAddrUnix::new(path)?);
    stream.set_write_timeout(Some(PATIENCE))?; // It bounds a wait in a full backlog too.
    retry_on_intr(|| net::connect(&stream, &address))?;
    Ok(stream)
}

/// Listens at `path`, for its owner only. A stale socket there is replaced, and nothing else is.
pub(super) fn listen(path: &Path) -> io::Result<UnixListener> {
    let address = SocketAddrUnix::new(path)?;
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    // Two services that both found the socket stale would otherwise remove each other's.
    let lock = File::open(folder)?;
    for _ in (0..40).take_while(|_| lock.try_lock().is_err()) {
        std::thread::sleep(Duration::from_millis(50));
    }
    if let Ok(found) = fs::symlink_metadata(path) {
        if !found.file_type().is_socket() {
            return Err(io::Error::other("something other than a socket is there"));
        }
        match connect(path) {
            Err(cause) if cause.kind() == io::ErrorKind::ConnectionRefused => {
                fs::remove_file(path)?
            }
            Err(cause) => return Err(cause),
            Ok(_) => return Err(io::Error::other("a running service is listening there")),
        }
    }
    let socket = new_socket()?;
    rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?; // The file is created with this mode.
    net::bind(&socket, &address)?;
    net::listen(&socket, 128)?;
    Ok(socket.into())
}

/// The process at the other end, if it belongs to this user. Its id is hidden across containers.
pub(super) fn check_peer(stream: &UnixStream) -> io::Result<Option<Pid>> {
    let peer = nix::sys::socket::getsockopt(stream, nix::sys::socket::sockopt::PeerCredentials)?;
    match peer.uid() == rustix::process::geteuid().as_raw() {
        true => Ok(Pid::from_raw(peer.pid())),
        false => Err(io::Error::other(format!(
            "the other end belongs to user {}",
            peer.uid()
        ))),
    }
}

pub(super) fn send_descriptors(
    stream: &UnixStream,
    descriptors: &[BorrowedFd<'_>],
) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(control.push(SendAncillaryMessage::ScmRights(descriptors)));
    let byte = [IoSlice::new(&[0])];
    retry_on_intr(|| net::sendmsg(stream, &byte, &mut control, SendFlags::NOSIGNAL))?;
    Ok(())
}

pub(super) fn receive_descriptors(stream: &UnixStream) -> io::Result<Vec<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let (mut control, mut byte) = (RecvAncillaryBuffer::new(&mut space), [0]);
    let mut byte = [IoSliceMut::new(&mut byte)];
    retry_on_intr(|| net::recvmsg(stream, &mut byte, &mut control, RecvFlags::CMSG_CLOEXEC))?;
    let mut descriptors = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(received) = message {
            descriptors.extend(received);
        }
    }
    Ok(descriptors)
}

fn new_socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(
        AddressFamily::UNIX,
        SocketType::STREAM,
        SocketFlags::CLOEXEC,
        None,
    )?)
}
