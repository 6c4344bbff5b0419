//! The `expires` setting: the time after which GC deletes a disk or a snapshot.

use mica_format::record::Contents;

use crate::units::parse_time;

pub const SETTING: &str = "expires";

/// Whether the disk's time has come. A value that this version cannot read never expires.
pub fn has_expired(contents: &Contents, now_ms: u64) -> bool {
    contents.settings.get(SETTING).and_then(|it| parse(it).ok()).is_some_and(|ms| ms <= now_ms)
}

/// Keeps the next GC from deleting a disk that someone has just brought back.
pub(crate) fn lift_if_passed(contents: &mut Contents, now_ms: u64) {
    if has_expired(contents, now_ms) {
        contents.settings.remove(SETTING);
    }
}

/// Replaces each duration that is given for the setting with the time that long after `now_ms`.
/// That happens once, when a request arrives, since an edit may be applied again or elsewhere.
pub fn resolve(pairs: &mut [(String, String)], now_ms: u64) {
    for (key, value) in pairs {
        if key.trim().eq_ignore_ascii_case(SETTING)
            && let Ok(duration) = parse_time(value)
            // For other settings 0 means no limit, so here it must not mean "at once".
            && !duration.is_zero()
        {
            *value = format(now_ms + duration.as_millis() as u64);
        }
    }
}

/// Returns the value to store for a time, which is RFC 3339 in UTC.
pub(crate) fn normalize(text: &str) -> Result<String, String> {
    parse(text).map(format)
}

fn parse(text: &str) -> Result<u64, String> {
    let upper = text.trim().to_ascii_uppercase();
    let time = upper.strip_suffix("UTC").map_or(upper.clone(), |it| format!("{}Z", it.trim_end()));
    let time = time.parse::<jiff::Timestamp>().ok();
    time.and_then(|it| u64::try_from(it.as_millisecond()).ok()).ok_or_else(|| {
        format!("{text:?} is not a time. Give one with its zone, like 2030-01-31T14:00:00Z, a duration like 24h, or never.")
    })
}

fn format(ms: u64) -> String {
    let time = i64::try_from(ms).ok().and_then(|ms| jiff::Timestamp::from_millisecond(ms).ok());
    time.unwrap_or(jiff::Timestamp::MAX).to_string()
}
