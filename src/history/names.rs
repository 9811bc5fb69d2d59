//! Follows the names in a tree from a past moment until now. Touches nothing.

use std::collections::BTreeMap;

use crate::wire::RelPath;

/// Only the paths that were at, under or above `top` at that moment are followed.
pub struct Names {
    top: RelPath,
    /// For a present path, what was at it is now elsewhere or gone, and it holds what was at this old path, if anything.
    origins: BTreeMap<RelPath, Option<RelPath>>,
    /// For an old path that was itself renamed, where it is now.
    places: BTreeMap<RelPath, RelPath>,
    pub move_count: u64,
}

fn keys_within<T>(map: &BTreeMap<RelPath, T>, top: &RelPath) -> Vec<RelPath> {
    let alike = map.range(top..).map(|(path, _)| path).take_while(|path| path.as_bytes().starts_with(top.as_bytes()));
    alike.filter(|path| path.is_within(top)).cloned().collect()
}

impl Names {
    pub fn new(top: RelPath) -> Self {
        Self { top, origins: BTreeMap::new(), places: BTreeMap::new(), move_count: 0 }
    }

    /// The old path of what is at `path` now, if that is one to follow.
    fn followed_origin(&self, path: &RelPath) -> Option<RelPath> {
        let nearest = path.ancestry().find_map(|level| Some((self.origins.get(&level)?, level)));
        let origin = match nearest {
            Some((origin, level)) => path.rebased(&level, origin.as_ref()?)?,
            None => path.clone(),
        };
        (origin.is_within(&self.top) || self.top.is_within(&origin)).then_some(origin)
    }

    /// The old path of what is at `path` now, if that lay under the top.
    pub fn origin_of(&self, path: &RelPath) -> Option<RelPath> {
        self.followed_origin(path).filter(|origin| origin.is_within(&self.top))
    }

    /// Where the entry of an old path is now. `None` if it is gone.
    pub fn place_of(&self, old: &RelPath) -> Option<RelPath> {
        let nearest = old.ancestry().find_map(|level| Some((self.places.get(&level)?, level)));
        let place = nearest.map_or(Some(old.clone()), |(place, level)| old.rebased(&level, place))?;
        (self.followed_origin(&place).as_ref() == Some(old)).then_some(place)
    }

    /// The present paths under which everything from the old tree lies.
    pub fn present_tops(&self) -> Vec<RelPath> {
        let moved = keys_within(&self.places, &self.top);
        let tops = moved.iter().filter(|old| **old != self.top).chain([&self.top]);
        tops.filter_map(|old| self.place_of(old)).collect()
    }

    /// Whatever is at `path` from now on is not of the old tree.
    pub fn note_unrelated(&mut self, path: &RelPath) {
        if self.followed_origin(path).is_some() {
            self.origins.insert(path.clone(), None);
        }
    }

    pub fn note_move(&mut self, from: &RelPath, to: &RelPath) {
        let origin = self.followed_origin(from);
        for stale in keys_within(&self.origins, to) {
            self.origins.remove(&stale);
        }
        let mut carried = vec![(to.clone(), origin)];
        for path in keys_within(&self.origins, from) {
            let origin = self.origins.remove(&path).flatten();
            carried.extend(path.rebased(from, to).filter(|moved| moved != to).map(|moved| (moved, origin)));
        }
        self.note_unrelated(from);
        for (path, origin) in carried {
            let Some(origin) = origin else {
                self.note_unrelated(&path);
                continue;
            };
            self.move_count += 1;
            self.places.insert(origin.clone(), path.clone());
            self.origins.insert(path, Some(origin));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each entry of a model tree carries its old path, if it has one.
    #[test]
    fn every_entry_is_traced_through_any_renames() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let any_path = |random: &mut fastrand::Rng| {
                let names: Vec<_> = (0..random.usize(1..4)).map(|_| ["a", "b", "a.x"][random.usize(..3)]).collect();
                RelPath::new(names.join("/")).unwrap()
            };
            let old_paths: Vec<_> = (0..8).flat_map(|_| any_path(&mut random).ancestry()).collect();
            let mut tree: BTreeMap<_, _> = old_paths.iter().map(|path| (path.clone(), Some(path.clone()))).collect();
            let top = if random.bool() { RelPath::ROOT } else { old_paths[0].clone() };
            let mut names = Names::new(top.clone());
            for _ in 0..40 {
                let [from, to] = [(); 2].map(|()| any_path(&mut random));
                let is_free = !tree.contains_key(&to) && (to.parent().is_root() || tree.contains_key(&to.parent()));
                if is_free && tree.contains_key(&from) && !to.is_within(&from) {
                    let moved: Vec<_> = tree.extract_if(.., |path, _| path.is_within(&from)).collect();
                    tree.extend(moved.into_iter().map(|(path, old)| (path.rebased(&from, &to).unwrap(), old)));
                    names.note_move(&from, &to);
                } else if is_free {
                    names.note_unrelated(&to);
                    tree.insert(to, None);
                } else if keys_within(&tree, &to).len() == 1 && random.u8(..4) == 0 {
                    names.note_unrelated(&to);
                    tree.remove(&to);
                }
            }
            for (path, old) in &tree {
                let old = old.clone().filter(|old| old.is_within(&top));
                assert_eq!(names.origin_of(path), old, "seed {seed}");
                if let Some(old) = old {
                    assert_eq!(names.place_of(&old).as_ref(), Some(path), "seed {seed}");
                    assert!(names.present_tops().iter().any(|top| path.is_within(top)), "seed {seed}");
                }
            }
        }
    }
}
