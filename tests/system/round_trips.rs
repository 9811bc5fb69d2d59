//! A short copy with a daemon takes one round trip after the handshake. A relay shows that by holding bytes back.

use std::fs;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use crate::rig::{Node, Outcome, eventually, fresh_address, trees};

/// The target of a link. It makes an offer longer than all else that a daemon says unasked.
const LONG_TARGET_BYTES: usize = 4000;

/// Lets a caller hear only the daemon's half of each handshake. After the turn it hears all, and is heard no more.
#[derive(Default)]
struct Turnstile {
    has_turned: AtomicBool,
    /// The most that any one connection has had held back.
    held_bytes: AtomicUsize,
}

impl Turnstile {
    /// Returns the address to dial.
    fn start(self: &Arc<Self>, node: &Node) -> String {
        let listener = TcpListener::bind((fresh_address(), 0)).unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let daemon = node.address();
        let turnstile = self.clone();
        std::thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let far = TcpStream::connect(&daemon).unwrap();
                let ends = [near.try_clone().unwrap(), far.try_clone().unwrap()];
                let outward = turnstile.clone();
                std::thread::spawn(move || outward.relay_calls(ends));
                let inward = turnstile.clone();
                std::thread::spawn(move || inward.relay_answers(far, near));
            }
        });
        address
    }

    fn relay_calls(&self, [mut near, mut far]: [TcpStream; 2]) {
        let mut block = vec![0; 1 << 16];
        while let Ok(length @ 1..) = near.read(&mut block)
            && (self.has_turned.load(SeqCst) || far.write_all(&block[..length]).is_ok())
        {}
        let _ = far.shutdown(Shutdown::Both);
    }

    fn relay_answers(&self, mut far: TcpStream, mut near: TcpStream) -> std::io::Result<u64> {
        // The daemon writes its half of the handshake in one piece.
        let mut block = vec![0; 1 << 16];
        let length = far.read(&mut block)?;
        near.write_all(&block[..length])?;
        eventually("the turn comes", || {
            self.has_turned.load(SeqCst) || {
                self.held_bytes.fetch_max(far.peek(&mut block).unwrap_or(0), SeqCst);
                false
            }
        });
        std::io::copy(&mut far, &mut near)
    }
}

/// On loopback a file's bytes are sent only when asked for, so this tree has none.
fn make_tree(top: &Path) -> PathBuf {
    fs::create_dir_all(top.join("dir")).unwrap();
    fs::write(top.join("dir/empty"), "").unwrap();
    symlink("x".repeat(LONG_TARGET_BYTES), top.join("link")).unwrap();
    top.into()
}

/// Runs a copy, and turns the turnstile once the caller's first words have had their effect.
fn copy_in_one_round_trip(node: &Node, turnstile: &Turnstile, places: [&str; 2], has_effect: impl Fn() -> bool) {
    let mut command = node.command("pts", &["copy", places[0], places[1]]);
    let copy = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    eventually("the first words have their effect", has_effect);
    turnstile.has_turned.store(true, SeqCst);
    Outcome::from(copy.wait_with_output().unwrap()).expect(0, &["1 file(s) sent, 0 unchanged"]);
}

#[test]
fn a_push_lands_before_the_daemon_has_been_heard() {
    let node = Node::serving("auto");
    let source = make_tree(&node.scratch().join("source"));
    let turnstile = Arc::<Turnstile>::default();
    let places = [&format!("{}/", source.display()), &format!("pts://{}/new", turnstile.start(&node))];
    let has_landed = || node.path("new/link").is_symlink() && node.path("new/dir/empty").exists();
    copy_in_one_round_trip(&node, &turnstile, places.map(String::as_str), has_landed);
    trees::assert_same(&source, &node.path("new"));
}

#[test]
fn a_pull_ends_without_a_word_after_its_hello() {
    let node = Node::serving("auto");
    let source = make_tree(&node.path("source"));
    let landed = node.scratch().join("landed");
    let turnstile = Arc::<Turnstile>::default();
    let places = [&format!("pts://{}/source/", turnstile.start(&node)), &landed.display().to_string()];
    let is_offered = || turnstile.held_bytes.load(SeqCst) > LONG_TARGET_BYTES;
    copy_in_one_round_trip(&node, &turnstile, places.map(String::as_str), is_offered);
    trees::assert_same(&source, &landed);
    assert_eq!(fs::read_dir(landed).unwrap().count(), 2);
}
