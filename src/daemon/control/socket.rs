//! What both ends of the control socket agree on: where it is, how a connection opens, and how long a request may be.
//! Opens the home's `run` directory, and talks on the socket.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use tokio::net::{UnixListener, UnixStream};

use crate::config::Home;
use crate::link::Link;

const NAME: &str = "ptsd.sock";
/// A request may hold all the paths of a command line, which is more than `link::next_call` allows a peer.
pub const MOST_REQUEST_BYTES: usize = 16 << 20;

/// Each end's first message. Release 0.1.0 reads up to a newline, so the newline makes it answer instead of waiting.
const RELEASE: &str = concat!("pts ", env!("CARGO_PKG_VERSION"), "\n");
const MOST_RELEASE_BYTES: usize = 256;

pub fn path(home: &Home) -> PathBuf {
    home.run_dir().join(NAME)
}

/// A socket's path may have only 107 bytes, and a home's may be longer.
fn short_path(run_dir: &File) -> String {
    format!("/proc/self/fd/{}/{NAME}", run_dir.as_raw_fd())
}

pub fn bind(home: &Home) -> io::Result<UnixListener> {
    let run_dir = File::open(home.run_dir())?;
    UnixListener::bind(short_path(&run_dir))
}

pub async fn connect(home: &Home) -> io::Result<UnixStream> {
    let run_dir = File::open(home.run_dir())?;
    UnixStream::connect(short_path(&run_dir)).await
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
