//! Runs a Python process that has a file open, for what safe Rust cannot do: mappings and file leases.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

const INTERPRETER: &str = "
import fcntl, mmap, os, signal, sqlite3, sys
signal.signal(signal.SIGIO, signal.SIG_IGN)
path = sys.argv[1]
for line in sys.stdin:
    exec(line)
    print(flush=True)
";

pub struct Writer {
    python: Child,
    replies: BufReader<ChildStdout>,
}

impl Writer {
    fn start(path: &Path, first_line: &str) -> Self {
        let mut command = Command::new("python3");
        let mut python =
            command.args(["-c", INTERPRETER]).arg(path).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut writer = Self { replies: BufReader::new(python.stdout.take().unwrap()), python };
        writer.run(first_line);
        writer
    }

    /// Maps the file and dirties every page, so that no later write changes the file's times.
    pub fn mapping(path: &Path) -> Self {
        Self::start(path, "fd = os.open(path, os.O_RDWR); view = mmap.mmap(fd, 0); os.close(fd); view[:] = view[:]")
    }

    /// Holds a file lease that keeps writers out, and does not give it up when asked.
    pub fn read_lease(path: &Path) -> Self {
        Self::start(path, "fcntl.fcntl(os.open(path, os.O_RDONLY), fcntl.F_SETLEASE, fcntl.F_RDLCK)")
    }

    /// Creates the file with a file lease that keeps readers out too, as Samba would.
    pub fn creating_under_lease(path: &Path) -> Self {
        let create = "fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o644)";
        Self::start(
            path,
            &format!("{create}; fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK); os.write(fd, b'leased')"),
        )
    }

    /// Opens a SQLite database with a write-ahead log, which is checkpointed often.
    pub fn database(path: &Path) -> Self {
        let setup =
            "pragma journal_mode=wal; pragma wal_autocheckpoint=200; pragma synchronous=off; create table item(row)";
        Self::start(path, &format!("db = sqlite3.connect(path, isolation_level=None); db.executescript('{setup}')"))
    }

    /// Each row is one transaction.
    pub fn commit_rows(&mut self, count: usize) {
        self.run(&format!("for _ in range({count}): db.execute('insert into item values (randomblob(900))')"));
    }

    /// Changes one byte through the mapping.
    pub fn flip(&mut self, offset: usize) {
        self.run(&format!("view[{offset}] ^= 1"));
    }

    #[track_caller]
    fn run(&mut self, line: &str) {
        writeln!(self.python.stdin.as_ref().unwrap(), "{line}").unwrap();
        assert_ne!(self.replies.read_line(&mut String::new()).unwrap(), 0, "{line}");
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        drop(self.python.stdin.take());
        let _ = self.python.wait();
    }
}
