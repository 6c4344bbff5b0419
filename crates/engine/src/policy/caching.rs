//! The cache mode and the other caching settings of a disk.

use std::time::Duration;

use crate::units::{parse_size, parse_time};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    WriteBack,
    WriteOnly,
    WriteThrough,
    WriteAround,
    WriteInvalidate,
    PassThrough,
}

const MODES: [(&str, &str, Mode); 6] = [
    ("write-back", "wb", Mode::WriteBack),
    ("write-only", "wo", Mode::WriteOnly),
    ("write-through", "wt", Mode::WriteThrough),
    ("write-around", "wa", Mode::WriteAround),
    ("write-invalidate", "wi", Mode::WriteInvalidate),
    ("pass-through", "pt", Mode::PassThrough),
];

impl Mode {
    pub fn parse(text: &str) -> Result<Self, String> {
        let word = text.trim().to_ascii_lowercase().replace('_', "-");
        let short = MODES.iter().find(|(_, short, _)| *short == word).map(|(.., mode)| *mode);
        short.map_or_else(|| choose(&word, MODES.map(|(name, _, mode)| (name, mode))), Ok)
    }

    pub fn name(self) -> &'static str {
        MODES[self as usize].0
    }

    /// Whether writes wait for the backing.
    pub fn waits(self) -> bool {
        !matches!(self, Self::WriteBack | Self::WriteOnly)
    }

    pub(crate) fn keeps_misses(self) -> bool {
        !matches!(self, Self::WriteOnly | Self::PassThrough)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cutoff {
    Always,
    Full,
    Never,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cleaning {
    Alru,
    Acp,
    Nop,
}

/// The settings of a disk that concern the cache and cleaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Caching {
    /// With `None`, the backing's default applies.
    pub mode: Option<Mode>,
    pub is_nhit: bool,
    pub nhit_threshold: u64,
    pub nhit_trigger_percent: u64,
    pub cutoff: Cutoff,
    pub cutoff_bytes: u64,
    pub cleaning: Cleaning,
    pub alru_wake: Duration,
    pub alru_staleness: Duration,
    pub alru_lines: u64,
    pub alru_idle: Duration,
    /// This is a percentage of the node's log limit.
    pub alru_dirty_percent: u64,
    pub alru_max_age: Duration,
    pub acp_wake: Duration,
    pub acp_lines: u64,
}

impl Default for Caching {
    fn default() -> Self {
        Self {
            mode: None,
            is_nhit: false,
            nhit_threshold: 3,
            nhit_trigger_percent: 80,
            cutoff: Cutoff::Full,
            cutoff_bytes: 1 << 20,
            cleaning: Cleaning::Alru,
            alru_wake: Duration::from_secs(20),
            alru_staleness: Duration::from_secs(120),
            alru_lines: 100,
            alru_idle: Duration::from_secs(10),
            alru_dirty_percent: 25,
            alru_max_age: Duration::from_secs(3600),
            acp_wake: Duration::from_millis(10),
            acp_lines: 128,
        }
    }
}

impl Caching {
    /// Returns `None` if the key is not a caching setting.
    pub(crate) fn set(&mut self, key: &str, value: &str) -> Option<Result<(), String>> {
        use {Cleaning::*, Cutoff::*};
        let percent = || count(value.trim_end_matches('%'), 0, 100);
        Some(match key {
            "mode" => Mode::parse(value).map(|it| self.mode = Some(it)),
            "promotion" => {
                choose(value, [("always", false), ("nhit", true)]).map(|it| self.is_nhit = it)
            }
            "nhit-threshold" => count(value, 2, 1000).map(|it| self.nhit_threshold = it),
            "nhit-trigger" => percent().map(|it| self.nhit_trigger_percent = it),
            "seq-cutoff" => choose(value, [("always", Always), ("full", Full), ("never", Never)])
                .map(|it| self.cutoff = it),
            "seq-cutoff-threshold" => parse_size(value).map(|it| self.cutoff_bytes = it),
            "cleaning" => choose(value, [("alru", Alru), ("acp", Acp), ("nop", Nop)])
                .map(|it| self.cleaning = it),
            "alru-wake" => parse_time(value).map(|it| self.alru_wake = it),
            "alru-staleness" => parse_time(value).map(|it| self.alru_staleness = it),
            "alru-lines" => count(value, 1, 10_000).map(|it| self.alru_lines = it),
            "alru-idle" => parse_time(value).map(|it| self.alru_idle = it),
            "alru-dirty-ratio" => percent().map(|it| self.alru_dirty_percent = it),
            "alru-max-age" => parse_time(value).map(|it| self.alru_max_age = it),
            "acp-wake" => parse_time(value).map(|it| self.acp_wake = it),
            "acp-lines" => count(value, 1, 10_000).map(|it| self.acp_lines = it),
            _ => return None,
        })
    }
}

pub(super) fn choose<T: Copy, const N: usize>(
    word: &str,
    choices: [(&str, T); N],
) -> Result<T, String> {
    let found = choices.iter().find(|(name, _)| *name == word).map(|(_, value)| *value);
    found
        .ok_or_else(|| format!("{word:?} is none of {}.", choices.map(|(name, _)| name).join(", ")))
}

pub(super) fn count(text: &str, least: u64, most: u64) -> Result<u64, String> {
    let found = text.trim().parse().ok().filter(|number| (least..=most).contains(number));
    found.ok_or_else(|| format!("{text:?} is not a whole number from {least} to {most}."))
}
