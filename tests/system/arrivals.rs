//! Tests `ON_ARRIVAL` and `pts events` with real daemons and real hooks.

use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::process::Stdio;

use serde_json::Value;

use crate::rig::proxy::Proxy;
use crate::rig::{MIB, Node, Pair, data, eventually, trees};

/// The hook runs `lines` of bash in the replica's scratch directory.
fn pair_with_hook(params: &str, lines: &str) -> Pair {
    let mut pair = Pair::new("auto", params);
    pair.replica.set(&format!("ON_ARRIVAL={} --table 'two words'", pair.replica.script("hook", lines)));
    fs::create_dir(pair.replica.scratch().join("loaded")).unwrap();
    pair.start();
    pair.master.wait();
    pair
}

const NOTE_IT: &str = r#"basename "$3" >>ran"#;
const LOAD_IT: &str = r#"mv "$3" loaded/ && basename "$3" >>ran"#;
const AWAIT_GO: &str = "touch began; while [ ! -e go ] && [ -e home ]; do sleep 0.02; done";

#[track_caller]
fn await_idle_hook(replica: &Node) {
    eventually("the hook has nothing to do", || replica.status()["hook"]["pending"] == 0);
}

#[test]
fn the_hook_runs_in_order_for_finished_files_only() {
    let Pair { master, replica } = &pair_with_hook("WHOLE_FILES=*.csv,EXCLUDE=*.tmp", NOTE_IT);
    master.put("large", data::noise(1, 9 * MIB));
    master.append("log", "a line\n");
    master.write_by_child("closed.csv", "rows");
    master.write("draft.tmp", "rows");
    master.rename("draft.tmp", "renamed");
    master.wait();
    master.rename("log", "log.1");
    master.shell("chmod 600 home/data/large").expect(0, &[]);
    master.wait();
    await_idle_hook(replica);
    assert_eq!(replica.lines("ran"), ["large", "closed.csv", "renamed", "log.1"]);
    assert_eq!(replica.events(), replica.lines("ran"));
}

#[test]
fn a_path_reaches_the_hook_as_one_argument_and_no_shell_reads_it() {
    let Pair { master, replica } = &pair_with_hook("WHOLE_FILES=*", r#"printf '%s\0' "$@" >arguments"#);
    let name = OsStr::from_bytes(b"-r $(touch injected); `x` \"'\n\x1b[2J\xff*");
    master.write_by_child(name, "rows");
    master.wait();
    await_idle_hook(replica);
    let expected = [b"--table\0two words\0", replica.path(name).as_os_str().as_bytes(), b"\0"].concat();
    assert_eq!(fs::read(replica.scratch().join("arguments")).unwrap(), expected);
    for text in [replica.log("hook.log"), replica.pts(&["events"]).stdout, replica.pts(&["events", "--json"]).stdout] {
        assert!(text.lines().count() == 1 && !text.contains('\x1b'), "{text}");
    }
    let event: Value = serde_json::from_str(&replica.pts(&["events", "--json"]).stdout).unwrap();
    assert_eq!(event["path_hex"], hex::encode(name.as_bytes()));
    for (command, cause) in [("cat | wc", "shell"), ("no-such-loader", "no program"), ("load 'a", "quote")] {
        let refused = replica.run("ptsconfigure", &["-param", &format!("ON_ARRIVAL={command}")]);
        assert!(refused.code != 0 && refused.stderr.contains(cause), "{refused:?}");
    }
}

#[test]
fn a_failing_hook_is_shown_and_retried_and_holds_up_only_later_hooks() {
    let lines = format!("[ -e go ] || {{ echo 'the database is down' >&2; exit 7; }}; {NOTE_IT}");
    let pair = pair_with_hook("", &lines);
    let Pair { master, replica } = &pair;
    master.put("first", "");
    master.put("second", "");
    pair.converge();
    eventually("status tells", || replica.pts(&["status"]).stdout.contains("the database is down"));
    assert_eq!(replica.status()["hook"]["pending"], 2);
    replica.pts(&["status", "--check", "--max-lag", "0"]).expect(1, &["ON_ARRIVAL", "first"]);
    fs::write(replica.scratch().join("go"), "").unwrap();
    await_idle_hook(replica);
    assert_eq!(replica.lines("ran"), ["first", "second"]);
}

#[test]
fn a_consumed_file_is_neither_sent_nor_run_again() {
    let mut pair = pair_with_hook("WHOLE_FILES=*.csv", LOAD_IT);
    pair.master.write_by_child("load.csv", data::noise(1, 3 * MIB));
    pair.master.wait();
    await_idle_hook(&pair.replica);
    pair.replica.crash();
    pair.master.crash();
    pair.master.wait();
    pair.master.stop();
    fs::remove_file(pair.master.home.join("state/index.redb")).unwrap();
    pair.master.start();
    let Pair { master, replica } = &pair;
    master.wait();
    master.pts(&["verify", "--repair"]).expect(0, &[]);
    assert!(!replica.path("load.csv").exists());
    assert_eq!(replica.lines("ran"), ["load.csv"]);
    assert_eq!(replica.received(), 0);

    master.write_by_child("load.csv", "the next day's");
    master.wait();
    await_idle_hook(replica);
    assert_eq!(replica.lines("loaded/load.csv"), ["the next day's"]);
    master.pts(&["prune", "--older-than", "0"]).expect(0, &[]);
    assert!(!master.path("load.csv").exists());
}

#[test]
fn a_hook_that_outlives_its_daemon_is_not_run_twice() {
    let mut pair = pair_with_hook("", &format!("{AWAIT_GO}; {LOAD_IT}"));
    pair.master.put("first", "rows");
    pair.master.put("second", "rows");
    eventually("the hook has begun", || pair.replica.scratch().join("began").exists());
    pair.converge();
    pair.replica.crash();
    eventually("the new daemon waits", || pair.replica.pts(&["status"]).stdout.contains("still running"));
    fs::write(pair.replica.scratch().join("go"), "").unwrap();
    await_idle_hook(&pair.replica);
    pair.master.wait();
    assert_eq!(pair.replica.lines("ran"), ["first", "second"]);
    assert!(!pair.replica.path("first").exists());
}

#[test]
fn kills_and_cuts_make_the_hook_skip_and_repeat_nothing() {
    let mut pair = pair_with_hook("WHOLE_FILES=*.csv", LOAD_IT);
    let link = Proxy::plain(&pair.replica);
    pair.master.set(&format!("SUBORDINATES={}", link.address()));
    let mut random = fastrand::Rng::with_seed(3);
    let mut names = Vec::new();
    for round in 0..12 {
        for _ in 0..5 {
            let name = format!("{:02}.csv", names.len());
            let rows = data::noise(round, random.usize(..MIB));
            if random.bool() {
                pair.master.put(&name, rows)
            } else {
                pair.master.write_by_child(&name, rows)
            }
            names.push(name);
        }
        link.set_cut(round % 4 == 0);
        match round % 4 {
            1 => pair.master.crash(),
            2 | 3 => {
                let enough = names.len() - random.usize(..8);
                eventually("the hook is under way", || pair.replica.lines("ran").len() >= enough);
                pair.replica.crash();
            }
            _ => {}
        }
    }
    pair.master.wait();
    await_idle_hook(&pair.replica);
    assert_eq!(pair.replica.lines("ran"), pair.replica.events());
    let mut ran = pair.replica.lines("ran");
    ran.sort();
    assert_eq!(ran, names);
    trees::assert_same_files(&pair.master.data, &pair.replica.scratch().join("loaded"));
}

#[test]
fn a_file_that_a_failed_hook_took_away_is_sent_again() {
    let lines = format!(r#"[ -e failed ] || {{ touch failed; rm "$3"; exit 1; }}; {LOAD_IT}"#);
    let Pair { master, replica } = &pair_with_hook("", &lines);
    master.put("load", "rows");
    eventually("the file is loaded", || replica.lines("loaded/load") == ["rows"]);
    master.wait();
    await_idle_hook(replica);
    assert_eq!(replica.lines("ran"), ["load"]);
}

#[test]
fn a_file_that_grew_under_the_hook_is_not_consumed() {
    let pair = pair_with_hook("", &format!(r#"cp "$3" loaded/; {AWAIT_GO}; rm "$3""#));
    let Pair { master, replica } = &pair;
    master.put("log", "first\n");
    eventually("the hook has read it", || replica.scratch().join("began").exists());
    master.append("log", "second\n");
    master.wait();
    fs::write(replica.scratch().join("go"), "").unwrap();
    await_idle_hook(replica);
    master.wait();
    assert_eq!(replica.read("log").unwrap(), b"first\nsecond\n");
}

#[test]
fn a_consumed_file_that_is_only_touched_is_not_run_again() {
    let mut pair = pair_with_hook("WHOLE_FILES=*.csv", LOAD_IT);
    let settle = |pair: &Pair| {
        pair.master.wait();
        await_idle_hook(&pair.replica);
        pair.replica.lines("ran").len()
    };
    pair.master.write_by_child("load.csv", "rows");
    assert_eq!(settle(&pair), 1);
    pair.master.shell("touch home/data/load.csv").expect(0, &[]);
    assert_eq!(settle(&pair), 1);
    pair.master.stop();
    data::set_mtime(&pair.master.path("load.csv"), data::days_ago(1));
    pair.master.start();
    assert_eq!(settle(&pair), 1);
    pair.master.pts(&["verify"]).expect(0, &[]);
    assert!(!pair.replica.path("load.csv").exists());

    pair.master.write_by_child("load.csv", "rows");
    assert_eq!(settle(&pair), 2);
    pair.master.stop();
    pair.master.write_by_child("load.csv", "ROWS");
    pair.master.start();
    assert_eq!(settle(&pair), 3);
}

#[test]
fn a_new_version_waits_for_the_running_hook_and_holds_up_nothing_else() {
    let replacements = ["echo new >load.csv", "echo new >draft; sleep 0.2; mv draft load.csv"];
    std::thread::scope(|scope| {
        for replace in replacements {
            scope.spawn(move || {
                let hook = format!(r#"{AWAIT_GO}; cat "$3" >>ran; rm "$3""#);
                let pair = pair_with_hook("WHOLE_FILES=*.csv", &hook);
                let Pair { master, replica } = &pair;
                master.write_by_child("load.csv", "old\n");
                eventually("the hook has begun", || replica.scratch().join("began").exists());
                master.shell(&format!("cd home/data; {replace}")).expect(0, &[]);
                master.pts(&["wait"]).expect(3, &["load.csv", "ON_ARRIVAL is running"]);
                master.write("marker", "marker");
                replica.await_file("marker", "marker");
                fs::write(replica.scratch().join("go"), "").unwrap();
                eventually("both have run", || replica.lines("ran").len() >= 2);
                master.wait();
                await_idle_hook(replica);
                assert_eq!(replica.lines("ran"), ["old", "new"]);
                assert!(replica.kept().is_empty() && !replica.path("draft").exists());
            });
        }
    });
}

#[test]
fn no_link_is_put_on_the_way_to_the_hooks_file() {
    let pair = pair_with_hook("EXCLUDE=*.tmp", AWAIT_GO);
    let Pair { master, replica } = &pair;
    master.put("load", "rows");
    eventually("the hook has begun", || replica.scratch().join("began").exists());
    std::os::unix::fs::symlink("../set.key", master.path("link.tmp")).unwrap();
    master.rename("link.tmp", "load");
    master.await_problem("ON_ARRIVAL is running");
    assert_eq!(replica.read("load").unwrap(), b"rows");
    fs::write(replica.scratch().join("go"), "").unwrap();
    pair.converge();
}

#[test]
fn a_file_from_before_the_first_hook_is_still_looked_after() {
    let mut pair = Pair::running("auto", "");
    pair.master.put("load", "rows");
    pair.master.wait();
    pair.replica.stop();
    pair.replica.set("ON_ARRIVAL=rm");
    pair.replica.remove("load");
    pair.replica.start();
    pair.converge_by_waiting();
}

#[test]
fn events_are_followed_from_a_position() {
    let mut pair = Pair::running("auto", "");
    pair.master.put("first", "1");
    pair.master.put("second", "22");
    pair.master.wait();
    pair.replica.crash();
    let Pair { master, replica } = &pair;
    let parse = |line: &str| serde_json::from_str::<Value>(line).unwrap();
    let first = parse(replica.pts(&["events", "--json"]).stdout.lines().next().unwrap());
    let since = first["position"].to_string();
    let mut command = replica.command("pts", &["events", "--json", "--follow", "--since", &since]);
    let mut follower = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut events = BufReader::new(follower.stdout.take().unwrap()).lines().map(|line| parse(&line.unwrap()));
    let second = events.next().unwrap();
    assert_eq!((&second["path"], &second["size"]), (&"second".into(), &2.into()));
    master.put("third", "");
    assert_eq!(events.next().unwrap()["path"], "third");
    replica.pts(&["events", "--since", &u64::MAX.to_string()]).expect_one_line(1, &["not been given out"]);
    master.pts(&["events"]).expect_one_line(1, &["master"]);
    pair.replica.stop();
    assert_eq!(follower.wait().unwrap().code(), Some(1));
}

#[test]
fn a_subordinate_prunes_only_what_its_master_no_longer_has() {
    let pair = pair_with_hook("", r#"[ "${3##*/}" != unloaded ]"#);
    let Pair { master, replica } = &pair;
    for name in ["old/pruned", "deleted", "edited", "still-there", "young"] {
        master.write(name, name);
    }
    master.put("unloaded", "");
    master.wait();
    replica.write("local", "a person's");
    for name in ["old/pruned", "deleted", "edited", "still-there", "unloaded"] {
        data::set_mtime(&master.path(name), data::days_ago(9));
    }
    master.pts(&["prune", "old", "--older-than", "7d"]).expect(0, &[]);
    master.wait();
    ["deleted", "edited", "young", "unloaded"].into_iter().for_each(|name| master.remove(name));
    master.wait();
    replica.write("edited", "a person's");
    ["edited", "local"].into_iter().for_each(|name| data::set_mtime(&replica.path(name), data::days_ago(9)));

    replica.pts(&["prune", "--older-than", "7d", "--dry-run"]).expect(0, &["old/pruned", "deleted"]);
    assert!(replica.path("deleted").exists());
    replica.pts(&["prune", "--older-than", "7d"]).expect(0, &["changed on this node", "ON_ARRIVAL"]);
    let is_left = ["old/pruned", "deleted", "edited", "local", "still-there", "young", "unloaded"]
        .map(|name| replica.path(name).exists());
    assert_eq!(is_left, [false, false, true, true, true, true, true]);
}
