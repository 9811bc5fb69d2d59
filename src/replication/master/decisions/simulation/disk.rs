//! [`WatchedDisk`] over the model's tree. The application may change the tree during any call.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;

use super::application::Application;
use crate::replication::master::decisions::index::IndexNode;
use crate::replication::master::decisions::watcher::{
    DirWalk, EventRead, FoundFile, Glance, ListedName, Sight, WatchId, WatchedDisk, Watching,
};
use crate::store::Result;
use crate::wire::{RelPath, Stat, Xattrs};

#[derive(Clone)]
pub struct ModelDisk {
    pub application: Rc<RefCell<Application>>,
}

impl ModelDisk {
    /// Runs one system call, with a chance of a change on either side of it.
    fn call<T>(&self, call: impl FnOnce(&mut Application) -> T) -> T {
        let application = &mut *self.application.borrow_mut();
        application.race();
        let result = call(application);
        application.race();
        result
    }

    /// An open file is the number of its inode.
    pub fn open(&self, path: &RelPath) -> Result<FoundFile<usize>> {
        self.call(|Application { tree, .. }| {
            let inode = tree.open(path)?;
            Ok(FoundFile { file: inode, stat: tree.stat_of(inode), identity: Some(inode as u64) })
        })
    }
}

impl WatchedDisk for ModelDisk {
    fn read_events(&mut self) -> io::Result<EventRead> {
        let Application { tree, random, .. } = &mut *self.application.borrow_mut();
        let count = random.usize(1..20).min(tree.events.len());
        Ok(EventRead { events: tree.events.drain(..count).collect(), at: tree.now() })
    }

    fn watch(&mut self, dir: &RelPath) -> Watching {
        self.call(
            |Application { tree, .. }| {
                if tree.is_dir(dir) { Watching::Watched(tree.watch(dir)) } else { Watching::Unreachable }
            },
        )
    }

    fn unwatch(&mut self, watch: WatchId) {
        self.application.borrow_mut().tree.unwatch(watch);
    }

    fn reports_every_change(&self) -> bool {
        true
    }

    fn has_untimed_writes(&self) -> bool {
        false
    }

    fn look(&self, path: &RelPath) -> Result<Option<Sight>> {
        let sight = |stat: Stat| Sight {
            stat,
            identity: Some(stat.inode),
            link_target: Vec::new(),
            xattrs: Xattrs::new(),
            arrival: 0,
        };
        Ok(self.call(|application| application.tree.stat(path))?.map(sight))
    }

    fn stat_after_write(&self, path: &RelPath) -> Result<Stat> {
        Ok(self.open(path)?.stat)
    }

    fn has_writer(&self, _: &RelPath) -> Option<bool> {
        Some(false)
    }

    fn glance(&self, nodes: &[IndexNode]) -> Vec<Glance> {
        let glance = |node: &IndexNode| match self.call(|application| application.tree.stat(&node.path)) {
            Ok(Some(stat)) => Glance::Found(stat),
            _ => Glance::Unknown,
        };
        nodes.iter().map(glance).collect()
    }

    fn start_walk(&self) -> Box<dyn DirWalk> {
        Box::new(ModelWalk { disk: self.clone(), dirs: Vec::new(), names: Vec::new() })
    }

    fn restore_if_set_aside(&self, _: &RelPath, _: &dyn Fn(u64) -> Option<RelPath>) -> Option<RelPath> {
        // The model prunes nothing, so nothing is ever set aside.
        None
    }

    fn was_spent(&self, companion: &IndexNode, _: &Stat) -> bool {
        unreachable!("the model has no databases, and {} was taken for a journal", companion.path)
    }
}

struct ModelWalk {
    disk: ModelDisk,
    dirs: Vec<RelPath>,
    /// What is left of the current directory's listing, which is in no order.
    names: Vec<ListedName>,
}

impl DirWalk for ModelWalk {
    fn descend(&mut self, dir: RelPath) {
        self.dirs.push(dir);
    }

    fn next_name(&mut self) -> Option<Result<ListedName>> {
        while self.names.is_empty() {
            let dir = self.dirs.pop()?;
            self.disk.call(|Application { tree, random, .. }| {
                for (path, &inode) in tree.names.iter().filter(|(path, _)| !path.is_root() && path.parent() == dir) {
                    self.names.push(ListedName { path: path.clone(), kind: tree.inodes[inode].kind });
                }
                random.shuffle(&mut self.names);
            });
        }
        self.names.pop().map(Ok)
    }
}
