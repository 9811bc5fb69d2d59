//! Tables as their users see them.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};

use crate::copy::sample_tree;
use crate::rig::etcd::Etcd;
use crate::rig::host::{self, Terminal};
use crate::rig::pool::Pool;
use crate::rig::writer::Writer;
use crate::rig::{MIB, Node, data, eventually, trees};
use crate::watching::metrics;

#[test]
fn files_and_directories_come_back_as_they_were() {
    let mut pool = Pool::new(2);
    sample_tree(&pool.file("top/tree"));
    fs::set_permissions(pool.file("top/tree/deep/empty"), fs::Permissions::from_mode(0o500)).unwrap();
    File::create(pool.file("top/empty")).unwrap();
    fs::create_dir(pool.file("top/nothing")).unwrap();
    let sparse = File::create(pool.file("top/sparse")).unwrap();
    sparse.write_all_at(b"middle", 90 * MIB as u64).and_then(|()| sparse.set_len(200 * MIB as u64)).unwrap();
    for name in ["tree", "empty", "nothing", "sparse"] {
        pool.ok(&format!("table put lib.{name} @top/{name}"));
        pool.ok(&format!("table get lib.{name} @out/{name}"));
    }
    trees::assert_same(&pool.file("top"), &pool.file("out"));
    assert!(
        pool.file("out/sparse").metadata().unwrap().blocks() < 100
            && fs::read_dir(pool.file("out")).unwrap().count() == 4
    );

    for number in 0..12 {
        let more = pool.file(&format!("more{number}/deep"));
        fs::create_dir_all(&more)
            .and_then(|()| fs::write(more.join(format!("new{number}")), data::noise(number, 5000)))
            .unwrap();
        pool.ok(&format!("table append lib.tree @more{number}"));
        host::sh(&format!("cp -a '{}' '{}'", more.display(), pool.file("top/tree").display()));
    }
    pool.run("table append lib.tree @more3").expect_one_line(1, &["has a deep/new3 already"]);
    eventually("the appends are merged", || pool.column("tables", "segments")[3].as_u64() < Some(15 + 2 * 8));
    fs::create_dir(pool.file("again")).unwrap();
    let inode = pool.file("again").metadata().unwrap().ino();
    pool.ok("table get lib.tree @again");
    assert_eq!(
        (pool.file("again").metadata().unwrap().ino(), fs::read_dir(pool.file("again")).unwrap().count()),
        (inode, 4)
    );
    trees::assert_same(&pool.file("top/tree"), &pool.file("again"));
    ["tree", "empty", "nothing", "sparse"].iter().for_each(|name| drop(pool.ok(&format!("table drop lib.{name}"))));
    pool.put("lib.last", b"x".into(), "COPIES=0");
    pool.converge();
}

#[test]
fn dates_with_the_marks_of_a_time_come_back() {
    let mut pool = Pool::new(1);
    let row = |row: u32| format!("{row}|{}:{}.{}|AIR|n\n", 1000 + row, 1 + row * 7 % 12, 1 + row * row % 4);
    let rows: String = (0..5000).map(row).collect();
    fs::write(pool.file("rows"), &rows).unwrap();
    assert_eq!(pool.ok("table put lib.t @rows --param COPIES=0").stderr, "");
    pool.tables.insert("lib.t".into(), rows.into());
    pool.ok("pool scrub").expect(0, &["0 damaged"]);
    pool.check_tables();
}

#[test]
fn a_write_through_a_mapping_fails_the_put() {
    let pool = Pool::new(1);
    let throttle = pool.throttle();
    fs::write(pool.file("mapped"), data::noise(1, MIB)).unwrap();
    let mut writer = Writer::mapping(&pool.file("mapped"));
    pool.ok("table put lib.still @mapped --param COPIES=0");

    throttle.slow_down(10_000, 1000);
    std::thread::scope(|scope| {
        let put = scope.spawn(|| pool.run("table put lib.moving @mapped --param COPIES=0"));
        eventually("its beginning has been sent", || throttle.slowed_bytes() > 20_000);
        writer.flip(0);
        throttle.slow_down(10_000, 0);
        put.join().unwrap().expect_one_line(1, &["changed while it was being read"]);
    });
    assert_eq!(pool.column("tables", "name"), ["lib.still"]);
}

#[test]
fn appends_at_the_same_time_all_arrive_whole_and_are_merged() {
    let mut pool = Pool::new(3);
    pool.put("logs.all", Vec::new(), "COPIES=1");
    std::thread::scope(|scope| {
        for writer in 0..4 {
            let pool = &pool;
            scope.spawn(move || {
                for line in 0..10 {
                    fs::write(pool.file(&format!("line{writer}")), format!("{writer} {line}\n")).unwrap();
                    pool.ok(&format!("table append logs.all @line{writer}"));
                }
            });
        }
    });
    let text = String::from_utf8(pool.get("logs.all")).unwrap();
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_by_key(|line| &line[..1]);
    assert_eq!(lines, (0..40).map(|number| format!("{} {}", number / 10, number % 10)).collect::<Vec<_>>());
    eventually("they are merged", || pool.column("tables", "segments")[0].as_u64() < Some(16));
    pool.tables.insert("logs.all".into(), text.into());
    pool.converge();
}

#[test]
fn mistakes_are_named_and_change_nothing() {
    let mut pool = Pool::new(2);
    pool.put("lib.t", data::lineitem(MIB), "COPIES=1");
    fs::create_dir_all(pool.file("dir/inner")).unwrap();
    let cases = [
        ("table put nodot @source", 2, "LIBRARY.NAME"),
        ("table put ../a.b @source", 2, "LIBRARY.NAME"),
        ("table put lib.t @source", 1, "--replace"),
        ("table put lib.u @absent", 1, "No such file"),
        ("table put lib.u @source --param COPIES=2", 1, "needs 3 workers"),
        ("table put lib.u @source --param COPYS=1", 2, "did you mean COPIES"),
        ("table alter lib.t --param COPIES=2", 1, "needs 3 workers"),
        ("table append lib.u @source", 1, "no table lib.u"),
        ("table append lib.t @dir", 1, "only a file"),
        ("table get lib.t @dir", 1, "it is a directory"),
        ("table get lib.t @new/", 1, "ends in a slash"),
        ("table drop lib.u", 1, "no table lib.u"),
        ("pool set COPIES=5", 1, "needs 6 workers"),
        ("pool set REPAIR_AFTER=1,SCALEDOWNMODE=later", 2, "SUSPEND, BACKGROUND"),
        ("pool remove w0", 1, "too few for lib.t"),
        ("pool remove w0 w1", 1, "last workers"),
        ("pool remove w7", 2, "no worker"),
    ];
    let state = |pool: &Pool| {
        (pool.status()["tables"].clone(), pool.status()["settings"].clone(), pool.column("workers", "state"))
    };
    let before = state(&pool);
    for (line, code, words) in cases {
        pool.run(line).expect_one_line(code, &[words]);
    }
    pool.etcd.kill();
    for line in
        ["table put lib.u @source", "table drop lib.t", "table list", "pool remove w0", "pool wait", "pool recover"]
    {
        pool.run(line).expect_one_line(1, &["cannot reach etcd", &pool.etcd.url()]);
    }
    pool.etcd.start();
    pool.converge();
    assert_eq!(state(&pool), before);

    let mut stranger = Node::new("stranger", "auto", None);
    stranger.pts(&["table", "list"]).expect_one_line(2, &["set POOL"]);
    stranger.set(&format!("POOL={}", pool.etcd.url()));
    stranger.pts(&["table", "drop", "lib.t"]).expect_one_line(1, &["different set keys"]);
    stranger.start();
    eventually("it says why it cannot join", || stranger.stderr().contains("different set keys"));
    assert_eq!(state(&pool), before);
}

#[test]
fn tables_come_along_from_embedded_to_etcd_and_back() {
    let mut pool = Pool::new(0);
    let url = format!("POOL={}", pool.etcd.url());
    let bytes = data::lineitem(5 * MIB);
    let mut first = Node::new("first", "auto", Some(&pool.client));
    let [source, back] = ["source", "back"].map(|name| pool.file(name).display().to_string());
    let restart = |node: &mut Node, params: &str| {
        node.run("ptsconfigure", &["-param", params, "-reload"]).expect(1, &["takes a restart"]);
        node.stop();
        node.start();
        eventually("its tables are there", || node.pts(&["table", "get", "lib.t", &back]).code == 0);
    };
    fs::write(&source, &bytes).unwrap();
    first.set("POOL=embedded");
    first.pts(&["table", "list"]).expect_one_line(1, &["start ptsd"]);
    first.start();
    first
        .pts(&["table", "put", "lib.t", &source, "--param", "COPIES=1"])
        .expect_one_line(1, &["POOL=embedded has one"]);
    first.pts(&["table", "put", "lib.t", &source]).expect(0, &[]);
    first.kill();
    fs::remove_file(first.home.join("state/catalogue.redb")).unwrap();
    first.start();
    eventually("the catalogue is rebuilt", || first.pts(&["table", "list"]).stdout.contains("lib.t"));

    restart(&mut first, &url);
    pool.tables.insert("lib.t".into(), bytes);
    assert_eq!(pool.status()["bytes_moved"], 0);
    pool.add("");
    pool.put("lib.u", b"made in etcd".into(), "COPIES=1");
    pool.wait();
    pool.check_tables();
    first.stop();
    first.set("POOL=embedded");
    first.run("ptsd", &[]).expect(1, &["last worker", "pts pool remove w0"]);
    first.set(&url);
    first.start();
    pool.ok("table alter lib.u --param COPIES=0");
    pool.ok("pool remove w0");

    restart(&mut first, "POOL=embedded");
    assert!(fs::read(&back).unwrap() == pool.tables["lib.t"]);
    first.pts(&["table", "drop", "lib.t"]).expect(0, &[]);
    first.pts(&["table", "append", "lib.u", &source]).expect(0, &[]);
    first.stop();
    first.set(&url);
    first.start();
    pool.tables.remove("lib.t");
    pool.tables.get_mut("lib.u").unwrap().extend(b"made in etcd");
    eventually("the old catalogue has caught up", || {
        pool.status()["frozen"].is_null() && pool.column("tables", "name").len() == 1
    });
    pool.check_tables();
}

#[test]
fn etcd_may_ask_for_tls_and_a_login() {
    let mut etcd = Etcd::new();
    let dir = etcd.dir.path().display().to_string();
    let issue = |name: &str, extra: &str| {
        host::sh(&format!(
            "cd '{dir}'; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /O={name} -keyout {name}.key -out {name}.pem {extra} 2>&1"
        ))
    };
    issue("ca", "");
    let leaf =
        format!("-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:{}", etcd.ip);
    ["server", "client"].iter().for_each(|name| drop(issue(name, &leaf)));
    etcd.scheme = "https";
    let options = format!(
        "--client-cert-auth --trusted-ca-file={dir}/ca.pem --cert-file={dir}/server.pem --key-file={dir}/server.key --bcrypt-cost=4"
    );
    etcd.options = options.split(' ').map(String::from).collect();
    etcd.start();
    let control =
        |etcd: &Etcd, line: &str| etcd.control(&format!("--cacert ca.pem --cert client.pem --key client.key {line}"));
    for line in [
        "user add root:top",
        "user add pts:s:cret",
        "role add pts",
        "role grant-permission pts --prefix readwrite /pts/",
        "user grant-role pts pts",
        "auth enable",
    ] {
        control(&etcd, line);
    }
    fs::write(format!("{dir}/login"), "\u{feff}pts:s:cret\r\n").unwrap();
    let node = Node::new("east", "auto", None);
    let unreachable = format!("https://{}:1", etcd.ip);
    let steps = [
        (format!("POOL={unreachable},{}", etcd.url()), "ETCD_CA"),
        (format!("ETCD_CA={dir}/ca.pem"), "ETCD_CERT"),
        (format!("ETCD_CERT={dir}/client.pem,ETCD_KEY={dir}/client.key"), "ETCD_AUTH_FILE"),
    ];
    for (params, cure) in &steps {
        node.set(params);
        node.pts(&["table", "list"]).expect_one_line(1, &[cure]);
    }
    let mut pool =
        Pool::around(etcd, format!("{},ETCD_AUTH_FILE={dir}/login", steps.map(|(params, _)| params).join(",")));
    pool.add("");
    pool.put("lib.t", data::lineitem(9 * MIB), "COPIES=0");
    // A restart forgets the tokens.
    pool.etcd.kill();
    pool.etcd.start();
    pool.add("");
    pool.wait();
    pool.check_tables();
    assert!(pool.loads().iter().all(|load| *load > 0));
}

#[test]
fn the_pool_shows_in_top_and_the_metrics() {
    let mut pool = Pool::new(2);
    pool.put("lib.t", data::lineitem(MIB), "COPIES=1");
    let mut other = pool.workers.pop().unwrap();
    let worker = &pool.workers[0];
    worker.set(&format!("METRICS_LISTEN={}:22500", worker.ip));
    let terminal = Terminal::open(worker, "top");
    terminal.shows(&["2 worker(s) up, 0 down; 1 table(s), 0 short"]);
    other.stop();
    terminal.shows(&["1 worker(s) up, 1 down; 1 table(s), 1 short"]);
    assert!(metrics(worker).contains("pts_pool_tables_short_of_copies 1\n"));
    pool.ok("doctor").expect(0, &["WARN  pool: 1 worker(s) up and 1 down"]);
    pool.run("pool wait --timeout 1").expect(4, &["lib.t", "w1 down"]);
}
