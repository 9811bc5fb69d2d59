//! Guesses, parses and prints integers and decimals, each as one scaled integer. Touches only memory.
//!
//! Digits are converted eight at a time, in the bytes of one word.

use std::ops::Range;

use super::format::Decimal;

/// Any number of this many digits fits an `i64`.
pub const MOST_DIGITS: usize = 18;
/// Room for any number, and for the whole words that are written past its end.
pub const PRINT_BYTES: usize = 64;
/// The digit `0` in every byte.
pub const ZEROS: u64 = 0x3030_3030_3030_3030;
/// The powers of ten.
pub const POWERS: [u64; MOST_DIGITS + 1] = {
    let mut powers = [1; MOST_DIGITS + 1];
    let mut index = 1;
    while index <= MOST_DIGITS {
        powers[index] = powers[index - 1] * 10;
        index += 1;
    }
    powers
};

/// Parses one to eight digits. `raw` must have eight bytes from `start` on.
#[inline(always)]
fn parse_word(raw: &[u8], start: usize, count: usize) -> Option<u64> {
    let word = (u64::from_le_bytes(*raw.get(start..)?.first_chunk()?) ^ ZEROS) << (64 - 8 * count);
    // Adding 0x76 sets the top bit of a byte that is above 9.
    if (word | word.wrapping_add(0x7676_7676_7676_7676)) & 0x8080_8080_8080_8080 != 0 {
        return None;
    }
    Some(join_digits(word))
}

/// The number whose eight digits are each in a byte, the first in the lowest.
#[inline(always)]
pub fn join_digits(word: u64) -> u64 {
    let pairs = (word.wrapping_mul(10 << 8 | 1) >> 8) & 0x00ff_00ff_00ff_00ff;
    let fours = (pairs.wrapping_mul(100 << 16 | 1) >> 16) & 0x0000_ffff_0000_ffff;
    fours.wrapping_mul(10_000 << 32 | 1) >> 32
}

/// Parses up to 19 digits. Returns `None` for more, or for any other byte.
#[inline(always)]
pub fn parse_digits(raw: &[u8], range: Range<usize>) -> Option<u64> {
    match range.len() {
        0 => Some(0),
        count @ 1..=8 => parse_word(raw, range.start, count),
        9..=19 => range.clone().step_by(8).try_fold(0, |value, start| {
            let count = (range.end - start).min(8);
            Some(value * POWERS[count] + parse_word(raw, start, count)?)
        }),
        _ => None,
    }
}

/// The eight digits of a number below 10^8, each in a byte, the first in the lowest.
#[inline(always)]
fn spread(value: u64) -> u64 {
    let fours = (value / 10_000) | (value % 10_000) << 32;
    // Each multiplication and shift divides several small numbers at once, by 100 and then by 10.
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

/// The scales to try, each as a percentile of the scales in a sample.
struct ScalePercentiles {
    scale: usize,
    least_scale: usize,
}

const SCALE_GUESSES: [ScalePercentiles; 6] = [
    ScalePercentiles { scale: 50, least_scale: 50 },
    ScalePercentiles { scale: 90, least_scale: 0 },
    ScalePercentiles { scale: 90, least_scale: 5 },
    ScalePercentiles { scale: 99, least_scale: 0 },
    ScalePercentiles { scale: 99, least_scale: 5 },
    ScalePercentiles { scale: 100, least_scale: 0 },
];
const WIDTH_PERCENTILES: [usize; 3] = [50, 97, 3];

fn percentile(sorted_digit_counts: &[usize], percent: usize) -> u8 {
    sorted_digit_counts[(sorted_digit_counts.len() - 1) * percent / 100].min(MOST_DIGITS) as u8
}

impl Decimal {
    /// Whether `print` is safe with this spelling, which may have come from the network.
    pub fn is_sane(&self) -> bool {
        usize::from(self.width) + usize::from(self.scale) <= MOST_DIGITS && self.least_scale <= self.scale
    }

    /// Spellings that the values suggest, for the caller to try.
    pub fn guesses(values: &[&[u8]]) -> Vec<Self> {
        let mut widths = Vec::new();
        let mut scales = Vec::new();
        let mut point = b'.';
        for value in values {
            let value = value.strip_prefix(b"-").unwrap_or(value);
            let width = value.iter().take_while(|byte| byte.is_ascii_digit()).count();
            match &value[width..] {
                [] if width > 0 => scales.push(0),
                [separator @ (b'.' | b','), fraction @ ..] if fraction.iter().all(u8::is_ascii_digit) => {
                    point = *separator;
                    scales.push(fraction.len());
                }
                _ => continue,
            }
            // Only a leading zero shows that a value is padded.
            widths.push(if value.first() == Some(&b'0') { width } else { width.min(1) });
        }
        if widths.is_empty() {
            return Vec::new();
        }
        widths.sort_unstable();
        scales.sort_unstable();
        let mut guesses = Vec::new();
        for width_percent in WIDTH_PERCENTILES {
            for percents in SCALE_GUESSES {
                let guess = Self {
                    width: percentile(&widths, width_percent),
                    point,
                    scale: percentile(&scales, percents.scale),
                    least_scale: percentile(&scales, percents.least_scale),
                };
                if guess.is_sane() && !guesses.contains(&guess) {
                    guesses.push(guess);
                }
            }
        }
        guesses
    }

    /// For the unsigned number at `start..end`, returns where its whole part ends, and its fraction at full scale.
    #[inline(always)]
    fn parse_fraction(&self, raw: &[u8], start: usize, end: usize) -> Option<(usize, u64)> {
        let scale = usize::from(self.scale);
        let least_scale = usize::from(self.least_scale);
        if scale == 0 {
            return Some((end, 0));
        }
        if scale == least_scale {
            let point = end.checked_sub(scale + 1).filter(|&point| point >= start && raw[point] == self.point)?;
            return Some((point, parse_digits(raw, point + 1..end)?));
        }
        let Some(whole_digits) = raw[start..end].iter().position(|&byte| byte == self.point) else {
            return (least_scale == 0).then_some((end, 0));
        };
        let point = start + whole_digits;
        let count = end - point - 1;
        let is_trimmed = count == least_scale || (count > least_scale && count <= scale && raw[end - 1] != b'0');
        let fraction = parse_digits(raw, point + 1..end)?;
        if !is_trimmed || count == 0 {
            return None;
        }
        Some((point, fraction * POWERS[scale - count]))
    }

    /// Returns `None` unless `print` would give exactly this field again.
    #[inline(always)]
    pub fn parse(&self, raw: &[u8], field: Range<usize>) -> Option<i64> {
        let width = usize::from(self.width);
        let scale = usize::from(self.scale);
        let is_negative = raw[field.start] == b'-' && !field.is_empty();
        let start = field.start + usize::from(is_negative);
        let (whole_end, fraction) = self.parse_fraction(raw, start, field.end)?;
        let count = whole_end - start;
        if count + scale > MOST_DIGITS + 1 || count < width || (count > width) & (raw[start] == b'0') {
            return None;
        }
        let value = i64::try_from(parse_digits(raw, start..whole_end)? * POWERS[scale] + fraction).ok()?;
        // A negative zero would be printed without its sign.
        if is_negative { (value != 0).then_some(-value) } else { Some(value) }
    }

    /// Returns the length printed. The spelling must be sane.
    #[inline(always)]
    pub fn print(&self, value: i64, out: &mut [u8; PRINT_BYTES]) -> usize {
        let sign_bytes = usize::from(value < 0);
        let scale = usize::from(self.scale);
        // The digits overwrite the sign if there is none.
        out[0] = b'-';
        if scale == 0 {
            return sign_bytes + print_digits(value.unsigned_abs(), self.width.into(), &mut out[sign_bytes..]);
        }
        let whole = value.unsigned_abs() / POWERS[scale];
        let fraction = value.unsigned_abs() % POWERS[scale];
        let point = sign_bytes + print_digits(whole, self.width.into(), &mut out[sign_bytes..]);
        out[point] = self.point;
        let mut shown = print_digits(fraction, scale, &mut out[point + 1..]);
        while shown > usize::from(self.least_scale) && out[point + shown] == b'0' {
            shown -= 1;
        }
        point + shown + usize::from(shown > 0)
    }
}
