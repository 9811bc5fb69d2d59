//! Pieces of the messages that the commands print. This file touches nothing outside.

use crate::pool::view::Overview;
use crate::wire::one_line;

const MOST_LISTED_NAMES: usize = 20;

/// Receives a line that tells the user why a command waits.
pub type Tell<'a> = &'a dyn Fn(String);

/// Lists the first few names, and counts the rest.
pub fn short_list(names: impl IntoIterator<Item = impl ToString>) -> String {
    let names: Vec<_> = names.into_iter().map(|name| name.to_string()).collect();
    if names.len() <= MOST_LISTED_NAMES {
        return names.join(", ");
    }
    format!("{} and {} more", names[..MOST_LISTED_NAMES].join(", "), names.len() - MOST_LISTED_NAMES)
}

/// Returns a clause to append that says what holds the moves back, or nothing if that is not known.
pub fn hindrance_clause(overview: &Overview) -> String {
    if overview.settings.is_paused {
        "; the pool is paused until `pts pool resume`".into()
    } else if let Some(stall) = overview.stall() {
        format!("; stalled: {}", one_line(stall))
    } else {
        String::new()
    }
}
