//! The settings `snapshot-every` and `snapshot-keep`.

use std::time::Duration;

use mica_format::group::{SNAPSHOT_EVERY, SNAPSHOT_KEEP};
use mica_format::record::Contents;

use crate::units::parse_time;

/// The name of a scheduled snapshot has its time in whole seconds.
const MIN_INTERVAL: Duration = Duration::from_secs(1);
const DEFAULT_KEEP: usize = 24;
const MAX_KEEP: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Schedule {
    pub every: Duration,
    /// How many of the scheduled snapshots stay.
    pub keep: usize,
}

impl Schedule {
    /// If this version cannot read `snapshot-keep`, it deletes no snapshot.
    pub fn of(contents: &Contents) -> Option<Self> {
        let every = parse_every(contents.settings.get(SNAPSHOT_EVERY)?).ok()??;
        let keep = contents.settings.get(SNAPSHOT_KEEP);
        Some(Self {
            every,
            keep: keep.map_or(DEFAULT_KEEP, |it| parse_keep(it).unwrap_or(usize::MAX)),
        })
    }
}

pub(crate) fn parse_every(text: &str) -> Result<Option<Duration>, String> {
    if matches!(text, "never" | "none" | "off" | "0") {
        return Ok(None);
    }
    match parse_time(text)? {
        every if every >= MIN_INTERVAL => Ok(Some(every)),
        _ => Err(format!(
            "{text:?} is too short a time between snapshots. Use 1s or more, or never."
        )),
    }
}

pub(crate) fn parse_keep(text: &str) -> Result<usize, String> {
    match text.parse() {
        _ if text == "all" => Ok(usize::MAX),
        Ok(count @ 1..=MAX_KEEP) => Ok(count),
        _ => Err(format!(
            "{text:?} is no number of snapshots. Give one from 1 to {MAX_KEEP}, or all."
        )),
    }
}
