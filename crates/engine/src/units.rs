//! Sizes and times as people write them.

use std::time::Duration;

const SIZE_UNITS: [&str; 6] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

/// Splits `1.5 GiB` into billionths and a lower-case unit.
fn split(text: &str) -> Option<(u128, String)> {
    let text = text.trim();
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if whole.is_empty() || whole.len() > 20 || fraction.len() > 9 {
        return None;
    }
    Some((format!("{whole}{fraction:0<9}").parse().ok()?, unit.trim().to_ascii_lowercase()))
}

/// `20G`, `20GiB`, `512m`, `1.5T` or bytes. Every unit is a power of 1024.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let bytes = split(text).and_then(|(billionths, unit)| {
        let power = match unit
            .strip_suffix("ib")
            .filter(|rest| !rest.is_empty())
            .or(unit.strip_suffix('b'))
            .unwrap_or(&unit)
        {
            "" => 0,
            letter => ["k", "m", "g", "t", "p"].iter().position(|known| *known == letter)? + 1,
        };
        u64::try_from(billionths.checked_mul(1 << (10 * power))? / 1_000_000_000).ok()
    });
    bytes.ok_or_else(|| format!("{text:?} is not a size. Write it like 20G, 512M or 1.5T."))
}

/// `0`, `500ms`, `90s`, `3m`, `24h` or `7d`, up to a century.
pub fn parse_time(text: &str) -> Result<Duration, String> {
    const CENTURY_MS: u128 = 36_500 * 86_400_000;
    let ms = split(text).and_then(|(billionths, unit)| {
        let unit_ms = match unit.as_str() {
            "" if billionths == 0 => 0,
            "ms" => 1,
            "s" => 1000,
            "m" | "min" => 60_000,
            "h" => 3_600_000,
            "d" => 86_400_000,
            _ => return None,
        };
        Some(billionths * unit_ms / 1_000_000_000).filter(|&ms| ms <= CENTURY_MS)
    });
    let ms = ms.ok_or_else(|| format!("{text:?} is not a time. Write it like 90s, 3m or 24h."))?;
    Ok(Duration::from_millis(ms as u64))
}

pub fn format_size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() as usize / 10).min(SIZE_UNITS.len() - 1);
    let number = format!("{:.1}", bytes as f64 / (1u64 << (10 * power)) as f64);
    format!("{} {}", number.trim_end_matches(".0"), SIZE_UNITS[power])
}

/// Formats a time exactly, in the largest unit that allows that.
pub fn format_time(time: Duration) -> String {
    let ms = time.as_millis();
    let units = [(86_400_000, "d"), (3_600_000, "h"), (60_000, "m"), (1000, "s")];
    match units.into_iter().find(|(unit_ms, _)| ms.is_multiple_of(*unit_ms)) {
        _ if ms == 0 => "0".into(),
        Some((unit_ms, unit)) => format!("{}{unit}", ms / unit_ms),
        None => format!("{ms}ms"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_powers_of_1024_in_any_spelling() {
        for text in ["20G", "20GiB", "20gb", " 20 g ", "20480m", "21474836480", "21474836480B"] {
            assert_eq!(parse_size(text), Ok(20 << 30), "{text}");
        }
        assert_eq!(parse_size("1.5T"), Ok(3 << 39));
        for text in
            ["", "G", "-1G", "1,5G", "1.2.3", "1e3", "20iB", "20X", "99999999999999999999P", "１G"]
        {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_need_a_unit_unless_zero() {
        for text in ["0", "500ms", "90s", "3m", "25h", "7d"] {
            assert_eq!(parse_time(text).map(format_time).as_deref(), Ok(text));
        }
        for text in ["", "90", "-3m", "3 weeks", "99999999999999999999d"] {
            assert!(parse_time(text).is_err(), "{text}");
        }
    }
}
