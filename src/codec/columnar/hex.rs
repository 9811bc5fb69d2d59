//! Guesses, parses and prints hexadecimal numbers of up to 64 bits. Touches only memory.

use std::ops::Range;

use super::decimal::PRINT_BYTES;
use super::format::Hex;

pub const MOST_HEX_DIGITS: usize = 16;
/// In lower case, and in upper case.
const DIGITS: [&[u8; 16]; 2] = [b"0123456789abcdef", b"0123456789ABCDEF"];
const NO_DIGIT: u8 = 0x80;
/// For each case, the value of each byte.
const VALUES: [[u8; 256]; 2] = {
    let mut values = [[NO_DIGIT; 256]; 2];
    let mut value = 0;
    while value < 16 {
        values[0][DIGITS[0][value] as usize] = value as u8;
        values[1][DIGITS[1][value] as usize] = value as u8;
        value += 1;
    }
    values
};

impl Hex {
    /// Whether `print` is safe with this spelling, which may have come from the network.
    pub fn is_sane(&self) -> bool {
        (1..=MOST_HEX_DIGITS).contains(&self.width.into())
    }

    /// `None` unless some value has a letter, because decimal numbers are better read as such.
    pub fn guess(values: &[&[u8]]) -> Option<Self> {
        let fits = |value: &&&[u8]| value.len() <= MOST_HEX_DIGITS && value.iter().all(u8::is_ascii_hexdigit);
        let numbers = || values.iter().filter(fits).filter(|value| !value.is_empty());
        let letter = numbers().flat_map(|number| number.iter()).find(|digit| digit.is_ascii_alphabetic())?;
        Some(Self {
            width: numbers().map(|number| number.len()).min()? as u8,
            is_upper_case: letter.is_ascii_uppercase(),
        })
    }

    /// Returns `None` unless `print` would give exactly this field again.
    #[inline(always)]
    pub fn parse(&self, raw: &[u8], field: Range<usize>) -> Option<i64> {
        let digits = &raw[field];
        let width = usize::from(self.width);
        if !(width..=MOST_HEX_DIGITS).contains(&digits.len()) || (digits.len() > width && digits[0] == b'0') {
            return None;
        }
        let values = &VALUES[usize::from(self.is_upper_case)];
        let mut number = 0u64;
        let mut all_bits = 0;
        for &digit in digits {
            let value = values[usize::from(digit)];
            all_bits |= value;
            number = number << 4 | u64::from(value);
        }
        (all_bits & NO_DIGIT == 0).then_some(number as i64)
    }

    /// Returns the length printed. The spelling must be sane.
    #[inline(always)]
    pub fn print(&self, value: i64, out: &mut [u8; PRINT_BYTES]) -> usize {
        let count = (MOST_HEX_DIGITS - value.leading_zeros() as usize / 4).max(self.width.into());
        let digits = DIGITS[usize::from(self.is_upper_case)];
        let from_the_top = (value as u64) << (4 * (MOST_HEX_DIGITS - count));
        for (index, digit) in out[..MOST_HEX_DIGITS].iter_mut().enumerate() {
            *digit = digits[(from_the_top >> (60 - 4 * index)) as usize & 15];
        }
        count
    }
}
