//! The text of a `--param` option: `KEY=VALUE,KEY=VALUE`. Touches nothing.

use super::invalid::Invalid;
use super::params::Param;
use super::values::unquoted;

/// Gives each parameter with its value, which has been checked. A piece that sets no parameter continues the value before it.
pub fn parse_assignments(text: &str) -> Result<Vec<(&'static Param, String)>, Invalid> {
    let mut assignments = split(text)?;
    if assignments.is_empty() {
        return Err(Invalid("no parameter given; write KEY=VALUE".into()));
    }
    for (param, value) in &mut assignments {
        *value = unquoted(value.trim()).into();
        param.check(value)?;
    }
    for (index, (param, value)) in assignments.iter().enumerate() {
        if assignments[..index].iter().any(|(earlier, other)| earlier.name == param.name && other != value) {
            return Err(Invalid(format!("{} is given two different values; keep one", param.name)));
        }
    }
    Ok(assignments)
}

fn split(text: &str) -> Result<Vec<(&'static Param, String)>, Invalid> {
    let mut assignments: Vec<(&'static Param, String)> = Vec::new();
    for piece in text.split(',').filter(|piece| !piece.trim().is_empty()) {
        let is_name = |name: &str| match assignments.last() {
            Some((param, _)) if param.is_command() => Param::named(name).is_ok(),
            // A subordinate's limit may follow a timetable.
            _ => !name.contains(';'),
        };
        if let Some((name, value)) = piece.split_once('=').filter(|(name, _)| is_name(name)) {
            assignments.push((Param::named(name)?, value.into()));
        } else if let Some((_, value)) = assignments.last_mut() {
            value.extend([",", piece]);
        } else {
            return Err(Invalid(format!("{piece:?} has no value; write KEY=VALUE, or KEY= for the default")));
        }
    }
    Ok(assignments)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_piece_without_an_equals_sign_continues_the_value() {
        let parsed = parse_assignments("SUBORDINATES=a,b,compressor_threads=0,PORT=").unwrap();
        let shown: Vec<_> = parsed.iter().map(|(param, value)| (param.name, value.as_str())).collect();
        assert_eq!(shown, [("SUBORDINATES", "a,b"), ("COMPRESSION_THREADS", "0"), ("PORT", "")]);
    }

    #[test]
    fn a_timetable_and_a_command_keep_their_commas() {
        let values = ["08:00,1M 18:00,off; west=09:00,2M", "load --map=a=1,b=2", "7"];
        let [limit, command, port] = values;
        let parsed = parse_assignments(&format!("BANDWIDTH_LIMIT={limit},ON_ARRIVAL={command},PORT={port}")).unwrap();
        assert_eq!(parsed.iter().map(|(_, value)| value).collect::<Vec<_>>(), values);
    }
}
