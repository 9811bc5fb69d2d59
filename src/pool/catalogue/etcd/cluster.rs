//! All of etcd's members as one: which to ask, when to log in, and when to ask again. Touches the network.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;

use super::credentials::{read_login, read_tls};
use super::fault::{MemberFault, NOT_ETCD, cure};
use super::grpc::{AuthToken, IsLast};
use super::member::EtcdMember;
use super::messages::{AuthenticateRequest, Rpc};
use crate::config::{Home, PoolConfig};
use crate::pool::catalogue::requests::OutOfSpace;
use crate::wire::one_line;

/// What the latest login gave.
#[derive(Clone)]
enum LoginState {
    NotTried,
    /// etcd had no users enabled.
    NotNeeded,
    Token(AuthToken),
}

pub struct EtcdCluster {
    members: Vec<EtcdMember>,
    /// The index of the member to ask first. Only a fault of that member moves it on.
    preferred: AtomicUsize,
    login: Option<AuthenticateRequest>,
    login_state: Mutex<LoginState>,
}

/// Whether etcd refused because the token has expired, or is from before a restart or a change to its users.
fn is_stale_token(cause: &str) -> bool {
    cause.contains("auth") || cause.contains("user name is empty")
}

/// Whether etcd refused because users have been enabled. With a client certificate, it takes the CN for the user.
fn is_missing_token(cause: &str) -> bool {
    is_stale_token(cause) || cause.contains("permission denied")
}

impl EtcdCluster {
    pub fn new(home: &Home, config: &PoolConfig, urls: &[String]) -> Result<Self> {
        let tls = read_tls(home, config, urls)?;
        Ok(Self {
            members: urls.iter().map(|url| EtcdMember::new(url.clone(), tls.clone())).collect(),
            preferred: AtomicUsize::new(0),
            login: read_login(home, config)?,
            login_state: Mutex::new(LoginState::NotTried),
        })
    }

    /// Returns no token if etcd has no users enabled.
    async fn log_in(&self, member: &EtcdMember, login: &AuthenticateRequest) -> Result<Option<AuthToken>, MemberFault> {
        let token = match member.exchange(login, None, &|_| false).await {
            Ok(mut responses) => {
                let token = responses.pop().and_then(|response| response.token.parse().ok());
                Some(token.ok_or_else(|| MemberFault::Refused(NOT_ETCD.into()))?)
            }
            Err(MemberFault::Refused(cause)) if cause.contains("not enabled") => None,
            // The request that needs the token has not been sent yet.
            Err(MemberFault::OutcomeUnknown(cause)) => return Err(MemberFault::Unsent(cause)),
            Err(fault) => return Err(fault),
        };
        *self.login_state.lock() = token.clone().map_or(LoginState::NotNeeded, LoginState::Token);
        Ok(token)
    }

    /// Logs in if need be. A request that was refused for its token was not carried out, so it is safe to send again.
    async fn ask_member<R: Rpc>(
        &self,
        member: &EtcdMember,
        request: &R,
        is_last: IsLast<'_, R>,
    ) -> Result<Vec<R::Response>, MemberFault> {
        let Some(login) = &self.login else { return member.exchange(request, None, is_last).await };
        let login_state = self.login_state.lock().clone();
        match login_state {
            LoginState::NotTried => {}
            LoginState::NotNeeded => match member.exchange(request, None, is_last).await {
                Err(MemberFault::Refused(cause)) if is_missing_token(&cause) => {}
                outcome => return outcome,
            },
            LoginState::Token(token) => match member.exchange(request, Some(&token), is_last).await {
                Err(MemberFault::Refused(cause)) if is_stale_token(&cause) => {}
                outcome => return outcome,
            },
        }
        let token = self.log_in(member, login).await?;
        member.exchange(request, token.as_ref(), is_last).await
    }

    /// Tries each member in turn. A request that may have been carried out is sent again only if that is harmless.
    pub async fn ask_until<R: Rpc>(&self, request: &R, is_last: IsLast<'_, R>) -> Result<Vec<R::Response>> {
        let first = self.preferred.load(Relaxed);
        let mut faults = Vec::new();
        for index in (first..self.members.len()).chain(0..first) {
            let member = &self.members[index];
            let fault = match self.ask_member(member, request, is_last).await {
                Ok(responses) => return Ok(responses),
                Err(fault) => fault,
            };
            let cause = one_line(fault.cause());
            if cause.contains("space exceeded") {
                bail!(OutOfSpace);
            }
            if matches!(fault, MemberFault::Refused(_)) {
                bail!("etcd at {} refuses: {cause}{}", member.url, cure(&cause).unwrap_or_default());
            }
            self.preferred.store((index + 1) % self.members.len(), Relaxed);
            faults.push(format!("{} ({cause})", member.url));
            if matches!(fault, MemberFault::OutcomeUnknown(_)) && !request.is_repeatable() {
                break;
            }
        }
        let faults = faults.join(", ");
        bail!(
            "cannot reach etcd at {faults}{}",
            cure(&faults).unwrap_or("; check that it runs, and that POOL names it")
        )
    }

    /// Sends a request that has one response.
    pub async fn ask<R: Rpc>(&self, request: &R) -> Result<R::Response> {
        self.ask_until(request, &|_| false).await?.pop().context("what POOL names does not answer as etcd does")
    }
}
