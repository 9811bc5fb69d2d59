//! Owns a node's scratch directory and its daemon, which listens on a loopback address of its own.

use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use super::{PATIENCE, eventually, host, trees};

/// Below the ephemeral range, so that no outgoing connection can hold one of the sender ports.
const PORT: u16 = 22573;
const NOBODY: u32 = 65534;

pub fn fresh_address() -> Ipv4Addr {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    Ipv4Addr::from(127 << 24 | (1 + std::process::id() % 8000) << 11 | NEXT.fetch_add(1, Relaxed))
}

#[derive(Debug)]
pub struct Outcome {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Outcome {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).expect("output is text");
        Self { code: output.status.code().unwrap_or(-1), stdout: text(output.stdout), stderr: text(output.stderr) }
    }
}

impl Outcome {
    #[track_caller]
    pub fn expect(self, code: i32, words: &[&str]) -> Self {
        assert_eq!(self.code, code, "{self:?}");
        for word in words {
            assert!(self.stdout.contains(word) || self.stderr.contains(word), "no {word:?} in {self:?}");
        }
        self
    }

    #[track_caller]
    pub fn expect_one_line(self, code: i32, words: &[&str]) {
        assert_eq!(self.expect(code, words).stderr.lines().count(), 1);
    }
}

pub struct Node {
    scratch: TempDir,
    pub home: PathBuf,
    pub data: PathBuf,
    pub ip: Ipv4Addr,
    pub port: u16,
    pub programs: PathBuf,
    /// Words put before the daemon's command, each of which must exec it.
    pub launcher: Vec<String>,
    backend: String,
    user: u32,
    daemon: Option<Child>,
}

impl Node {
    /// With `sibling`'s key, if given.
    pub fn new(name: &str, backend: &str, sibling: Option<&Node>) -> Self {
        let scratch = tempfile::Builder::new().prefix("pts-test-").tempdir_in("/var/tmp").unwrap();
        let home = scratch.path().join("home");
        // `PTS_PROGRAMS` tries the tests on other programs, such as those of a package.
        let built = Path::new(env!("CARGO_BIN_EXE_ptsd")).parent().unwrap();
        let programs = std::env::var_os("PTS_PROGRAMS").map_or(built.into(), PathBuf::from);
        let node = Self {
            data: home.join("data"),
            home,
            scratch,
            ip: fresh_address(),
            port: PORT,
            programs,
            launcher: vec![],
            backend: backend.into(),
            user: NOBODY,
            daemon: None,
        };
        let key = sibling.map(|sibling| sibling.home.join("set.key"));
        let params = format!("NODE_NAME={name},LISTEN={},PORT={PORT},IO_BACKEND={backend}", node.ip);
        let mut arguments = vec!["-init", "-param", &params];
        if let Some(key) = &key {
            arguments.extend(["-key", key.to_str().unwrap()]);
        }
        node.run("ptsconfigure", &arguments).expect(0, &[]);
        node
    }

    /// A running daemon with no master, to copy to and from.
    pub fn serving(backend: &str) -> Self {
        let mut node = Self::new("west", backend, None);
        node.start();
        node
    }

    pub fn url(&self, path: &str) -> String {
        format!("pts://{}/{path}", self.address())
    }

    /// Runs a line of bash in the scratch directory, with this node's programs and home.
    pub fn shell(&self, line: &str) -> Outcome {
        let path = format!("{}:{}", self.programs.display(), std::env::var("PATH").unwrap());
        let mut bash = Command::new("bash");
        bash.args(["-c", line]).current_dir(self.scratch()).env("PATH", path).env("PTS_HOME", &self.home);
        bash.output().unwrap().into()
    }

    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    /// Has the daemon run without privileges and with 64 KiB of lockable memory.
    pub fn become_ordinary_user(&mut self) {
        self.become_user(NOBODY);
    }

    pub fn become_user(&mut self, id: u32) {
        self.user = id;
        self.launcher = ["prlimit", "--memlock=65536"].map(String::from).into();
        if host::is_root() {
            let ids = [format!("--reuid={id}"), format!("--regid={id}")];
            self.launcher.extend(["setpriv".into(), "--clear-groups".into()].into_iter().chain(ids));
            // The build directory may be out of that user's reach.
            for program in ["ptsd", "pts", "ptsconfigure", "ptsrecover"] {
                let from = self.programs.join(program);
                let to = self.scratch().join(program);
                if fs::hard_link(&from, &to).is_err() {
                    host::sh(&format!("cp '{}' '{}'", from.display(), to.display()));
                }
            }
            self.programs = self.scratch().into();
            fs::set_permissions(self.scratch(), fs::Permissions::from_mode(0o755)).unwrap();
            self.hand_over();
        }
    }

    /// Gives the ordinary user everything in the home.
    pub fn hand_over(&self) {
        if host::is_root() {
            host::sh(&format!("chown -hR {0}:{0} '{1}'", self.user, self.home.display()));
        }
    }

    pub fn address(&self) -> String {
        format!("{}:{}", self.ip, self.port)
    }

    pub fn command(&self, program: &str, arguments: &[&str]) -> Command {
        let mut command = Command::new(self.programs.join(program));
        command.env("PTS_HOME", &self.home).env("XDG_CACHE_HOME", self.scratch().join("cache")).args(arguments);
        // A copy takes no parameters from the home.
        let is_copy = program == "pts" && arguments.first() == Some(&"copy");
        let has_its_own_say = arguments.iter().any(|word| *word == "--" || word.contains("IO_BACKEND="));
        if is_copy && self.backend != "auto" && !has_its_own_say {
            command.args(["--param", &format!("IO_BACKEND={}", self.backend)]);
        }
        command
    }

    pub fn run(&self, program: &str, arguments: &[&str]) -> Outcome {
        let outcome = Outcome::from(self.command(program, arguments).output().unwrap());
        self.demand_backend(&outcome.stderr);
        outcome
    }

    /// A single thread that cannot set up its ring carries on with epoll, and only the log tells.
    fn demand_backend(&self, log: &str) {
        assert!(self.backend != "io_uring" || !log.contains("uses epoll"), "a thread fell back to epoll: {log}");
    }

    pub fn pts(&self, arguments: &[&str]) -> Outcome {
        self.run("pts", arguments)
    }

    /// Saves parameters, and applies them if the daemon is running.
    #[track_caller]
    pub fn set(&self, params: &str) {
        let mut arguments = vec!["-param", params];
        if self.daemon.is_some() {
            arguments.push("-reload");
        }
        self.run("ptsconfigure", &arguments).expect(0, &[]);
    }

    pub fn move_data_to(&mut self, place: &Path) {
        self.data = place.into();
        self.set(&format!("DATA_DIR={}", place.display()));
    }

    #[track_caller]
    pub fn start(&mut self) {
        let log = File::options().create(true).append(true).open(self.scratch().join("stderr")).unwrap();
        let mut command = Command::new("env");
        command.args(&self.launcher).arg(self.programs.join("ptsd")).env("PTS_HOME", &self.home).stderr(log);
        let mut daemon = command.spawn().unwrap();
        while self.pts(&["status"]).code != 0 {
            assert!(daemon.try_wait().unwrap().is_none(), "ptsd exited: {}", self.stderr());
        }
        self.daemon = Some(daemon);
    }

    pub fn pid(&self) -> u32 {
        self.daemon.as_ref().unwrap().id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(self.daemon.as_ref().unwrap()), signal).unwrap();
    }

    #[track_caller]
    pub fn stop(&mut self) {
        self.signal(Signal::TERM);
        assert!(self.daemon.take().unwrap().wait().unwrap().success());
    }

    pub fn kill(&mut self) {
        if let Some(mut daemon) = self.daemon.take() {
            let _ = daemon.kill();
            let _ = daemon.wait();
        }
    }

    /// Runs `work` while the daemon is frozen, so that it meets all the changes at once.
    pub fn frozen(&self, work: impl FnOnce()) {
        self.freeze();
        work();
        self.thaw();
    }

    pub fn freeze(&self) {
        self.signal(Signal::STOP);
        let is_stopped =
            |task: &PathBuf| fs::read_to_string(task.join("status")).is_ok_and(|status| status.contains("(stopped)"));
        eventually("the watcher is stopped", || self.threads("pts-watch").iter().all(is_stopped));
    }

    pub fn thaw(&self) {
        self.signal(Signal::CONT);
    }

    /// Kills the daemon, and starts it again.
    #[track_caller]
    pub fn crash(&mut self) {
        self.kill();
        self.start();
    }

    /// Writes a bash script into the scratch directory, and returns its path.
    pub fn script(&self, name: &str, lines: &str) -> String {
        // A child writes it. A descriptor for writing in this process could leak into another test's fork, and block the exec.
        let path = self.scratch().join(name).display().to_string();
        fs::write(format!("{path}.text"), format!("#!/bin/bash\ncd '{}'\n{lines}\n", self.scratch().display()))
            .unwrap();
        host::sh(&format!("install -m 755 '{path}.text' '{path}'"));
        path
    }

    /// The lines of a file in the scratch directory.
    pub fn lines(&self, name: &str) -> Vec<String> {
        fs::read_to_string(self.scratch().join(name)).unwrap_or_default().lines().map(Into::into).collect()
    }

    /// The path of each event that `pts events` lists.
    #[track_caller]
    pub fn events(&self) -> Vec<String> {
        let path = |line| serde_json::from_str::<Value>(line).unwrap()["path"].as_str().unwrap().into();
        self.pts(&["events", "--json"]).expect(0, &[]).stdout.lines().map(path).collect()
    }

    pub fn stderr(&self) -> String {
        fs::read_to_string(self.scratch().join("stderr")).unwrap_or_default()
    }

    pub fn log(&self, name: &str) -> String {
        fs::read_to_string(self.home.join("logs").join(name)).unwrap_or_default()
    }

    #[track_caller]
    pub fn status(&self) -> Value {
        serde_json::from_str(&self.pts(&["status", "--json"]).expect(0, &[]).stdout).unwrap()
    }

    /// A field of the first subordinate.
    pub fn peer(&self, field: &str) -> Value {
        self.status()["subordinates"][0][field].clone()
    }

    /// File bytes sent to the first subordinate.
    pub fn sent(&self) -> usize {
        self.peer("raw_bytes").as_u64().unwrap() as usize
    }

    #[track_caller]
    pub fn await_problem(&self, words: &str) {
        eventually(&format!("the master says {words:?}"), || {
            self.peer("problem").as_str().is_some_and(|problem| problem.contains(words))
        });
    }

    pub fn try_wait(&self) -> Outcome {
        self.pts(&["wait", "--timeout", &PATIENCE.as_secs().to_string()])
    }

    #[track_caller]
    pub fn wait(&self) {
        self.try_wait().expect(0, &[]);
    }

    pub fn threads(&self, prefix: &str) -> Vec<PathBuf> {
        let tasks = fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap().flatten().map(|task| task.path());
        tasks.filter(|task| fs::read_to_string(task.join("comm")).is_ok_and(|name| name.starts_with(prefix))).collect()
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.data.join(name)
    }

    /// Writes a file in place.
    pub fn write(&self, name: impl AsRef<Path>, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(&name).parent().unwrap()).unwrap();
        fs::write(self.path(name), bytes).unwrap();
    }

    /// Like `write`, and the file is closed on return. Another test's child could inherit a descriptor from this process.
    pub fn write_by_child(&self, name: impl AsRef<Path>, bytes: impl AsRef<[u8]>) {
        let original = self.scratch().join("original");
        fs::write(&original, bytes).unwrap();
        assert!(Command::new("cp").arg(original).arg(self.path(name)).status().unwrap().success());
    }

    /// Makes a file appear whole.
    pub fn put(&self, name: &str, bytes: impl AsRef<[u8]>) {
        self.write(".nzpts-incoming", bytes);
        self.rename(".nzpts-incoming", name);
    }

    pub fn append(&self, name: &str, bytes: impl AsRef<[u8]>) {
        let mut file = File::options().create(true).append(true).open(self.path(name)).unwrap();
        std::io::Write::write_all(&mut file, bytes.as_ref()).unwrap();
    }

    pub fn rename(&self, from: &str, to: &str) {
        fs::rename(self.path(from), self.path(to)).unwrap();
    }

    pub fn remove(&self, name: &str) {
        fs::remove_file(self.path(name)).unwrap();
    }

    pub fn read(&self, name: &str) -> Option<Vec<u8>> {
        fs::read(self.path(name)).ok()
    }

    #[track_caller]
    pub fn await_file(&self, name: &str, bytes: impl AsRef<[u8]>) {
        eventually(&format!("{name} arrived"), || self.read(name).is_some_and(|found| found == bytes.as_ref()));
    }

    /// The bytes that this node has received, before compression.
    pub fn received(&self) -> usize {
        self.status()["received_raw_bytes"].as_u64().unwrap() as usize
    }

    /// The contents of the files in `.nzptskept`, sorted.
    pub fn kept(&self) -> Vec<Vec<u8>> {
        let mut kept: Vec<_> =
            trees::files_under(&self.path(".nzptskept")).iter().map(|file| fs::read(file).unwrap()).collect();
        kept.sort();
        kept
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let exited = self.daemon.as_mut().and_then(|daemon| daemon.try_wait().unwrap());
        self.kill();
        host::sh(&format!("chmod -R u+rwX '{}' || true", self.home.display()));
        if std::thread::panicking() {
            let log = self.stderr();
            let last_lines: Vec<_> = log.lines().rev().take(40).collect();
            eprintln!("--- {}\n{}", self.address(), last_lines.into_iter().rev().collect::<Vec<_>>().join("\n"));
        } else {
            assert!(exited.is_none(), "ptsd died: {}", self.stderr());
            self.demand_backend(&self.stderr());
        }
    }
}

pub struct Pair {
    pub master: Node,
    pub replica: Node,
}

impl Pair {
    /// Configured, and not yet running.
    pub fn new(backend: &str, params: &str) -> Self {
        let master = Node::new("east", backend, None);
        let replica = Node::new("west", backend, Some(&master));
        master.set(&format!("SUBORDINATES={},{params}", replica.address()));
        Self { master, replica }
    }

    pub fn running(backend: &str, params: &str) -> Self {
        let mut pair = Self::new(backend, params);
        pair.start();
        pair.master.wait();
        pair
    }

    pub fn start(&mut self) {
        self.replica.start();
        self.master.start();
    }

    /// Demands that the trees become equal by themselves, and only then that `pts wait` agrees.
    #[track_caller]
    pub fn converge(&self) {
        trees::await_same(&self.master.data, &self.replica.data);
        self.converge_by_waiting();
    }

    /// For changes that nothing reports, and that `pts wait` must find.
    #[track_caller]
    pub fn converge_by_waiting(&self) {
        self.master.wait();
        trees::assert_same(&self.master.data, &self.replica.data);
    }

    /// Like `converge`, and nothing was moved aside. Returns the file bytes that `change` cost.
    #[track_caller]
    pub fn cost_of(&self, change: impl FnOnce()) -> usize {
        let before = self.master.sent();
        change();
        self.converge();
        assert_eq!(self.replica.kept().len(), 0);
        self.master.sent() - before
    }
}
