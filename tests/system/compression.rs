//! Tests the compression of what real programs write, through real daemons.

use crate::rig::postgres::Postgres;
use crate::rig::proxy::Proxy;
use crate::rig::{Pair, on_both_backends};

on_both_backends!(lines_shrink_in_their_streams_context_which_a_cut_link_rebuilds);

fn wire_bytes(pair: &Pair) -> usize {
    pair.master.peer("wire_bytes").as_u64().unwrap() as usize
}

fn lines_shrink_in_their_streams_context_which_a_cut_link_rebuilds(backend: &str) {
    let mut pair = Pair::new(backend, "");
    let link = Proxy::plain(&pair.replica);
    pair.master.set(&format!("SUBORDINATES={}", link.address()));
    pair.start();
    let mut log = String::new();
    for number in 0..150 {
        let line = format!(
            "13:47:16.{number:03} LOG: connection authorized: user=app database=sales application_name=loader port={}\n",
            40_000 + 7 * number
        );
        log += &line;
        link.set_cut(number == 70);
        pair.master.append("log", line);
        if number == 70 {
            pair.master.await_problem("");
        } else {
            pair.replica.await_file("log", &log);
        }
    }
    pair.converge();
    let received = pair.replica.status()["received_wire_bytes"].as_u64().unwrap() as usize;
    assert!(received < log.len() / 3, "{received} of {}", log.len());
}

#[test]
fn postgresqls_log_dump_and_wal_take_far_less_than_with_zstd() {
    let postgres = Postgres::create_with(
        "logging_collector = on\nlog_filename = 'server'\nlog_statement = all\nlog_duration = on\nsynchronous_commit = off",
    );
    postgres.run("pgbench -i -q && psql -c 'SELECT pg_switch_wal()' && pgbench -n -t 2000 && pg_dump --inserts -t pgbench_history -f data/dump");
    let segment = postgres.query("SELECT pg_walfile_name(pg_switch_wal())");
    let pair = Pair::running("auto", "COMPRESSION_CODEC=columnar,COMPRESSION_LEVEL=1");
    // The segment is mostly pages' images, as it is after a checkpoint.
    for (name, least_gain) in
        [("log/server".into(), 2.0), ("dump".into(), 1.5), (format!("pg_wal/{}", segment.trim()), 1.15)]
    {
        let bytes = std::fs::read(postgres.data().join(&name)).unwrap();
        let before = wire_bytes(&pair);
        pair.master.put(&name.replace('/', "-"), &bytes);
        pair.converge();
        let gain = zstd::bulk::compress(&bytes, 3).unwrap().len() as f32 / (wire_bytes(&pair) - before) as f32;
        assert!(gain > least_gain, "{name}: {gain}");
    }
}
