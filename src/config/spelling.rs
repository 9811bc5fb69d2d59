//! Guesses which name a mistyped one was meant to be. Touches nothing.

/// How far a misspelling of `name` may be from it. Two slips make HOST of PORT, and INCLUDE of EXCLUDE.
fn most_slips(name: &str, typed: &str) -> usize {
    const SHORTEST_LONG_NAME: usize = 6;
    let starts_alike = name.chars().next() == typed.chars().next();
    if starts_alike && name.len() >= SHORTEST_LONG_NAME { 2 } else { 1 }
}

/// The name that `typed` misspells, or the only one that it is the first words of. A wrong guess sends the reader
/// the wrong way, so often there is none.
pub fn intended_name<'a>(typed: &str, names: &[&'a str]) -> Option<&'a str> {
    let typed = typed.trim().to_ascii_uppercase().replace(['-', '.', ' '], "_");
    let slips = |name: &str| strsim::damerau_levenshtein(name, &typed);
    let is_close = |name: &&str| slips(name) <= most_slips(name, &typed);
    if let Some(closest) = names.iter().copied().filter(is_close).min_by_key(|name| slips(name)) {
        return Some(closest);
    }
    let first_words = format!("{typed}_");
    let mut longer = names.iter().copied().filter(|name| name.starts_with(&first_words));
    let first = longer.next()?;
    let is_ambiguous = longer.next().is_some();
    if is_ambiguous { None } else { Some(first) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::PARAMS;

    #[test]
    fn only_a_close_name_is_suggested() {
        let names: Vec<_> = PARAMS.iter().map(|param| param.name).collect();
        for (typed, intended) in [
            ("PROT", "PORT"),
            ("sender-threads", "SENDER_THREADS"),
            ("WIEGT", "WEIGHT"),
            ("DATADIR", "DATA_DIR"),
            ("COMPRESSOR_LEVEL", "COMPRESSION_LEVEL"),
            ("SUBORDINATE", "SUBORDINATES"),
            ("BANDWIDTH", "BANDWIDTH_LIMIT"),
        ] {
            assert_eq!(intended_name(typed, &names), Some(intended));
        }
        for typed in ["ON_RECEIVE", "HOST", "INCLUDE", "LOG_DIR", "RECEIVER_THREADS", "COMPRESSION", "ETCD", ""] {
            assert_eq!(intended_name(typed, &names), None, "{typed}");
        }
    }
}
