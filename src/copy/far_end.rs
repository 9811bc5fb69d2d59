//! The process that ssh starts for a copy. It hears a one-time key on its input, names a port on
//! its output, and then serves the copy through those two pipes. On the port it serves whoever shows the key.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::time::timeout;

use super::guest::Guest;
use crate::config::SetKey;
use crate::link::{self, Tunnel};
use crate::wire::hello::Versions;

/// What comes before the [`FarEndPort`] on its line. A login script may print anything earlier.
pub(super) const MARKER: &str = "pts-far-end ";
pub(super) const MOST_LINE_BYTES: u64 = 1 << 20;
/// How long the copy has to tidy up once ssh is gone.
pub(super) const FAREWELL: Duration = Duration::from_secs(10);

/// One line of JSON.
#[derive(Serialize, Deserialize)]
pub(super) struct Invitation {
    pub key: [u8; 32],
    pub params: String,
    /// 0 for any.
    pub port: u16,
}

#[derive(Serialize, Deserialize)]
pub(super) struct FarEndPort {
    /// The address at which ssh arrived.
    pub address: Option<IpAddr>,
    pub port: Result<u16, String>,
    /// Another release may not understand the tunnel at all. Early ones leave this out.
    pub versions: Option<Versions>,
}

/// Runs until its input ends.
pub async fn run() -> Result<()> {
    let mut input = BufReader::with_capacity(1 << 18, tokio::io::stdin());
    let mut output = tokio::io::stdout();
    let mut line = String::new();
    (&mut input).take(MOST_LINE_BYTES).read_line(&mut line).await?;
    let Invitation { key, params, port } =
        serde_json::from_str(&line).ok().context("this command is for `pts copy` to start through ssh")?;
    let guest = Guest::new(super::params::config(&params)?, SetKey(key), None)?;

    // Only where sshd was reached, so that the port is no more exposed than it is.
    let address = std::env::var("SSH_CONNECTION").ok().and_then(|ends| ends.split(' ').nth(2)?.parse().ok());
    let listener = link::listen(address, port);
    let port = listener.as_ref().map_err(|error| format!("it cannot listen on port {port}: {error}"));
    let port =
        port.and_then(|listener| listener.local_addr().map(|bound| bound.port()).map_err(|error| error.to_string()));
    let welcome = serde_json::to_string(&FarEndPort { address, port, versions: Some(Versions::ours()) })?;
    output.write_all(format!("\n{MARKER}{welcome}\n").as_bytes()).await?;
    output.flush().await?;

    let accepting = async {
        match &listener {
            Ok(listener) => guest.accept_from(listener).await,
            Err(_) => std::future::pending().await,
        }
    };
    tokio::select! {
        _ = link::carry(async { Ok(input) }, output, Tunnel::new().1, |socket| guest.welcome_tunnelled(socket)) => {}
        never = accepting => match never {},
    }
    // A copy that takes longer to tidy up is resumed by the next one.
    let _ = timeout(FAREWELL, guest.until_idle()).await;
    Ok(())
}
