//! Random bytes for keys, ids and tokens. Reads the kernel's generator.

use anyhow::{Result, anyhow};

pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).map_err(|_| anyhow!("the kernel gave no random bytes"))?;
    Ok(bytes)
}
