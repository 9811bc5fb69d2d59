//! Tests what is installed beside the programs: the service's plumbing and the tuning scripts.
//! Runs those scripts on scratch directories.

use std::fs;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::process::Command;

use crate::rig::{MIB, Node, Outcome, PATIENCE, Pair, data, eventually, host, trees};

fn script(node: &Node, name: &str, arguments: &[&str]) -> Outcome {
    let path = format!("{}:{}", node.programs.display(), std::env::var("PATH").unwrap());
    let mut command = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join(name));
    command.args(arguments).env("PATH", path).env("PTS_HOME", &node.home).output().unwrap().into()
}

#[test]
fn systemd_hears_of_readiness_reloads_and_the_stop() {
    let mut node = Node::new("east", "auto", None);
    let path = node.scratch().join("notify");
    let socket = UnixDatagram::bind(&path).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    node.launcher = vec![format!("NOTIFY_SOCKET={}", path.display())];
    node.start();
    node.set("NODE_NAME=west");
    node.stop();
    for expected in
        ["READY=1\nSTATUS=subordinate east", "RELOADING=1", "READY=1\nSTATUS=subordinate west", "STOPPING=1"]
    {
        let mut message = [0; 256];
        socket.recv(&mut message).unwrap();
        assert!(message.starts_with(expected.as_bytes()), "{}", String::from_utf8_lossy(&message));
    }
}

#[test]
fn the_init_script_runs_a_home_that_root_set_up_as_its_owner() {
    struct Service {
        node: Node,
    }
    impl Drop for Service {
        fn drop(&mut self) {
            script(&self.node, "packaging/ptsd.init", &["stop"]);
        }
    }
    let mut service = Service { node: Node::new("east", "auto", None) };
    service.node.become_ordinary_user();
    let node = &service.node;
    let home = node.home.display();
    let init = |action| script(node, "packaging/ptsd.init", &[action]);
    host::sh(&format!("rm -r '{home}'/*"));
    init("start").expect(6, &["ptsconfigure -init"]);
    node.run("ptsconfigure", &["-init"]).expect(0, &[]);
    fs::write(node.home.join("pts.conf"), "LISTEN=192.0.2.77\n").unwrap();
    init("start").expect(1, &["not an address of this host"]);
    node.set(&format!("LISTEN={},PORT={}", node.ip, node.port));
    init("start").expect(0, &["running"]);
    let pid = || fs::read_to_string(node.home.join("run/ptsd.pid")).unwrap();
    let first = pid();
    init("reload").expect(0, &["reloaded"]);
    init("start").expect(0, &[]);
    assert_eq!(pid(), first);
    init("restart").expect(0, &["stopped", "running"]);
    assert_ne!(pid(), first);
    assert_eq!(
        host::sh(&format!("find '{home}' /proc/{}/stat -printf '%U\\n' | sort -u | wc -l", pid().trim())),
        "1\n"
    );
    init("stop").expect(0, &[]);
    init("status").expect(3, &["not running"]);
}

#[test]
fn the_manuals_cover_the_commands_and_parameters() {
    let node = Node::new("east", "auto", None);
    node.pts(&["manuals", node.scratch().to_str().unwrap()]).expect(0, &[]);
    for (file, words) in [
        ("man/pts-copy.1", "remote\\-pts"),
        ("man/ptsconfigure.1", "SENDER_THREADS"),
        ("completions/pts.bash", "doctor"),
    ] {
        assert!(fs::read_to_string(node.scratch().join(file)).unwrap().contains(words), "{file}");
    }
}

#[test]
fn tune_host_shows_applies_and_reverts_on_a_mock_tree() {
    let node = Node::new("east", "auto", None);
    let settings = [
        ("proc/sys/net/ipv4/tcp_rmem", "4096 131072 6291456", "4096 131072 12500000"),
        ("proc/sys/net/ipv4/tcp_wmem", "4096 16384 99000000", "4096 16384 99000000"),
        ("proc/sys/net/ipv4/tcp_available_congestion_control", "cubic bbr", "cubic bbr"),
        ("proc/sys/net/ipv4/tcp_congestion_control", "cubic", "cubic"),
        ("proc/sys/net/ipv4/tcp_allowed_congestion_control", "reno cubic", "reno cubic bbr"),
        ("proc/sys/net/ipv4/ip_local_reserved_ports", "80,52570-52580", "80,52570-52637"),
        ("proc/net/route", "eth0 00000000", "eth0 00000000"),
        ("sys/class/net/eth0/device/local_cpulist", "0-1,4", "0-1,4"),
        ("sys/class/net/eth0/device/msi_irqs/9", "msix", "msix"),
        ("sys/class/net/eth0/device/msi_irqs/10", "msix", "msix"),
        ("proc/irq/9/smp_affinity_list", "0-7", "4"),
        ("proc/irq/10/smp_affinity_list", "0-7", "1"),
        ("sys/devices/system/cpu/cpu0/cpufreq/scaling_governor", "powersave", "performance"),
    ];
    for (file, before, _) in &settings {
        node.write(file, format!("{before}\n"));
    }
    let root = format!("--root={}", node.data.display());
    for (mode, is_tuned) in
        [("--port=52573", false), ("--apply", true), ("--apply", true), ("--revert", false), ("--revert", false)]
    {
        script(&node, "scripts/tune-host", &[&root, "--mbit", "1000", "--rtt-ms", "50", mode]).expect(0, &[]);
        for (file, before, after) in settings {
            assert_eq!(
                fs::read_to_string(node.path(file)).unwrap().trim(),
                if is_tuned { after } else { before },
                "{mode}"
            );
        }
    }
    script(&node, "scripts/tune-host", &[&root, "--mbit", "x[$(true)]"]).expect_one_line(2, &["whole number"]);
}

#[test]
fn tune_link_prints_a_line_that_works_and_leaves_nothing() {
    let mut pair = Pair::new("auto", "BANDWIDTH_LIMIT=4MB/s");
    pair.master.write("load", data::lineitem(3 * MIB));
    script(&pair.master, "scripts/tune-link", &[]).expect(1, &["connection refused"]);
    pair.replica.start();
    let report = script(&pair.master, "scripts/tune-link", &["--megabytes=2", "--rounds=1"])
        .expect(0, &["2.0 MB", "ratio", "COMPRESSION_LEVEL=AUTO,SENDER_THREADS=AUTO", "SENDER_THREADS=32"])
        .stdout;
    let line: Vec<_> = report.lines().last().unwrap().split(' ').collect();
    eventually("nothing is left", || fs::read_dir(pair.replica.path(".nzptstmp")).unwrap().count() == 0);
    assert!(trees::files_under(&pair.replica.data).is_empty() && pair.replica.log("receiver.log").is_empty());
    pair.master.start();
    pair.master.run(line[0], &line[1..]).expect(0, &["reloaded"]);
}

#[test]
fn tune_link_repeats_a_sample_that_is_too_short_to_time() {
    let mut pair = Pair::new("auto", "BANDWIDTH_LIMIT=8MB/s");
    pair.master.write("load", data::lineitem(2_200_000));
    pair.replica.start();
    let report = script(&pair.master, "scripts/tune-link", &["--rounds=1"]).expect(0, &["a trial should last"]).stdout;
    let sent = report.lines().find_map(|line| line.strip_prefix("Sending ")?.split(' ').next()?.parse::<f64>().ok());
    assert!(sent.is_some_and(|megabytes| megabytes > 4.0), "{report}");
}
