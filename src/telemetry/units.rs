//! Quantities as people read them. Touches nothing.

/// Formats a size in decimal units.
pub fn human_bytes(bytes: u64) -> String {
    for (unit_bytes, unit) in [(1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")] {
        if bytes as f64 >= unit_bytes {
            return format!("{:.1} {unit}", bytes as f64 / unit_bytes);
        }
    }
    format!("{bytes} B")
}
