//! Tests what an operator looks at: top, the metrics, the histograms and the doctor. Runs real daemons.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;

use base64::prelude::*;
use hdrhistogram::serialization::Deserializer;
use hdrhistogram::serialization::interval_log::{IntervalLogIterator, LogEntry};
use serde_json::Value;

use crate::rig::host::{self, Terminal};
use crate::rig::{MIB, Node, Pair, data, eventually};

pub fn scrape(node: &Node, path: &str) -> String {
    let mut stream = TcpStream::connect((node.ip, 22500)).unwrap();
    let mut response = String::new();
    write!(stream, "GET {path} HTTP/1.1\r\nHost: pts\r\n\r\n").unwrap();
    stream.read_to_string(&mut response).unwrap();
    response
}

/// The page, once promtool has passed it.
pub fn metrics(node: &Node) -> String {
    let response = scrape(node, "/metrics");
    let (_, page) = response.split_once("\r\n\r\n").unwrap();
    let page = page.to_owned();
    let file = node.scratch().join("metrics");
    fs::write(&file, &page).unwrap();
    host::sh(&format!("promtool check metrics <'{}'", file.display()));
    page
}

#[test]
fn metrics_pass_promtool_and_follow_the_state_and_the_parameter() {
    let mut pair = Pair::running("auto", "");
    let master = &pair.master;
    let address = pair.replica.address();
    master.set(&format!("METRICS_LISTEN={}:22500", master.ip));
    pair.cost_of(|| master.put("secret name", data::noise(1, MIB)));
    let page = metrics(master);
    assert!(page.contains(&format!("pts_subordinate_raw_bytes_total{{subordinate=\"{address}\"}} {MIB}\n")), "{page}");
    assert!(page.contains("pts_stage_duration_seconds_count{stage=\"send\"} 1\n") && !page.contains("secret"));
    assert!(scrape(master, "/").starts_with("HTTP/1.1 404"));
    pair.replica.kill();
    eventually("it shows as down", || {
        metrics(master).contains(&format!("pts_subordinate_up{{subordinate=\"{address}\"}} 0"))
    });

    let taken = TcpListener::bind((master.ip, 22501)).unwrap();
    let moved = format!("METRICS_LISTEN={}", taken.local_addr().unwrap());
    master.run("ptsconfigure", &["-param", &moved, "-reload"]).expect(1, &["already in use", "METRICS_LISTEN="]);
    metrics(master);
    master.set("METRICS_LISTEN=");
    eventually("it is closed", || TcpStream::connect((master.ip, 22500)).is_err());
}

#[test]
fn the_example_alerts_fire() {
    host::sh(concat!("promtool test rules '", env!("CARGO_MANIFEST_DIR"), "/tests/alerts.yml'"));
}

#[test]
fn histograms_are_in_the_interval_log_format() {
    let pair = Pair::running("auto", "");
    pair.cost_of(|| pair.master.put("file", data::noise(1, 7 * MIB)));
    let log = pair.master.pts(&["histograms"]).expect(0, &["#[StartTime"]).stdout;
    let counts = IntervalLogIterator::new(log.as_bytes()).filter_map(|entry| match entry.unwrap() {
        LogEntry::Interval(interval) if interval.tag().unwrap().as_str() == "send" => {
            let bytes = BASE64_STANDARD.decode(interval.encoded_histogram()).unwrap();
            Some(Deserializer::new().deserialize::<u64, _>(&mut &bytes[..]).unwrap().len())
        }
        _ => None,
    });
    assert_eq!(counts.collect::<Vec<_>>(), [7]);
}

#[test]
fn top_names_the_bottleneck_and_outlives_the_daemon() {
    let mut pair = Pair::running("auto", "BANDWIDTH_LIMIT=200kB/s,COMPRESSION_LEVEL=1");
    pair.master.pts(&["top"]).expect_one_line(2, &["terminal"]);
    let terminal = Terminal::open(&pair.master, "top");
    terminal.shows(&["east", "keeping up"]);
    pair.master.put("load\x1b[2J", data::lineitem(60 * MIB));
    terminal.shows(&["22573: BANDWIDTH_LIMIT", "deflate 1", "waiting on load\\u{1b}[2J", "p99"]);
    pair.replica.kill();
    terminal.shows(&["22573 is down"]);
    pair.master.kill();
    terminal.shows(&["ptsd is not running"]);
    terminal.press("q");
    terminal.shows(&["exit 0"]);
}

#[test]
fn the_doctor_finds_each_fault_and_names_its_cure() {
    let mut pair = Pair::new("auto", "SENDER_THREADS=2");
    let finding = |node: &Node, check: &str, grade: &str, words: &str| {
        let outcome = node.pts(&["doctor", "--json", "--link-rate", "900000gbit"]);
        let findings: Vec<Value> = serde_json::from_str(&outcome.stdout).unwrap();
        let found =
            findings.iter().find(|found| found["check"].as_str().unwrap().ends_with(check)).expect(&outcome.stdout);
        assert!(
            found["grade"] == grade && found.to_string().contains(words) && found["cure"].is_null() == (grade == "ok"),
            "{found}"
        );
        assert!(grade != "failure" || outcome.code == 1);
    };
    finding(&pair.master, "connection", "failure", "start ptsd there");
    let taken = TcpListener::bind((pair.replica.ip, pair.replica.port + 2)).unwrap();
    pair.replica.start();
    finding(&pair.master, " ports", "warning", "22575 is taken");
    drop(taken);
    finding(&pair.master, " ports", "ok", "22573-22575 open");
    finding(&pair.master, "socket buffers", "warning", "tune-host");
    pair.master.pts(&["doctor"]).expect(0, &["round trip", "clock offset", "inotify", "memlock", "0 failure(s)"]);
    assert!(pair.replica.status()["master"].is_null());
    host::without_io_uring(|| finding(&pair.master, "io_uring", "warning", "epoll"));
    pair.replica.pts(&["follow", "north"]).expect(0, &[]);
    finding(&pair.master, "replication", "failure", "pts follow east");
    fs::set_permissions(pair.master.home.join("set.key"), fs::Permissions::from_mode(0o644)).unwrap();
    finding(&pair.master, "key", "failure", "chmod 600");
    fs::remove_dir(&pair.master.data).unwrap();
    finding(&pair.master, "DATA_DIR", "failure", "create or mount");
}
