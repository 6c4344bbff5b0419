//! An exhaustive search of the protocol in `docs/design/mirrors.md`: an owner that changes its mirror,
//! mirrors that crash and delete their logs, and takers that may withdraw.
//!
//! Writes are numbered, and all go to the same bytes. Listings are atomic here, since the other
//! model shows that the ownership check is right without that.

use stateright::{Checker, HasDiscoveries, Model, Property};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Rule {
    CatchUpFirst,
    FlushIsSafeUnderTheLastCommit,
    FlushIsSafeUnderThePreparedCommit,
    TrimAfterItCounts,
    SecondListing,
    SealThenRead,
    MirrorSyncsBeforeItAnswers,
    TakeoverNamesTheSession,
    CommitKeepsALostMirrorUntilItCoversAllFlushes,
    DeleteAfterItCounts,
    DeleteAfterTheAnnouncedCommit,
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, PartialOrd, Ord)]
struct Commit {
    point: (u8, u8),
    /// It has the writes up to this one.
    root: u8,
    /// Without one, flushes wait for the store.
    session: Option<usize>,
}

#[derive(Clone, Copy, Debug, Default, Hash, PartialEq, Eq)]
enum Phase {
    #[default]
    Unused,
    Running,
    Ended,
    Deleted,
}

const FIRST: Commit = Commit { point: (1, 1), root: 0, session: Some(0) };

/// It has the writes after `trimmed`, up to `received`.
#[derive(Clone, Copy, Debug, Default, Hash, PartialEq, Eq)]
struct Replica {
    phase: Phase,
    trimmed: u8,
    received: u8,
    durable: u8,
    /// The sequence number of the last commit that the owner has announced.
    announced: u8,
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
struct Owner {
    written: u8,
    /// Its session, and how far that has said it is synced.
    mirror: Option<(usize, u8)>,
    counted: Commit,
    prepared: Option<Commit>,
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
enum Step {
    List,
    Claim,
    ListAgain,
    Seal,
    Read,
    Commit,
    Confirm,
    Serve,
    Saved,
    Withdrawn,
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
struct Taker {
    step: Step,
    epoch: u8,
    /// The state in its first listing, which its claim names.
    follows: Commit,
    base: Commit,
    /// The last write that it has.
    data: u8,
}

#[derive(Clone, Debug, Hash, PartialEq, Eq)]
struct State {
    /// The store's state. No listing needs an older commit.
    newest: Commit,
    owner: Owner,
    replicas: [Replica; 2],
    takers: Vec<Taker>,
    acknowledged: u8,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Action {
    Write,
    Flush,
    Open(usize),
    Deliver,
    Sync,
    Trim,
    GiveUp,
    /// A commit may also do without a mirror that runs, as one that turns write-through on does.
    Prepare {
        is_checkpoint: bool,
        names_mirror: bool,
    },
    Send,
    Confirm,
    Crash(usize),
    Delete(usize),
    Advance(usize),
    Withdraw(usize),
}

#[derive(Clone, Copy)]
struct Mirrors {
    writes: u8,
    commits: u8,
    takers: usize,
    without: Option<Rule>,
}

impl State {
    fn open_claims(&self) -> impl Iterator<Item = &Taker> {
        let is_open = |it: &&Taker| {
            !matches!(it.step, Step::List | Step::Claim | Step::Withdrawn)
                && it.epoch > self.newest.point.0
        };
        self.takers.iter().filter(is_open)
    }

    fn counts(&self, commit: Commit) -> bool {
        self.newest == commit && self.open_claims().next().is_none()
    }

    /// Returns the last write of the disk that `commit` and its mirror make, or `None` if the log is gone.
    fn recover(&self, commit: Commit, through: fn(&Replica) -> u8) -> Option<u8> {
        let Some(replica) = commit.session.map(|session| self.replicas[session]) else {
            return Some(commit.root);
        };
        let has_entries = through(&replica) > replica.trimmed;
        (replica.phase != Phase::Deleted)
            .then(|| if has_entries { through(&replica) } else { commit.root })
    }
}

impl Mirrors {
    fn has(&self, rule: Rule) -> bool {
        self.without != Some(rule)
    }

    /// Returns `None` if the action cannot happen now.
    fn act_as_owner(&self, state: &mut State, action: Action) -> Option<()> {
        let Owner { written, mirror, counted, prepared } = state.owner;
        let running = mirror
            .map(|(session, _)| session)
            .filter(|&it| state.replicas[it].phase == Phase::Running);
        match action {
            Action::Write if written < self.writes => state.owner.written += 1,
            Action::Flush => {
                let keeps = |commit: Commit| {
                    mirror
                        .is_some_and(|(it, synced)| commit.session == Some(it) && synced >= written)
                };
                let last_is_kept = keeps(counted)
                    || (prepared.is_some_and(keeps)
                        && !self.has(Rule::FlushIsSafeUnderTheLastCommit));
                let is_mirrored = last_is_kept
                    && (prepared.is_none_or(keeps)
                        || !self.has(Rule::FlushIsSafeUnderThePreparedCommit));
                state.acknowledged = (counted.root >= written || is_mirrored).then_some(written)?;
            }
            Action::Open(session)
                if mirror.is_none() && state.replicas[session].phase == Phase::Unused =>
            {
                let root = counted.root;
                state.replicas[session] = Replica {
                    phase: Phase::Running,
                    trimmed: root,
                    received: root,
                    durable: root,
                    announced: 0,
                };
                state.owner.mirror = Some((session, root));
            }
            Action::Deliver => state.replicas[running?].received = written,
            Action::Sync => {
                let replica = &mut state.replicas[running?];
                if self.has(Rule::MirrorSyncsBeforeItAnswers) {
                    replica.durable = replica.received;
                }
                state.owner.mirror = Some((running?, replica.received));
            }
            Action::Trim => {
                let commit =
                    prepared.filter(|_| !self.has(Rule::TrimAfterItCounts)).unwrap_or(counted);
                let replica = &mut state.replicas[running?];
                replica.trimmed = commit.root.min(replica.received).max(replica.trimmed);
            }
            Action::GiveUp => {
                running
                    .into_iter()
                    .for_each(|session| state.replicas[session].phase = Phase::Ended);
                state.owner.mirror.take()?;
            }
            Action::Prepare { is_checkpoint, names_mirror }
                if prepared.is_none() && counted.point.1 <= self.commits =>
            {
                let (root, sequence) =
                    (if is_checkpoint { written } else { counted.root }, counted.point.1 + 1);
                let session = match mirror.filter(|_| names_mirror) {
                    Some((_, synced)) if synced < written && self.has(Rule::CatchUpFirst) => {
                        return None;
                    }
                    Some(_) => {
                        state.replicas[running?].announced = sequence;
                        running
                    }
                    None if state.acknowledged <= root => None,
                    None => counted
                        .session
                        .filter(|_| self.has(Rule::CommitKeepsALostMirrorUntilItCoversAllFlushes)),
                };
                state.owner.prepared = Some(Commit { point: (1, sequence), root, session });
            }
            Action::Send => state.newest = state.newest.max(prepared?),
            Action::Confirm if state.counts(prepared?) => {
                (state.owner.counted, state.owner.prepared) = (prepared?, None)
            }
            _ => return None,
        }
        Some(())
    }

    fn act_as_mirror(&self, state: &mut State, action: Action) -> Option<()> {
        match action {
            Action::Crash(session) if state.replicas[session].phase == Phase::Running => {
                let replica = &mut state.replicas[session];
                (replica.phase, replica.received) = (Phase::Ended, replica.durable);
            }
            Action::Delete(session) if state.replicas[session].phase == Phase::Ended => {
                let (newest, announced) = (state.newest, state.replicas[session].announced);
                let is_past = newest.point >= (1, announced)
                    || !self.has(Rule::DeleteAfterTheAnnouncedCommit);
                let counts = state.open_claims().all(|it| it.follows == newest)
                    || !self.has(Rule::DeleteAfterItCounts);
                (is_past && counts && newest.session != Some(session)).then_some(())?;
                state.replicas[session] = Replica { phase: Phase::Deleted, ..Replica::default() };
            }
            _ => return None,
        }
        Some(())
    }

    fn advance(&self, state: &mut State, index: usize) -> Option<()> {
        let (mut taker, newest) = (state.takers[index], state.newest);
        let session = taker.base.session.filter(|_| self.has(Rule::TakeoverNamesTheSession));
        let takeover = Commit { point: (taker.epoch, 1), root: taker.base.root, session };
        let seals_first = self.has(Rule::SealThenRead);
        taker.step = match taker.step {
            Step::List => {
                let claims =
                    state.takers.iter().filter(|it| !matches!(it.step, Step::List | Step::Claim));
                (taker.epoch, taker.follows) =
                    (claims.map(|it| it.epoch).fold(1, u8::max) + 1, newest);
                Step::Claim
            }
            Step::Claim => Step::ListAgain,
            Step::ListAgain => {
                let rivals = state.open_claims().filter(|it| it.epoch >= taker.epoch).count();
                (rivals == 1 && newest.point.0 < taker.epoch).then_some(())?;
                taker.base = if self.has(Rule::SecondListing) { newest } else { taker.follows };
                if seals_first { Step::Seal } else { Step::Read }
            }
            Step::Seal => {
                if let Some(replica) = taker
                    .base
                    .session
                    .map(|it| &mut state.replicas[it])
                    .filter(|it| it.phase == Phase::Running)
                {
                    (replica.phase, replica.durable) = (Phase::Ended, replica.received);
                }
                if seals_first { Step::Read } else { Step::Commit }
            }
            Step::Read => {
                taker.data = state.recover(taker.base, |it| it.received)?;
                if seals_first { Step::Commit } else { Step::Seal }
            }
            Step::Commit => {
                state.newest = newest.max(takeover);
                Step::Confirm
            }
            Step::Confirm => state.counts(takeover).then_some(Step::Serve)?,
            Step::Serve => {
                state.newest =
                    newest.max(Commit { point: (taker.epoch, 2), root: taker.data, session: None });
                Step::Saved
            }
            Step::Saved | Step::Withdrawn => return None,
        };
        state.takers[index] = taker;
        Some(())
    }

    fn check(self) -> impl Checker<Self> {
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        self.checker().threads(threads).finish_when(HasDiscoveries::AnyFailures).spawn_dfs().join()
    }
}

impl Model for Mirrors {
    type State = State;
    type Action = Action;

    fn init_states(&self) -> Vec<State> {
        vec![State {
            newest: FIRST,
            owner: Owner { written: 0, mirror: Some((0, 0)), counted: FIRST, prepared: None },
            replicas: [
                Replica { phase: Phase::Running, announced: 1, ..Replica::default() },
                Replica::default(),
            ],
            takers: vec![
                Taker { step: Step::List, epoch: 0, follows: FIRST, base: FIRST, data: 0 };
                self.takers
            ],
            acknowledged: 0,
        }]
    }

    fn actions(&self, _: &State, actions: &mut Vec<Action>) {
        use Action::*;
        actions.extend([Write, Flush, Open(1), Deliver, Sync, Trim, GiveUp, Send, Confirm]);
        for names_mirror in [false, true] {
            actions
                .extend([false, true].map(|is_checkpoint| Prepare { is_checkpoint, names_mirror }));
        }
        actions.extend((0..2).flat_map(|session| [Crash(session), Delete(session)]));
        actions.extend((0..self.takers).flat_map(|taker| [Advance(taker), Withdraw(taker)]));
    }

    fn next_state(&self, last: &State, action: Action) -> Option<State> {
        let mut state = last.clone();
        match action {
            Action::Crash(_) | Action::Delete(_) => self.act_as_mirror(&mut state, action)?,
            Action::Advance(taker) => self.advance(&mut state, taker)?,
            Action::Withdraw(taker) => {
                let taker = &mut state.takers[taker];
                matches!(taker.step, Step::ListAgain | Step::Seal | Step::Read | Step::Commit)
                    .then_some(())?;
                *taker =
                    Taker { step: Step::Withdrawn, follows: FIRST, base: FIRST, data: 0, ..*taker };
            }
            _ => self.act_as_owner(&mut state, action)?,
        }
        (state != *last).then_some(state)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        fn serving(state: &State) -> impl Iterator<Item = &Taker> {
            state.takers.iter().filter(|it| matches!(it.step, Step::Serve | Step::Saved))
        }
        vec![
            Property::always("a new owner has every flushed write", |_, state: &State| {
                serving(state).all(|taker| taker.data >= state.acknowledged)
            }),
            Property::always(
                "the store and the mirror's SSD have every flushed write",
                |_, state: &State| {
                    state.recover(state.newest, |it| it.durable) >= Some(state.acknowledged)
                },
            ),
            Property::sometimes(
                "every taker gets a write from the second mirror",
                |model: &Self, state: &State| {
                    serving(state)
                        .filter(|it| it.base.session == Some(1) && it.data > it.base.root)
                        .count()
                        == model.takers
                },
            ),
        ]
    }
}

#[test]
fn owner_changes_its_mirror_beside_a_taker_and_each_rule_is_needed() {
    use Rule::*;
    let model = Mirrors { writes: 2, commits: 2, takers: 1, without: None };
    let checker = model.check();
    checker.assert_properties();
    println!("{} states", checker.unique_state_count());
    for rule in [
        CatchUpFirst,
        FlushIsSafeUnderTheLastCommit,
        FlushIsSafeUnderThePreparedCommit,
        TrimAfterItCounts,
        SecondListing,
        SealThenRead,
        MirrorSyncsBeforeItAnswers,
        TakeoverNamesTheSession,
        CommitKeepsALostMirrorUntilItCoversAllFlushes,
        DeleteAfterItCounts,
        DeleteAfterTheAnnouncedCommit,
    ] {
        let broken = Mirrors { without: Some(rule), ..model }.check().discoveries();
        assert!(
            broken.keys().any(|name| name.contains("every flushed write")),
            "nothing breaks without {rule:?}"
        );
    }
}

#[test]
fn two_nodes_fail_over_from_an_owner_that_changes_its_mirror() {
    let checker = Mirrors { writes: 1, commits: 1, takers: 2, without: None }.check();
    checker.assert_properties();
    println!("{} states", checker.unique_state_count());
}
