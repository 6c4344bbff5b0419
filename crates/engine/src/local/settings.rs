//! The settings that apply to a disk now: its own, or else the node's and the backing's defaults.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use parking_lot::RwLock;

use crate::log::Log;
use crate::policy::{Caching, Mode};
use crate::settings::Settings;

pub struct LiveSettings {
    pub own: RwLock<Settings>,
    pub is_mirrored: AtomicBool,
    pub default_mode: Mode,
    pub default_interval: Duration,
    /// A disk whose log is disabled is in pass-through, whatever its settings say.
    pub log: Arc<Log>,
}

impl LiveSettings {
    pub fn caching(&self) -> Caching {
        self.own.read().caching
    }

    pub fn mode(&self) -> Mode {
        if self.log.is_disabled() {
            return Mode::PassThrough;
        }
        self.own.read().caching.mode.unwrap_or(self.default_mode)
    }

    pub fn checkpoint_interval(&self) -> Duration {
        self.own.read().checkpoint_interval.unwrap_or(self.default_interval)
    }
}
