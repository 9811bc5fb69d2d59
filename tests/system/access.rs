//! Tests that nobody can do more with a copy than with its source. Sets real owners, modes and ACLs.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Stdio;

use crate::rig::mounts::Mounted;
use crate::rig::{MIB, Node, Pair, data, eventually, host, trees};

fn mode(path: impl AsRef<Path>) -> String {
    format!("{:o}", fs::metadata(path).unwrap().mode() & 0o7777)
}

fn run_in(dir: &Path, script: &str) -> String {
    host::sh(&format!("cd '{}'; umask 022; {script}", dir.display()))
}

/// The ACLs and extended attributes of everything under `top`.
fn attributes(top: &Path) -> String {
    run_in(top, "find . -mindepth 1 ! -path './.nzpts*' | sort | xargs -r getfattr -d -m '^(user|system)' -e hex")
}

const SET_ATTRIBUTES: &str = "mkdir dir; echo x >dir/older; echo x >file; chmod 640 file; setfacl -m u:1234:rw file
    setfattr -n user.origin -v east file dir; setfacl -d -m u:1234:rx dir; echo x >dir/newer; chmod a-w dir/newer";

#[test]
fn acls_and_extended_attributes_are_replicated() {
    let pair = Pair::running("auto", "");
    for script in [
        SET_ATTRIBUTES,
        "setfacl -m u:4321:r file; setfacl -d -m g:77:r dir; setfattr -n user.origin -v north file",
        "setfacl -b file dir/newer; setfacl -k dir; setfattr -x user.origin file",
    ] {
        // The master hears of each script's changes together, so a file's is sent before its directory's.
        pair.master.frozen(|| {
            run_in(&pair.master.data, script);
        });
        eventually("they arrive", || attributes(&pair.replica.data) == attributes(&pair.master.data));
        pair.converge();
        pair.master.pts(&["verify"]).expect(0, &[]);
    }
    run_in(&pair.replica.data, "setfacl -m u:1234:r file");
    pair.master.pts(&["verify"]).expect(3, &["file: the permissions differ"]);
}

#[test]
fn acls_and_extended_attributes_are_copied() {
    let node = Node::serving("auto");
    run_in(&node.data, SET_ATTRIBUTES);
    let copy = node.scratch().join("copy");
    for change in ["true", "true", "setfacl -Rb dir; echo x >dir/newest"] {
        run_in(&node.data, change);
        node.pts(&["copy", &node.url(""), copy.to_str().unwrap()]).expect(0, &[]);
        assert_eq!(attributes(&copy), attributes(&node.data));
        trees::assert_same(&node.data, &copy);
    }
}

#[test]
#[ignore = "needs root"]
fn attributes_that_grant_privileges_stay_behind() {
    let pair = Pair::running("auto", "");
    let capability = "0x0100000200200000000000000000000000000000";
    let script = format!(
        "echo x >file; setfattr -n security.capability -v {capability} file
        setfattr -n trusted.mark -v 1 file; setfattr -n user.mark -v 1 file"
    );
    run_in(&pair.master.data, &script);
    pair.converge();
    assert_eq!(run_in(&pair.replica.data, "getfattr -m - file | grep -v '^#'").trim(), "user.mark");
}

#[test]
#[ignore = "needs root"]
fn a_group_that_cannot_be_set_narrows_the_mode_and_is_said_once() {
    let mut pair = Pair::new("auto", "");
    pair.replica.become_ordinary_user();
    run_in(
        &pair.master.data,
        "mkdir dir; touch 640 664 644; for m in 6??; do chmod $m $m; done; chmod 750 dir; chgrp 77 *",
    );
    pair.start();
    pair.master.wait();
    assert_eq!(["640", "664", "644", "dir"].map(|name| mode(pair.replica.path(name))), ["600", "644", "644", "700"]);
    for node in [&pair.master, &pair.replica] {
        assert_eq!(node.stderr().matches("its group cannot be set").count(), 1);
    }
    pair.master.pts(&["verify"]).expect(0, &[]);
}

#[test]
#[ignore = "needs root"]
fn an_acl_that_cannot_be_set_narrows_the_mode() {
    let node = Node::serving("auto");
    run_in(
        &node.data,
        "touch shared barred; chmod 640 shared; setfacl -m u:1234:rw shared; setfacl -m u:1234:- barred",
    );
    let copy = node.scratch().join("copy");
    let _mounted = Mounted::new("mount -t ramfs none", &copy);
    node.pts(&["copy", &node.url(""), copy.to_str().unwrap()]).expect_one_line(0, &["its ACL cannot be set"]);
    assert_eq!(["shared", "barred"].map(|name| mode(copy.join(name))), ["640", "600"]);
}

#[test]
fn a_private_directory_is_private_throughout_a_copy_that_is_resumed() {
    let node = Node::serving("auto");
    node.write("private/a/small", "secret");
    node.write("private/a/z/large", data::noise(1, 8 * MIB));
    run_in(&node.data, "chmod 500 private");
    let copy = node.scratch().join("copy");
    let arguments = ["copy", &node.url("private/"), copy.to_str().unwrap(), "--param", "BANDWIDTH_LIMIT=200kB/s"];
    let mut first = node.command("pts", &arguments).stderr(Stdio::null()).spawn().unwrap();
    eventually("something has landed", || copy.join("a").exists());
    first.kill().unwrap();
    first.wait().unwrap();
    assert_eq!(mode(&copy), "700");
    node.pts(&arguments[..3]).expect(0, &[]);
    assert_eq!(mode(&copy), "500");
    assert_eq!(fs::read_dir(&copy).unwrap().count(), 1);
    run_in(&copy, "chmod u+w .");
}

#[test]
fn the_replica_is_no_more_open_at_its_top_than_the_master() {
    let mut pair = Pair::new("auto", "");
    run_in(&pair.master.data, "chmod 750 .; echo secret >file");
    pair.start();
    eventually("the file arrives", || pair.replica.read("file").is_some());
    assert_eq!(mode(&pair.replica.data), "750");
    for master_mode in ["700", "755"] {
        run_in(&pair.master.data, &format!("chmod {master_mode} ."));
        pair.master.wait();
        assert_eq!(mode(&pair.replica.data), "700");
    }
}

#[test]
#[ignore = "needs root"]
fn the_masters_group_gains_nothing_at_the_top_of_the_replica() {
    for (before, after) in [("770", "700 78\n"), ("775", "750 77\n")] {
        let mut pair = Pair::new("auto", "");
        run_in(&pair.master.data, "chgrp 77 .; chmod 750 .");
        run_in(&pair.replica.data, &format!("chgrp 78 .; chmod {before} ."));
        pair.start();
        pair.master.wait();
        assert_eq!(run_in(&pair.replica.data, "stat -c '%a %g' ."), after);
    }
}

#[test]
#[ignore = "needs root"]
fn very_large_extended_attributes_stop_nothing() {
    let mut pair = Pair::new("auto", "");
    let _mounted = Mounted::tmpfs("nr_inodes=1M", &pair.master.data);
    let set = |file: &str, name: String, value: &[u8]| {
        rustix::fs::setxattr(pair.master.path(file), name, value, rustix::fs::XattrFlags::empty()).unwrap()
    };
    for number in 0..1300 {
        pair.master.write(number.to_string(), "x");
        set(&number.to_string(), "user.large".into(), &data::noise(number, 60_000));
    }
    for number in 0..300 {
        set("0", format!("user.{number:0240}"), b"");
    }
    pair.start();
    pair.converge();
    pair.master.shell(&format!("pts copy home/data/ {}", pair.replica.url("copy"))).expect(0, &["1300 file(s) sent"]);
}

#[test]
fn a_copy_to_a_daemon_opens_up_no_private_directory() {
    let node = Node::serving("auto");
    run_in(node.scratch(), "mkdir -m 700 private; mkdir public; echo x | tee private/file >public/other");
    let copy = |from: &str, to: &str| node.shell(&format!("pts copy {from} {}", node.url(to))).expect(0, &[]);
    copy("private/", "");
    copy("private/", "inner");
    copy("public/", "inner");
    assert_eq!([mode(&node.data), mode(node.path("inner"))], ["700", "700"]);
}

#[test]
fn what_is_kept_is_private() {
    let pair = Pair::running("auto", "");
    run_in(&pair.replica.data, "mkdir -m 700 private; echo old >private/file");
    pair.master.shell(&format!("echo new >file; pts copy file {}", pair.replica.url("private/"))).expect(0, &[]);
    assert_eq!(pair.replica.kept(), [b"old\n"]);
    assert_eq!(mode(pair.replica.path(".nzptskept")), "700");
}

#[test]
#[ignore = "needs root"]
fn a_shared_directory_keeps_its_setgid_bit_and_hands_down_its_group() {
    let mut node = Node::new("west", "auto", None);
    node.become_ordinary_user();
    for word in node.launcher.iter_mut().filter(|word| *word == "--clear-groups") {
        *word = "--groups=77".into();
    }
    run_in(&node.data, "mkdir -m 770 tree tree/sub; touch tree/file tree/sub/file; chmod 660 tree/file tree/sub/file");
    node.hand_over();
    node.start();
    let as_user = node.launcher.join(" ");
    for (source, destination) in [("tree/", "empty/tree"), ("tree", "above")] {
        let shared = format!("{}/tree", destination.trim_end_matches("/tree"));
        run_in(
            node.scratch(),
            &format!("mkdir -p {shared}; chown 65534 {shared} {shared}/..; chgrp 77 {shared}; chmod 2770 {shared}"),
        );
        node.shell(&format!("{as_user} pts copy {} {destination}", node.url(source))).expect(0, &[]);
        let found = run_in(&node.scratch().join(shared), "stat -c '%a %g' . file sub sub/file");
        assert_eq!(found, "2770 77\n660 77\n2770 77\n660 77\n", "for {source}");
    }
}

#[test]
fn a_destinations_default_acl_is_inherited_there_and_nowhere_else() {
    let node = Node::serving("auto");
    run_in(&node.data, "mkdir -p shared/deeper plain; touch shared/file shared/deeper/file plain/file");
    let copy = node.scratch().join("copy");
    run_in(node.scratch(), "mkdir -p copy/shared; setfacl -d -m u:1234:rx copy/shared");
    node.pts(&["copy", &node.url(""), copy.to_str().unwrap()]).expect(0, &[]);
    let admitted =
        run_in(&copy, "for f in $(find . -type f | sort); do getfacl -n $f | grep -q ^user:1234 && echo $f || :; done");
    assert_eq!(admitted, "./shared/deeper/file\n./shared/file\n");
}

#[test]
fn a_priority_file_does_not_overtake_the_closing_of_its_directory() {
    let pair = Pair::running("auto", "PRIORITY=beat,BANDWIDTH_LIMIT=4MB/s");
    pair.cost_of(|| pair.master.write("dir/public", "x"));
    pair.master.put("bulk", data::noise(1, 4 * MIB));
    run_in(&pair.master.data, "chmod 700 dir; echo secret >dir/beat");
    eventually("it arrives", || pair.replica.read("dir/beat").is_some());
    assert_eq!(mode(pair.replica.path("dir")), "700");
}
