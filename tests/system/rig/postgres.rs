//! Runs PostgreSQL as nobody, on a socket in a scratch directory. It needs root.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use super::eventually;

/// The server has this group beside its own.
pub const ARCHIVE_GROUP: u32 = 64000;

pub struct Postgres {
    scratch: TempDir,
    server: Option<Child>,
}

/// A client that ends when the server does.
pub struct Load(Child);

impl Drop for Load {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Postgres {
    fn empty() -> Self {
        let scratch = tempfile::Builder::new().prefix("pts-test-").tempdir_in("/var/tmp").unwrap();
        std::os::unix::fs::chown(&scratch, Some(65534), Some(65534)).unwrap();
        Self { scratch, server: None }
    }

    pub fn create() -> Self {
        Self::create_with("")
    }

    /// Takes lines for `postgresql.conf`.
    pub fn create_with(settings: &str) -> Self {
        let mut postgres = Self::empty();
        postgres.run("initdb --no-sync -D data");
        postgres.configure(settings);
        postgres.start();
        postgres
    }

    pub fn data(&self) -> PathBuf {
        self.scratch.path().join("data")
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new("setpriv");
        let line = format!("PATH=$(ls -d /usr/lib/postgresql/*/bin | tail -1):/usr/bin:/bin; {line}");
        command.args(["--reuid=65534", "--regid=65534", &format!("--groups={ARCHIVE_GROUP}"), "sh", "-c", &line]);
        command.current_dir(&self.scratch).env("PGHOST", self.scratch.path()).env("PGDATABASE", "postgres");
        command
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        let output = self.command(line).output().unwrap();
        assert!(output.status.success(), "{line}: {output:?}");
        String::from_utf8(output.stdout).unwrap().trim().into()
    }

    pub fn configure(&self, settings: &str) {
        let mut file = File::options().append(true).open(self.data().join("postgresql.conf")).unwrap();
        writeln!(file, "{settings}").unwrap();
    }

    /// Returns the path of a copy that only the server's user may read.
    pub fn give(&self, file: &Path) -> PathBuf {
        let copy = self.scratch.path().join(file.file_name().unwrap());
        super::host::sh(&format!("install -o 65534 -m 600 '{}' '{}'", file.display(), copy.display()));
        copy
    }

    /// Recovers from the archive. Returns the server's log if it gives up instead of opening.
    pub fn recover(&mut self, settings: &str) -> Result<(), String> {
        self.configure(&format!("{settings}\nhot_standby = off\nrecovery_target_action = promote"));
        self.run("touch data/recovery.signal");
        let mut server = self.spawn();
        let mut has_ended = false;
        eventually("recovery is over", || {
            has_ended = server.try_wait().unwrap().is_some();
            has_ended || self.is_ready()
        });
        self.server = Some(server).filter(|_| !has_ended);
        if has_ended { Err(self.run("cat log")) } else { Ok(()) }
    }

    /// Ends the present segment, and waits until `archive_command` has succeeded for it.
    pub fn archive_now(&self) {
        let segment = self.query("SELECT pg_walfile_name(pg_switch_wal())");
        eventually("the segment is archived", || {
            self.data().join(format!("pg_wal/archive_status/{segment}.done")).exists()
        });
    }

    fn spawn(&self) -> Child {
        self.command("exec postgres -D data -k \"$PGHOST\" -h '' 2>log").spawn().unwrap()
    }

    fn is_ready(&self) -> bool {
        self.command("pg_isready -q").status().unwrap().success()
    }

    fn start(&mut self) {
        self.server = Some(self.spawn());
        eventually("PostgreSQL is up", || self.is_ready());
    }

    #[track_caller]
    pub fn query(&self, sql: &str) -> String {
        self.run(&format!("psql -qAtc \"{sql}\""))
    }

    /// Each run is one transaction.
    pub fn run_again_and_again(&self, sql: &str) -> Load {
        self.run(&format!("echo \"{sql}\" > load.sql"));
        let mut pgbench = self.command("exec pgbench -n -T 600 -f load.sql");
        Load(pgbench.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap())
    }

    /// A copy without any log, which is not running.
    pub fn base_backup(&self) -> Self {
        let backup = Self::empty();
        self.run(&format!("pg_basebackup --no-sync -X none -c fast -D '{}'", backup.data().display()));
        backup
    }

    pub fn recover_with(mut self, log_dir: &Path) -> Self {
        let [from, to] = [log_dir, &self.data()].map(|path| path.display().to_string());
        super::host::sh(&format!("cp '{from}'/0* '{to}/pg_wal'; chown -R 65534 '{to}/pg_wal'"));
        self.start();
        self
    }
}

impl Drop for Postgres {
    /// Ends the server at once, with no checkpoint.
    fn drop(&mut self) {
        if let Some(mut server) = self.server.take() {
            let _ =
                rustix::process::kill_process(rustix::process::Pid::from_child(&server), rustix::process::Signal::QUIT);
            let _ = server.wait();
        }
    }
}
