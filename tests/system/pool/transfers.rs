//! What the pool's transfers have from the engine: resuming, pacing, parallel streams and a place in the status.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::rig::pool::Pool;
use crate::rig::{MIB, Outcome, data, eventually, trees};

/// So fast that the throttle only counts.
const UNSLOWED: usize = 1 << 30;

fn start(pool: &Pool, line: &str) -> Child {
    let mut command = pool.client.command("pts", &[]);
    command.args(pool.words(line)).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// Runs a command until `is_far_enough`, and then stops it with `signal`.
fn interrupt(pool: &Pool, line: &str, signal: Signal, is_far_enough: impl FnMut() -> bool) {
    let mut running = start(pool, line);
    eventually("it is well under way", is_far_enough);
    kill_process(Pid::from_child(&running), signal).unwrap();
    assert!(!running.wait().unwrap().success(), "it was over before it was stopped");
}

/// The space that files take, which leaves out what was not written yet.
fn used_bytes(files: &[PathBuf]) -> usize {
    use std::os::unix::fs::MetadataExt;
    files.iter().flat_map(|file| file.metadata()).map(|found| found.blocks() as usize * 512).sum()
}

fn staging_dir(dir: &Path) -> PathBuf {
    dir.join(format!(".nzptstmp-{}", rustix::process::geteuid().as_raw()))
}

fn scratch_files(dir: &Path) -> Vec<PathBuf> {
    trees::files_under(&staging_dir(dir))
}

#[test]
fn an_interrupted_put_sends_only_what_is_missing_or_has_changed() {
    let mut pool = Pool::new(1);
    let throttle = pool.throttle();
    for (seed, signal) in [(1, Signal::KILL), (2, Signal::INT)] {
        let mut bytes = data::noise(seed, 40 * MIB);
        fs::write(pool.file("source"), &bytes).unwrap();
        let put = "table put lib.t @source --replace --param COPIES=0";
        let slowly = format!("{put},BANDWIDTH_LIMIT=8MB/s");
        interrupt(&pool, &slowly, signal, || used_bytes(&pool.staged_files(0)) >= 16 * MIB);

        bytes[5] ^= 1;
        fs::write(pool.file("source"), &bytes).unwrap();
        throttle.slow_down(UNSLOWED, 1);
        pool.ok(put);
        let sent_bytes = throttle.slowed_bytes();
        assert!(sent_bytes < 28 * MIB, "{sent_bytes} bytes were sent");
        pool.tables.insert("lib.t".into(), bytes);
        pool.converge();
    }
}

#[test]
fn holders_agree_after_a_resume_whatever_each_had_left() {
    let mut pool = Pool::new(2);
    let bytes = data::lineitem(40 * MIB);
    fs::write(pool.file("source"), &bytes).unwrap();
    let slowly = "table put lib.t @source --param COPIES=1,COMPRESSION_CODEC=lz4,BANDWIDTH_LIMIT=3MB/s";
    let large_files = |worker| {
        let mut files = pool.staged_files(worker);
        files.retain(|file| file.metadata().is_ok_and(|found| found.len() > MIB as u64));
        files.sort();
        files
    };
    interrupt(&pool, slowly, Signal::KILL, || large_files(0).len().min(large_files(1).len()) >= 3);
    // A power cut leaves any of these.
    data::flip_quietly(&large_files(0)[0], 5000);
    fs::File::options().write(true).open(&large_files(1)[1]).unwrap().set_len(700_000).unwrap();

    // Frames that are sent again now differ from those that the other holder has kept.
    assert_eq!(pool.ok("table put lib.t @source --param COPIES=1,COMPRESSION_CODEC=zstd").stderr, "");
    pool.tables.insert("lib.t".into(), bytes);
    pool.ok("pool scrub");
    pool.converge();
}

#[test]
fn an_interrupted_get_fetches_only_what_is_missing_or_wrong() {
    let pool = Pool::new(1);
    let throttle = pool.throttle();
    let source = pool.file("source");
    fs::create_dir_all(source.join("below")).unwrap();
    for number in 0..13 {
        fs::write(source.join(format!("below/{number}")), data::noise(number, 3 * MIB + 77)).unwrap();
    }
    pool.ok("table put lib.t @source --param COPIES=0");
    for (name, signal) in [("killed", Signal::KILL), ("interrupted", Signal::INT)] {
        let get = format!("table get lib.t @{name}");
        let slowly = format!("{get} --param BANDWIDTH_LIMIT=8MB/s");
        let scratch = pool.client.scratch();
        interrupt(&pool, &slowly, signal, || used_bytes(&scratch_files(scratch)) >= 16 * MIB);
        assert!(!pool.file(name).exists());
        let fullest = scratch_files(scratch).into_iter().max_by_key(|file| used_bytes(std::slice::from_ref(file)));
        data::flip_quietly(&fullest.unwrap(), 9);

        throttle.slow_down(UNSLOWED, 1);
        pool.ok(&get);
        let received_bytes = throttle.slowed_bytes();
        assert!(received_bytes < 28 * MIB, "{received_bytes} bytes were received");
        trees::assert_same(&source, &pool.file(name));
        assert_eq!(scratch_files(scratch), [] as [PathBuf; 0]);
    }
}

#[test]
fn a_get_does_not_resume_into_another_tables_leftovers() {
    let mut pool = Pool::new(1);
    fs::create_dir(pool.file("dir")).unwrap();
    fs::write(pool.file("dir/old"), data::noise(1, 24 * MIB)).unwrap();
    pool.ok("table put lib.t @dir --param COPIES=0");
    let slowly = "table get lib.t @back --param BANDWIDTH_LIMIT=4MB/s";
    interrupt(&pool, slowly, Signal::KILL, || used_bytes(&scratch_files(pool.client.scratch())) >= MIB);

    pool.put("lib.t", data::noise(2, 2 * MIB), "COPIES=0");
    pool.check_tables();
    assert_eq!(scratch_files(pool.client.scratch()), [] as [PathBuf; 0]);
}

#[test]
fn a_move_obeys_its_senders_limit_over_several_streams_and_shows_in_its_status() {
    let mut pool = Pool::new(1);
    pool.put("lib.t", data::noise(1, 16 * MIB), "COPIES=0");
    pool.workers[0].set("BANDWIDTH_LIMIT=1500kB/s");
    pool.add("");
    eventually("the limit holds the move back", || {
        let transfer = &pool.workers[0].status()["pool_transfers"][0];
        transfer["kind"] == "move"
            && transfer["to"] == "w1"
            && transfer["streams"].as_u64() >= Some(2)
            && transfer["bottleneck"] == "limit"
    });
    pool.workers[0].pts(&["status"]).expect(0, &["moving data to worker w1"]);
    pool.converge();
}

#[test]
fn a_get_takes_only_the_parameters_of_a_read() {
    let mut pool = Pool::new(1);
    pool.put("lib.t", data::lineitem(5 * MIB), "COPIES=0,SENDER_THREADS=1,COMPRESSION_LEVEL=0");
    for params in ["COPIES=1", "COMPRESSION_LEVEL=3"] {
        pool.run(&format!("table get lib.t @back --param {params}")).expect_one_line(2, &["SENDER_THREADS"]);
    }
    pool.ok("table get lib.t @back --param SENDER_THREADS=5");
    assert!(fs::read(pool.file("back")).unwrap() == pool.tables["lib.t"]);
}

#[test]
fn a_stand_in_is_not_blamed_for_the_holder_from_which_it_fetches() {
    let mut pool = Pool::new(4);
    let bytes = data::noise(1, 4 * MIB);
    fs::write(pool.file("source"), &bytes).unwrap();
    let put = start(&pool, "table put lib.t @source --param COPIES=1,BANDWIDTH_LIMIT=1MB/s");
    let begun_segment = |worker| {
        let is_begun =
            |file: &PathBuf| file.ends_with("0") && file.metadata().is_ok_and(|found| found.len() >= MIB as u64);
        Some((worker, pool.staged_files(worker).into_iter().find(is_begun)?))
    };
    eventually("both holders have begun", || (0..4).filter_map(begun_segment).count() == 2);
    let holders: Vec<_> = (0..4).filter_map(begun_segment).collect();
    let [(_, rotten), (dead, _)] = &holders[..] else { panic!("the put is over") };

    data::flip_quietly(rotten, 5000);
    pool.kill_and_wipe(&[*dead]);
    Outcome::from(put.wait_with_output().unwrap()).expect(0, &["stood in"]);
    assert!(pool.get("lib.t") == bytes);
}

#[test]
fn a_get_into_an_empty_directory_overwrites_nothing_that_appears_there() {
    let pool = Pool::new(1);
    let back = pool.file("back");
    fs::create_dir(&back).unwrap();
    fs::create_dir(pool.file("dir")).unwrap();
    fs::write(pool.file("dir/rows"), data::noise(1, 4 * MIB)).unwrap();
    pool.ok("table put lib.t @dir --param COPIES=0");

    let get = start(&pool, "table get lib.t @back --param BANDWIDTH_LIMIT=1MB/s");
    eventually("it has begun", || !scratch_files(&back).is_empty());
    fs::write(back.join("rows"), "mine").unwrap();
    Outcome::from(get.wait_with_output().unwrap()).expect(1, &["rows has appeared in it meanwhile"]);
    assert_eq!(fs::read_to_string(back.join("rows")).unwrap(), "mine");
}

#[test]
fn a_table_with_the_name_of_the_staging_directory_is_refused_only_where_the_two_would_meet() {
    let pool = Pool::new(1);
    let inside = staging_dir(&pool.file("dir"));
    fs::create_dir_all(&inside).unwrap();
    fs::write(inside.join("rows"), "1|2\n").unwrap();
    pool.ok("table put lib.t @dir --param COPIES=0");

    fs::create_dir(pool.file("empty")).unwrap();
    pool.run("table get lib.t @empty").expect(1, &["name a directory that does not exist yet"]);
    assert_eq!(fs::read_dir(pool.file("empty")).unwrap().count(), 0);
    pool.ok("table get lib.t @new");
    assert_eq!(fs::read_to_string(staging_dir(&pool.file("new")).join("rows")).unwrap(), "1|2\n");
}
