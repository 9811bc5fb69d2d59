//! What both ends of the control socket agree on: where it is, how a connection opens, and how long a request may be.
//! Opens the home's `run` directory, and talks on the socket.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;

use rustix::cmsg_space;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    recvmsg, sendmsg,
};
use tokio::io::Interest;
use tokio::net::{UnixListener, UnixStream};

use crate::config::Home;
use crate::link::Link;

pub const CONTROL: &str = "ptsd.sock";
/// Anyone may connect to this one. It serves only `pts archive`.
pub const ARCHIVE: &str = "archive.sock";
/// A request may hold all the paths of a command line, which is more than `link::next_call` allows a peer.
pub const MOST_REQUEST_BYTES: usize = 16 << 20;

/// Each end's first message. Release 0.1.0 reads up to a newline, so the newline makes it answer instead of waiting.
const RELEASE: &str = concat!("pts ", env!("CARGO_PKG_VERSION"), "\n");
const MOST_RELEASE_BYTES: usize = 256;

pub fn path(home: &Home, name: &str) -> PathBuf {
    home.run_dir().join(name)
}

/// A socket's path may have only 107 bytes, and a home's may be longer.
fn short_path(run_dir: &File, name: &str) -> String {
    format!("/proc/self/fd/{}/{name}", run_dir.as_raw_fd())
}

pub fn bind(home: &Home, name: &str) -> io::Result<UnixListener> {
    let run_dir = File::open(home.run_dir())?;
    UnixListener::bind(short_path(&run_dir, name))
}

pub async fn connect(home: &Home, name: &str) -> io::Result<UnixStream> {
    let run_dir = File::open(home.run_dir())?;
    UnixStream::connect(short_path(&run_dir, name)).await
}

/// Opens the conversation. Fails with `InvalidData` if the other end is of another release, because postcard
/// could take that release's messages for different ones without noticing.
pub async fn greet(stream: UnixStream) -> io::Result<Link> {
    let link = Link::local(stream.into_std()?.into())?;
    link.send_message(&RELEASE).await?;
    let theirs: String = link.recv_message(MOST_RELEASE_BYTES).await?;
    if theirs != RELEASE {
        return Err(io::ErrorKind::InvalidData.into());
    }
    Ok(link)
}

/// Sends an open file, ahead of the greeting. The daemon then reads it with the caller's rights.
pub async fn pass_file(stream: &UnixStream, file: &File) -> io::Result<()> {
    let send = || {
        let files = [file.as_fd()];
        let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        Ok(sendmsg(stream, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL).map(drop)?)
    };
    stream.async_io(Interest::WRITABLE, send).await
}

pub async fn take_file(stream: &UnixStream) -> io::Result<File> {
    let receive = || {
        let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        recvmsg(stream, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
        match control.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(mut files)) => files.next(),
            _ => None,
        }
        .map(File::from)
        .ok_or(io::ErrorKind::InvalidData.into())
    };
    stream.async_io(Interest::READABLE, receive).await
}
