//! Tests where `pts copy` is more careful than rsync with rsync's flags, and what rsync cannot be compared with.

use std::fs::File;

use serde_json::{Value, json};

use crate::rig::mounts::Mounted;
use crate::rig::{MIB, Node, Outcome};

/// Runs bash, which stops at a failure. `$W` is the daemon's URL, `$D` its directory, and `names` lists a tree.
pub fn run(node: &Node, lines: &str) -> Outcome {
    node.shell(&format!(
        "set -e -o pipefail; export XDG_CACHE_HOME=$PWD/cache; W=pts://{}; D='{}'
        names() {{ echo $(find \"$1\" -mindepth 1 -printf '%P\\n' | LC_ALL=C sort); }}
        {lines}",
        node.address(),
        node.data.display()
    ))
}

#[track_caller]
pub fn output(node: &Node, lines: &str) -> String {
    run(node, lines).expect(0, &[]).stdout.trim_end().into()
}

#[test]
fn delete_holds_back_when_in_doubt() {
    let node = Node::serving("auto");
    output(&node, "mkdir -p $D/{src,empty,dst/dir}; cd $D; touch src/new dst/{old,dir/inner}");
    for (from, to) in [("$D", "$D"), ("$D", "$W"), ("$W", "$D")] {
        let copy = |words: &str| run(&node, &format!("F={from}; pts copy --delete {words} {to}/dst"));
        copy("$F/empty/").expect(3, &["--allow-empty-source"]);
        copy("-n $F/src/").expect(0, &["delete  ", "old\n", "dir/inner\n", "3 would be deleted"]);
        assert_eq!(output(&node, "names $D/dst"), "dir dir/inner old");
        copy("$F/src/ $F/absent").expect(3, &["nothing is deleted"]);
        copy("--max-delete 0 $F/src/").expect(3, &["kept 3 more"]);
        assert_eq!(output(&node, "names $D/dst"), "dir dir/inner new old");
        copy("--max-delete 1 $F/src/").expect(3, &["kept 2 more", "1 deleted"]);
        copy("-v --allow-empty-source $F/empty/").expect(0, &["deleted ", "3 deleted"]);
        assert_eq!(output(&node, "cd $D; names dst; mkdir dst/dir; touch dst/{old,dir/inner}"), "");
    }
    let dated = "cd $D; for day in 1 2; do touch dst/$day; pts copy -q --delete --backup-dir was/$day src/ dst; done";
    output(&node, dated);
    assert_eq!(output(&node, "cd $D; names dst/was; mkdir dst/dir"), "1 1/1 1/dir 1/dir/inner 1/old 2 2/2");
    run(&node, "cd $D; pts copy --delete dst/dir/ dst").expect_one_line(1, &["lies in the destination"]);
    assert_eq!(
        output(&node, "cd $D; for _ in 1 2; do pts copy -q --delete src/ src/in; done; names src"),
        "in in/new new"
    );
}

#[test]
fn nothing_is_deleted_after_a_read_error() {
    let mut node = Node::new("west", "auto", None);
    output(&node, "cd $D; mkdir -p src/closed dst/closed; touch src/file dst/old dst/closed/inner; chmod 0 src/closed");
    node.become_ordinary_user();
    node.start();
    run(&node, "pts copy --delete $W/src/ $D/dst").expect(3, &["closed", "nothing is deleted"]);
    assert_eq!(output(&node, "chmod 700 $D/dst/closed; names $D/dst"), "closed closed/inner file old");
}

#[test]
fn a_source_is_removed_only_if_its_copy_can_replace_it() {
    let node = Node::serving("auto");
    for (from, to) in [("$D", "$D"), ("$D", "$W"), ("$W", "$D")] {
        output(
            &node,
            "cd $D; rm -rf src dst; mkdir src dst; for f in src/{open,done,there} dst/there; do echo $f >$f; done",
        );
        let moving = format!("pts copy --remove-source-files {from}/src/");
        run(&node, &format!("{moving} {to}/src")).expect(3, &["one file"]);
        output(&node, &format!("{moving} -n {to}/dst"));
        assert_eq!(output(&node, "names $D/src"), "done open there");
        let _writer = File::options().append(true).open(node.path("src/open")).unwrap();
        run(&node, &format!("{moving} --ignore-existing {to}/dst")).expect(3, &["open for writing"]);
        assert_eq!(output(&node, "cd $D; names src; cat dst/*"), "open there\nsrc/done\nsrc/open\ndst/there");
    }
}

#[test]
#[ignore = "needs root"]
fn other_file_systems_are_neither_entered_nor_emptied() {
    let node = Node::new("west", "auto", None);
    let _mounts = ["src/here", "dst/there"].map(|name| Mounted::tmpfs("size=1m", &node.path(name)));
    let lines = "cd $D; mkdir dst/here; touch src/{file,here/inner} dst/{old,here/mine,there/inner}
        pts copy -qx --delete src/ dst; names dst";
    assert_eq!(output(&node, lines), "file here here/mine there there/inner");
}

#[test]
fn wildcards_in_a_remote_source_are_expanded() {
    let node = Node::serving("auto");
    let lines = "mkdir $D/d{1,2}; touch $D/d1/{a.log,.b.log,c.txt} $D/d2/{e.log,'[x]',x}
        pts copy -q \"$W/d?/*.log\" \"$W/d2/[x]\" out; names out";
    assert_eq!(output(&node, lines), "[x] a.log e.log");
    run(&node, "pts copy \"$W/d1/*.csv\" out").expect_one_line(1, &["none that matches"]);
}

#[test]
fn rsyncs_other_flags_are_refused_by_name() {
    let node = Node::new("west", "auto", None);
    output(&node, "mkdir src; touch src/file");
    for (flags, words) in [
        ("--inplace", "rsync's --inplace"),
        ("--delete-before", "use --delete"),
        ("--info=progress2", "rsync's --info; use -v"),
        ("-avK", "rsync's -K"),
        ("--no-perms", "--chmod"),
        ("--delte", "did you mean --delete"),
        ("-avP", "-P takes the port"),
        ("-P -a", "-P takes the port"),
        ("-Pav", "-P takes the port"),
        ("-ai", "-i takes a private key"),
        ("-b", "--backup-dir"),
        ("--files-from=- --exclude-from=-", "stdin can give only one list"),
    ] {
        run(&node, &format!("pts copy {flags} src/ dst")).expect_one_line(2, &[words]);
    }
    run(&node, "test ! -e dst; pts copy -avrzHAXSch --partial --progress --bwlimit=1.5m --stats src/ dst")
        .expect(0, &["sent    file", "Number of regular files transferred: 1"]);
}

#[test]
fn each_snapshot_shares_what_has_not_changed() {
    let node = Node::serving("auto");
    // A file is remembered only once its times have settled.
    output(&node, "mkdir -p $D/src/dir; for n in {1..40}; do echo $n >$D/src/dir/$n; done; sleep 0.1");
    for (name, from, to, mode) in [("local", "$D", "$D", 700), ("push", "$D", "$W", 710), ("pull", "$W", "$D", 711)] {
        let lines = format!(
            "snapshot() {{ pts copy -q --link-dest ../$1 {from}/src/ {to}/{name}/$2; diff -r $D/src $D/{name}/$2; }}
            mkdir -p $D/{name}/0; snapshot 0 1; snapshot 1 2
            echo {name} >$D/src/dir/7; chmod {mode} $D/src/dir/8
            snapshot 2 3; cd $D/{name}
            test $(stat -c %y 3/dir | tr -d ' ') = $(stat -c %y ../src/dir | tr -d ' ')
            echo $(find 3 -type f -links 3 | wc -l) $(find 3 -type f -links 1 | sort)"
        );
        assert_eq!(output(&node, &lines), "38 3/dir/7 3/dir/8", "{name}");
    }
}

#[test]
fn a_dry_run_looks_into_the_snapshot_for_a_destination_that_is_not_made_yet() {
    let node = Node::serving("auto");
    output(&node, "cd $D; mkdir src; echo 1 | tee src/{same,changed}; pts copy src/ old; echo 2 >src/changed");
    for (places, expected) in [
        ("$D/src/ $D/new", json!(["changed"])),
        ("$D/src/ $W/new", json!(["new", "new/changed"])),
        ("$W/src/ $D/new", json!(["changed"])),
    ] {
        let listed = output(&node, &format!("pts copy -n --json --link-dest=../old {places}; test ! -e $D/new"));
        assert_eq!(serde_json::from_str::<Value>(&listed).unwrap()["would_send"], expected, "{places}");
    }
    assert_eq!(output(&node, "cd $D; HOME=$D pts copy -q '--link-dest=~/old' src/ new; stat -c %h new/same"), "2");
    run(&node, "pts copy '--backup-dir=~west/old' $D/src/ $D/refused").expect_one_line(1, &["~USER"]);
    run(&node, "pts copy '--backup-dir=~/old' $D/src/ $W/refused").expect_one_line(1, &["no ~"]);
    assert!(!node.data.join("refused").exists());
}

#[test]
fn a_snapshot_shares_files_with_holes_or_with_several_names() {
    let node = Node::serving("auto");
    let lines = "cd $D; mkdir src; cd src; echo 1 >one; ln one two; seq 20000 >head; truncate -s 20M head hole filled
        cp -a . ../old; printf x | dd of=../old/filled bs=1 seek=9000000 conv=notrunc; touch -r filled ../old/filled";
    output(&node, lines);
    for (name, from, to) in [("local", "$D", "$D"), ("push", "$D", "$W"), ("pull", "$W", "$D")] {
        let report = output(&node, &format!("pts copy --json --link-dest=../old {from}/src/ {to}/{name}"));
        assert_eq!(serde_json::from_str::<Value>(&report).unwrap()["files_sent"], 1, "{name}");
        let unshared = format!("cd $D; diff -r src {name}; find {name} -type f -links 1 -printf %P");
        assert_eq!(output(&node, &unshared), "filled", "{name}");
    }
}

#[test]
fn holes_are_not_counted_as_bytes_sent() {
    let node = Node::new("west", "auto", None);
    let report = output(&node, "cd $D; truncate -s 900K hole; pts copy --json hole copy; cmp hole copy");
    assert_eq!(serde_json::from_str::<Value>(&report).unwrap()["raw_bytes"], 0);
}

#[test]
fn what_is_in_the_way_stays_in_reach_if_it_may_not_be_deleted() {
    let node = Node::new("west", "auto", None);
    output(&node, "mkdir -p src dst/name; echo new >src/name; echo old >dst/name/inner");
    run(&node, "pts copy --delete --max-delete 0 src/ dst").expect(3, &[".nzptsown-deleted-"]);
    assert_eq!(output(&node, "cat dst/name dst/.nzptsown-deleted-*/inner"), "new\nold");
    assert_eq!(output(&node, "pts copy -q --delete src/ dst; names dst"), "name");
}

#[test]
#[ignore = "needs root"]
fn a_source_that_fstab_would_mount_is_not_mirrored_while_it_is_bare() {
    let node = Node::new("west", "auto", None);
    let lines = r#"mkdir -p src/disk dst/disk; touch src/file dst/disk/old; echo "none $PWD/src/disk tmpfs" >fstab"#;
    output(&node, lines);
    let copy = |first: &str| {
        run(&node, &format!("unshare -m sh -ec 'mount --bind fstab /etc/fstab; {first}; pts copy --delete src/ dst'"))
    };
    copy("true").expect(3, &["not mounted"]);
    assert_eq!(output(&node, "names dst"), "disk disk/old file");
    copy("mount -t tmpfs none src/disk").expect(0, &["1 deleted"]);
}

#[test]
#[ignore = "needs root"]
fn a_local_copy_clones_where_it_can_and_counts_every_byte() {
    let node = Node::new("west", "auto", None);
    output(&node, "truncate -s 320M image; mkfs.xfs -q -m reflink=1 image");
    let _mount = Mounted::new(&format!("mount -o loop '{}/image'", node.scratch().display()), &node.path("xfs"));
    // Only a file whose times have settled is left to the kernel.
    output(&node, "cd $D/xfs; mkdir src; head -c 3M /dev/urandom >src/large; echo 123 >src/small; sleep 0.1");
    let report: Value = serde_json::from_str(&output(&node, "cd $D/xfs; pts copy --json src/ dst")).unwrap();
    assert_eq!(report["raw_bytes"], 3 * MIB + 4);
    output(
        &node,
        "cd $D/xfs; diff -r src dst; diff <(xfs_io -c fiemap src/large | tail +2) <(xfs_io -c fiemap dst/large | tail +2)",
    );
}
