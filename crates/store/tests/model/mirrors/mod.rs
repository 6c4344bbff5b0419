//! An exhaustive search of the protocols in `docs/design/mirrors.md` and `docs/design/moves.md`: an
//! owner that changes its mirror or hands the disk over, mirrors that crash and delete their logs, and
//! takers that may withdraw.
//!
//! Writes are numbered, and all go to the same bytes. Any node may pause for ever, which covers its
//! loss. Listings are atomic here, since the other model shows that the ownership check is right
//! without that.

mod moves;
mod owner;
mod replica;
mod taker;

use moves::{Incoming, Outgoing};
use owner::Owner;
use replica::{Phase, Replica};
use stateright::{Checker, HasDiscoveries, Model, Property};
use taker::Taker;

/// Declares `Rule`, and a constant for each group of its variants.
macro_rules! rules {
    ($($group:ident: [$($rule:ident,)*],)*) => {
        /// A rule that the check can leave out, to show that it is needed.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        enum Rule { $($($rule,)*)* }
        $(const $group: &[Rule] = &[$(Rule::$rule),*];)*
    };
}

rules! {
    MIRROR_RULES: [
        CatchUpFirst,
        MirrorSyncsBeforeItAnswers,
        FlushIsSafeUnderTheLastCommit,
        FlushIsSafeUnderThePreparedCommit,
        CommitKeepsALostMirrorUntilItCoversAllFlushes,
        TrimAfterItCounts,
        SecondListing,
        SealThenRead,
        TakeoverNamesTheSession,
        DeleteAfterItCounts,
        DeleteAfterTheAnnouncedCommit,
    ],
    MOVE_RULES: [
        OwnerStopsFirst,
        IncomingSyncsTheWholeLog,
        HandOverIsAnnounced,
        OwnerSyncsItsOwnLog,
        OldLogWaitsForTheRecord,
        SaveTheRecordBeforeSendingIt,
        SavedRecordIsFinal,
        RecordKeepsTheIncomingLog,
        IncomingChecksOwnership,
        SaveTheStateBeforeTheMark,
        MarkBeforeContinuing,
        AdoptOnlyOnce,
        ContinueOnlyAtTheAdoption,
        SealedLogIsNeverContinued,
        SealOutlastsARestart,
        TakerAvoidsAUsedLog,
        LocalTakerExcludesTheAdoption,
    ],
}

type Session = u8;

/// The mirror that the disk starts with.
const FIRST_MIRROR: Session = 0;
/// The owner's next mirror. In a move, it is on the incoming node.
const SECOND_MIRROR: Session = 1;
/// The old owner's own log, once a hand-over has turned it into a session.
const OLD_LOG: Session = 2;
const SESSIONS: [Session; 3] = [FIRST_MIRROR, SECOND_MIRROR, OLD_LOG];

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
struct Commit {
    point: (u8, u8),
    /// It has the writes up to this one.
    root: u8,
    /// Without one, the flushes of a mirrored disk wait for the store.
    session: Option<Session>,
    /// A hand-over record also names [`SECOND_MIRROR`], as the disk's log.
    is_hand_over: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Side {
    /// The node that owns the disk at first.
    Old,
    /// The incoming node.
    New,
}

#[derive(Clone, Debug, Hash, PartialEq, Eq)]
struct State {
    /// The store's state. No listing needs an older commit.
    newest: Commit,
    /// A record that is still on its way, although its writer has forgotten it.
    late: Option<Commit>,
    /// The index is a [`Side`].
    owners: [Owner; 2],
    outgoing: Outgoing,
    incoming: Incoming,
    /// Whether a user has discarded the disk on the incoming node, after that had adopted it.
    was_discarded: bool,
    replicas: [Replica; 3],
    takers: Vec<Taker>,
    acknowledged: u8,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Action {
    Owner(Side, owner::Action),
    Move(moves::Action),
    Crash(Session),
    Delete(Session),
    Advance(usize),
    /// Only a taker on the incoming node can do this.
    UseIncomingLog(usize),
    Withdraw(usize),
}

#[derive(Clone, Copy)]
struct Scenario {
    writes: u8,
    /// How many commits may follow the first, besides a hand-over record.
    commits: u8,
    takers: usize,
    is_mirrored: bool,
    moves: bool,
    without: Option<Rule>,
}

impl State {
    fn replica(&mut self, session: Session) -> &mut Replica {
        &mut self.replicas[usize::from(session)]
    }

    /// A record replaces another one of the same key.
    fn store(&mut self, commit: Commit) {
        if commit.point >= self.newest.point {
            self.newest = commit;
        }
    }

    fn open_claims(&self) -> impl Iterator<Item = &Taker> {
        self.takers.iter().filter(|it| it.has_claim() && it.epoch > self.newest.point.0)
    }

    fn counts(&self, commit: Commit) -> bool {
        self.newest == commit && self.open_claims().next().is_none()
    }

    /// Returns the last write of the disk that `commit` and its mirror make, or `None` if the log is gone.
    fn recover(&self, commit: Commit, through: fn(&Replica) -> u8) -> Option<u8> {
        let Some(session) = commit.session else { return Some(commit.root) };
        let replica = &self.replicas[usize::from(session)];
        let has_entries = through(replica) > replica.trimmed;
        (replica.phase != Phase::Deleted)
            .then(|| if has_entries { through(replica) } else { commit.root })
    }

    fn serving_takers(&self) -> impl Iterator<Item = &Taker> {
        self.takers.iter().filter(|taker| taker.serves())
    }
}

impl Scenario {
    fn has(&self, rule: Rule) -> bool {
        self.without != Some(rule)
    }

    /// Whether a failover from this commit is allowed.
    fn is_protected(&self, commit: Commit) -> bool {
        self.is_mirrored || commit.session.is_some()
    }

    fn check(self) -> impl Checker<Self> {
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        self.checker().threads(threads).finish_when(HasDiscoveries::AnyFailures).spawn_dfs().join()
    }

    /// It holds with all rules, and with any one of `needed` left out it does not.
    fn holds_and_needs(self, needed: &[Rule]) {
        let checker = self.check();
        checker.assert_properties();
        println!("{} states", checker.unique_state_count());
        for &rule in needed {
            let checker = Self { without: Some(rule), ..self }.check();
            let mut promises = self.promises().into_iter().map(|it| it.name);
            let broken = promises.find(|name| checker.discovery(name).is_some());
            assert!(broken.is_some(), "nothing breaks without {rule:?}");
            println!("without {rule:?}, it is not true that {}", broken.unwrap_or_default());
        }
    }

    fn promises(&self) -> Vec<Property<Self>> {
        let mut promises = vec![
            Property::always("a taker has every flushed write", |_, state: &State| {
                state.serving_takers().all(|taker| taker.data >= state.acknowledged)
            }),
            Property::always(
                "the store and the mirror's SSD have every flushed write",
                |scenario: &Self, state: &State| {
                    !scenario.is_protected(state.newest)
                        || state.recover(state.newest, |it| it.durable) >= Some(state.acknowledged)
                },
            ),
        ];
        promises.extend(self.moves.then(moves::promises).into_iter().flatten());
        promises
    }
}

impl Model for Scenario {
    type State = State;
    type Action = Action;

    fn init_states(&self) -> Vec<State> {
        let session = self.is_mirrored.then_some(FIRST_MIRROR);
        let newest = Commit { session, ..Commit::NONE };
        let mut state = State {
            newest,
            late: None,
            owners: [Owner::at(newest, 0), Owner::NONE],
            outgoing: Outgoing::Serving,
            incoming: Incoming::Forwarding,
            was_discarded: false,
            replicas: Default::default(),
            takers: vec![Taker::NEW; self.takers],
            acknowledged: 0,
        };
        if self.is_mirrored {
            state.owners[0].feeds[0] = Some(0);
            state.replicas[0] = Replica { announced: 1, ..Replica::running_from(0) };
        }
        vec![state]
    }

    fn actions(&self, state: &State, actions: &mut Vec<Action>) {
        for side in [Side::Old, Side::New] {
            self.owner_actions(state, side, |action| actions.push(Action::Owner(side, action)));
        }
        if self.moves {
            actions.extend(moves::ACTIONS.map(Action::Move));
        }
        for (session, replica) in SESSIONS.into_iter().zip(&state.replicas) {
            match replica.phase {
                Phase::Unused | Phase::Deleted => {}
                Phase::Waiting | Phase::Running => actions.push(Action::Crash(session)),
                Phase::Sealed => actions.extend([Action::Crash(session), Action::Delete(session)]),
                Phase::Ended => actions.push(Action::Delete(session)),
            }
        }
        for taker in 0..self.takers {
            actions.extend(
                [Action::Advance, Action::UseIncomingLog, Action::Withdraw].map(|it| it(taker)),
            );
        }
    }

    /// Each of the methods that act returns `None` if its action cannot happen now.
    fn next_state(&self, last: &State, action: Action) -> Option<State> {
        let mut state = last.clone();
        match action {
            Action::Owner(side, action) => self.act_as_owner(&mut state, side, action),
            Action::Move(action) => self.act_in_move(&mut state, action),
            Action::Crash(session) => self.crash(&mut state, session),
            Action::Delete(session) => self.delete(&mut state, session),
            Action::Advance(taker) => self.advance(&mut state, taker),
            Action::UseIncomingLog(taker) => self.use_incoming_log(&mut state, taker),
            Action::Withdraw(taker) => state.takers[taker].withdraw(),
        }?;
        (state != *last).then_some(state)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        let mut properties = self.promises();
        properties.push(Property::sometimes(
            "every taker gets a write from the second mirror",
            |_, state: &State| {
                state.takers.iter().all(|taker| taker.serves_a_write_from(SECOND_MIRROR))
            },
        ));
        properties.extend(self.moves.then(moves::outcomes).into_iter().flatten());
        properties
    }
}

impl Commit {
    /// What fills a field that is not in use, so that equal states compare equal.
    const NONE: Self = Self { point: (1, 1), root: 0, session: None, is_hand_over: false };
}

const MIRRORED: Scenario =
    Scenario { writes: 1, commits: 1, takers: 1, is_mirrored: true, moves: false, without: None };

#[test]
fn owner_changes_its_mirror_beside_a_taker_and_each_rule_is_needed() {
    Scenario { writes: 2, commits: 2, ..MIRRORED }.holds_and_needs(MIRROR_RULES);
}

#[test]
fn two_nodes_fail_over_from_an_owner_that_changes_its_mirror() {
    Scenario { takers: 2, ..MIRRORED }.holds_and_needs(&[]);
}

#[test]
fn disk_moves_beside_a_taker_and_each_rule_is_needed() {
    Scenario { moves: true, is_mirrored: false, ..MIRRORED }.holds_and_needs(MOVE_RULES);
}

#[test]
fn mirrored_disk_moves_beside_a_taker() {
    Scenario { moves: true, ..MIRRORED }.holds_and_needs(&[]);
}

#[test]
fn disk_moves_between_two_writes_or_beside_two_takers() {
    let unmirrored = Scenario { moves: true, is_mirrored: false, ..MIRRORED };
    Scenario { writes: 2, ..unmirrored }.holds_and_needs(&[]);
    Scenario { takers: 2, commits: 0, ..unmirrored }.holds_and_needs(&[]);
}
