//! A table's files give the access that their source gave, wherever they are written.

use std::fs;
use std::process::Command;

use crate::rig::mounts::Mounted;
use crate::rig::pool::Pool;
use crate::rig::{Outcome, eventually, host};

fn pool() -> Pool {
    let pool = Pool::new(1);
    pool.ok("pool set COPIES=0");
    pool
}

/// Runs a script in the client's scratch directory.
#[track_caller]
fn sh(pool: &Pool, script: &str) -> String {
    host::sh(&format!("cd '{}'; umask 022; {script}", pool.client.scratch().display()))
}

/// Lists the owners, modes, ACLs and `user.` attributes of everything under `top`.
fn access(pool: &Pool, top: &str) -> String {
    sh(pool, &format!("cd {top}; find . | sort | while read -r path; do getfacl -n $path; getfattr -d $path; done"))
}

#[test]
fn acls_and_extended_attributes_come_back() {
    let pool = pool();
    sh(&pool, "mkdir -p in/tree/inner/plain out/filled; cd in; echo rows | tee file tree/own tree/inner/plain/older");
    sh(
        &pool,
        "cd in; chmod 640 file tree/own; setfacl -m u:4321:rwX file tree tree/own; setfacl -dm u:4322:r tree/inner",
    );
    sh(
        &pool,
        "cd in; setfattr -n user.origin -v east file tree tree/own; echo rows >tree/inner/newer; chmod 400 tree/own",
    );
    for name in ["file", "tree"] {
        pool.ok(&format!("table put lib.{name} @in/{name}"));
    }
    // Eight appends are enough to start a merge.
    for number in 0..8 {
        sh(&pool, &format!("echo rows >more{number}; setfacl -m g:4323:r more{number}; cp -a more{number} in/tree"));
        pool.ok(&format!("table append lib.tree @more{number}"));
        pool.ok(&format!("table append lib.file @more{number}"));
    }
    eventually("the parts are merged", || {
        pool.column("tables", "segments").iter().all(|count| count.as_u64() < Some(9))
    });
    for line in ["lib.file @back/file", "lib.tree @back/tree", "lib.tree @out/filled"] {
        assert_eq!(pool.ok(&format!("table get {line}")).stderr, "");
    }
    assert_eq!(access(&pool, "back"), access(&pool, "in"));
    assert_eq!(access(&pool, "out/filled"), access(&pool, "in/tree"));
    assert_eq!(fs::read(pool.file("back/file")).unwrap(), b"rows\n".repeat(9));
}

#[test]
#[ignore = "needs root"]
fn no_privilege_comes_back() {
    let pool = pool();
    sh(&pool, "echo program >file; chmod 6755 file; setfattr -n trusted.role -v admin file");
    pool.ok("table put lib.file @file");
    pool.ok("table get lib.file @back");
    assert_eq!(sh(&pool, "stat -c %a back; getfattr -d -m trusted back"), "755\n");
}

#[test]
#[ignore = "needs root"]
fn a_shared_directory_stays_shared_and_hands_down_its_group_and_acl() {
    let pool = pool();
    sh(&pool, "mkdir -p tree/inner private; echo rows >tree/inner/file; chmod 700 private");
    sh(&pool, "mkdir filled above open; chgrp 4000 filled above; chmod 2770 filled above; chmod 2775 open");
    sh(&pool, "setfacl -dm u:4321:rwX filled above");
    pool.ok("table put lib.tree @tree");
    pool.ok("table get lib.tree @filled");
    pool.ok("table get lib.tree @above/new");
    assert_eq!(sh(&pool, "stat -c '%a %g' filled above"), "2770 4000\n".repeat(2));
    for top in ["filled", "above/new"] {
        assert_eq!(sh(&pool, &format!("stat -c '%a %g' {top}/inner {top}/inner/file")), "2750 4000\n640 4000\n");
        let acls = sh(&pool, &format!("getfacl -n {top}/inner {top}/inner/file"));
        assert!(acls.matches("\nuser:4321:").count() == 2 && acls.contains("default:user:4321:"), "{acls}");
    }

    pool.ok("table put lib.private @private");
    pool.ok("table get lib.private @open");
    assert_eq!(sh(&pool, "stat -c %a open"), "2770\n");
}

#[test]
#[ignore = "needs root"]
fn what_a_file_system_refuses_narrows_the_mode_and_is_said_once() {
    let pool = pool();
    sh(&pool, "mkdir tree; cd tree; echo rows | tee one two acl; ln -s one link; chmod 640 one two; chmod 600 acl");
    sh(&pool, "cd tree; chown -h 4321:4000 one two link; setfacl -m u:4321:rw acl");
    pool.ok("table put lib.tree @tree");
    let _view = Mounted::bindfs("--chown-deny --chgrp-deny --xattr-none", &pool.file("beneath"), &pool.file("view"));
    let said = pool.ok("table get lib.tree @view/tree").stderr;
    for words in ["its owner cannot be set", "its group cannot be set", "its ACL cannot be set"] {
        assert_eq!(said.matches(words).count(), 1, "{said}");
    }
    assert_eq!(sh(&pool, "cd beneath/tree; stat -c %a one two acl; cat link"), "600\n600\n600\nrows\n");
}

#[test]
fn an_ordinary_user_gets_read_only_and_private_directories() {
    let mut pool = pool();
    sh(&pool, "mkdir -p tree/inner; echo rows >tree/inner/file; setfattr -n user.origin -v east tree/inner/file");
    sh(&pool, "chmod 400 tree/inner/file; chmod 500 tree tree/inner; mkdir -m 555 home/filled");
    pool.ok("table put lib.tree @tree");
    sh(&pool, "chmod -R u+w tree");
    pool.client.become_ordinary_user();
    for destination in ["filled", "new"] {
        let mut get = Command::new("env");
        get.args(&pool.client.launcher).arg(pool.client.programs.join("pts")).env("PTS_HOME", &pool.client.home);
        get.args(pool.words(&format!("table get lib.tree @home/{destination}")));
        Outcome::from(get.output().unwrap()).expect(0, &[]);
        let found = sh(
            &pool,
            &format!("cd home/{destination}; find . -printf '%m '; getfattr --only-values -n user.origin inner/file"),
        );
        assert_eq!(found, "500 500 400 east");
    }
}

#[test]
fn a_directory_that_cannot_be_synced_is_still_written() {
    let pool = pool();
    sh(&pool, "mkdir tree; ln -s nowhere tree/link");
    pool.ok("table put lib.tree @tree");
    // The table has no file, so every fsync is a directory's.
    host::with_calls_failing([(libc::SYS_fsync, vec![])].into(), libc::EINVAL, || {
        pool.ok("table get lib.tree @new/back");
    });
    assert_eq!(sh(&pool, "readlink new/back/link"), "nowhere\n");
}
