//! `BANDWIDTH_LIMIT`: rates, timetables of rates, and limits for single subordinates. Reads the local time.

use super::recipient::Recipient;
use super::values::choice;

/// At a lower rate, one TLS record would take longer than a stream may stay silent.
const SLOWEST_BYTES_PER_SECOND: f64 = 10_000.0;
const RATE_CURE: &str = "use a number and a unit that tells bits from bytes, such as 50MB/s or 400mbit";
const TIMETABLE_CURE: &str = "write a timetable like `08:00,10M 18:00,off` or `Mon-08:00,50MB/s Sat-00:00,off`";
const MINUTES_PER_DAY: u32 = 24 * 60;
/// In the order in which the C library numbers them.
const DAYS: [&str; 7] = ["sunday", "monday", "tuesday", "wednesday", "thursday", "friday", "saturday"];

/// Parses a rate into bytes a second.
pub fn bandwidth(text: &str) -> Result<u64, String> {
    let (amount, unit) = split_unit(text)?;
    at_least_slowest(amount * unit_bytes(unit)?)
}

fn split_unit(text: &str) -> Result<(f64, &str), &'static str> {
    let unit = text.trim_start_matches(|letter: char| letter.is_ascii_digit() || letter == '.');
    let amount = text[..text.len() - unit.len()].parse().map_err(|_| RATE_CURE)?;
    Ok((amount, unit.trim()))
}

fn at_least_slowest(bytes_per_second: f64) -> Result<u64, String> {
    if bytes_per_second < SLOWEST_BYTES_PER_SECOND {
        return Err("use at least 10kB/s, or an empty value for no limit".into());
    }
    Ok(bytes_per_second as u64)
}

/// The bytes in one of a unit such as `MB/s`, `mbit` or `Mbps`.
fn unit_bytes(unit: &str) -> Result<f64, &'static str> {
    const BIT_BYTES: f64 = 0.125;
    const SCALES: [(&str, f64); 7] =
        [("", 1.0), ("k", 1e3), ("m", 1e6), ("g", 1e9), ("ki", 1024.0), ("mi", 1_048_576.0), ("gi", 1_073_741_824.0)];
    let scale = |prefix| choice(prefix, &SCALES).map_err(|_| RATE_CURE);
    let lower = unit.to_ascii_lowercase();
    let size = lower.strip_suffix("/s").or(lower.strip_suffix("ps")).unwrap_or(&lower);
    if let Some(prefix) = size.strip_suffix("bit") {
        return Ok(scale(prefix)? * BIT_BYTES);
    }
    let prefix = size.strip_suffix('b').ok_or(RATE_CURE)?;
    if unit.contains('B') {
        scale(prefix)
    } else if lower.ends_with("ps") && unit != lower {
        // Whoever writes `Mbps` minds the case, so the small `b` means bits.
        Ok(scale(prefix)? * BIT_BYTES)
    } else {
        Err("that could mean bits or bytes; write it like 50MB/s or 400mbit")
    }
}

fn is_unlimited(text: &str) -> bool {
    text.eq_ignore_ascii_case("off") || text.eq_ignore_ascii_case("none")
}

/// A rate in a timetable may also be written as rclone reads it: in binary units, and in KiB without one.
fn timetable_rate(text: &str) -> Result<Option<u64>, String> {
    // rclone's second rate is for downloads.
    let upload = text.split_once(':').map_or(text, |(upload, _)| upload);
    if is_unlimited(upload) {
        return Ok(None);
    }
    let (amount, unit) = split_unit(upload)?;
    let powers =
        [("", 1), ("b", 0), ("k", 1), ("ki", 1), ("m", 2), ("mi", 2), ("g", 3), ("gi", 3), ("t", 4), ("ti", 4)];
    match choice(unit, &powers) {
        Ok(power) => at_least_slowest(amount * 1024f64.powi(power)),
        Err(_) => bandwidth(upload),
    }
    .map(Some)
    .map_err(|cure| format!("for {upload:?}, {}", cure.replace("an empty value", "off")))
}

/// The minutes of the week at which `08:00` or `Mon-08:00` falls.
fn minutes_of(text: &str) -> Option<Vec<u32>> {
    let (day, time) = text.split_once('-').map_or((None, text), |(day, time)| (Some(day.to_ascii_lowercase()), time));
    let (hour, minute) = time.split_once(':')?;
    let hour = hour.parse::<u32>().ok().filter(|hour| *hour < 24)?;
    let minute = minute.parse::<u32>().ok().filter(|minute| *minute < 60)?;
    let is_meant = |name: &str| day.as_ref().is_none_or(|day| day == name || *day == name[..3]);
    let days = (0..).zip(DAYS).filter(|(_, name)| is_meant(name));
    let minutes: Vec<_> = days.map(|(number, _)| number * MINUTES_PER_DAY + hour * 60 + minute).collect();
    (!minutes.is_empty()).then_some(minutes)
}

/// Limits in bytes a second, each under the minute of the week from which it holds.
#[derive(Clone, Debug, Default, PartialEq)]
struct Timetable(std::collections::BTreeMap<u32, Option<u64>>);

impl Timetable {
    fn always(limit: Option<u64>) -> Self {
        Self(limit.map(|limit| (0, Some(limit))).into_iter().collect())
    }

    fn parse(text: &str) -> Result<Self, String> {
        if text.is_empty() || is_unlimited(text) {
            return Ok(Self::default());
        }
        if !text.contains([',', ':']) {
            return Ok(Self::always(Some(bandwidth(text)?)));
        }
        let joined = text.split(',').map(str::trim).collect::<Vec<_>>().join(",");
        let mut entries: Vec<_> = joined.split_whitespace().collect();
        // An entry for one day overrules a daily one at the same time.
        entries.sort_by_key(|entry| entry.contains('-'));
        let mut timetable = Self::default();
        for entry in entries {
            let unreadable = || format!("{entry:?} is not a time and a rate; {TIMETABLE_CURE}");
            let (time, rate) = entry.split_once(',').filter(|(_, rate)| !rate.contains(',')).ok_or_else(unreadable)?;
            let minutes = minutes_of(time).ok_or_else(unreadable)?;
            let limit = timetable_rate(rate)?;
            timetable.0.extend(minutes.into_iter().map(|minute| (minute, limit)));
        }
        Ok(timetable)
    }

    /// The week's last entry holds until the next week's first.
    fn at(&self, minute_of_week: u32) -> Option<u64> {
        *self.0.range(..=minute_of_week).next_back().or(self.0.last_key_value())?.1
    }

    fn now(&self) -> Option<u64> {
        self.at(if self.0.len() > 1 { crate::io::sys::minute_of_week() } else { 0 })
    }
}

/// `LIMIT; NODE=LIMIT; ...`, where each limit is a rate or a timetable.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct BandwidthLimit {
    general: Timetable,
    by_node: Vec<(String, Timetable)>,
}

impl BandwidthLimit {
    pub fn fixed(bytes_per_second: Option<u64>) -> Self {
        Self { general: Timetable::always(bytes_per_second), by_node: Vec::new() }
    }

    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let mut general = String::new();
        let mut sections: Vec<(&str, String)> = Vec::new();
        for piece in text.split(';') {
            match piece.split_once('=') {
                Some((node, limit)) => sections.push((node.trim(), limit.into())),
                // rclone also takes semicolons between the entries of a timetable.
                None => sections.last_mut().map_or(&mut general, |(_, limit)| limit).extend([" ", piece]),
            }
        }
        let mut by_node: Vec<(String, Timetable)> = Vec::new();
        for (node, limit) in sections {
            if node.is_empty() || node.contains([' ', ',']) || limit.trim().is_empty() {
                return Err("write one subordinate's limit after a semicolon, as in `50MB/s; west=10MB/s`".into());
            }
            if by_node.iter().any(|(earlier, _)| earlier == node) {
                return Err(format!("give {node} only one limit"));
            }
            by_node.push((node.into(), Timetable::parse(limit.trim())?));
        }
        Ok(Self { general: Timetable::parse(general.trim())?, by_node })
    }

    /// The limit for a peer that has none of its own, in bytes a second.
    pub fn now(&self) -> Option<u64> {
        self.general.now()
    }

    pub fn now_for(&self, recipient: &Recipient, node_name: Option<&str>) -> Option<u64> {
        let own = self.by_node.iter().find(|(node, _)| recipient.is_called(node_name, node));
        own.map_or(&self.general, |(_, timetable)| timetable).now()
    }

    /// The subordinates that have a limit of their own, as they were typed.
    pub fn nodes(&self) -> impl Iterator<Item = &str> {
        self.by_node.iter().map(|(node, _)| &**node)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn limit_at(text: &str, day: u32, hour: u32, minute: u32) -> Option<u64> {
        BandwidthLimit::parse(text).unwrap().general.at(day * MINUTES_PER_DAY + hour * 60 + minute)
    }

    #[test]
    fn a_rate_tells_bits_from_bytes_or_asks() {
        for text in ["50MB/s", "50 MB/s", "400mbit", "400Mbit/s", "400Mbps", "0.4gbit", "50MBps"] {
            assert_eq!(limit_at(text, 0, 0, 0), Some(50_000_000), "{text}");
        }
        assert_eq!(limit_at("1MiB/s", 0, 0, 0), Some(MIB));
        for text in ["50", "50mb/s", "50mbps", "50M", "-5MB/s", "0MB/s", "1,5MB/s", "fast"] {
            assert!(BandwidthLimit::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_daily_timetable_wraps_around_midnight() {
        for text in ["08:00,512k 12:00,10M 18:00,off 23:00,20", "23:00,20K; 8:00, 512;12:00,10Mi:1M  18:00,OFF"] {
            let limits = [(0, 7, 59), (0, 8, 0), (3, 12, 0), (6, 22, 59), (6, 23, 0)]
                .map(|(day, hour, minute)| limit_at(text, day, hour, minute));
            assert_eq!(limits, [Some(20 << 10), Some(MIB / 2), Some(10 * MIB), None, Some(20 << 10)], "{text}");
        }
    }

    #[test]
    fn an_entry_for_one_day_holds_until_the_next_entry() {
        let text = "Mon-00:00,400mbit friday-23:59,10MB/s Sun-20:00,off";
        assert_eq!(limit_at(text, 3, 12, 0), Some(50_000_000));
        assert_eq!(limit_at(text, 0, 19, 59), Some(10_000_000));
        assert_eq!(limit_at(text, 0, 20, 0), None);
        assert_eq!(limit_at("Sat-08:00,off 08:00,1M", 6, 9, 0), None);
    }

    #[test]
    fn a_subordinate_is_named_by_its_name_host_or_address() {
        let limit = BandwidthLimit::parse("50 MB/s; west=1MB/s; 192.0.2.7:9=off; north=00:00,1M;12:00,1M").unwrap();
        let of = |address: &str, name| limit.now_for(&address.parse().unwrap(), name);
        assert_eq!(of("192.0.2.1", Some("west")), Some(1_000_000));
        assert_eq!(of("North/logs", None), Some(MIB));
        assert_eq!(of("192.0.2.7:9", None), None);
        assert_eq!(of("192.0.2.7", Some("south")), Some(50_000_000));
    }

    #[test]
    fn what_could_be_misread_is_refused() {
        let bad =
            ["10M", "1,5MB/s", "24:00,1M", "Mo-08:00,1M", "08:00,1M,18:00,off", "08:00,0", "08:00", "1MB/s,a=2MB/s"];
        for text in bad.into_iter().chain(["a=", "a=1MB/s;a=2MB/s", "08:00,10mb"]) {
            assert!(BandwidthLimit::parse(text).is_err(), "{text}");
        }
    }
}
