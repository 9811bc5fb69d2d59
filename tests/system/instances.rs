//! Tests several daemons that share a host.

use std::process::Child;

use crate::rig::{Node, Pair, eventually};

struct Instance(Child);

impl Instance {
    fn start(node: &Node, name: &str) -> Self {
        let log = std::fs::File::create(node.scratch().join(name)).unwrap();
        let instance = Self(node.command("ptsd", &["--instance", name]).stderr(log).spawn().unwrap());
        eventually("the instance answers", || node.pts(&["--instance", name, "status"]).code == 0);
        instance
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Returns the instance's port.
fn set_up(node: &Node, name: &str, params: &str) -> u16 {
    let params = format!("LISTEN={},{params}", node.ip);
    let said = node.run("ptsconfigure", &["-instance", name, "-init", "-param", &params]).expect(0, &[]).stdout;
    said.split_once("port ").unwrap().1.split_once(';').unwrap().0.parse().unwrap()
}

#[test]
fn an_instance_replicates_a_second_directory() {
    let pair = Pair::running("auto", "");
    let Pair { master, replica } = &pair;
    let port = set_up(replica, "loads", "");
    set_up(master, "loads", &format!("SUBORDINATES={}:{port}", replica.ip));
    let _running = [replica, master].map(|node| Instance::start(node, "loads"));
    std::fs::write(master.home.join("instances/loads/data/load"), "rows").unwrap();
    master.put("log", "lines");
    master.pts(&["wait", "--instance", "loads", "--timeout", "90"]).expect(0, &[]);
    pair.converge();
    assert_eq!(std::fs::read(replica.home.join("instances/loads/data/load")).unwrap(), b"rows");
    assert!(!replica.path("load").exists());
}

#[test]
fn instances_never_share_a_port() {
    let node = Node::new("east", "auto", None);
    let mut ports = std::thread::scope(|scope| {
        ["a", "b", "c", "d"].map(|name| scope.spawn(|| set_up(&node, name, ""))).map(|thread| thread.join().unwrap())
    });
    let first = ports[0];
    assert_eq!(set_up(&node, "a", ""), first);
    ports.sort();
    assert!(ports.windows(2).all(|pair| pair[1] - pair[0] > 64), "{ports:?}");
    for params in
        [format!("PORT={}", first + 64), format!("PORT={}", first - 64), format!("METRICS_LISTEN=all:{first}")]
    {
        node.run("ptsconfigure", &["-instance", "b", "-param", &params]).expect(2, &["needs ports"]);
    }
    node.run("ptsconfigure", &["-instance", "b", "-param", "DATA_DIR=../a/data"]).expect_one_line(2, &["instances/a"]);
    node.run("ptsconfigure", &["-instance", "../a", "-init"]).expect_one_line(2, &["cannot name an instance"]);
}
