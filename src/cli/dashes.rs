//! Long options with one dash, as IBM's programs take them. Reads the process's arguments.

use std::ffi::OsString;

use clap::Parser;

/// clap reads `-param` as five short flags, so long names get their second dash first.
pub fn parse_with_single_dashes<T: Parser>() -> T {
    let command = T::command();
    let is_long = |name: &str| {
        ["help", "version"].contains(&name) || command.get_arguments().any(|flag| flag.get_long() == Some(name))
    };
    T::parse_from(std::env::args_os().map(|argument| -> OsString {
        let name = argument.to_str().and_then(|text| text.strip_prefix('-')?.split('=').next());
        if name.is_some_and(is_long) { ["-".into(), argument].into_iter().collect() } else { argument }
    }))
}
