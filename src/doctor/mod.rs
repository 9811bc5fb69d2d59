//! `pts doctor`: checks this host and its links, and changes nothing.

mod daemon;
mod host;
mod links;

use serde::Serialize;

pub use links::names_of_subordinates;

use crate::config::{Config, Home};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Grade {
    Ok,
    /// It works, but slower or less safely than it could.
    Warning,
    Failure,
}

#[derive(Serialize)]
pub struct Finding {
    pub grade: Grade,
    pub check: String,
    pub found: String,
    pub cure: Option<String>,
}

impl Finding {
    fn ok(check: impl Into<String>, found: impl Into<String>) -> Self {
        Self { grade: Grade::Ok, check: check.into(), found: found.into(), cure: None }
    }

    /// From one of the project's errors, which give the cure after a semicolon.
    fn failure(check: impl Into<String>, error: impl std::fmt::Display) -> Self {
        let message = format!("{error:#}");
        let (found, cure) = message.split_once("; ").unwrap_or((&message, "correct that, and run this again"));
        Self::ok(check, found).fail_if(true, cure)
    }

    fn warn_if(self, is_bad: bool, cure: impl Into<String>) -> Self {
        if is_bad { Self { grade: Grade::Warning, cure: Some(cure.into()), ..self } } else { self }
    }

    fn fail_if(self, is_bad: bool, cure: impl Into<String>) -> Self {
        if is_bad { Self { grade: Grade::Failure, cure: Some(cure.into()), ..self } } else { self }
    }
}

/// `link_rate` is in bytes a second.
pub async fn examine(home: &Home, link_rate: Option<u64>) -> Vec<Finding> {
    let daemon = crate::daemon::running_pid(home);
    let config = home.config_file().and_then(|file| Ok(file.config()?));
    let mut findings = host::kernel(config.as_ref().unwrap_or(&Config::default()), daemon.as_deref());
    match config {
        Err(error) => findings.push(Finding::failure("home", error)),
        Ok(config) => {
            findings.extend(host::home(home, &config, daemon.as_deref()));
            findings.extend(links::all(home, &config, link_rate).await);
            if daemon.is_some() {
                let home = home.clone();
                findings.extend(crate::io::blocking(move || daemon::troubles(&home)).await);
            }
        }
    }
    findings
}
