//! When a flush may be acknowledged, and what a commit may promise. There is no I/O here.

use mica_format::Id;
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
    /// It has the same root, and names a mirror that has caught up, or none.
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
    /// The sessions that have caught up and still run, and how far each has the log durably.
    pub sessions: Vec<(Session, u64)>,
    /// Whether a mirror is on its way.
    pub expects_mirror: bool,
    /// The node that the disk is moving to. A session there is named whatever the settings say.
    pub incoming: Option<Id>,
    /// Whether flushes wait for that node to get a new session, after it has lost one.
    pub awaits_incoming: bool,
    /// No flush of a later write has been acknowledged through these rules.
    pub acknowledged: u64,
}

impl Rules {
    fn commits(&self) -> impl Iterator<Item = Protection> {
        [self.counted].into_iter().chain(self.proposed.iter().copied())
    }

    /// Whether no commit has promised anything, so that the settings alone decide.
    pub fn promise_nothing(&self) -> bool {
        !self.awaits_incoming && self.commits().all(|protection| protection == Protection::None)
    }

    /// Whether the writes up to `sequence` are as safe as the settings and every possible state say.
    pub fn is_safe(&self, sequence: u64, durability: Durability) -> bool {
        let keeps = |protection| match protection {
            Protection::None => true,
            Protection::Mirror(named) => self
                .sessions
                .iter()
                .any(|&(running, durable)| named == running && durable >= sequence),
            Protection::Store => false,
        };
        let meets_settings = match durability {
            Durability::LocalSsd if !self.awaits_incoming => true,
            Durability::LocalSsd | Durability::Mirror => self.counted != Protection::None,
            Durability::Store => false,
        };
        sequence <= self.covered || (meets_settings && self.commits().all(keeps))
    }

    fn running(&self) -> impl Iterator<Item = Session> {
        self.sessions.iter().map(|&(session, _)| session)
    }

    /// Returns the running session that every possible state names.
    pub fn in_sync(&self) -> Option<Session> {
        self.running().find(|&running| self.commits().all(|it| it == Protection::Mirror(running)))
    }

    pub fn on_incoming(&self) -> Option<Session> {
        self.running().find(|session| Some(session.node) == self.incoming)
    }

    /// Whether the incoming node has the log, and the loss of either node would lose no flushed write.
    pub fn is_move_in_sync(&self) -> bool {
        self.on_incoming().is_some_and(|session| {
            self.in_sync() == Some(session) || self.counted_durability == Durability::Store
        })
    }

    /// Returns the session that a commit with these settings should name.
    fn wanted(&self, durability: Durability) -> Option<Session> {
        match durability {
            Durability::LocalSsd => self.on_incoming(),
            Durability::Mirror => self.on_incoming().or(self.running().next()),
            Durability::Store => None,
        }
    }

    /// Chooses the protection of a commit that has these settings, and the log up to `covered`. If it
    /// is a running session, that has to be synced before the commit is sent.
    pub fn choose(&self, durability: Durability, covered: u64) -> Protection {
        let has_all_flushes = self.acknowledged <= covered;
        match (durability, self.wanted(durability)) {
            (_, Some(running)) => Protection::Mirror(running),
            (Durability::LocalSsd, _) if has_all_flushes || !self.awaits_incoming => {
                Protection::None
            }
            _ if has_all_flushes => Protection::Store,
            // A later flush was acknowledged under the last commit, so only its promise is true.
            _ => self.counted,
        }
    }

    /// Once a move has been in sync, a lost session does not weaken its flushes at once.
    pub fn begin_to_await_incoming(&mut self) {
        if !self.awaits_incoming && self.is_move_in_sync() {
            self.awaits_incoming = true;
            // These rules have not seen the flushes from before the session was named.
            let named = self.sessions.iter().find(|it| self.counted == Protection::Mirror(it.0));
            self.acknowledged = self.acknowledged.max(named.map_or(0, |&(_, durable)| durable));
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
        let is_unmirrored = [durability, self.counted_durability] == [Durability::LocalSsd; 2];
        let must_save = match (self.wanted(self.counted_durability), self.counted) {
            (Some(wanted), _) if self.in_sync() != Some(wanted) => return Some(Step::NameMirror),
            (Some(_), _) => has_waiters && durability == Durability::Store,
            // Nothing asks for this mirror any more, so the store takes its place.
            (None, Protection::Mirror(_)) if self.in_sync().is_some() => true,
            // Only a move had asked for the mirror that is gone.
            (None, Protection::Mirror(_)) if is_unmirrored => {
                return (!self.awaits_incoming).then_some(Step::NameMirror);
            }
            // The mirror is gone. Unless another comes, the flushed writes get their second copy now.
            (None, Protection::Mirror(_)) => !is_mirror_awaited,
            (None, Protection::None | Protection::Store) => has_waiters,
        };
        must_save.then_some(Step::Save)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OLD: Session = Session { node: Id([1; 16]), id: Id([1; 16]) };
    const NEW: Session = Session { node: Id([2; 16]), id: Id([2; 16]) };

    fn in_sync() -> Rules {
        let (counted, counted_durability) = (Protection::Mirror(OLD), Durability::Mirror);
        Rules {
            covered: 10,
            counted,
            counted_durability,
            sessions: vec![(OLD, 20)],
            ..Rules::default()
        }
    }

    #[test]
    fn flush_must_be_safe_under_every_commit_that_may_be_the_state() {
        let mut rules = in_sync();
        assert!(rules.is_safe(20, Durability::Mirror) && !rules.is_safe(21, Durability::Mirror));
        assert!(!rules.is_safe(20, Durability::Store));
        rules.sessions = vec![(NEW, 30)];
        assert!(rules.is_safe(10, Durability::Mirror) && !rules.is_safe(11, Durability::Mirror));
        assert_eq!(rules.next_step(Durability::Mirror, false), Some(Step::NameMirror));
        let rules = Rules { proposed: vec![Protection::Store], ..in_sync() };
        assert!(!rules.is_safe(20, Durability::Mirror));
    }

    #[test]
    fn incoming_node_becomes_the_mirror_and_is_awaited_for_a_while() {
        let mut rules = Rules { incoming: Some(NEW.node), ..in_sync() };
        rules.sessions.push((NEW, 20));
        assert_eq!(rules.next_step(Durability::Mirror, false), Some(Step::NameMirror));
        assert!(rules.is_safe(20, Durability::Mirror) && !rules.is_move_in_sync());

        let local = Durability::LocalSsd;
        (rules.counted, rules.counted_durability) = (rules.choose(local, 10), local);
        rules.begin_to_await_incoming();
        rules.sessions.clear();
        assert_eq!(rules.choose(local, 19), Protection::Mirror(NEW));
        assert_eq!(rules.next_step(local, true), None);
        rules.awaits_incoming = false;
        assert_eq!(rules.next_step(local, true), Some(Step::NameMirror));
        assert_eq!(rules.choose(local, 10), Protection::None);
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
        let rules = Rules { sessions: Vec::new(), acknowledged: 20, ..in_sync() };
        assert_eq!(rules.choose(Durability::Mirror, 19), Protection::Mirror(OLD));
        assert_eq!(rules.choose(Durability::Mirror, 20), Protection::Store);
        assert_eq!(rules.next_step(Durability::Mirror, false), Some(Step::Save));
        assert_eq!(
            Rules { expects_mirror: true, ..rules }.next_step(Durability::Mirror, true),
            None
        );
    }
}
