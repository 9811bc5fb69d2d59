//! What a table command reads first. This file reads the catalogue.

use anyhow::Result;

use super::overview::Overview;
use crate::pool::catalogue::keys;
use crate::pool::records::Head;
use crate::pool::settings::TableName;
use crate::pool::world::World;

/// The pool and one table's head, at one moment. One read serves all of a command's first steps.
#[derive(Clone)]
pub struct TableOpening {
    pub overview: Overview,
    pub head: Option<Head>,
}

impl TableOpening {
    pub async fn read(world: &impl World, name: &TableName) -> Result<Self> {
        let key = keys::head(name);
        let found = world.transact(Overview::reads().read(&key)).await?;
        Ok(Self { overview: Overview::from_found(&found)?, head: found.get(&key)? })
    }
}
