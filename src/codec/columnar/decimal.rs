//! Integers and decimals, as one scaled integer. Digits are converted eight at a time.

use std::ops::Range;

use super::format::Decimal;

/// Any number of this many digits fits an `i64`.
pub const MOST_DIGITS: usize = 18;
/// Room for any number, and for the whole words that are written past its end.
pub const PRINT_BYTES: usize = 64;
const ZEROS: u64 = 0x3030_3030_3030_3030;
pub const POWERS: [u64; MOST_DIGITS + 1] = {
    let (mut powers, mut index) = ([1; MOST_DIGITS + 1], 1);
    while index <= MOST_DIGITS {
        powers[index] = powers[index - 1] * 10;
        index += 1;
    }
    powers
};

/// The value of one to eight digits. Eight bytes must follow `start`.
#[inline(always)]
fn short_digits(raw: &[u8], start: usize, count: usize) -> Option<u64> {
    let word = (u64::from_le_bytes(*raw.get(start..)?.first_chunk()?) ^ ZEROS) << (64 - 8 * count);
    if (word | word.wrapping_add(0x7676_7676_7676_7676)) & 0x8080_8080_8080_8080 != 0 {
        return None;
    }
    let pairs = (word * 10 + (word >> 8)) & 0x00ff_00ff_00ff_00ff;
    let fours = (pairs * 100 + (pairs >> 16)) & 0x0000_ffff_0000_ffff;
    Some((fours.wrapping_mul(10_000) + (fours >> 32)) & 0xffff_ffff)
}

/// The value of up to 19 digits.
#[inline(always)]
pub fn digits(raw: &[u8], range: Range<usize>) -> Option<u64> {
    match range.len() {
        0 => Some(0),
        count @ 1..=8 => short_digits(raw, range.start, count),
        9..=19 => range.clone().step_by(8).try_fold(0, |value, start| {
            let count = (range.end - start).min(8);
            Some(value * POWERS[count] + short_digits(raw, start, count)?)
        }),
        _ => None,
    }
}

/// The eight digits of a number below 10^8, each in a byte, the first in the lowest.
#[inline(always)]
fn spread(value: u64) -> u64 {
    let fours = (value / 10_000) | (value % 10_000) << 32;
    let hundreds = ((fours * 10_486) >> 20) & 0x0000_007f_0000_007f;
    let pairs = hundreds | (fours - hundreds * 100) << 16;
    let tens = ((pairs * 103) >> 10) & 0x000f_000f_000f_000f;
    tens | (pairs - tens * 10) << 8
}

/// Writes a number with at least `width` digits, which is at most [`MOST_DIGITS`], and returns
/// how many it has. `out` must have 32 bytes.
#[inline(always)]
pub fn print_digits(value: u64, width: usize, out: &mut [u8]) -> usize {
    if value >= POWERS[8] || width > 8 {
        return print_many_digits(value, width, out);
    }
    let word = spread(value);
    let count = (8 - word.trailing_zeros() as usize / 8).max(width);
    out[..8].copy_from_slice(&(word | ZEROS).wrapping_shr(64 - 8 * count as u32).to_le_bytes());
    count
}

fn print_many_digits(value: u64, width: usize, out: &mut [u8]) -> usize {
    let leading = print_digits(value / POWERS[8], width.saturating_sub(8), out);
    out[leading..][..8].copy_from_slice(&(spread(value % POWERS[8]) | ZEROS).to_le_bytes());
    leading + 8
}

impl Decimal {
    pub fn scale(&self) -> usize {
        self.scale.into()
    }

    pub fn is_sane(&self) -> bool {
        usize::from(self.width) + usize::from(self.scale) <= MOST_DIGITS && self.least_scale <= self.scale
    }

    /// Spellings that the values suggest, for the caller to try.
    pub fn guesses(values: &[&[u8]]) -> Vec<Self> {
        let (mut widths, mut scales, mut point) = (Vec::new(), Vec::new(), b'.');
        for value in values {
            let value = value.strip_prefix(b"-").unwrap_or(value);
            let width = value.iter().take_while(|byte| byte.is_ascii_digit()).count();
            match &value[width..] {
                [] if width > 0 => scales.push(0),
                [mark @ (b'.' | b','), fraction @ ..] if fraction.iter().all(u8::is_ascii_digit) => {
                    point = *mark;
                    scales.push(fraction.len());
                }
                _ => continue,
            }
            widths.push(if value.first() == Some(&b'0') { width } else { width.min(1) });
        }
        if widths.is_empty() {
            return Vec::new();
        }
        widths.sort_unstable();
        scales.sort_unstable();
        let at = |sorted: &[usize], percent: usize| sorted[(sorted.len() - 1) * percent / 100].min(MOST_DIGITS) as u8;
        let mut guesses = Vec::new();
        for width in [at(&widths, 50), at(&widths, 97), at(&widths, 3)] {
            for (scale, least_scale) in [(50, 50), (90, 0), (90, 5), (99, 0), (99, 5), (100, 0)] {
                let guess = Self { width, point, scale: at(&scales, scale), least_scale: at(&scales, least_scale) };
                if guess.is_sane() && !guesses.contains(&guess) {
                    guesses.push(guess);
                }
            }
        }
        guesses
    }

    #[inline(always)]
    pub fn parse(&self, raw: &[u8], field: Range<usize>) -> Option<i64> {
        let (width, scale, least_scale) =
            (usize::from(self.width), usize::from(self.scale), usize::from(self.least_scale));
        let negative = raw[field.start] == b'-' && !field.is_empty();
        let (start, end) = (field.start + usize::from(negative), field.end);
        let (point, fraction) = if scale == 0 {
            (end, 0)
        } else if scale == least_scale {
            let point = end.checked_sub(scale + 1).filter(|&point| point >= start && raw[point] == self.point)?;
            (point, digits(raw, point + 1..end)?)
        } else {
            match raw[start..end].iter().position(|&byte| byte == self.point).map(|at| start + at) {
                None if least_scale == 0 => (end, 0),
                None => return None,
                Some(point) => {
                    let count = end - point - 1;
                    let is_trimmed =
                        count == least_scale || (count > least_scale && count <= scale && raw[end - 1] != b'0');
                    (point, digits(raw, point + 1..end).filter(|_| is_trimmed && count > 0)? * POWERS[scale - count])
                }
            }
        };
        let count = point - start;
        if count + scale > MOST_DIGITS + 1 || count < width || (count > width) & (raw[start] == b'0') {
            return None;
        }
        let value = i64::try_from(digits(raw, start..point)? * POWERS[scale] + fraction).ok()?;
        if negative { Some(-value).filter(|_| value != 0) } else { Some(value) }
    }

    /// Returns the length. The spelling must be sane.
    #[inline(always)]
    pub fn print(&self, value: i64, out: &mut [u8; PRINT_BYTES]) -> usize {
        let (sign, scale) = (usize::from(value < 0), usize::from(self.scale));
        out[0] = b'-';
        if scale == 0 {
            return sign + print_digits(value.unsigned_abs(), self.width.into(), &mut out[sign..]);
        }
        let (whole, fraction) = (value.unsigned_abs() / POWERS[scale], value.unsigned_abs() % POWERS[scale]);
        let point = sign + print_digits(whole, self.width.into(), &mut out[sign..]);
        out[point] = self.point;
        let mut shown = print_digits(fraction, scale, &mut out[point + 1..]);
        while shown > usize::from(self.least_scale) && out[point + shown] == b'0' {
            shown -= 1;
        }
        point + shown + usize::from(shown > 0)
    }
}
