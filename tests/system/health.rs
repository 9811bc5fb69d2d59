//! Tests `pts status --check`, and the position that a subordinate shows.

use crate::rig::{MIB, Node, Pair, Trio, data, eventually};

#[track_caller]
fn await_check(node: &Node, options: &[&str], code: i32, words: &str) {
    eventually(&format!("the check says {words:?}"), || {
        let outcome = node.pts(&[&["status", "--check"], options].concat());
        assert!(outcome.stdout.lines().count() == 1 && outcome.stderr.is_empty(), "{outcome:?}");
        outcome.code == code && outcome.stdout.contains(words)
    });
}

#[test]
fn the_check_is_one_line_on_either_role() {
    let mut pair = Pair::new("auto", "BANDWIDTH_LIMIT=20kB/s");
    await_check(&pair.replica, &[], 1, "FAILING: ptsd is not running");
    pair.replica.start();
    await_check(&pair.replica, &[], 1, "no master has connected");
    pair.master.start();
    await_check(&pair.master, &[], 0, "OK: east has 1 subordinate");
    await_check(&pair.replica, &[], 0, "OK: west follows east");
    pair.master.put("slow", data::noise(1, 8 * MIB));
    for node in [&pair.master, &pair.replica] {
        await_check(node, &["--max-lag", "0.5"], 1, "behind");
        await_check(node, &["--max-lag", "1h"], 0, "OK");
    }
    pair.master.set("BANDWIDTH_LIMIT=");
    await_check(&pair.replica, &["--max-lag", "0"], 0, "OK");
    pair.replica.stop();
    await_check(&pair.master, &[], 1, "not connected");
    pair.master.stop();
    pair.replica.start();
    await_check(&pair.replica, &[], 1, "the master east is not connected");
}

#[test]
fn positions_compare_with_the_master_gone() {
    let mut trio = Trio::running("");
    let position = |node: &Node| {
        let own = node.status()["position"].clone();
        (
            own["term"].as_u64().unwrap(),
            own["position"].as_u64().unwrap(),
            own["last_change"].as_str().unwrap().to_owned(),
        )
    };
    trio.east.put("first", "1");
    trio.east.wait();
    assert_eq!(position(&trio.west).1, position(&trio.north).1);
    // North hears entries that the master's crash may lose, and whose positions must not be given out again.
    (0..50).for_each(|number| trio.east.append("log", number.to_string()));
    eventually("north has the log", || trio.north.read("log").is_some_and(|log| log.ends_with(b"49")));
    trio.east.kill();
    trio.north.stop();
    trio.east.start();
    trio.east.put("last", "2");
    trio.east.pts(&["wait", "--on", "west"]).expect(0, &[]);
    trio.east.kill();
    let metrics = format!("{}:22500", trio.north.ip);
    trio.north.set(&format!("METRICS_LISTEN={metrics}"));
    trio.north.start();
    let ahead = position(&trio.west);
    let behind = position(&trio.north);
    assert!(ahead.0 == 1 && behind.0 == 1 && ahead.1 > behind.1 && ahead.2 > behind.2, "{ahead:?} {behind:?}");
    trio.north.pts(&["status"]).expect(0, &[&format!("term 1, position {}; last change {}", behind.1, behind.2)]);
    let page = trio.north.shell(&format!(
        "exec 3<>/dev/tcp/{}; printf 'GET /metrics HTTP/1.0\\r\\n\\r\\n' >&3; cat <&3",
        metrics.replace(':', "/")
    ));
    page.expect(
        0,
        &[&format!("\npts_position {}\n", behind.1), "\npts_term 1\n", "\npts_last_change_timestamp_seconds 1"],
    );
}
