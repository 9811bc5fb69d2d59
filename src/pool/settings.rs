//! Parses, applies and prints the settings of a pool, a library and a table. This file touches nothing outside.

use std::collections::BTreeMap;
use std::fmt;
use std::mem::discriminant;
use std::time::Duration;

pub use super::format::settings::*;
pub use super::format::table_name::TableName;
use super::format::table_name::{MOST_NAME_BYTES, is_valid_name};
use crate::config::{Invalid, bandwidth, choice, intended_name, number, parse_duration, unquoted};

pub const MOST_COPIES: u8 = 15;
const DEFAULT_COPIES: u8 = 1;
/// Libraries with settings are limited because all the settings are one record.
const MOST_LIBRARIES: usize = 2000;

impl Default for Settings {
    fn default() -> Self {
        Self {
            version: 0,
            pool: Scope::default(),
            libraries: BTreeMap::new(),
            scale_up: Mode::Background,
            scale_down: Mode::Suspend,
            repair_after: Duration::from_secs(600),
            rebalance_limit: None,
            is_paused: false,
        }
    }
}

/// One `KEY=VALUE`. An empty value restores the default.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Setting {
    Copies(Option<u8>),
    Policy(Policy),
    ScaleUp(Mode),
    ScaleDown(Mode),
    RepairAfter(Duration),
    RebalanceLimit(Option<u64>),
}

const NAMES: [&str; 6] = [
    "COPIES",
    "TABLE_REDIST_UP_POLICY",
    "GLOBAL_TABLE_AUTO_BALANCE",
    "SCALEDOWNMODE",
    "REPAIR_AFTER",
    "REBALANCE_LIMIT",
];

const POLICIES: [(&str, Policy); 3] =
    [("DEFER", Policy::Defer), ("NOREDIST", Policy::NoRedist), ("REBALANCE", Policy::Rebalance)];
const SCALE_UP_MODES: [(&str, Mode); 6] = [
    ("false", Mode::Off),
    ("0", Mode::Off),
    ("true", Mode::Suspend),
    ("1", Mode::Suspend),
    ("suspend", Mode::Suspend),
    ("background", Mode::Background),
];
const SCALE_DOWN_MODES: [(&str, Mode); 2] = [("SUSPEND", Mode::Suspend), ("BACKGROUND", Mode::Background)];

/// Finds the entry of [`NAMES`] that a key means. Case, underscores and a prefix of CAS's make no difference.
fn canonical_name(key: &str) -> Result<&'static str, Invalid> {
    let upper = key.trim().to_ascii_uppercase();
    let bare = ["CAS_", "CAS."].iter().find_map(|prefix| upper.strip_prefix(prefix)).unwrap_or(&upper);
    if let Some(name) = NAMES.into_iter().find(|name| name.replace('_', "") == bare.replace('_', "")) {
        return Ok(name);
    }
    let cure = match intended_name(bare, &NAMES) {
        Some(intended) => format!("did you mean {intended}?"),
        None => format!("use one of {}", NAMES.join(", ")),
    };
    Err(Invalid(format!("unknown setting {:?}; {cure}", key.trim())))
}

impl Setting {
    fn parse(key: &str, value: &str) -> Result<Self, Invalid> {
        let name = canonical_name(key)?;
        let value = unquoted(value.trim());
        let value_or = |default| if value.is_empty() { default } else { value };
        let parsed = match name {
            "COPIES" if value.is_empty() => Ok(Self::Copies(None)),
            "COPIES" => number(value, 0..=MOST_COPIES).map(|copies| Self::Copies(Some(copies))),
            "TABLE_REDIST_UP_POLICY" => choice(value_or("DEFER"), &POLICIES).map(Self::Policy),
            "GLOBAL_TABLE_AUTO_BALANCE" => choice(value_or("background"), &SCALE_UP_MODES).map(Self::ScaleUp),
            "SCALEDOWNMODE" => choice(value_or("SUSPEND"), &SCALE_DOWN_MODES).map(Self::ScaleDown),
            "REPAIR_AFTER" => parse_duration(value_or("10m")).map(Self::RepairAfter),
            // The only name left is REBALANCE_LIMIT.
            _ if value_or("none").eq_ignore_ascii_case("none") => Ok(Self::RebalanceLimit(None)),
            _ => bandwidth(value).map(|limit| Self::RebalanceLimit(Some(limit))),
        };
        parsed.map_err(|cure| Invalid(format!("{name} cannot be {value:?}: {cure}")))
    }

    /// Reads texts of the form `K=V,K=V`.
    pub fn parse_all<'a>(texts: impl Iterator<Item = &'a str>) -> Result<Vec<Self>, Invalid> {
        let mut settings: Vec<Self> = Vec::new();
        for piece in texts.flat_map(|text| text.split(',')).filter(|piece| !piece.trim().is_empty()) {
            let Some((key, value)) = piece.split_once('=') else {
                return Err(Invalid(format!("{piece:?} has no value; write KEY=VALUE, or KEY= for the default")));
            };
            let setting = Self::parse(key, value)?;
            if settings.iter().any(|earlier| earlier.contradicts(&setting)) {
                return Err(Invalid(format!("{:?} is given two different values; keep one", key.trim())));
            }
            settings.push(setting);
        }
        Ok(settings)
    }

    fn contradicts(&self, other: &Self) -> bool {
        discriminant(self) == discriminant(other) && self != other
    }
}

impl Scope {
    /// Returns this scope with the settings applied, or fails if one of them is only for the whole pool.
    pub fn with(mut self, settings: &[Setting]) -> Result<Self, Invalid> {
        const POOL_ONLY: &str =
            "a table or a library takes only COPIES and TABLE_REDIST_UP_POLICY; set the rest with `pts pool set`";
        for setting in settings {
            match *setting {
                Setting::Copies(copies) => self.copies = copies,
                Setting::Policy(policy) => self.policy = policy,
                _ => return Err(Invalid(POOL_ONLY.into())),
            }
        }
        Ok(self)
    }
}

fn in_capitals(variant: impl fmt::Debug) -> String {
    format!("{variant:?}").to_uppercase()
}

impl Settings {
    /// Applies the settings to one library, or to the pool if `library` is `None`.
    pub fn apply(&mut self, library: Option<&str>, settings: &[Setting]) -> Result<(), Invalid> {
        if let Some(library) = library {
            return self.apply_to_library(library, settings);
        }
        for setting in settings {
            match *setting {
                Setting::Copies(copies) => self.pool.copies = copies,
                Setting::Policy(policy) => self.pool.policy = policy,
                Setting::ScaleUp(mode) => self.scale_up = mode,
                Setting::ScaleDown(mode) => self.scale_down = mode,
                Setting::RepairAfter(time) => self.repair_after = time,
                Setting::RebalanceLimit(limit) => self.rebalance_limit = limit,
            }
        }
        Ok(())
    }

    fn apply_to_library(&mut self, library: &str, settings: &[Setting]) -> Result<(), Invalid> {
        if !is_valid_name(library) {
            return Err(Invalid(format!(
                "{library:?} is not a library; use up to {MOST_NAME_BYTES} letters, digits, _ and -"
            )));
        }
        let scope = self.libraries.entry(library.into()).or_default();
        *scope = scope.with(settings)?;
        self.libraries.retain(|_, scope| *scope != Scope::default());
        if self.libraries.len() > MOST_LIBRARIES {
            return Err(Invalid(format!("at most {MOST_LIBRARIES} libraries can have settings")));
        }
        Ok(())
    }

    /// Returns the scopes from which a table inherits: its library's, and then the pool's.
    fn inherited_scopes(&self, name: &TableName) -> impl Iterator<Item = &Scope> {
        self.libraries.get(name.library()).into_iter().chain([&self.pool])
    }

    /// Returns `COPIES` for a table that states no value of its own.
    pub fn copies(&self, name: &TableName) -> u8 {
        self.inherited_scopes(name).find_map(|scope| scope.copies).unwrap_or(DEFAULT_COPIES)
    }

    /// Returns the policy in force for a table whose head states `own`. The result is never `Defer`.
    pub fn policy(&self, name: &TableName, own: Policy) -> Policy {
        if own != Policy::Defer {
            return own;
        }
        let mut inherited = self.inherited_scopes(name).map(|scope| scope.policy);
        inherited.find(|policy| *policy != Policy::Defer).unwrap_or(Policy::Rebalance)
    }

    /// Returns the settings as they would be typed, with those of libraries last.
    pub fn to_lines(&self) -> Vec<String> {
        let policy = if self.pool.policy == Policy::Defer { Policy::Rebalance } else { self.pool.policy };
        let scale_up = match self.scale_up {
            Mode::Off => "false",
            Mode::Suspend => "true",
            Mode::Background => "background",
        };
        let repair_after = humantime::format_duration(self.repair_after).to_string().replace(' ', "");
        let rebalance_limit = self.rebalance_limit.map_or("none".into(), |limit| format!("{}MB/s", limit as f64 / 1e6));
        let mut lines = vec![
            format!("COPIES={}", self.pool.copies.unwrap_or(DEFAULT_COPIES)),
            format!("TABLE_REDIST_UP_POLICY={}", in_capitals(policy)),
            format!("GLOBAL_TABLE_AUTO_BALANCE={scale_up}"),
            format!("SCALEDOWNMODE={}", in_capitals(self.scale_down)),
            format!("REPAIR_AFTER={repair_after}"),
            format!("REBALANCE_LIMIT={rebalance_limit}"),
        ];
        for (library, scope) in &self.libraries {
            let copies = scope.copies.map(|copies| copies.to_string()).unwrap_or_default();
            let policy = in_capitals(scope.policy);
            lines.push(format!("--library {library} COPIES={copies},TABLE_REDIST_UP_POLICY={policy}"));
        }
        lines
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_policy_is_the_tables_then_the_librarys_then_the_pools_in_any_spelling() {
        let mut settings = Settings::default();
        let name = "sales.q1".parse().unwrap();
        let mut set = |library, text: &str| {
            settings.apply(library, &Setting::parse_all([text].into_iter())?)?;
            Ok::<_, Invalid>([Policy::Defer, Policy::Rebalance].map(|own| settings.policy(&name, own)))
        };
        assert_eq!(
            set(None, "CAS_GLOBAL_TABLE_AUTO_BALANCE=1, cas.scaledownmode='background'").unwrap(),
            [Policy::Rebalance; 2]
        );
        assert_eq!(set(None, "cas.tableRedistUpPolicy=noredist").unwrap(), [Policy::NoRedist, Policy::Rebalance]);
        assert_eq!(set(Some("sales"), "TABLE_REDIST_UP_POLICY=REBALANCE").unwrap(), [Policy::Rebalance; 2]);
        assert_eq!(set(Some("sales"), "TABLE_REDIST_UP_POLICY=DEFER").unwrap()[0], Policy::NoRedist);
        for (library, text) in [
            (None, "COPIES=-1"),
            (None, "COPY=1"),
            (None, "COPIES=1,COPIES=2"),
            (Some("a"), "REPAIR_AFTER=1"),
            (Some("a.b"), "COPIES=1"),
        ] {
            assert!(set(library, text).is_err(), "{text}");
        }
        assert_eq!(settings.scale_up, Mode::Suspend);
        assert_eq!(settings.scale_down, Mode::Background);
    }
}
