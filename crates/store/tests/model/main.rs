//! An exhaustive check of the rules for claims, commits, forks and GC, on an abstract store.
//!
//! Each step is one request. Any actor may pause for ever between two, which covers a crash. A
//! listing may show or miss whatever changed while it ran. A request whose reply was lost is sent
//! again, and its first copy lands at any later moment. Retention and grace are both zero.

mod bucket;
mod collector;
mod forker;
mod groups;
mod mirrors;
mod writer;

use std::collections::BTreeSet;

use bucket::{Bucket, CHUNK, Key, Kind, Listing, Name, Record, Request, Value, pack};
use collector::Collector;
use forker::Forker;
use stateright::{Checker, HasDiscoveries, Model, Property};
use writer::Writer;

/// A rule that the check can leave out, to show that it is needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Rule {
    ClaimLooksAgain,
    CommitLooks,
    TakeoverCommitsFirst,
    TakeoverIsNeverWithdrawn,
    GcKeepsWhatAClaimNames,
    GcListsRecordsTwice,
    GcSparesPacksInFlight,

    GcMarksAgain,
    GcKeepsItsListAfterALostReply,
    GcNamesDroppedCommits,
    WriterAnnouncesChunks,
    WriterAvoidsDoomedChunks,
    ForkWritesPending,
    ForkChecksItsOrigin,
}

#[derive(Clone, Debug, Hash, PartialEq, Eq)]
enum Actor {
    Writer(Writer),
    Forker(Forker),
    Collector(Collector),
}

#[derive(Clone, Debug, Hash, PartialEq, Eq)]
struct State {
    bucket: Bucket,
    /// Each with the keys that changed since its last step, if its next one is a listing.
    actors: Vec<(Actor, BTreeSet<Key>)>,
    /// First copies of requests that were sent again.
    late: Vec<(Key, Option<Value>)>,
    lost_replies_left: u8,
    /// Commits that their writers were told count.
    counted: BTreeSet<Record>,
}

#[derive(Clone, Debug, PartialEq)]
enum Action {
    /// For a listing, a bit for each changed key that it shows.
    Step {
        actor: usize,
        shown: u32,
    },
    LoseReply {
        actor: usize,
    },
    Land {
        late: usize,
    },
}

#[derive(Clone)]
struct Scenario {
    start: State,
    without: Option<Rule>,
}

/// What an actor learns from its request.
struct Reply<'a> {
    /// The listed keys with their values. For any other request, the bucket as it is.
    seen: &'a Listing,
    /// The first attempt got no answer.
    was_lost: bool,
    without: Option<Rule>,
    counted: &'a mut BTreeSet<Record>,
}

impl Reply<'_> {
    fn has(&self, rule: Rule) -> bool {
        self.without != Some(rule)
    }
}

impl Actor {
    fn request(&self) -> Option<Request> {
        match self {
            Self::Writer(writer) => writer.request(),
            Self::Forker(forker) => forker.request(),
            Self::Collector(collector) => collector.request(),
        }
    }

    fn advance(&mut self, reply: Reply) {
        match self {
            Self::Writer(writer) => writer.advance(reply),
            Self::Forker(forker) => forker.advance(reply),
            Self::Collector(collector) => collector.advance(reply),
        }
    }
}

impl State {
    fn write(&mut self, key: Key, value: Option<Value>) {
        if self.bucket.write(key, value) {
            for (actor, changed) in &mut self.actors {
                if matches!(actor.request(), Some(Request::List(wanted)) if wanted(&key)) {
                    changed.insert(key);
                }
            }
        }
    }
}

impl Model for Scenario {
    type State = State;
    type Action = Action;

    fn init_states(&self) -> Vec<State> {
        vec![self.start.clone()]
    }

    fn actions(&self, state: &State, actions: &mut Vec<Action>) {
        actions.extend((0..state.late.len()).map(|late| Action::Land { late }));
        for (index, (actor, changed)) in state.actors.iter().enumerate() {
            let Some(request) = actor.request() else { continue };
            actions
                .extend((0..1 << changed.len()).map(|shown| Action::Step { actor: index, shown }));
            if state.lost_replies_left > 0
                && matches!(request, Request::Put(..) | Request::Delete(_))
            {
                actions.push(Action::LoseReply { actor: index });
            }
        }
    }

    fn next_state(&self, state: &State, action: Action) -> Option<State> {
        let mut state = state.clone();
        let (index, shown, was_lost) = match action {
            Action::Step { actor, shown } => (actor, shown, false),
            Action::LoseReply { actor } => (actor, 0, true),
            Action::Land { late } => {
                let (key, value) = state.late.remove(late);
                state.write(key, value);
                return Some(state);
            }
        };
        let changed = std::mem::take(&mut state.actors[index].1);
        let seen = match state.actors[index].0.request()? {
            Request::List(wanted) => state.bucket.list(wanted, &changed, shown),
            Request::Look => state.bucket.list(|_| true, &changed, 0),
            Request::Put(key, _) | Request::Delete(key) => {
                let value = if let Some(Request::Put(_, value)) = state.actors[index].0.request() {
                    Some(value)
                } else {
                    None
                };
                if was_lost {
                    state.lost_replies_left -= 1;
                    state.late.push((key, value));
                }
                if !(was_lost
                    && matches!(&state.actors[index].0, Actor::Writer(writer) if writer.gives_up()))
                {
                    state.write(key, value);
                }
                Listing::default()
            }
        };
        state.actors[index].0.advance(Reply {
            seen: &seen,
            was_lost,
            without: self.without,
            counted: &mut state.counted,
        });
        Some(state)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always("no commit that counted is passed over", |_, state: &State| {
                let passes = |(commit, value): (Record, Value)| {
                    state
                        .counted
                        .iter()
                        .any(|&counted| value.follows < Some(counted) && counted < commit)
                };
                !state.bucket.all().commits(Name::Disk).any(passes)
            }),
            Property::always("every name's state has all its objects", |_, state: &State| {
                let all = state.bucket.all();
                [Name::Disk, Name::Fork]
                    .iter()
                    .filter_map(|&name| all.state(name))
                    .all(|(_, value)| value.root & !all.objects() == 0)
            }),
            Property::always("only the newest owner changes the disk", |_, state: &State| {
                let serving = state.actors.iter().filter_map(|(actor, _)| {
                    if let Actor::Writer(writer) = actor { writer.serves() } else { None }
                });
                let serving: Vec<_> = serving.collect();
                let state = state.bucket.all().state(Name::Disk).map(|(record, _)| record);
                let is_undisturbed = |&(epoch, base): &(u8, Record)| {
                    state.is_some_and(|state| state == base || state.epoch >= epoch)
                };
                serving.iter().all(is_undisturbed)
                    && serving.iter().map(|(epoch, _)| epoch).collect::<BTreeSet<_>>().len()
                        == serving.len()
            }),
        ]
    }
}

impl Scenario {
    /// A disk whose one commit is writer 0's, of this kind. The chunk is in the store as garbage.
    fn new(kind: Kind, lost_replies: u8, actors: impl IntoIterator<Item = Actor>) -> Self {
        let mut bucket = Bucket::default();
        bucket.write(
            Key::Record(Record { kind, ..Writer::FIRST_COMMIT }),
            Some(Value { root: pack(0, 0), next_pack: 1, follows: None }),
        );
        for object in [pack(0, 0), CHUNK] {
            bucket.write(Key::Object(object), Some(Value::default()));
        }
        let actors = actors.into_iter().map(|actor| (actor, BTreeSet::new())).collect();
        let start = State {
            bucket,
            actors,
            late: Vec::new(),
            lost_replies_left: lost_replies,
            counted: BTreeSet::new(),
        };
        Self { start, without: None }
    }

    fn check(self) -> impl Checker<Self> {
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        self.checker().threads(threads).finish_when(HasDiscoveries::AnyFailures).spawn_dfs().join()
    }

    /// It holds with all rules, and with any one of `needed` left out it does not.
    fn holds_and_needs(self, needed: &[Rule]) {
        let checker = self.clone().check();
        checker.assert_properties();
        println!("{} states", checker.unique_state_count());
        let is_needless = |&&rule: &&Rule| {
            Self { without: Some(rule), ..self.clone() }.check().discoveries().is_empty()
        };
        assert_eq!(
            needed.iter().filter(is_needless).collect::<Vec<_>>(),
            [&Rule::CommitLooks; 0],
            "nothing breaks without these"
        );
    }
}

#[test]
fn three_nodes_race_for_a_free_disk() {
    let racers = (1..=3).map(|id| Writer::claimant(id, false, 1));
    Scenario::new(Kind::Release, 0, racers).holds_and_needs(&[Rule::ClaimLooksAgain]);
}

#[test]
fn two_nodes_take_a_disk_from_an_owner_that_commits() {
    let actors =
        [Writer::owner(2, false), Writer::claimant(1, true, 1), Writer::claimant(2, true, 0)];
    Scenario::new(Kind::Commit, 1, actors).holds_and_needs(&[
        Rule::CommitLooks,
        Rule::TakeoverCommitsFirst,
        Rule::TakeoverIsNeverWithdrawn,
    ]);
}

#[test]
fn gc_runs_beside_a_takeover() {
    let actors = [Writer::owner(2, false), Writer::claimant(1, true, 1), Collector::runs(1)];
    Scenario::new(Kind::Commit, 1, actors).holds_and_needs(&[
        Rule::GcKeepsWhatAClaimNames,
        Rule::GcListsRecordsTwice,
        Rule::GcSparesPacksInFlight,
    ]);
}

#[test]
fn gc_runs_beside_checkpoints_that_revive_a_chunk() {
    Scenario::new(Kind::Commit, 1, [Writer::owner(2, true), Collector::runs(2)]).holds_and_needs(
        &[
            Rule::WriterAnnouncesChunks,
            Rule::WriterAvoidsDoomedChunks,
            Rule::GcMarksAgain,
            Rule::GcKeepsItsListAfterALostReply,
        ],
    );
}

#[test]
fn gc_runs_beside_a_fork() {
    let actors = [Writer::owner(2, false), Forker::once(), Collector::runs(2)];
    Scenario::new(Kind::Commit, 1, actors).holds_and_needs(&[
        Rule::ForkWritesPending,
        Rule::ForkChecksItsOrigin,
        Rule::GcNamesDroppedCommits,
    ]);
}

#[test]
fn gc_is_replaced_by_force_beside_a_fork() {
    Scenario::new(
        Kind::Commit,
        0,
        [Writer::owner(1, false), Forker::once(), Collector::runs(1), Collector::forcing()],
    )
    .holds_and_needs(&[]);
}
