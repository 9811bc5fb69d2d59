//! What `POOL=embedded`, a pool of one worker, cannot do. Touches nothing.

use anyhow::{Result, bail};

use crate::pool::Net;

pub fn check_copies(net: &Net, copies: Option<u8>) -> Result<()> {
    if let Some(copies @ 1..) = copies
        && net.access.is_embedded()
    {
        bail!("COPIES={copies} needs {} workers, and POOL=embedded has one; use COPIES=0, or move to etcd", copies + 1);
    }
    Ok(())
}
