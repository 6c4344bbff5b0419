//! The flushes that need more than this node's SSD: a commit, or a mirror that a commit names.

mod rules;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use mica_block::{FlushDone, IoError};
use mica_format::mirror::Session;
use mica_format::record::Contents;
use parking_lot::{Mutex, MutexGuard};
use rules::Rules;
pub use rules::{Durability, Protection, Step};
use tokio::sync::Notify;

use super::feed::Feed;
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
    /// This feeds the session that the rules know as running.
    feed: Option<Arc<Feed>>,
    /// Each flush comes with the last sequence number that it has to make safe.
    waiting: Vec<(u64, FlushDone)>,
    flushes: u64,
    is_closed: bool,
}

impl FlushGate {
    pub fn new(local: Arc<LocalDisk>) -> Self {
        // Nothing records which of the writes that a restart finds were flushed.
        let acknowledged = if local.log.is_dirty() { local.log.last_sequence() } else { 0 };
        let rules = Rules { acknowledged, expects_mirror: true, ..Rules::default() };
        let state = Mutex::new(State { rules, ..State::default() });
        let gate = Self { local, promises_nothing: true.into(), state, changed: Notify::new() };
        gate.reload();
        gate
    }

    /// Reads the commits from the disk's state. It is called whenever one has come to count.
    pub fn reload(&self) {
        let stored = self.local.state.get();
        let Some(claim) = &stored.claim else { return };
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
            Access::Reader | Access::Ephemeral => Durability::LocalSsd,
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
        state.feed.iter().for_each(|feed| _ = feed.request_sync(sequence, None));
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
        drop(state);
        if needs_commit {
            self.changed.notify_waiters();
        }
        safe.into_iter().for_each(|(_, done)| done(Ok(())));
    }

    /// Acts on a change to the rules.
    fn apply(&self, state: MutexGuard<State>) {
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
        if let (Err(error), false) = (self.local.lifecycle.check_running(), waiting.is_empty()) {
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
        state.rules.next_step(self.durability(), !state.waiting.is_empty())
    }

    /// A checkpoint is about to freeze the log, for a commit with the settings of `description`. If
    /// that is the first to promise anything, no flush of a later write may be merely local.
    pub fn before_freeze(&self, description: &Contents) {
        let mut state = self.state.lock();
        if state.rules.counted == Protection::None
            && Durability::of(description) != Durability::LocalSsd
        {
            state.rules.propose(Protection::Store);
            self.apply(state);
        }
    }

    /// Chooses the protection of a commit, under which every flush has to be safe from now on. If a
    /// feed comes with it, that has to be synced before the commit is sent.
    pub fn propose(&self, contents: &Contents, covered: u64) -> (Protection, Option<Arc<Feed>>) {
        let mut state = self.state.lock();
        let protection = state.rules.choose(Durability::of(contents), covered);
        state.rules.propose(protection);
        let is_running =
            state.rules.mirror.is_some_and(|(it, _)| protection == Protection::Mirror(it));
        let feed = state.feed.clone().filter(|_| is_running);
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

    /// Sets the session that has caught up, or says that it has ended.
    pub fn set_mirror(&self, mirror: Option<(Session, Arc<Feed>)>) {
        let (mut state, (session, feed)) = (self.state.lock(), mirror.unzip());
        (state.rules.mirror, state.feed) = (session.map(|session| (session, 0)), feed);
        self.apply(state);
    }

    /// The mirror has the log durably up to `sequence`.
    pub fn mirrored(&self, session: Session, sequence: u64) {
        let mut state = self.state.lock();
        if let Some((_, durable)) = state.rules.mirror.as_mut().filter(|(it, _)| *it == session) {
            *durable = sequence.max(*durable);
            self.answer_safe_flushes(state);
        }
    }

    pub fn is_in_sync(&self) -> bool {
        self.state.lock().rules.is_in_sync()
    }

    /// Whether the settings ask for a mirror, or flushes still depend on the one that runs.
    pub fn wants_mirror(&self) -> bool {
        let State { rules, is_closed, .. } = &*self.state.lock();
        let is_named = rules.mirror.is_some_and(|(it, _)| rules.counted == Protection::Mirror(it));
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
