//! What pts 0.1.0 stored keeps opening. `tests/formats/pool/README.md` describes the samples.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use base64::prelude::*;
use pts::codec::{Codec, Decoder};
use serde_json::{Value, json};

use crate::rig::etcd::Etcd;
use crate::rig::pool::Pool;
use crate::rig::{MIB, Node, eventually, host};

const READABLE_TEXTS: [&str; 5] =
    ["every-form", "plain", "miscoded-short-days", "miscoded-calendar", "miscoded-few-days"];

fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats").join(name)
}

fn text(name: &str) -> Vec<u8> {
    fs::read(sample(&format!("columnar/{name}.txt"))).unwrap()
}

fn unpack(archive: &str, dir: &Path) {
    host::sh(&format!("tar --no-same-owner -xzf '{}' -C '{}'", sample(archive).display(), dir.display()));
}

fn embedded_sample() -> Node {
    let node = Node::new("only", "auto", None);
    node.set("POOL=embedded");
    unpack("pool/embedded.tar.gz", &node.home);
    node
}

fn get(node: &Node, table: &str) -> PathBuf {
    let back = node.scratch().join(table);
    node.pts(&["table", "get", table, back.to_str().unwrap()]).expect(0, &[]);
    back
}

fn check_embedded_tables(node: &Node) {
    for name in READABLE_TEXTS {
        assert!(fs::read(get(node, &format!("text.{name}"))).unwrap() == text(name), "{name}");
    }
    for codec in ["none", "deflate", "zstd", "lz4"] {
        assert!(fs::read(get(node, &format!("codec.{codec}"))).unwrap() == text("plain"), "{codec}");
    }
    let tree = get(node, "files.tree");
    let file = tree.join("inner/file").metadata().unwrap();
    assert_eq!((file.mode() & 0o777, file.mtime(), file.mtime_nsec()), (0o640, 1_700_000_000, 500_000_000));
    assert_eq!(tree.join("inner").metadata().unwrap().mode() & 0o777, 0o750);
    assert_eq!(tree.join("link").read_link().unwrap(), Path::new("inner/file"));
    assert_eq!(fs::read(tree.join("link")).unwrap(), b"first\n");
    assert_eq!(fs::read(tree.join("appended")).unwrap(), b"second\n");
    assert!(fs::read(tree.join("sparse")).unwrap() == [&vec![0; 3 * MIB][..], b"end\n"].concat());
    assert!(tree.join("inner/empty").is_dir());
    let status = node.pts(&["pool", "status"]).expect(0, &["REPAIR_AFTER=7m"]);
    assert!(!status.stdout.contains("files.dropped"));
}

#[test]
fn columnar_payloads_decode() {
    for (name, layout) in [("every-form", 1), ("plain", 0)] {
        let payload = fs::read(sample(&format!("columnar/{name}.payload"))).unwrap();
        let mut back = vec![0; text(name).len()];
        Decoder::default().decode(Codec::Columnar, &payload, &mut back).unwrap();
        assert!(payload[0] == layout && back == text(name), "{name}");
    }
}

#[test]
fn an_embedded_pool_opens_and_takes_appends() {
    let mut node = embedded_sample();
    node.start();
    check_embedded_tables(&node);
    assert!(!node.stderr().contains("restored"), "the catalogue was rebuilt: {}", node.stderr());

    let cut = format!(
        "set -eo pipefail; cp '{}' plain
        pts table get text.plain - --range 10..500 | cmp - <(head -c 500 plain | tail -c +11)
        pts table get codec.zstd - --rows 2..3 | cmp - <(sed -n 2,3p plain)
        pts table get text.plain - --delimiter ' ' --columns 1 | cmp - <(cut -d ' ' -f 1 plain)
        pts table get files.tree - --path appended",
        sample("columnar/plain.txt").display()
    );
    assert_eq!(node.shell(&cut).expect(0, &[]).stdout, "second\n");

    // Enough to be merged with the old part.
    for _ in 0..7 {
        node.pts(&["table", "append", "--raw", "text.plain", sample("columnar/plain.txt").to_str().unwrap()])
            .expect(0, &[]);
    }
    eventually("they are merged", || {
        let tables: Vec<Value> = serde_json::from_str(&node.pts(&["table", "list", "--json"]).stdout).unwrap();
        tables.iter().any(|table| table["name"] == "text.plain" && table["segments"] == 1)
    });
    assert!(fs::read(get(&node, "text.plain")).unwrap() == text("plain").repeat(8));
}

#[test]
fn the_catalogue_is_rebuilt_from_an_old_pool_dir() {
    let mut node = embedded_sample();
    fs::remove_file(node.home.join("state/catalogue.redb")).unwrap();
    node.start();
    eventually("it is rebuilt", || node.stderr().contains("11 had to be restored"));
    check_embedded_tables(&node);
}

#[test]
fn a_table_that_was_miscoded_beyond_repair_is_named() {
    let mut node = embedded_sample();
    node.start();
    let table = "text.miscoded-beyond-repair";
    let back = node.scratch().join("back");
    node.pts(&["table", "get", table, back.to_str().unwrap()]).expect_one_line(1, &[table, "wrongly", "--replace"]);
    assert!(!back.exists());
    let scrub = node.pts(&["pool", "scrub"]).expect(3, &["14 copies reread, 1 damaged", table, "wrongly"]);
    assert_eq!(scrub.stdout.lines().count(), 2);
    node.pts(&["table", "list"]).expect(0, &["UNREADABLE"]);

    let source = sample("columnar/miscoded-beyond-repair.txt");
    node.pts(&["table", "put", table, source.to_str().unwrap(), "--replace"]).expect(0, &[]);
    assert!(fs::read(get(&node, table)).unwrap() == text("miscoded-beyond-repair"));
    node.pts(&["pool", "scrub"]).expect(0, &["0 damaged"]);
}

#[test]
fn a_catalogue_in_etcd_opens_and_its_unfinished_work_is_finished() {
    let mut etcd = Etcd::new();
    etcd.start();
    let params = format!("POOL={}", etcd.url());
    let mut pool = Pool::around(etcd, params.clone());
    unpack("pool/etcd.tar.gz", pool.client.scratch());
    let dump: Value = serde_json::from_slice(&fs::read(pool.file("etcd.json")).unwrap()).unwrap();
    for pair in dump["kvs"].as_array().unwrap() {
        let [key, value] = ["key", "value"].map(|field| BASE64_STANDARD.decode(pair[field].as_str().unwrap()).unwrap());
        pool.etcd.put(str::from_utf8(&key).unwrap(), &value).unwrap();
    }
    pool.ok("pool status")
        .expect(0, &["REBALANCE_LIMIT=50MB/s", "--library text COPIES=2,TABLE_REDIST_UP_POLICY=NOREDIST"]);
    assert_eq!(pool.column("workers", "zone"), ["zone0", "zone1", "zone2"]);
    assert_eq!(pool.column("tables", "redist_up_policy"), ["REBALANCE"]);

    for name in ["w0", "w1", "w2"] {
        let mut worker = Node::new(name, "auto", Some(&pool.client));
        worker.set(&params);
        fs::rename(pool.file(name).join("pool"), worker.home.join("pool")).unwrap();
        worker.start();
        pool.workers.push(worker);
    }
    pool.tables.insert("text.kept".into(), text("plain"));
    pool.converge();
    assert_eq!([&pool.status()["frozen"], &pool.status()["bytes_moved"]], [&Value::Null, &json!(0)]);
}

#[test]
fn a_pool_dir_of_a_later_release_is_refused_and_left_alone() {
    let node = Node::new("only", "auto", None);
    node.set("POOL=embedded");
    let dir = node.home.join("pool");
    fs::create_dir(&dir).unwrap();
    fs::write(dir.join("worker.json"), r#"{"format":2,"worker":[]}"#).unwrap();
    node.run("ptsd", &[]).expect(1, &["format 2", "reads format 1"]);
    assert_eq!(fs::read_dir(dir).unwrap().count(), 1);
}
