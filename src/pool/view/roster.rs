//! Turns the roster into guards, changes and addresses. This file touches nothing outside.

use crate::pool::catalogue::{Txn, keys};
use crate::pool::records::{Id, Roster};
use crate::pool::requests::Contact;
use crate::wire::printable;

impl Roster {
    /// Returns the value that a guard should expect. Version 0 stands for a catalogue that has no roster yet.
    pub fn stored(&self) -> Option<&Self> {
        (self.version > 0).then_some(self)
    }

    /// Adds to `txn` the change that `edit` makes to the next version, and a guard that the roster is still this one.
    pub fn change(&self, txn: Txn, edit: impl FnOnce(&mut Self)) -> Txn {
        let mut next = Self { version: self.version.saturating_add(1), members: self.members.clone() };
        edit(&mut next);
        txn.swap(&keys::roster(), self.stored(), Some(&next))
    }

    pub fn contact(&self, id: Id) -> Option<Contact> {
        let member = self.members.get(&id)?;
        Some(Contact { id, name: printable(&member.name), address: member.address.clone() })
    }
}
