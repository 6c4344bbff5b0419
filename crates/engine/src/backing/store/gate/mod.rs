//! The flushes that need more than this node's SSD: a commit, or a mirror that a commit names.

mod rules;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use mica_block::{FlushDone, IoError};
use mica_format::Id;
use mica_format::mirror::Session;
use mica_format::record::Contents;
use parking_lot::{Mutex, MutexGuard};
use rules::Rules;
pub use rules::{Durability, Protection, Step};
use tokio::sync::Notify;

use super::feed::Feed;
use crate::Error;
use crate::local::{Access, LocalDisk};

pub struct FlushGate {
    local: Arc<LocalDisk>,
    /// A copy of [`Rules::promise_nothing`], for the flushes that take no lock.
    promises_nothing: AtomicBool,
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    rules: Rules,
    /// These feed the sessions that the rules know as running.
    feeds: Vec<(Session, Arc<Feed>)>,
    /// Each flush comes with the last sequence number that it has to make safe.
    waiting: Vec<(u64, FlushDone)>,
    flushes: u64,
    is_closed: bool,
}

impl State {
    fn feed_of(&self, session: Session) -> Option<Arc<Feed>> {
        self.feeds.iter().find(|(it, _)| *it == session).map(|(_, feed)| feed.clone())
    }
}

impl FlushGate {
    pub fn new(local: Arc<LocalDisk>) -> Self {
        let incoming = local.state.get().outgoing().map(|it| it.to.node);
        let awaits_incoming = incoming.is_some();
        let rules = Rules { expects_mirror: true, incoming, awaits_incoming, ..Rules::default() };
        let state = Mutex::new(State { rules, ..State::default() });
        let gate = Self { local, promises_nothing: true.into(), state, changed: Notify::new() };
        gate.take_over_log();
        gate
    }

    /// Starts on a log that a restart has found, or that another node has written.
    pub fn take_over_log(&self) {
        // Nothing records which of its writes were flushed.
        let log = &self.local.log;
        let acknowledged = if log.is_dirty() { log.last_sequence() } else { 0 };
        self.state.lock().rules.acknowledged = acknowledged;
        self.reload();
    }

    /// Reads the commits from the disk's state. It is called whenever one has come to count.
    pub fn reload(&self) {
        let stored = self.local.state.get();
        let Some(claim) = &stored.claim else {
            drop(stored);
            return self.apply(self.state.lock());
        };
        let prepared = stored
            .prepared
            .iter()
            .filter_map(|it| Some((it.record.contents.as_ref()?, it.session())));
        let mut state = self.state.lock();
        state.rules.covered = stored.covered;
        state.rules.counted = Protection::of(&stored.head.contents, claim.session());
        state.rules.counted_durability = Durability::of(&stored.head.contents);
        state.rules.proposed =
            prepared.map(|(contents, session)| Protection::of(contents, session)).collect();
        drop(stored);
        self.apply(state);
    }

    /// What the settings ask for now.
    pub fn durability(&self) -> Durability {
        let settings = &self.local.settings;
        match self.local.lifecycle.access() {
            Access::Writer => {
                Durability::new(settings.mode().waits(), settings.is_mirrored.load(SeqCst))
            }
            Access::Reader | Access::Ephemeral | Access::Incoming => Durability::LocalSsd,
        }
    }

    /// The caller may hold the lock of the disk's state, so no flush is answered here. No change of
    /// the settings makes one safe before a commit anyway.
    pub fn settings_changed(&self) {
        self.changed.notify_waiters();
    }

    /// If this is false, a sync of the log is enough for a flush.
    pub fn applies(&self) -> bool {
        !self.promises_nothing.load(SeqCst) || self.durability() != Durability::LocalSsd
    }

    /// Syncs the log here and on the mirror at once, and answers when the writes so far are safe.
    pub fn flush(&self, done: FlushDone) {
        let (log, [here, elsewhere]) = (&self.local.log, in_two_parts(done));
        let (sequence, mut state) = (log.last_sequence(), self.state.lock());
        if state.is_closed {
            drop(state);
            here(Err(IoError::Failed));
            return elsewhere(Err(IoError::Failed));
        }
        state.feeds.iter().for_each(|(_, feed)| _ = feed.request_sync(sequence, None));
        state.waiting.push((sequence, elsewhere));
        state.flushes += 1;
        self.answer_safe_flushes(state);
        if log.is_synced() { here(Ok(())) } else { log.flush(here) }
    }

    fn answer_safe_flushes(&self, mut state: MutexGuard<State>) {
        let (durability, State { rules, waiting, .. }) = (self.durability(), &mut *state);
        let safe: Vec<_> =
            waiting.extract_if(.., |(sequence, _)| rules.is_safe(*sequence, durability)).collect();
        rules.acknowledged =
            safe.iter().map(|(sequence, _)| *sequence).fold(rules.acknowledged, u64::max);
        let needs_commit = rules.next_step(durability, !waiting.is_empty()).is_some();
        let lacks_incoming = rules.awaits_incoming && rules.on_incoming().is_none();
        drop(state);
        if needs_commit || lacks_incoming {
            self.changed.notify_waiters();
        }
        safe.into_iter().for_each(|(_, done)| done(Ok(())));
    }

    /// Acts on a change to the rules.
    fn apply(&self, mut state: MutexGuard<State>) {
        state.rules.begin_to_await_incoming();
        self.promises_nothing.store(state.rules.promise_nothing(), SeqCst);
        self.answer_safe_flushes(state);
        self.changed.notify_waiters();
    }

    /// Fails the flushes that wait, and all later ones, because the disk has stopped.
    pub fn close(&self) {
        let mut state = self.state.lock();
        state.is_closed = true;
        let waiting = std::mem::take(&mut state.waiting);
        drop(state);
        self.changed.notify_waiters();
        if let (Err(error), false) = (self.local.lifecycle.check_running(), waiting.is_empty())
            && !matches!(error, Error::Leaving(_))
        {
            self.local.report_failed_flush(&error);
        }
        waiting.into_iter().for_each(|(_, done)| done(Err(IoError::Failed)));
    }

    /// Returns once `holds` does. It is asked again after each change to the gate or the settings.
    pub async fn until(&self, holds: impl Fn(&Self) -> bool) {
        loop {
            let changed = self.changed.notified();
            if holds(self) {
                return;
            }
            changed.await;
        }
    }

    pub fn next_step(&self) -> Option<Step> {
        let state = self.state.lock();
        let step = state.rules.next_step(self.durability(), !state.waiting.is_empty());
        step.filter(|_| self.local.lifecycle.access() == Access::Writer)
    }

    /// A checkpoint is about to freeze the log, for a commit with the settings of `description`. If
    /// that is the first to promise anything, no flush of a later write may be merely local.
    ///
    /// It returns whether the mirror may change before that commit. A commit with the old settings
    /// could otherwise let such flushes through again.
    pub fn before_freeze(&self, description: &Contents) -> bool {
        let mut state = self.state.lock();
        let is_first = state.rules.counted_durability == Durability::LocalSsd
            && Durability::of(description) != Durability::LocalSsd;
        if is_first && state.rules.counted == Protection::None {
            state.rules.propose(Protection::Store);
            self.apply(state);
        }
        !is_first
    }

    /// Chooses the protection of a commit, under which every flush has to be safe from now on. If a
    /// feed comes with it, that has to be synced before the commit is sent.
    pub fn propose(&self, contents: &Contents, covered: u64) -> (Protection, Option<Arc<Feed>>) {
        let mut state = self.state.lock();
        let protection = state.rules.choose(Durability::of(contents), covered);
        state.rules.propose(protection);
        let feed = match protection {
            Protection::Mirror(session) => state.feed_of(session),
            Protection::None | Protection::Store => None,
        };
        self.apply(state);
        (protection, feed)
    }
}

/// What the disk's mirror tells the gate, and asks of it.
impl FlushGate {
    /// Says whether a mirror is on its way, so that flushes wait for it and not for the store.
    pub fn expect_mirror(&self, is_expected: bool) {
        let mut state = self.state.lock();
        state.rules.expects_mirror = is_expected;
        self.apply(state);
    }

    /// The session has caught up.
    pub fn add_session(&self, session: Session, feed: Arc<Feed>) {
        let mut state = self.state.lock();
        state.rules.sessions.push((session, 0));
        state.feeds.push((session, feed));
        state.rules.expects_mirror = true;
        self.apply(state);
    }

    pub fn remove_session(&self, session: Session) {
        let mut state = self.state.lock();
        state.rules.sessions.retain(|(it, _)| *it != session);
        state.feeds.retain(|(it, _)| *it != session);
        if self.local.lifecycle.is_ephemeral() {
            (state.rules.counted, state.rules.proposed) = Default::default();
        }
        self.apply(state);
    }

    /// The mirror has the log durably up to `sequence`.
    pub fn mirrored(&self, session: Session, sequence: u64) {
        let mut state = self.state.lock();
        if let Some((_, durable)) = state.rules.sessions.iter_mut().find(|(it, _)| *it == session) {
            *durable = sequence.max(*durable);
            self.answer_safe_flushes(state);
        }
    }

    /// Returns the session that flushes wait for, instead of the store.
    pub fn in_sync(&self) -> Option<Session> {
        self.state.lock().rules.in_sync()
    }

    /// Whether the settings ask for a mirror, or flushes still depend on one that runs.
    pub fn wants_mirror(&self) -> bool {
        let State { rules, is_closed, .. } = &*self.state.lock();
        let is_named = rules.sessions.iter().any(|it| rules.counted == Protection::Mirror(it.0));
        !is_closed && (is_named || self.durability() == Durability::Mirror)
    }

    /// Whether every flush has waited for a commit, since the last one that counted.
    pub fn has_only_committed_flushes(&self) -> bool {
        self.state.lock().rules.counted == Protection::Store
    }

    /// How many flushes have come to the gate.
    pub fn flushes(&self) -> u64 {
        self.state.lock().flushes
    }
}

/// What a move tells the gate, and asks of it.
impl FlushGate {
    pub fn set_incoming(&self, node: Option<Id>) {
        let mut state = self.state.lock();
        state.rules.awaits_incoming &= state.rules.incoming == node;
        state.rules.incoming = node;
        self.apply(state);
    }

    pub fn has_waiting_flush(&self) -> bool {
        !self.state.lock().waiting.is_empty()
    }

    /// Lets flushes go on without the incoming node, until it is in sync again.
    pub fn stop_awaiting_incoming(&self) {
        let mut state = self.state.lock();
        state.rules.awaits_incoming = false;
        self.apply(state);
    }

    /// Returns the incoming node's session, if the move is in sync.
    pub fn incoming_session(&self) -> Option<(Session, Arc<Feed>)> {
        let state = self.state.lock();
        let session = state.rules.on_incoming().filter(|_| state.rules.is_move_in_sync())?;
        Some((session, state.feed_of(session)?))
    }

    /// An ephemeral disk has no commits. Its flushes wait for a session from the first call on, and
    /// the session counts once the incoming node has noted it.
    pub fn protect_ephemeral(&self, session: Session, counts: bool) {
        let (mut state, protection) = (self.state.lock(), Protection::Mirror(session));
        state.rules.propose(protection);
        if counts {
            state.rules.counted = protection;
        }
        self.apply(state);
    }
}

/// Returns two callbacks. `done` is called once both were, with the worse of their outcomes.
fn in_two_parts(done: FlushDone) -> [FlushDone; 2] {
    let shared = Arc::new(Mutex::new((Some(done), None::<Result<(), IoError>>)));
    [shared.clone(), shared].map(|shared| -> FlushDone {
        Box::new(move |outcome| {
            let mut shared = shared.lock();
            let (done, first) = &mut *shared;
            let last = first.replace(outcome).and_then(|first| Some((done.take()?, first)));
            drop(shared);
            last.into_iter().for_each(|(done, first)| done(first.and(outcome)));
        })
    })
}
