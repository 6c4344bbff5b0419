//! A disk's settings. They are part of its commits, so they follow it to any node.

use std::collections::BTreeMap;
use std::time::Duration;

use mica_format::group::{self, Membership, SNAPSHOT_EVERY, SNAPSHOT_KEEP};
use mica_format::record::Contents;
use mica_format::{MAX_DISK_BYTES, Name, SECTOR_BYTES, mirror, quota};
use mica_store::gc::Retention;

use crate::policy::{Caching, Mode};
pub use crate::throttle::Limits;
use crate::units::{format_size, parse_size, parse_time};
use crate::{Error, Result, expiry, schedule};

/// The settings of release 1. [`keys`] has all.
pub const KEYS: [&str; 22] = [
    "checkpoint-interval",
    "max-unsaved",
    "wait-when-behind",
    "retain",
    "protect",
    "iops",
    "bandwidth",
    "mode",
    "promotion",
    "nhit-threshold",
    "nhit-trigger",
    "seq-cutoff",
    "seq-cutoff-threshold",
    "cleaning",
    "alru-wake",
    "alru-staleness",
    "alru-lines",
    "alru-idle",
    "alru-dirty-ratio",
    "alru-max-age",
    "acp-wake",
    "acp-lines",
];
const NEWER_KEYS: [&str; 5] =
    [expiry::SETTING, mirror::SETTING, quota::SETTING, SNAPSHOT_EVERY, SNAPSHOT_KEEP];
pub const DEFAULT_INTERVAL: Duration = Duration::from_secs(60);
const MIN_INTERVAL: Duration = Duration::from_millis(100);
/// With less, one long request would hold up a disk for hours.
const MIN_BANDWIDTH: u64 = 64 << 10;
/// Settings and labels travel in every record, so they stay small. The limits apply when one is
/// set, and never when one is read: release 1 stored values of any length.
const MAX_VALUE_BYTES: usize = 256;
const MAX_LABELS: usize = 32;
const MAX_LABEL_BYTES: usize = 256;

/// The names of all settings that a user can change.
#[doc(hidden)]
pub fn keys() -> impl Iterator<Item = &'static str> {
    KEYS.into_iter().chain(NEWER_KEYS)
}

/// Returns the name of a setting as it is stored.
#[doc(hidden)]
pub fn normalize_key(key: &str) -> String {
    key.trim().to_ascii_lowercase().replace('_', "-")
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    /// This replaces the node's interval.
    pub checkpoint_interval: Option<Duration>,
    /// Writes wait while this much is unsaved.
    pub max_unsaved_bytes: Option<u64>,
    /// Writes wait while the disk is behind.
    pub wait_when_behind: bool,
    /// Which old commits GC keeps.
    pub retain: Option<Retention>,
    /// The disk can be neither deleted nor rolled back.
    pub protect: bool,
    pub caching: Caching,
    pub limits: Limits,
}

impl Settings {
    /// Skips the settings that only a newer version knows. If it cannot read `retain`, it keeps all
    /// commits.
    pub fn of(stored: &BTreeMap<String, String>) -> Self {
        let mut settings = Self::default();
        for (key, value) in stored {
            if settings.set(key, value).is_err() && key == "retain" {
                settings.retain = Some(Retention { all: Duration::MAX, ..Retention::default() });
            }
        }
        settings
    }

    fn set(&mut self, key: &str, value: &str) -> Result<(), String> {
        match key {
            "checkpoint-interval" => self.checkpoint_interval = Some(parse_interval(value)?),
            "max-unsaved" if matches!(value, "none" | "off") => self.max_unsaved_bytes = None,
            "max-unsaved" => {
                self.max_unsaved_bytes = Some(parse_size(value)?).filter(|&bytes| bytes > 0)
            }
            "iops" => self.limits.iops = parse_rate(value, 1, |text| text.parse().ok(), "500")?,
            "bandwidth" => {
                let parse = |text: &str| parse_size(text).ok();
                self.limits.bytes_per_second =
                    parse_rate(value, MIN_BANDWIDTH, parse, "100M, and at least 64K")?
            }
            "retain" => self.retain = Some(parse_retention(value)?),
            "protect" => self.protect = parse_switch(value)?,
            // The store's layer needs this one too, so `mirror::is_mirrored` reads it.
            mirror::SETTING => _ = parse_switch(value)?,
            // `quota_of` reads this one, because `Settings` cannot gain a field.
            quota::SETTING => _ = parse_quota(value)?,
            SNAPSHOT_EVERY => _ = schedule::parse_every(value)?,
            SNAPSHOT_KEEP => _ = schedule::parse_keep(value)?,
            _ if group::is_membership(key) => {
                return Err("it changes only when the disk joins or leaves a group.".into());
            }
            "wait-when-behind" => self.wait_when_behind = parse_switch(value)?,
            _ if let Some(outcome) = self.caching.set(key, value) => outcome?,
            _ => {
                return Err(format!(
                    "there is no such setting. Use one of {}, or label.KEY.",
                    keys().collect::<Vec<_>>().join(", ")
                ));
            }
        }
        Ok(())
    }
}

pub fn parse_interval(text: &str) -> Result<Duration, String> {
    let interval = Some(parse_time(text)?).filter(|&interval| interval >= MIN_INTERVAL);
    interval.ok_or_else(|| {
        format!("{text:?} is too short for a checkpoint interval. Use 100ms or more.")
    })
}

/// Returns 0 for no limit.
#[doc(hidden)]
pub fn parse_quota(text: &str) -> Result<u64, String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "none" | "off" | "unlimited" => Ok(0),
        _ => parse_size(text),
    }
}

/// Returns `None` if the disk has no such setting, and 0 if that lifts the limit.
pub(crate) fn quota_of(contents: &Contents) -> Option<u64> {
    parse_quota(contents.settings.get(quota::SETTING)?).ok()
}

/// `all:TIME`, `hourly:N`, `daily:N` and `weekly:N`, joined by commas. A time alone stands for the first.
fn parse_retention(text: &str) -> Result<Retention, String> {
    let mut retention = Retention::default();
    for rule in text.split(',').map(str::trim).filter(|rule| *rule != "none") {
        let invalid =
            || format!("{rule:?} is no rule. Write it like all:24h,hourly:48,daily:7,weekly:4.");
        let (kind, value) = rule.split_once(':').unwrap_or(("all", rule));
        let count = || value.trim().parse().map_err(|_| invalid());
        match kind.trim() {
            "all" => retention.all = parse_time(value).map_err(|_| invalid())?,
            "hourly" => retention.hourly = count()?,
            "daily" => retention.daily = count()?,
            "weekly" => retention.weekly = count()?,
            _ => return Err(invalid()),
        }
    }
    Ok(retention)
}

/// Parses an amount per second. `None` stands for no limit.
fn parse_rate(
    text: &str,
    least: u64,
    parse: impl Fn(&str) -> Option<u64>,
    example: &str,
) -> Result<Option<u64>, String> {
    match parse(text.strip_suffix("/s").unwrap_or(text).trim()) {
        _ if matches!(text, "0" | "none" | "off" | "unlimited") => Ok(None),
        Some(rate) if rate >= least => Ok(Some(rate)),
        _ => Err(format!("{text:?} is no limit. Give none, or so much a second, like {example}.")),
    }
}

fn parse_switch(text: &str) -> Result<bool, String> {
    match text {
        "true" | "on" | "yes" | "1" => Ok(true),
        "false" | "off" | "no" | "0" => Ok(false),
        _ => Err(format!("{text:?} is neither true nor false.")),
    }
}

/// A change to a disk other than to its bytes.
#[derive(Clone, Debug)]
pub enum Edit {
    Resize(u64),
    /// `KEY=VALUE` pairs. `label.KEY` is a label. An empty value restores the default.
    Set(Vec<(String, String)>),
}

impl Default for Edit {
    fn default() -> Self {
        Self::Set(Vec::new())
    }
}

impl Edit {
    /// Fails if it turns `mirror` on. A mirror counts only once a commit in the store names it.
    pub(crate) fn check_for_ephemeral(&self) -> Result<()> {
        let mut contents = Contents::default();
        self.apply(&mut contents)?;
        if mica_format::mirror::is_mirrored(&contents) {
            return Err(Error::Invalid(
                "an ephemeral disk cannot have a mirror, because the store has no commit of it to fail over from. Persist it first.".into(),
            ));
        }
        Ok(())
    }

    /// Fails if it would give one member of a group another value for a setting that all share.
    pub(crate) fn check_for_member(&self, name: &Name, contents: &Contents) -> Result<()> {
        let mut edited = contents.clone();
        self.apply(&mut edited)?;
        let differs = |key: &&str| edited.settings.get(*key) != contents.settings.get(*key);
        group::SHARED_SETTINGS.into_iter().find(differs).map_or(Ok(()), |key| {
            Err(Error::Invalid(format!(
                "{key} is the same for all members of the group of disk \"{name}\". Try again once the group has been changed."
            )))
        })
    }

    /// Fails unless a snapshot can have all that it sets.
    pub(crate) fn check_for_snapshot(&self) -> Result<()> {
        let is_allowed = |key: &str| {
            let is_setting = |known: &&str| key.trim().eq_ignore_ascii_case(known);
            key.starts_with("label.") || ["protect", expiry::SETTING].iter().any(is_setting)
        };
        let refused = match self {
            Self::Resize(_) => Some("size"),
            Self::Set(pairs) => {
                pairs.iter().map(|(key, _)| key.as_str()).find(|it| !is_allowed(it))
            }
        };
        let Some(key) = refused else { return self.apply(&mut Contents::default()) };
        let key: String = key.chars().take(MAX_LABEL_BYTES).collect();
        Err(Error::Invalid(format!(
            "cannot set {key:?}: a snapshot has no such setting. Use protect, expires or label.KEY."
        )))
    }

    /// After an error, `contents` may be changed in part.
    pub fn apply(&self, contents: &mut Contents) -> Result<()> {
        match self {
            Self::Resize(size_bytes) => {
                let (old, new) = (contents.root.size_bytes, check_size(*size_bytes)?);
                if new < old {
                    let (old, new) = (format_size(old), format_size(new));
                    return Err(Error::Invalid(format!(
                        "a disk only grows, and {new} is less than its {old}."
                    )));
                }
                contents.root.size_bytes = new;
                Ok(())
            }
            Self::Set(pairs) => pairs.iter().try_for_each(|(key, value)| {
                match key.strip_prefix("label.") {
                    Some(label) if value.is_empty() => Ok(_ = contents.labels.remove(label)),
                    Some(label) => set_label(&mut contents.labels, label, value),
                    None => set_setting(&mut contents.settings, key, value),
                }
                .map_err(|cause| {
                    let key: String = key.chars().take(MAX_LABEL_BYTES).collect();
                    Error::Invalid(format!("cannot set {key:?}: {cause}"))
                })
            }),
        }
    }
}

fn set_setting(
    stored: &mut BTreeMap<String, String>,
    key: &str,
    value: &str,
) -> Result<(), String> {
    let (key, value) = (normalize_key(key), value.trim());
    if keys().any(|known| known == key) && (value.is_empty() || value == "default") {
        stored.remove(&key);
        return Ok(());
    }
    if value.len() > MAX_VALUE_BYTES {
        return Err(format!("a value has at most {MAX_VALUE_BYTES} bytes. Give a shorter one."));
    }
    if key == expiry::SETTING {
        match value.to_ascii_lowercase().as_str() {
            "never" | "none" | "off" => stored.remove(&key),
            _ => stored.insert(key, expiry::normalize(value)?),
        };
        return Ok(());
    }
    Settings::default().set(&key, &value.to_ascii_lowercase())?;
    let value = Mode::parse(value).ok().filter(|_| key == "mode").map_or(value, |mode| mode.name());
    stored.insert(key, value.split_whitespace().collect::<String>().to_ascii_lowercase());
    Ok(())
}

fn set_label(labels: &mut BTreeMap<String, String>, key: &str, value: &str) -> Result<(), String> {
    if key.is_empty()
        || key.len() + value.len() > MAX_LABEL_BYTES
        || key.chars().chain(value.chars()).any(char::is_control)
    {
        return Err(format!(
            "a label needs a key, at most {MAX_LABEL_BYTES} bytes in all, and no control characters."
        ));
    }
    labels.insert(key.into(), value.into());
    if labels.len() > MAX_LABELS {
        Err(format!("a disk or a snapshot has at most {MAX_LABELS} labels."))
    } else {
        Ok(())
    }
}

pub(crate) fn check_unprotected(name: &Name, contents: &Contents) -> Result<()> {
    if contents.is_protected() { Err(Error::Protected(name.clone())) } else { Ok(()) }
}

/// `verb` says what cannot be done to a member of a group.
pub(crate) fn check_not_member(name: &Name, contents: &Contents, verb: &str) -> Result<()> {
    let Some(Membership { group, .. }) = Membership::of(contents) else { return Ok(()) };
    Err(Error::Invalid(format!(
        "disk \"{name}\" cannot be {verb} while it is in group \"{group}\". Remove it from the group, or delete the group."
    )))
}

/// Returns the size that was `asked` for, or else that of the `source`.
pub(crate) fn size_of_fork(source: &Contents, asked: Option<u64>) -> Result<u64> {
    let least = source.root.size_bytes;
    match asked.map(check_size).transpose()? {
        Some(bytes) if bytes < least => Err(Error::Invalid(format!(
            "a fork cannot be smaller than its source, and {} is less than {}. Give a larger size, or none.",
            format_size(bytes),
            format_size(least)
        ))),
        bytes => Ok(bytes.unwrap_or(least)),
    }
}

/// Rounds up to whole sectors.
pub(crate) fn check_size(bytes: u64) -> Result<u64> {
    if (1..=MAX_DISK_BYTES).contains(&bytes) {
        return Ok(bytes.next_multiple_of(SECTOR_BYTES));
    }
    Err(Error::Invalid(format!(
        "a disk cannot be {}. Choose a size from 512 B to 64 TiB.",
        format_size(bytes)
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_value_is_refused_but_one_that_release_1_stored_is_read() {
        let long = "daily:7,".repeat(200_000) + "weekly:4";
        for key in keys() {
            let error = set_setting(&mut BTreeMap::new(), key, &long).unwrap_err();
            assert!(error.contains("at most 256 bytes") && error.len() < 100, "{key}");
        }
        let retain = Settings::of(&[("retain".into(), long)].into()).retain;
        assert_eq!(retain, Some(Retention { daily: 7, weekly: 4, ..Retention::default() }));
    }
}
