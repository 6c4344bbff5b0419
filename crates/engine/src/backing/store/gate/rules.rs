//! When a flush may be acknowledged, and what a commit may promise. There is no I/O here.

use mica_format::mirror::{Session, is_mirrored};
use mica_format::record::Contents;

use crate::policy::Mode;
use crate::settings::Settings;

/// A commit's root lacks the writes that came after it. This says where the flushed ones are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Protection {
    /// They are only on the owner's SSD.
    #[default]
    None,
    /// There are none, because a flush waits for a later commit.
    Store,
    Mirror(Session),
}

/// What a disk's settings ask of a flush.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Durability {
    #[default]
    LocalSsd,
    Mirror,
    /// The cache mode waits for the store, which leaves a mirror nothing to do.
    Store,
}

impl Durability {
    pub fn new(mode_waits: bool, is_mirrored: bool) -> Self {
        match (mode_waits, is_mirrored) {
            (true, _) => Self::Store,
            (false, true) => Self::Mirror,
            (false, false) => Self::LocalSsd,
        }
    }

    pub fn of(contents: &Contents) -> Self {
        let mode = Settings::of(&contents.settings).caching.mode;
        Self::new(mode.is_some_and(Mode::waits), is_mirrored(contents))
    }
}

impl Protection {
    /// Returns the protection of a commit that has these contents, and names `session`.
    pub fn of(contents: &Contents, session: Option<Session>) -> Self {
        match (session, Durability::of(contents)) {
            (Some(session), _) => Self::Mirror(session),
            (None, Durability::LocalSsd) => Self::None,
            (None, Durability::Mirror | Durability::Store) => Self::Store,
        }
    }
}

/// The commit that is needed next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// It has the same root, and names the mirror that has caught up.
    NameMirror,
    /// It has all that is in the log.
    Save,
}

/// Sequence numbers are those of the owner's log.
#[derive(Default)]
pub struct Rules {
    /// The last commit that counted has the log up to here.
    pub covered: u64,
    pub counted: Protection,
    /// That commit's settings ask for this.
    pub counted_durability: Durability,
    /// Later commits were begun with these protections. Any of them may turn out to be the state.
    pub proposed: Vec<Protection>,
    /// The session that has caught up and still runs, and how far it has the log durably.
    pub mirror: Option<(Session, u64)>,
    /// Whether such a session is on its way.
    pub expects_mirror: bool,
    /// No flush of a later write has been acknowledged through these rules.
    pub acknowledged: u64,
}

impl Rules {
    fn commits(&self) -> impl Iterator<Item = Protection> {
        [self.counted].into_iter().chain(self.proposed.iter().copied())
    }

    /// Whether no commit has promised anything, so that the settings alone decide.
    pub fn promise_nothing(&self) -> bool {
        self.commits().all(|protection| protection == Protection::None)
    }

    /// Whether the writes up to `sequence` are as safe as the settings and every possible state say.
    pub fn is_safe(&self, sequence: u64, durability: Durability) -> bool {
        let keeps = |protection| match (protection, self.mirror) {
            (Protection::None, _) => true,
            (Protection::Mirror(named), Some((running, durable))) => {
                named == running && durable >= sequence
            }
            (Protection::Mirror(_) | Protection::Store, _) => false,
        };
        let meets_settings = match durability {
            Durability::LocalSsd => true,
            Durability::Mirror => self.counted != Protection::None,
            Durability::Store => false,
        };
        sequence <= self.covered || (meets_settings && self.commits().all(keeps))
    }

    /// Whether every possible state names the session that runs.
    pub fn is_in_sync(&self) -> bool {
        self.mirror
            .is_some_and(|(running, _)| self.commits().all(|it| it == Protection::Mirror(running)))
    }

    /// Chooses the protection of a commit that has these settings, and the log up to `covered`. If it
    /// is the running session, that has to be synced before the commit is sent.
    pub fn choose(&self, durability: Durability, covered: u64) -> Protection {
        match (durability, self.mirror) {
            (Durability::LocalSsd, _) => Protection::None,
            (Durability::Mirror, Some((running, _))) => Protection::Mirror(running),
            _ if self.acknowledged <= covered => Protection::Store,
            // A later flush was acknowledged under the last commit, so only its promise is true.
            _ => self.counted,
        }
    }

    pub fn propose(&mut self, protection: Protection) {
        if !self.proposed.contains(&protection) {
            self.proposed.push(protection);
        }
    }

    /// `has_waiters` says whether there are flushes that are not safe yet.
    pub fn next_step(&self, durability: Durability, has_waiters: bool) -> Option<Step> {
        let is_mirror_awaited = self.expects_mirror
            && durability == Durability::Mirror
            && self.counted_durability == Durability::Mirror;
        let must_save = match self.counted {
            _ if self.is_in_sync() => has_waiters && durability == Durability::Store,
            _ if self.mirror.is_some() && self.counted_durability == Durability::Mirror => {
                return Some(Step::NameMirror);
            }
            // The mirror is gone. Unless another comes, the flushed writes get their second copy now.
            Protection::Mirror(_) => !is_mirror_awaited,
            Protection::None | Protection::Store => has_waiters,
        };
        must_save.then_some(Step::Save)
    }
}

#[cfg(test)]
mod tests {
    use mica_format::Id;

    use super::*;

    const OLD: Session = Session { node: Id([1; 16]), id: Id([1; 16]) };
    const NEW: Session = Session { node: Id([2; 16]), id: Id([2; 16]) };

    fn in_sync() -> Rules {
        let (counted, counted_durability) = (Protection::Mirror(OLD), Durability::Mirror);
        Rules {
            covered: 10,
            counted,
            counted_durability,
            mirror: Some((OLD, 20)),
            ..Rules::default()
        }
    }

    #[test]
    fn flush_must_be_safe_under_every_commit_that_may_be_the_state() {
        let mut rules = in_sync();
        assert!(rules.is_safe(20, Durability::Mirror) && !rules.is_safe(21, Durability::Mirror));
        assert!(!rules.is_safe(20, Durability::Store));
        rules.mirror = Some((NEW, 30));
        assert!(rules.is_safe(10, Durability::Mirror) && !rules.is_safe(11, Durability::Mirror));
        assert_eq!(rules.next_step(Durability::Mirror, false), Some(Step::NameMirror));
        let rules = Rules { proposed: vec![Protection::Store], ..in_sync() };
        assert!(!rules.is_safe(20, Durability::Mirror));
    }

    #[test]
    fn settings_that_ask_for_less_apply_only_once_they_are_committed() {
        let rules = Rules { counted: Protection::Store, ..Rules::default() };
        assert!(!rules.is_safe(1, Durability::LocalSsd));
        assert!(
            Rules::default().is_safe(1, Durability::LocalSsd)
                && !Rules::default().is_safe(1, Durability::Mirror)
        );
    }

    #[test]
    fn commit_names_a_lost_mirror_while_only_that_has_a_flushed_write() {
        let rules = Rules { mirror: None, acknowledged: 20, ..in_sync() };
        assert_eq!(rules.choose(Durability::Mirror, 19), Protection::Mirror(OLD));
        assert_eq!(rules.choose(Durability::Mirror, 20), Protection::Store);
        assert_eq!(rules.next_step(Durability::Mirror, false), Some(Step::Save));
        assert_eq!(
            Rules { expects_mirror: true, ..rules }.next_step(Durability::Mirror, true),
            None
        );
    }
}
