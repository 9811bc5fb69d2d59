//! `--chown` and `--chmod`: changes to the attributes that files arrive with. Looks up users and groups.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::config::Invalid;
use crate::wire::control::{Action, Op};
use crate::wire::{Kind, Meta, printable};

const SET_IDS: u32 = 0o6000;
const SETGID: u32 = 0o2000;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Alteration {
    /// Names or numbers. The destination's host says what the names mean.
    pub user: Option<String>,
    pub group: Option<String>,
    pub mode_changes: Vec<ModeChange>,
}

/// One item of `--chmod`.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct ModeChange {
    only_for: Option<Kind>,
    cleared: u32,
    set: u32,
    /// `X`: execute bits are set only on a directory, or on a file that has one.
    spares_plain_files: bool,
}

impl ModeChange {
    /// An item that names nobody is narrowed by `umask`.
    pub fn parse(item: &str, umask: u32) -> Result<Self, Invalid> {
        Self::try_parse(item, umask).ok_or_else(|| {
            Invalid(format!("--chmod cannot read \"{}\"; write it like D755,F644 or ug+rw,o-rwx", printable(item)))
        })
    }

    fn try_parse(item: &str, umask: u32) -> Option<Self> {
        let (only_for, item) = match item.split_at_checked(1)? {
            ("D", rest) => (Some(Kind::Dir), rest),
            ("F", rest) => (Some(Kind::File), rest),
            _ => (None, item),
        };
        if item.bytes().all(|byte| byte.is_ascii_digit()) {
            let set = u32::from_str_radix(item, 8).ok().filter(|mode| *mode <= 0o7777)?;
            return Some(Self { only_for, cleared: 0o7777, set, spares_plain_files: false });
        }
        let (who, rest) = item.split_at(item.find(['+', '-', '='])?);
        let (sign, rights) = rest.split_at(1);
        let bits_of = |letters: &str, meanings: &[(char, u32)]| {
            let meaning = |letter| meanings.iter().find(|(known, _)| *known == letter).map(|(_, bits)| *bits);
            letters.chars().try_fold(0, |bits, letter| Some(bits | meaning(letter)?))
        };
        let named = bits_of(who, &[('u', 0o5700), ('g', 0o3070), ('o', 0o1007), ('a', 0o7777)])?;
        let wanted = [('r', 0o444), ('w', 0o222), ('x', 0o111), ('X', 0o111), ('s', SET_IDS), ('t', 0o1000)];
        let bits = bits_of(rights, &wanted)? & if who.is_empty() { 0o7777 & !umask } else { named };
        let (cleared, set) = match sign {
            "+" => (0, bits),
            "-" => (bits, 0),
            _ => (if who.is_empty() { 0o777 } else { named & 0o777 }, bits),
        };
        Some(Self { only_for, cleared, set, spares_plain_files: rights.contains('X') && !rights.contains('x') })
    }

    /// Whether the item asks for a bit that pts never sets. Only a directory gets setgid.
    pub fn asks_for_privilege(&self) -> bool {
        self.set & SET_IDS & if self.only_for == Some(Kind::Dir) { !SETGID } else { SET_IDS } != 0
    }
}

/// An [`Alteration`] with this host's numbers.
#[derive(Clone, Default, PartialEq, Serialize)]
pub(super) struct Alterer {
    uid: Option<u32>,
    gid: Option<u32>,
    mode_changes: Vec<ModeChange>,
}

impl Alterer {
    /// It may block.
    pub fn new(Alteration { user, group, mode_changes }: &Alteration) -> Result<Self> {
        let number = |name: &String, kind: &str, look_up: fn(&str) -> Option<u32>| {
            name.parse().ok().or_else(|| look_up(name)).with_context(|| {
                format!("--chown names the {kind} {}, which the destination's host does not have", printable(name))
            })
        };
        let uid = user.as_ref().map(|name| number(name, "user", |name| Some(uzers::get_user_by_name(name)?.uid())));
        let gid = group.as_ref().map(|name| number(name, "group", |name| Some(uzers::get_group_by_name(name)?.gid())));
        let uid = uid.transpose()?;
        let own = rustix::process::geteuid();
        anyhow::ensure!(
            own.is_root() || uid.is_none_or(|uid| uid == own.as_raw()),
            "--chown names another user, and only root can give files away; copy as root, or name only a :GROUP"
        );
        Ok(Self { uid, gid: gid.transpose()?, mode_changes: mode_changes.clone() })
    }

    pub fn alter(&self, meta: &mut Meta, kind: Kind) {
        meta.uid = self.uid.unwrap_or(meta.uid);
        meta.gid = self.gid.unwrap_or(meta.gid);
        if self.mode_changes.is_empty() || kind == Kind::Symlink {
            return;
        }
        let is_plain_file = kind == Kind::File && meta.mode & 0o111 == 0;
        meta.mode &= !SET_IDS;
        for change in self.mode_changes.iter().filter(|change| change.only_for.is_none_or(|only| only == kind)) {
            let spared = if change.spares_plain_files && is_plain_file { 0o111 } else { 0 };
            meta.mode = meta.mode & !change.cleared | change.set & !spared;
        }
    }

    pub fn alter_op(&self, op: &mut Op) {
        match &mut op.action {
            Action::File(offer) => self.alter(&mut offer.attributes.meta, Kind::File),
            Action::Dir(attributes) => self.alter(&mut attributes.meta, Kind::Dir),
            Action::Symlink { meta, .. } => self.alter(meta, Kind::Symlink),
            _ => {}
        }
    }

    /// Whether a directory that was altered to this is to be setgid. A source's own bit never travels.
    pub fn asks_for_setgid(&self, altered: &Meta) -> bool {
        !self.mode_changes.is_empty() && altered.mode & SETGID != 0
    }
}
