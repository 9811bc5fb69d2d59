//! A master and two subordinates.

use super::{Node, eventually};

pub struct Trio {
    pub east: Node,
    pub west: Node,
    pub north: Node,
}

impl Trio {
    /// Configured with `east` as the master, and not yet running.
    pub fn new(params: &str) -> Self {
        let east = Node::new("east", "auto", None);
        let [west, north] = ["west", "north"].map(|name| Node::new(name, "auto", Some(&east)));
        east.set(&format!("SUBORDINATES={},{},{params}", west.address(), north.address()));
        Self { east, west, north }
    }

    pub fn running(params: &str) -> Self {
        let mut trio = Self::new(params);
        trio.start();
        trio
    }

    pub fn nodes(&mut self) -> [&mut Node; 3] {
        [&mut self.west, &mut self.north, &mut self.east]
    }

    pub fn start(&mut self) {
        self.nodes().into_iter().for_each(Node::start);
        self.east.wait();
    }
}

impl Node {
    /// Waits until this master has so many subordinates, all connected, and they have everything.
    #[track_caller]
    pub fn await_subordinates(&self, count: usize) {
        eventually("the subordinates are connected", || {
            let status = self.status();
            let peers = status["subordinates"].as_array().unwrap();
            peers.len() == count && peers.iter().all(|peer| peer["connected"] == true)
        });
        self.wait();
    }
}
