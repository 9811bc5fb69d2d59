//! Cuts a line of JSON. Keys, brackets and spaces are its template, and all else its variables. Touches only memory.

use super::cuts::{Role, Value};
use super::keys::mix;
use super::marks::Marks;
use super::words;

pub fn is_object(line: &[u8]) -> bool {
    line.first() == Some(&b'{') && matches!(line.trim_ascii_end(), [.., b'}'] | [.., b'}', b','])
}

#[inline(always)]
fn is_punctuation(byte: u8) -> bool {
    matches!(byte, b'{' | b'}' | b'[' | b']' | b',' | b':' | b' ' | b'\t' | b'\r' | b'\n')
}

#[inline(always)]
pub fn cut(marks: &Marks, value: &mut Value<'_>) {
    let &mut Value { raw, start: mut at, end, .. } = value;
    if raw[at] != b'{' {
        return words::cut(marks, value);
    }
    while at < end {
        if raw[at] == b'"' {
            let Some(closing) = marks.closing_quote(raw, at, end) else { return };
            if !matches!(raw[closing + 1..], [b':', ..] | [b' ', b':', ..]) {
                value.variable(at + 1..closing, Role::MEMBER);
            }
            // Punctuation follows a string.
            at = closing + 2;
        } else if is_punctuation(raw[at]) {
            at += 1;
        } else {
            let length = raw[at..end].iter().take_while(|byte| !is_punctuation(**byte)).count();
            value.variable(at..at + length, Role::MEMBER);
            at += length + 1;
        }
    }
}

/// Follows a template's pieces through its objects. All elements of an array have one path.
#[derive(Default)]
pub struct KeyPath {
    /// The path of each object that is open.
    objects: Vec<u64>,
    path: u64,
    /// The last piece ended with a string's opening quote, so the next begins with its closing one.
    is_in_string: bool,
}

impl KeyPath {
    /// The path of the variable that follows this piece.
    pub fn after(&mut self, piece: &[u8]) -> u64 {
        let mut rest = piece.get(usize::from(self.is_in_string)..).unwrap_or_default();
        while let Some(byte) = rest.split_off_first() {
            match byte {
                b'{' => self.objects.push(self.path),
                b'}' => self.path = self.objects.pop().unwrap_or(0),
                b'"' if let Some(length) = memchr::memchr(b'"', rest) => {
                    self.path = mix((self.objects.last(), &rest[..length]));
                    rest = &rest[length + 1..];
                }
                _ => {}
            }
        }
        self.is_in_string = piece.ends_with(b"\"");
        mix((self.path, self.is_in_string))
    }
}
