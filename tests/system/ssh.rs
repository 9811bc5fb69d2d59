//! Tests `pts copy` through a real sshd, which each test starts for itself.

use std::fs;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::Value;

use crate::copy::sample_tree;
use crate::rig::host::{self, Network};
use crate::rig::sshd::{Agent, Sshd};
use crate::rig::{MIB, Outcome, data, eventually, fresh_address, trees};

const FALLING_BACK: &str = "falling back to the ssh channel";
const AWKWARD: &str = "it's $(touch pwned); `touch pwned` \"*\"";

/// The way that a copy's data is expected to go.
#[derive(Clone, Copy, PartialEq)]
enum Route {
    Direct,
    ThroughSsh,
}

struct Rig {
    sshd: Sshd,
    launcher: Vec<String>,
    /// The start of the `-e` option.
    ssh: &'static str,
    /// Also the far end's home.
    scratch: tempfile::TempDir,
}

impl Rig {
    fn new(network: Option<&Network>) -> Self {
        let scratch = tempfile::tempdir_in("/var/tmp").unwrap();
        symlink(env!("CARGO_BIN_EXE_pts"), scratch.path().join("my pts")).unwrap();
        let launcher = |side| network.map(|network| network.launcher(side)).unwrap_or_default();
        let address = network.map_or_else(fresh_address, |_| Network::ADDRESSES[1].parse().unwrap());
        Self { sshd: Sshd::start(scratch.path(), address, &launcher(1)), launcher: launcher(0), ssh: "ssh", scratch }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new("env");
        let ssh = format!("{} -F '{}'", self.ssh, self.sshd.client_config.display());
        command
            .args(&self.launcher)
            .args([env!("CARGO_BIN_EXE_pts"), "copy", "-e", &ssh])
            .current_dir(self.scratch.path());
        if !arguments.contains(&"--remote-pts") {
            command.args(["--remote-pts", "~/my pts"]);
        }
        command.args(arguments);
        command
    }

    fn run(&self, arguments: &[&str]) -> Outcome {
        self.command(arguments).output().unwrap().into()
    }

    #[track_caller]
    fn copy(&self, arguments: &[&str], route: Route) -> Value {
        let outcome = self.run(&[&["--json"], arguments].concat()).expect(0, &[]);
        let warnings = outcome.stderr.matches(FALLING_BACK).count();
        assert_eq!(outcome.stderr.lines().count(), warnings, "{outcome:?}");
        // Only a copy that lasts is warned, and only once.
        assert!(warnings <= usize::from(route == Route::ThroughSsh), "{outcome:?}");
        serde_json::from_str(&outcome.stdout).unwrap()
    }

    fn spawn(&self, arguments: &[&str]) -> Child {
        self.command(arguments).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    /// Has later copies record ssh's input in `said` and its output in `heard`. The output waits while `hold` exists.
    fn tap_ssh(&mut self) {
        let script = r#"case " $* " in *" -V "* | *" -G "*) exec ssh "$@" ;; esac
            tee said | ssh "$@" | tee heard | { while test -e hold; do sleep 0.05; done; cat; }"#;
        fs::write(self.path("tap"), script).unwrap();
        self.ssh = "sh tap";
    }

    fn size_of(&self, name: &str) -> usize {
        fs::metadata(self.path(name)).map_or(0, |found| found.len() as usize)
    }

    fn there_and_back(&self, route: Route) {
        sample_tree(&self.path("source"));
        let there = format!("far:{AWKWARD}/");
        for (from, to, landed) in [("source/", &*there, AWKWARD), (&there, "./back:again", "back:again")] {
            assert_eq!(self.copy(&[from, to], route)["files_sent"], 302);
            trees::assert_same(&self.path("source"), &self.path(landed));
            let names =
                |top: &Path| (fs::read_dir(top).unwrap().count(), fs::metadata(top).unwrap().modified().unwrap());
            assert_eq!(names(&self.path("source")), names(&self.path(landed)));
        }
        let again = self.copy(&["source/", &there], route);
        assert_eq!([&again["files_unchanged"], &again["raw_bytes"]], [302, 0]);
        assert_eq!(fs::read_to_string(self.path("commands")).unwrap(), "'./my pts' far-end\n".repeat(3));
    }
}

#[test]
fn a_tree_goes_there_and_back_and_no_path_meets_a_shell() {
    Rig::new(None).there_and_back(Route::Direct);
}

#[test]
#[ignore = "needs root"]
fn behind_a_firewall_the_data_goes_through_ssh() {
    let network = Network::new();
    network.drop_packets("tcp dport != { 22022, 22023 }");
    let mut rig = Rig::new(Some(&network));
    rig.there_and_back(Route::ThroughSsh);

    // At this rate a copy outlasts the longest wait for a direct stream.
    let bytes = data::noise(1, 12 * MIB);
    fs::write(rig.path("long"), &bytes).unwrap();
    let slowly = ["--param", "BANDWIDTH_LIMIT=2MB/s"];
    for (from, to, landed) in [("long", "far:pushed/", "pushed/long"), ("far:long", "pulled/", "pulled/long")] {
        let outcome = rig.run(&[&slowly[..], &[from, to]].concat()).expect(0, &[FALLING_BACK, "cannot be reached"]);
        assert_eq!(outcome.stderr.lines().count(), 1, "{outcome:?}");
        assert!(fs::read(rig.path(landed)).unwrap() == bytes);
    }
    rig.tap_ssh();
    rig.copy(&[&slowly[..], &["--direct-port", "22023", "long", "far:direct/"]].concat(), Route::Direct);
    assert!(rig.size_of("said") < bytes.len() / 2);
}

#[test]
#[ignore = "needs root"]
fn data_moves_from_ssh_to_direct_streams_once_they_get_through() {
    let network = Network::new();
    let mut rig = Rig::new(Some(&network));
    rig.tap_ssh();
    let bytes = data::noise(1, 40 * MIB);
    fs::write(rig.path("source"), &bytes).unwrap();
    for (from, to, landed, tap) in
        [("far:source", "pulled/", "pulled/source", "heard"), ("source", "far:pushed/", "pushed/source", "said")]
    {
        network.drop_packets("tcp dport != 22022");
        let copy = rig.spawn(&["--param", "BANDWIDTH_LIMIT=5MB/s", from, to]);
        eventually("data goes through ssh", || rig.size_of(tap) > MIB);
        network.heal();
        Outcome::from(copy.wait_with_output().unwrap()).expect(0, &["1 file(s) sent"]);
        assert!(fs::read(rig.path(landed)).unwrap() == bytes);
        assert!(rig.size_of(tap) < 30 * MIB, "{} bytes went through ssh", rig.size_of(tap));
    }
}

#[test]
fn the_far_end_heeds_rsyncs_flags() {
    let rig = Rig::new(None);
    let sh = |lines: &str| host::sh(&format!("cd '{}'; {lines}", rig.scratch.path().display()));
    sh("mkdir src; touch src/a.log src/b.log src/c.tmp");
    rig.copy(&["src/", "far:monday"], Route::Direct);
    sh("mkdir tuesday; touch tuesday/gone tuesday/kept.tmp");
    let flags = ["--delete", "--exclude=*.tmp", "--link-dest=../monday", "--backup-dir=../old"];
    rig.copy(&[&flags[..], &["src/", "far:tuesday"]].concat(), Route::Direct);
    assert_eq!(
        sh("echo tuesday/* old/* $(stat -c %h monday/a.log)"),
        "tuesday/a.log tuesday/b.log tuesday/kept.tmp old/gone 2\n"
    );
    rig.copy(&["--remove-source-files", "far:src/*.log", "moved"], Route::Direct);
    assert_eq!(sh("echo src/* moved/*"), "src/c.tmp moved/a.log moved/b.log\n");
}

#[test]
fn a_small_file_is_sent_before_the_far_end_has_been_heard() {
    let mut rig = Rig::new(None);
    rig.tap_ssh();
    let bytes = data::noise(1, 2000);
    fs::write(rig.path("small"), &bytes).unwrap();
    // The pushed file lands, and the pulled one comes out of ssh.
    for (from, to, top, witness) in
        [("small", "far:pushed/new", "pushed", "pushed/new"), ("far:small", "pulled/new", "pulled", "heard")]
    {
        fs::write(rig.path("hold"), "").unwrap();
        let copy = rig.spawn(&[from, to]);
        eventually("the bytes are sent", || {
            fs::read(rig.path(witness)).is_ok_and(|seen| seen.windows(bytes.len()).any(|part| part == bytes))
        });
        fs::remove_file(rig.path("hold")).unwrap();
        Outcome::from(copy.wait_with_output().unwrap()).expect(0, &["1 file(s) sent, 0 unchanged: 2"]);
        assert_eq!(fs::read(rig.path(top).join("new")).unwrap(), bytes);
        assert_eq!(fs::read_dir(rig.path(top)).unwrap().count(), 1);
    }
}

#[test]
fn a_single_file_is_placed_and_named_by_what_the_far_end_finds() {
    let rig = Rig::new(None);
    host::sh(&format!(
        "cd '{}'; mkdir -p dir blocked/file/full; echo x | tee file .nzpts-notes",
        rig.path("").display()
    ));
    for (from, to, landed) in
        [("file", "far:dir", "dir/file"), ("file", "far:new", "new"), (".nzpts-notes", "far:notes", "notes")]
    {
        rig.copy(&[from, to], Route::Direct);
        assert_eq!(fs::read(rig.path(landed)).unwrap(), b"x\n");
    }
    rig.run(&["file", "far:blocked"]).expect_one_line(3, &["file"]);
    rig.run(&["far:file", "blocked"]).expect_one_line(3, &["file"]);
    rig.run(&[".nzpts-notes", "far:dir"]).expect_one_line(3, &["cannot land at the top"]);
    rig.run(&["file", "far:dir/.nzpts-new"]).expect_one_line(3, &["cannot land at the top"]);
}

#[test]
fn a_far_end_of_an_early_release_is_named_as_the_cause() {
    let rig = Rig::new(None);
    let script = r#"#!/bin/sh
        read invitation; printf '\npts-far-end {"address":null,"port":{"Ok":1}}\n'; cat >/dev/null"#;
    fs::write(rig.path("early"), script).unwrap();
    host::sh(&format!("chmod +x '{}'", rig.path("early").display()));
    rig.run(&["--remote-pts", "~/early", "user", "far:copied"]).expect(1, &["install this release there"]);
}

#[test]
fn what_the_users_configuration_grants_to_logins_is_not_granted_to_a_copy() {
    let mut rig = Rig::new(None);
    let dir = rig.scratch.path().display().to_string();
    let _agent = Agent::start(&rig.path("agent"));
    let for_logins = format!(
        "IdentityAgent {dir}/agent\nForwardAgent yes\nForwardX11 yes\nForwardX11Trusted yes\n\
         RemoteForward {dir}/forwarded {dir}/agent\nPermitLocalCommand yes\nLocalCommand touch {dir}/local-command\n"
    );
    let config = fs::read_to_string(&rig.sshd.client_config).unwrap();
    fs::write(&rig.sshd.client_config, for_logins + &config).unwrap();
    let requests = ["auth-agent-req", "x11-req", "streamlocal-forward"];

    for ssh in ["ssh", "nice ssh"] {
        rig.ssh = ssh;
        assert!(rig.command(&["user", "far:copied"]).env("DISPLAY", ":77").output().unwrap().status.success());
        for request in requests {
            assert!(!rig.sshd.log().contains(request), "{ssh} sent {request}");
        }
        assert!(!rig.path("local-command").exists(), "{ssh}");
    }

    // A login shows that each of them would have been seen.
    host::sh(&format!("DISPLAY=:77 ssh -T -F '{}' far true", rig.sshd.client_config.display()));
    for request in requests {
        eventually(request, || rig.sshd.log().contains(request));
    }
    assert!(rig.path("local-command").exists());
}

#[test]
fn a_program_that_is_not_openssh_gets_none_of_its_options() {
    let mut rig = Rig::new(None);
    // After its own two words, it takes a host and a command as rsh does.
    rig.ssh = "sh -c 'test $# = 4 && exec ssh \"$@\"' remote-shell";
    let config = fs::read_to_string(&rig.sshd.client_config).unwrap();
    let address = config.lines().find_map(|line| line.strip_prefix("HostName ")).unwrap();
    fs::write(&rig.sshd.client_config, config.replace("Host far", "Host *").replace("RequestTTY force", "")).unwrap();
    rig.run(&["user", &format!("{address}:copied")]).expect(0, &["1 file(s) sent"]);
}

#[test]
fn a_dry_run_lists_the_differences_and_writes_nothing() {
    let rig = Rig::new(None);
    sample_tree(&rig.path("source"));
    for (from, to, landed) in
        [("source/", "far:pushed/deep", "pushed/deep"), ("far:source/", "pulled/deep", "pulled/deep")]
    {
        assert_eq!(rig.copy(&["--dry-run", from, to], Route::Direct)["files_sent"], 302);
        assert!(!rig.path(landed).parent().unwrap().exists());
        rig.copy(&[from, to], Route::Direct);
        let landed = rig.path(landed);
        data::flip_quietly(&landed.join("lineitem"), 3 * MIB);
        fs::remove_file(landed.join("link")).unwrap();
        let before = trees::hash_of(&landed.join("lineitem"));
        let listed = rig
            .run(&["-n", from, to])
            .expect(0, &["changed lineitem\n", "new     link\n", "1 file(s)", "301 unchanged"]);
        assert_eq!((listed.stdout.lines().count(), trees::hash_of(&landed.join("lineitem"))), (3, before));
    }
}

#[test]
fn ctrl_c_and_a_rerun_resume() {
    let rig = Rig::new(None);
    let bytes = data::noise(1, 40 * MIB);
    fs::write(rig.path("source"), &bytes).unwrap();
    for (from, to, top) in [("source", "far:pushed/", "pushed"), ("far:source", "pulled/", "pulled")] {
        let mut command = rig.command(&["--param", "BANDWIDTH_LIMIT=5MB/s", from, to]);
        let slow = command.process_group(0).stderr(Stdio::piped()).spawn().unwrap();
        eventually("some is staged", || {
            trees::files_under(&rig.path(top))
                .iter()
                .any(|partial| fs::read(partial).is_ok_and(|partial| partial.starts_with(&bytes[..4 * MIB])))
        });
        kill_process_group(Pid::from_child(&slow), Signal::INT).unwrap();
        Outcome::from(slow.wait_with_output().unwrap()).expect(1, &["the same command resumes"]);
        assert!(rig.copy(&[from, to], Route::Direct)["raw_bytes"].as_u64() <= Some(36 * MIB as u64));
        assert!(fs::read(rig.path(top).join("source")).unwrap() == bytes);
        assert_eq!(trees::files_under(&rig.path(top)).len(), 1);
    }
}

#[test]
fn mistakes_name_their_cure() {
    let rig = Rig::new(None);
    fs::create_dir_all(rig.path(".cargo/bin"))
        .and_then(|()| symlink(env!("CARGO_BIN_EXE_pts"), rig.path(".cargo/bin/pts")))
        .unwrap();
    rig.run(&["--remote-pts", "pts", "user", "far:found"]).expect(0, &["1 file(s) sent"]);
    let cases: [(&[&str], i32, &str); 8] = [
        (&["--remote-pts", "/absent/pts", "user", "far:"], 1, "--remote-pts PATH"),
        (&["-P", "22021", "user", "far:"], 1, "could not log in"),
        (&["far:absent", "out"], 1, "no such file"),
        (&["user", "far:/proc/absent/x"], 1, "cannot copy to /proc/absent/x"),
        (&["--", "user", "-oProxyCommand=touch pwned:x"], 2, "no [USER@]HOST"),
        (&["--discard", "user", "far:"], 2, "pts://"),
        (&["user", "far::module/"], 2, "rsync daemon"),
        (&["user", "rsync://far/module/"], 2, "pts://HOST/PATH"),
    ];
    for (arguments, code, words) in cases {
        rig.run(arguments).expect(code, &[words]);
    }
    assert!(!rig.path("out").exists() && !rig.path("pwned").exists() && !rig.path(":module").exists());
}
