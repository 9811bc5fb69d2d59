//! The result of one check, as `pts doctor --json` prints it. Touches nothing.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Grade {
    Ok,
    /// Transfers work, but slower or less safely than they could.
    Warning,
    Failure,
}

#[derive(Serialize)]
pub struct CheckResult {
    pub grade: Grade,
    pub check: String,
    pub found: String,
    pub cure: Option<String>,
}

impl CheckResult {
    pub(super) fn ok(check: impl Into<String>, found: impl Into<String>) -> Self {
        Self { grade: Grade::Ok, check: check.into(), found: found.into(), cure: None }
    }

    /// Makes a failure from one of the project's errors, which give the cure after a semicolon.
    pub(super) fn failure(check: impl Into<String>, error: impl std::fmt::Display) -> Self {
        let message = format!("{error:#}");
        let (found, cure) = message.split_once("; ").unwrap_or((&message, "correct that, and run this again"));
        Self { grade: Grade::Failure, check: check.into(), found: found.into(), cure: Some(cure.into()) }
    }

    pub(super) fn warn(self, cure: impl Into<String>) -> Self {
        Self { grade: Grade::Warning, cure: Some(cure.into()), ..self }
    }

    /// A later `warn_if` or `fail_if` that applies replaces an earlier one, so put the gravest last.
    pub(super) fn warn_if(self, is_bad: bool, cure: impl Into<String>) -> Self {
        if is_bad { self.warn(cure) } else { self }
    }

    pub(super) fn fail_if(self, is_bad: bool, cure: impl Into<String>) -> Self {
        if is_bad { Self { grade: Grade::Failure, cure: Some(cure.into()), ..self } } else { self }
    }
}
