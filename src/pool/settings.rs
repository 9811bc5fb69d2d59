//! Table names, and the settings of a pool, a library and a table.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

pub use super::format::settings::*;
use crate::config::{Invalid, bandwidth, choice, intended_name, number, parse_duration, unquoted};

const SET_ASIDE: &str = "_recovered_";
const MOST_NAME_BYTES: usize = 128;
pub const MOST_COPIES: u8 = 15;
/// The settings are one record.
const MOST_LIBRARIES: usize = 2000;

fn is_word(text: &str) -> bool {
    (1..=MOST_NAME_BYTES).contains(&text.len())
        && !text.starts_with('-')
        && text.chars().all(|letter| letter.is_alphanumeric() || "_-".contains(letter))
}

impl TryFrom<String> for TableName {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        match text.split_once('.') {
            Some((library, name)) if is_word(library) && is_word(name) => Ok(Self(text)),
            _ => Err(Invalid(format!(
                "{:?} is not a table name; write LIBRARY.NAME, each of up to {MOST_NAME_BYTES} letters, digits, _ and -",
                format!("{text:.300}")
            ))),
        }
    }
}

impl FromStr for TableName {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        text.to_owned().try_into()
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&self.0)
    }
}

impl TableName {
    pub fn library(&self) -> &str {
        self.0.split('.').next().unwrap_or_default()
    }

    /// Another name in the same library, for what a recovery finds in conflict with this one.
    pub fn set_aside(&self, id: impl fmt::Display) -> Self {
        let end = self.0.floor_char_boundary(self.library().len() + 100);
        Self(format!("{}{SET_ASIDE}{id:.8}", &self.0[..end]))
    }

    pub fn is_set_aside(&self) -> bool {
        self.0.contains(SET_ASIDE)
    }
}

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

impl Setting {
    fn parse(key: &str, value: &str) -> Result<Self, Invalid> {
        let upper = key.trim().to_ascii_uppercase();
        let bare = ["CAS_", "CAS."].iter().find_map(|prefix| upper.strip_prefix(prefix)).unwrap_or(&upper);
        let Some(name) = NAMES.into_iter().find(|name| name.replace('_', "") == bare.replace('_', "")) else {
            let cure = match intended_name(bare, &NAMES) {
                Some(intended) => format!("did you mean {intended}?"),
                None => format!("use one of {}", NAMES.join(", ")),
            };
            return Err(Invalid(format!("unknown setting {:?}; {cure}", key.trim())));
        };
        let value = unquoted(value.trim());
        let or = |default| if value.is_empty() { default } else { value };
        let modes = [
            ("false", Mode::Off),
            ("0", Mode::Off),
            ("true", Mode::Suspend),
            ("1", Mode::Suspend),
            ("suspend", Mode::Suspend),
            ("background", Mode::Background),
        ];
        let parsed = match name {
            "COPIES" if value.is_empty() => Ok(Self::Copies(None)),
            "COPIES" => number(value, 0..=MOST_COPIES).map(|copies| Self::Copies(Some(copies))),
            "TABLE_REDIST_UP_POLICY" => choice(
                or("DEFER"),
                &[("DEFER", Policy::Defer), ("NOREDIST", Policy::NoRedist), ("REBALANCE", Policy::Rebalance)],
            )
            .map(Self::Policy),
            "GLOBAL_TABLE_AUTO_BALANCE" => choice(or("background"), &modes).map(Self::ScaleUp),
            "SCALEDOWNMODE" => choice(or("SUSPEND"), &[("SUSPEND", Mode::Suspend), ("BACKGROUND", Mode::Background)])
                .map(Self::ScaleDown),
            "REPAIR_AFTER" => parse_duration(or("10m")).map(Self::RepairAfter),
            _ if or("none").eq_ignore_ascii_case("none") => Ok(Self::RebalanceLimit(None)),
            _ => bandwidth(value).map(|limit| Self::RebalanceLimit(Some(limit))),
        };
        parsed.map_err(|cure| Invalid(format!("{name} cannot be {value:?}: {cure}")))
    }

    /// Reads `K=V,K=V`.
    pub fn parse_all<'a>(pieces: impl Iterator<Item = &'a str>) -> Result<Vec<Self>, Invalid> {
        let mut settings: Vec<Self> = Vec::new();
        for piece in pieces.flat_map(|text| text.split(',')).filter(|piece| !piece.trim().is_empty()) {
            let (key, value) = piece
                .split_once('=')
                .ok_or_else(|| Invalid(format!("{piece:?} has no value; write KEY=VALUE, or KEY= for the default")))?;
            let setting = Self::parse(key, value)?;
            if settings.iter().any(|earlier| {
                std::mem::discriminant(earlier) == std::mem::discriminant(&setting) && *earlier != setting
            }) {
                return Err(Invalid(format!("{:?} is given two different values; keep one", key.trim())));
            }
            settings.push(setting);
        }
        Ok(settings)
    }
}

impl Scope {
    pub fn with(mut self, settings: &[Setting]) -> Result<Self, Invalid> {
        for setting in settings {
            match *setting {
    Setting::Copies(copies) => self.copies = copies,
    Setting::Policy(policy) => self.policy = policy,
    _ => return Err(Invalid("a table or a library takes only COPIES and TABLE_REDIST_UP_POLICY; set the rest with `pts pool set`".into())),
   }
        }
        Ok(self)
    }
}

impl Settings {
    pub fn apply(&mut self, library: Option<&str>, settings: &[Setting]) -> Result<(), Invalid> {
        if let Some(library) = library {
            if !is_word(library) {
                return Err(Invalid(format!(
                    "{library:?} is not a library; use up to {MOST_NAME_BYTES} letters, digits, _ and -"
                )));
            }
            let scope = self.libraries.entry(library.into()).or_default();
            *scope = scope.with(settings)?;
            self.libraries.retain(|_, scope| *scope != Scope::default());
            return if self.libraries.len() > MOST_LIBRARIES {
                Err(Invalid(format!("at most {MOST_LIBRARIES} libraries can have settings")))
            } else {
                Ok(())
            };
        }
        for setting in settings {
            match *setting {
                Setting::Copies(_) | Setting::Policy(_) => self.pool = self.pool.with(&[*setting])?,
                Setting::ScaleUp(mode) => self.scale_up = mode,
                Setting::ScaleDown(mode) => self.scale_down = mode,
                Setting::RepairAfter(time) => self.repair_after = time,
                Setting::RebalanceLimit(limit) => self.rebalance_limit = limit,
            }
        }
        Ok(())
    }

    fn levels(&self, name: &TableName) -> impl Iterator<Item = &Scope> {
        self.libraries.get(name.library()).into_iter().chain([&self.pool])
    }

    /// For a table that names none.
    pub fn copies(&self, name: &TableName) -> u8 {
        self.levels(name).find_map(|scope| scope.copies).unwrap_or(1)
    }

    /// Never `Defer`.
    pub fn policy(&self, name: &TableName, own: Policy) -> Policy {
        [own]
            .into_iter()
            .chain(self.levels(name).map(|scope| scope.policy))
            .find(|policy| *policy != Policy::Defer)
            .unwrap_or(Policy::Rebalance)
    }

    /// As they would be typed, those of libraries last.
    pub fn spelled(&self) -> Vec<String> {
        let word = |value: &dyn fmt::Debug| format!("{value:?}").to_uppercase();
        let scale_up = match self.scale_up {
            Mode::Off => "false",
            Mode::Suspend => "true",
            Mode::Background => "background",
        };
        let values = [
            self.pool.copies.unwrap_or(1).to_string(),
            word(if self.pool.policy == Policy::Defer { &Policy::Rebalance } else { &self.pool.policy }),
            scale_up.into(),
            word(&self.scale_down),
            humantime::format_duration(self.repair_after).to_string().replace(' ', ""),
            self.rebalance_limit.map_or("none".into(), |limit| format!("{}MB/s", limit as f64 / 1e6)),
        ];
        let own = |(library, scope): (&String, &Scope)| {
            format!(
                "--library {library} COPIES={},TABLE_REDIST_UP_POLICY={}",
                scope.copies.map(|copies| copies.to_string()).unwrap_or_default(),
                word(&scope.policy)
            )
        };
        NAMES
            .iter()
            .zip(values)
            .map(|(name, value)| format!("{name}={value}"))
            .chain(self.libraries.iter().map(own))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_policy_is_the_tables_then_the_librarys_then_the_pools_in_any_spelling() {
        let (mut settings, name) = (Settings::default(), "sales.q1".parse().unwrap());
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
        assert_eq!((settings.scale_up, settings.scale_down), (Mode::Suspend, Mode::Background));
    }
}
