//! Tests that what 0.1.0 left in the middle of a transfer opens, and that the transfer carries on. Reads the samples in
//! `tests/formats`, and runs real daemons.

use pts::store::{Ledger, Trust};
use pts::wire::RelPath;

use crate::rig::{MIB, Pair, host, trees};

/// Both homes, and both trees, as 0.1.0 left them when it was stopped.
fn stopped_in_mid_transfer() -> Pair {
    let pair = Pair::new("auto", "PROPAGATE_DELETES=on,PRIORITY=beat");
    let sample = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/formats/replication/mid-transfer.tar.xz");
    for (name, node) in [("east", &pair.master), ("west", &pair.replica)] {
        host::sh(&format!(
            "tar -xf '{sample}' --no-same-owner -C '{}' --strip-components=1 {name}",
            node.home.display()
        ));
    }
    pair
}

#[test]
fn the_ledger_of_format_1_opens_whole() {
    let pair = stopped_in_mid_transfer();
    let ledger = Ledger::open(&pair.replica.home.join("state/ledger.redb")).unwrap();
    let records = ledger.records(&RelPath::ROOT, None).unwrap();
    let described: Vec<_> = records
        .iter()
        .map(|(path, record)| format!("{path} {:?} {:?}", record.stat.unwrap().kind, record.trust))
        .collect();
    let expected = ["beat File", "dir Dir", "dir/doomed File", "dir/link Symlink", "dir/log File", "old-name File"];
    assert_eq!(described, expected.map(|record| format!("{record} {:?}", Trust::Sound)));
}

#[test]
fn a_transfer_carries_on_after_both_ends_are_upgraded() {
    let mut pair = stopped_in_mid_transfer();
    let large = pair.master.read("large").unwrap();
    let partial =
        trees::files_under(&pair.replica.path(".nzptstmp")).into_iter().find(|file| file.extension().is_none());
    let partial = std::fs::read(partial.unwrap()).unwrap();
    let landed = large.chunks(MIB).zip(partial.chunks(MIB)).filter(|(ours, theirs)| ours == theirs).count() * MIB;
    assert!(landed >= 16 * MIB && landed < large.len());

    pair.start();
    pair.master.wait();
    for name in ["large", "dir/log", "new-name", "beat"] {
        assert!(pair.replica.read(name) == pair.master.read(name), "{name}");
    }
    // Unpacked files have new inodes, so the rename that the journal still held is sent as a file.
    assert!(pair.master.sent() <= large.len() - landed + "new name".len() + "two".len(), "{}", pair.master.sent());
    assert_eq!(pair.replica.kept().len(), 0);
    assert!(!pair.master.stderr().contains("damaged") && !pair.replica.stderr().contains("damaged"));
}

#[test]
fn a_replica_that_is_empty_at_its_first_start_after_the_upgrade_is_not_refilled_unasked() {
    let mut pair = stopped_in_mid_transfer();
    pair.replica.shell("mv home/data unmounted; mkdir home/data").expect(0, &[]);
    pair.start();
    pair.master.await_problem("may not be mounted");
    pair.replica.pts(&["accept-disk"]).expect(0, &[]);
    pair.converge();
}
