//! POSIX ACLs as the kernel encodes them, and the arithmetic that keeps a copy from granting more
//! than its source. A plain mode is an ACL of three entries. Touches nothing.

const VERSION: [u8; 4] = 2u32.to_le_bytes();
const OWNER: u16 = 0x01;
const NAMED_USER: u16 = 0x02;
const GROUP: u16 = 0x04;
const NAMED_GROUP: u16 = 0x08;
/// The most that the group and any named entry may do. A mode shows it in place of the group's bits.
const MASK: u16 = 0x10;
const OTHER: u16 = 0x20;
const ALL_RIGHTS: u16 = 0o7;

#[derive(Clone, Copy, Debug, PartialEq)]
struct AclEntry {
    tag: u16,
    rights: u16,
    id: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Acl(Vec<AclEntry>);

impl Acl {
    pub fn from_mode(mode: u32) -> Self {
        let entry = |tag| AclEntry { tag, rights: 0, id: u32::MAX };
        Self(vec![entry(OWNER), entry(GROUP), entry(OTHER)]).with_mode(mode)
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (entries, []) = bytes.strip_prefix(&VERSION)?.as_chunks::<8>() else { return None };
        let entry = |bytes: &[u8; 8]| AclEntry {
            tag: u16::from_le_bytes([bytes[0], bytes[1]]),
            rights: u16::from_le_bytes([bytes[2], bytes[3]]) & ALL_RIGHTS,
            id: u32::from_le_bytes([bytes[4], bytes[5], bytes[6], bytes[7]]),
        };
        let acl = Self(entries.iter().map(entry).collect());
        [OWNER, GROUP, OTHER].iter().all(|&tag| acl.has(tag)).then_some(acl)
    }

    /// The value of the extended attribute, or `None` if a plain mode says it all.
    pub fn encode(&self) -> Option<Vec<u8>> {
        self.has(MASK).then(|| {
            let mut bytes = VERSION.to_vec();
            for entry in &self.0 {
                bytes.extend(entry.tag.to_le_bytes());
                bytes.extend(entry.rights.to_le_bytes());
                bytes.extend(entry.id.to_le_bytes());
            }
            bytes
        })
    }

    fn has(&self, tag: u16) -> bool {
        self.0.iter().any(|entry| entry.tag == tag)
    }

    /// The rights that all entries with these tags have in common.
    fn common_rights(&self, tags: &[u16]) -> u16 {
        let entries = self.0.iter().filter(|entry| tags.contains(&entry.tag));
        entries.fold(ALL_RIGHTS, |common, entry| common & entry.rights)
    }

    fn with_rights(mut self, tag: u16, rights: u16) -> Self {
        for entry in &mut self.0 {
            if entry.tag == tag {
                entry.rights = rights & ALL_RIGHTS;
            }
        }
        self
    }

    /// The entry that a mode's group bits stand for.
    fn group_bits_tag(&self) -> u16 {
        if self.has(MASK) { MASK } else { GROUP }
    }

    pub fn mode(&self) -> u32 {
        let rights = |tag| u32::from(self.common_rights(&[tag]));
        rights(OWNER) << 6 | rights(self.group_bits_tag()) << 3 | rights(OTHER)
    }

    /// What `chmod` makes of the ACL.
    pub fn with_mode(self, mode: u32) -> Self {
        let group_bits_tag = self.group_bits_tag();
        let mode = (mode & 0o777) as u16;
        self.with_rights(OWNER, mode >> 6).with_rights(group_bits_tag, mode >> 3).with_rights(OTHER, mode)
    }

    /// What a new file with this mode gets from this default ACL.
    pub fn inherited_with_mode(self, mode: u32) -> Self {
        let allowed = self.mode() | 0o700;
        self.with_mode(mode & allowed)
    }

    /// Narrows the ACL for a file that has another group than its source. The members of the new group were among
    /// the others at the source, and those of the old group are among the others now.
    pub fn for_another_group(self) -> Self {
        let group = self.common_rights(&[GROUP, NAMED_GROUP, OTHER]);
        let other = self.common_rights(&[GROUP, MASK, OTHER]);
        self.with_rights(GROUP, group).with_rights(OTHER, other)
    }

    /// The widest plain mode under which nobody gains a right.
    pub fn flattened(self) -> Self {
        let group = self.common_rights(&[GROUP, MASK, NAMED_USER]);
        let has_names = self.has(NAMED_USER) || self.has(NAMED_GROUP);
        let other = self.common_rights(if has_names { &[OTHER, MASK, NAMED_USER, NAMED_GROUP] } else { &[OTHER] });
        Self::from_mode(self.mode()).with_rights(GROUP, group).with_rights(OTHER, other)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The kernel's check of one right, for a user who is not the owner.
    fn allows(acl: &Acl, file_group: u32, user: u32, groups: u32, right: u16) -> bool {
        let grants = |entry: &AclEntry| entry.rights & acl.common_rights(&[MASK]) & right != 0;
        if let Some(entry) = acl.0.iter().find(|entry| entry.tag == NAMED_USER && entry.id == user) {
            return grants(entry);
        }
        let is_member = |entry: &&AclEntry| match entry.tag {
            GROUP => groups >> file_group & 1 == 1,
            NAMED_GROUP => groups >> entry.id & 1 == 1,
            _ => false,
        };
        let matching: Vec<_> = acl.0.iter().filter(is_member).collect();
        if matching.is_empty() { acl.common_rights(&[OTHER]) & right != 0 } else { matching.into_iter().any(grants) }
    }

    #[test]
    fn narrowing_never_gives_anyone_a_right() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..3000 {
            let mut source = Acl::from_mode(random.u32(..0o1000));
            if random.bool() {
                let mut entry = |tag, id| AclEntry { tag, rights: random.u16(..8), id };
                source.0.extend([entry(MASK, u32::MAX), entry(NAMED_USER, 0), entry(NAMED_GROUP, 2)]);
                source.0.truncate(random.usize(4..=6));
                assert_eq!(Acl::parse(&source.encode().unwrap()).unwrap(), source);
            }
            let regrouped = source.clone().for_another_group();
            for (copy, group) in [(source.clone().flattened(), 0), (regrouped.clone().flattened(), 1), (regrouped, 1)] {
                for (user, groups) in (0..2).flat_map(|user| (0..8).map(move |groups| (user, groups))) {
                    for right in [1, 2, 4] {
                        let gains =
                            allows(&copy, group, user, groups, right) && !allows(&source, 0, user, groups, right);
                        assert!(!gains, "{source:?} became {copy:?}");
                    }
                }
            }
        }
    }

    #[test]
    fn narrowing_takes_no_more_than_it_must() {
        for (mode, narrowed) in [(0o644, 0o644), (0o640, 0o600), (0o775, 0o755), (0o604, 0o600)] {
            assert_eq!(Acl::from_mode(mode).for_another_group().mode(), narrowed);
            assert_eq!(Acl::from_mode(mode).flattened().mode(), mode);
        }
    }
}
