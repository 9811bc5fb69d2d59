//! Tests `WHOLE_FILES` with real daemons and real writers.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;

use crate::rig::proxy::Proxy;
use crate::rig::{MIB, Node, Pair, data, eventually, on_both_backends};

on_both_backends!(a_whole_file_travels_while_it_is_written_and_shows_when_it_is_closed);

/// Returns once all that happened before has reached the replica.
fn pass_a_marker(pair: &Pair, marker: &str) {
    pair.master.write(marker, marker);
    pair.replica.await_file(marker, marker);
}

fn a_whole_file_travels_while_it_is_written_and_shows_when_it_is_closed(backend: &str) {
    let pair = Pair::running(backend, "WHOLE_FILES=*.csv");
    let Pair { master, replica } = &pair;
    let rows = data::noise(1, 12 * MIB + 7);
    let mut writer = File::create(master.path("load.csv")).unwrap();
    writer.write_all(&rows[..10 * MIB + 5]).unwrap();
    eventually("the bytes have gone ahead", || replica.received() >= 10 * MIB);
    pass_a_marker(&pair, "marker");
    assert!(!replica.path("load.csv").exists());
    assert_eq!(master.status()["open_files"][0], "load.csv");
    master.pts(&["wait", "load.csv", "--timeout", "90"]).expect(3, &["load.csv", "not closed"]);
    master.wait();

    writer.write_all(&rows[10 * MIB + 5..]).unwrap();
    drop(writer);
    pair.converge();
    assert!(replica.received() < 13 * MIB, "what went ahead was sent again");
    assert_eq!(replica.events(), ["load.csv"]);
}

#[test]
fn a_space_between_patterns_is_refused() {
    let node = Node::new("east", "auto", None);
    node.run("ptsconfigure", &["-param", "WHOLE_FILES=*.csv *.dat"]).expect_one_line(2, &["one pattern or several"]);
    node.set("WHOLE_FILES=*.csv, daily\\ load*");
}

#[test]
fn bytes_that_went_ahead_and_were_then_rewritten_do_not_show() {
    let pair = Pair::running("auto", "WHOLE_FILES=*.csv");
    let mut writer = File::create(pair.master.path("load.csv")).unwrap();
    writer.write_all(&data::noise(1, 6 * MIB)).unwrap();
    eventually("the bytes have gone ahead", || pair.replica.received() >= 6 * MIB);
    writer.write_all_at(b"a header", 0).unwrap();
    writer.set_len(3 * MIB as u64 + 9).unwrap();
    drop(writer);
    pair.converge();
}

#[test]
fn an_open_file_stays_hidden_through_kills_and_cuts() {
    let mut pair = Pair::new("auto", "WHOLE_FILES=*.csv");
    let link = Proxy::plain(&pair.replica);
    pair.master.set(&format!("SUBORDINATES={}", link.address()));
    pair.start();
    let mut writer = File::create(pair.master.path("load.csv")).unwrap();
    for round in 0..3 {
        writer.write_all(&data::noise(round, 2 * MIB + 11)).unwrap();
        match round {
            0 => pair.master.crash(),
            1 => pair.replica.crash(),
            _ => {
                link.set_cut(true);
                eventually("the link is down", || pair.master.peer("connected") == false);
                link.set_cut(false);
            }
        }
        pass_a_marker(&pair, &format!("marker{round}"));
        assert!(!pair.replica.path("load.csv").exists());
    }
    pair.master.kill();
    drop(writer);
    pair.master.start();
    pair.converge();
    assert_eq!(pair.replica.events().iter().filter(|path| *path == "load.csv").count(), 1);
}

#[test]
fn the_last_of_two_writers_ends_a_file_and_the_old_version_stays_until_then() {
    let pair = Pair::running("auto", "WHOLE_FILES=*.csv");
    let Pair { master, replica } = &pair;
    master.write_by_child("load.csv", "old\n");
    pair.converge();
    let mut first = File::create(master.path("load.csv")).unwrap();
    first.write_all(b"new\n").unwrap();
    master.append("load.csv", "from another writer\n");
    pass_a_marker(&pair, "marker");
    assert_eq!(replica.read("load.csv").unwrap(), b"old\n");
    drop(first);
    pair.converge();
    assert_eq!(replica.events(), ["load.csv", "load.csv"]);
    assert_eq!(replica.kept().len(), 0);
}

#[test]
fn an_open_file_is_hidden_when_its_directory_takes_a_matching_name() {
    let pair = Pair::running("auto", "WHOLE_FILES=ready/*");
    let Pair { master, replica } = &pair;
    master.write("staging/closed", "rows");
    let mut writer = File::create(master.path("staging/open")).unwrap();
    writer.write_all(b"half").unwrap();
    replica.await_file("staging/open", "half");
    master.rename("staging", "ready");
    pass_a_marker(&pair, "marker");
    assert!(replica.path("ready/closed").exists() && !replica.path("ready/open").exists());
    writer.write_all(b" and half").unwrap();
    drop(writer);
    pair.converge();
    let events = replica.events();
    assert_eq!(Vec::from_iter(events.iter().filter(|path| path.starts_with("ready"))), ["ready/closed", "ready/open"]);
}

#[test]
fn whole_files_arrive_in_the_order_of_their_closes() {
    let pair = Pair::running("auto", "WHOLE_FILES=*.csv");
    // bash holds the descriptors, because another test's child could inherit one from this process, and delay its close.
    let script = "exec 3>a.csv 4>b.csv 5>c.csv; echo >&3; echo >&4; echo >&5; exec 4>&-; exec 5>&-; exec 3>&-";
    pair.master.frozen(|| drop(pair.master.shell(&format!("cd home/data; {script}")).expect(0, &[])));
    pair.converge();
    assert_eq!(pair.replica.events(), ["b.csv", "c.csv", "a.csv"]);
}
