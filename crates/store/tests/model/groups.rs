//! The rules for consistency groups, with two members, an owner and two takers.
//!
//! Each step is one request, and any actor may pause for ever between two. That covers a crash, and a
//! request that arrives late. A root is the number of the cut that it belongs to.

use std::collections::BTreeSet;

use stateright::{Checker, HasDiscoveries, Model, Property};

/// A rule that the check can leave out, to show that it is needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Rule {
    TakerFinishesTheCut,
    CutIsSentBeforeTheNextRecord,
    TakeoverIsACut,
    TakerChecksAllClaimsAgain,
    EveryClaimFinishesTheCut,
}

/// Records sort as in the store, by epoch and then by sequence.
#[derive(Clone, Copy, Debug, Default, Hash, PartialEq, Eq, PartialOrd, Ord)]
struct Record {
    epoch: u8,
    /// A claim has 0.
    sequence: u8,
    writer: u8,
    root: u8,
}

/// A record, and the other member's record in the same cut.
type Stored = (Record, Option<Record>);

#[derive(Clone, Debug, Hash, PartialEq, Eq)]
struct Bucket([BTreeSet<Stored>; 2]);

impl Bucket {
    fn state(&self, member: usize) -> Stored {
        *self.0[member].iter().rfind(|(it, _)| it.sequence > 0).expect("each member has a commit")
    }

    fn top_epoch(&self, member: usize) -> u8 {
        self.0[member].last().map_or(0, |(it, _)| it.epoch)
    }

    /// The ownership check.
    fn has_rival(&self, member: usize, writer: u8, epoch: u8) -> bool {
        self.0[member].iter().any(|(it, _)| it.writer != writer && it.epoch >= epoch)
    }
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
enum OwnerStep {
    Send {
        member: usize,
        cut: u8,
    },
    /// A commit of the same root, such as a change of mirror.
    SendAlone {
        member: usize,
        cut: u8,
    },
    Check {
        member: usize,
        cut: u8,
    },
}

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
enum TakerStep {
    List(usize),
    Claim(usize),
    CheckClaim(usize),
    /// It sends the other member's record of the cut that its claim has found.
    FinishAfterClaim(usize, Stored),
    ListAgain(usize),
    Finish,
    Send(usize),
    CheckTakeover(usize),
    /// After a crash, its node claims the first member again, and releases it.
    ClaimToRelease,
    FinishForRelease,
    Release,
    Serving,
    Stopped,
}

#[derive(Clone, Debug, Hash, PartialEq, Eq)]
struct Taker {
    id: u8,
    /// It goes through the members in this order. In the product all requests of a step run at once.
    order: [usize; 2],
    step: TakerStep,
    epochs: [u8; 2],
    seen: [Stored; 2],
}

impl Taker {
    fn takeover(&self, member: usize) -> Record {
        Record {
            epoch: self.epochs[member],
            sequence: 1,
            writer: self.id,
            root: self.seen[member].0.root,
        }
    }

    /// Returns a member that lacks its record of a cut, and that record.
    fn missing(&self) -> Option<(usize, Stored)> {
        (0..2).find_map(|member| {
            let (found, other) = self.seen[1 - member];
            other.filter(|it| *it > self.seen[member].0).map(|it| (member, (it, Some(found))))
        })
    }

    fn advance(&mut self, bucket: &mut Bucket, has: impl Fn(Rule) -> bool) {
        use TakerStep::*;
        let (id, order) = (self.id, self.order);
        let then = |turn: usize, same: fn(usize) -> TakerStep, next| {
            if turn == 0 { same(1) } else { next }
        };
        let claim = |epoch| (Record { epoch, sequence: 0, writer: id, root: 0 }, None);
        self.step = match self.step {
            List(turn) => {
                self.epochs[order[turn]] = bucket.top_epoch(order[turn]) + 1;
                Claim(turn)
            }
            Claim(turn) => {
                bucket.0[order[turn]].insert(claim(self.epochs[order[turn]]));
                CheckClaim(turn)
            }
            CheckClaim(turn) | CheckTakeover(turn)
                if bucket.has_rival(order[turn], id, self.epochs[order[turn]]) =>
            {
                Stopped
            }
            CheckClaim(turn) => match bucket.state(order[turn]) {
                (found, Some(other)) if has(Rule::EveryClaimFinishesTheCut) => {
                    FinishAfterClaim(turn, (other, Some(found)))
                }
                _ => then(turn, List, ListAgain(0)),
            },
            FinishAfterClaim(turn, missing) => {
                bucket.0[order[1 - turn]].insert(missing);
                then(turn, List, ListAgain(0))
            }
            ListAgain(turn)
                if has(Rule::TakerChecksAllClaimsAgain)
                    && bucket.has_rival(order[turn], id, self.epochs[order[turn]]) =>
            {
                Stopped
            }
            ListAgain(turn) => {
                self.seen[order[turn]] = bucket.state(order[turn]);
                let must_finish = has(Rule::TakerFinishesTheCut) && self.missing().is_some();
                then(turn, ListAgain, if must_finish { Finish } else { Send(0) })
            }
            Finish => {
                self.missing().into_iter().for_each(|(member, it)| _ = bucket.0[member].insert(it));
                ListAgain(0)
            }
            Send(turn) => {
                let other = has(Rule::TakeoverIsACut).then(|| self.takeover(order[1 - turn]));
                bucket.0[order[turn]].insert((self.takeover(order[turn]), other));
                then(turn, Send, CheckTakeover(0))
            }
            CheckTakeover(turn) => then(turn, CheckTakeover, Serving),
            ClaimToRelease if bucket.has_rival(order[0], id, self.epochs[order[0]]) => Stopped,
            ClaimToRelease => {
                bucket.0[order[0]].insert(claim(self.epochs[order[0]] + 1));
                FinishForRelease
            }
            FinishForRelease => {
                if has(Rule::EveryClaimFinishesTheCut) {
                    bucket.0[order[1]]
                        .insert((self.takeover(order[1]), Some(self.takeover(order[0]))));
                }
                Release
            }
            Release => {
                let takeover = self.takeover(order[0]);
                bucket.0[order[0]].insert((Record { epoch: takeover.epoch + 1, ..takeover }, None));
                Stopped
            }
            step @ (Serving | Stopped) => step,
        };
        if self.step == Stopped {
            (self.epochs, self.seen) = Default::default();
        }
    }
}

#[derive(Clone, Debug, Hash, PartialEq, Eq)]
struct State {
    bucket: Bucket,
    /// How many of its steps the owner has made.
    owner: usize,
    /// The newest cut for which the owner has dropped a member's log.
    counted: u8,
    takers: Vec<Taker>,
}

#[derive(Clone, Debug, PartialEq)]
enum Action {
    Owner,
    Taker(usize),
    CrashAndRelease(usize),
}

#[derive(Clone)]
struct Scenario {
    cuts: u8,
    orders: Vec<[usize; 2]>,
    may_release: bool,
    without: Option<Rule>,
}

impl Scenario {
    fn has(&self, rule: Rule) -> bool {
        self.without != Some(rule)
    }

    /// The records of successive cuts arrive in opposite orders.
    fn owner_step(&self, index: usize) -> Option<OwnerStep> {
        let cut = u8::try_from(index / 4 + 1).ok().filter(|&cut| cut <= self.cuts)?;
        let (member, other) = (usize::from(cut % 2), usize::from(1 - cut % 2));
        let [first, second] = [member, other].map(|member| OwnerStep::Send { member, cut });
        let (check, alone) =
            (OwnerStep::Check { member, cut }, OwnerStep::SendAlone { member, cut });
        Some(match self.has(Rule::CutIsSentBeforeTheNextRecord) {
            true => [first, second, check, alone][index % 4],
            false => [first, check, alone, second][index % 4],
        })
    }

    fn advance_owner(&self, state: &mut State) {
        let record = |cut: u8, alone: u8| Record {
            epoch: 1,
            sequence: 2 * cut + alone,
            writer: 0,
            root: cut,
        };
        let Some(step) = self.owner_step(state.owner) else { return };
        state.owner += 1;
        match step {
            OwnerStep::Send { member, cut } => {
                state.bucket.0[member].insert((record(cut, 0), Some(record(cut, 0))));
            }
            OwnerStep::SendAlone { member, cut } => {
                _ = state.bucket.0[member].insert((record(cut, 1), None))
            }
            OwnerStep::Check { member, .. } if state.bucket.has_rival(member, 0, 1) => {
                state.owner = usize::MAX
            }
            OwnerStep::Check { cut, .. } => state.counted = cut,
        }
    }

    /// It holds with all rules, and with any one of `needed` left out it does not.
    fn holds_and_needs(self, needed: &[Rule]) {
        let check = |without| {
            let checker = Self { without, ..self.clone() }.checker();
            checker.finish_when(HasDiscoveries::AnyFailures).spawn_dfs().join()
        };
        let checker = check(None);
        checker.assert_properties();
        println!("{} states", checker.unique_state_count());
        for &rule in needed {
            let broken = check(Some(rule)).discoveries().into_keys().any(|it| it != SERVES);
            assert!(broken, "nothing breaks without {rule:?}");
        }
    }
}

const SERVES: &str = "a taker gets to serve the newest cut";

fn served(state: &State) -> impl Iterator<Item = [u8; 2]> {
    let serving = state.takers.iter().filter(|it| it.step == TakerStep::Serving);
    serving.map(|it| it.seen.map(|(record, _)| record.root))
}

impl Model for Scenario {
    type State = State;
    type Action = Action;

    fn init_states(&self) -> Vec<State> {
        let first = BTreeSet::from([(Record { epoch: 1, sequence: 1, writer: 0, root: 0 }, None)]);
        let taker = |(id, &order)| Taker {
            id,
            order,
            step: TakerStep::List(0),
            epochs: [0; 2],
            seen: Default::default(),
        };
        let takers = (1..).zip(&self.orders).map(taker).collect();
        vec![State { bucket: Bucket([first.clone(), first]), owner: 0, counted: 0, takers }]
    }

    fn actions(&self, state: &State, actions: &mut Vec<Action>) {
        actions.extend(self.owner_step(state.owner).map(|_| Action::Owner));
        for (index, taker) in state.takers.iter().enumerate() {
            if !matches!(taker.step, TakerStep::Serving | TakerStep::Stopped) {
                actions.push(Action::Taker(index));
            }
            if self.may_release && index == 0 && taker.step == TakerStep::Send(1) {
                actions.push(Action::CrashAndRelease(index));
            }
        }
    }

    fn next_state(&self, state: &State, action: Action) -> Option<State> {
        let mut next = state.clone();
        match action {
            Action::Owner => self.advance_owner(&mut next),
            // A third taker only shows what the others have left, so it runs alone.
            Action::Taker(2) => {
                let State { bucket, takers, owner, .. } = &mut next;
                while !matches!(takers[2].step, TakerStep::Serving | TakerStep::Stopped) {
                    takers[2].advance(bucket, |it| self.has(it));
                }
                takers.drain(..2);
                *owner = usize::MAX;
            }
            Action::Taker(index) => next.takers[index].advance(&mut next.bucket, |it| self.has(it)),
            Action::CrashAndRelease(index) => next.takers[index].step = TakerStep::ClaimToRelease,
        }
        Some(next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always("a taker serves one instant", |_, state| {
                served(state).all(|[first, second]| first == second)
            }),
            Property::always("a taker has every cut that counts", |_, state: &State| {
                served(state).flatten().all(|root| root >= state.counted)
            }),
            Property::sometimes(SERVES, |scenario: &Self, state| {
                served(state).any(|roots| roots == [scenario.cuts; 2])
            }),
        ]
    }
}

#[test]
fn two_nodes_take_a_group_from_an_owner_that_commits() {
    Scenario { cuts: 2, orders: vec![[0, 1], [1, 0]], may_release: true, without: None }
        .holds_and_needs(&[
            Rule::TakerFinishesTheCut,
            Rule::CutIsSentBeforeTheNextRecord,
            Rule::TakeoverIsACut,
            Rule::EveryClaimFinishesTheCut,
        ]);
}

#[test]
fn third_node_takes_a_group_that_two_rivals_have_claimed() {
    Scenario { cuts: 1, orders: vec![[0, 1], [1, 0], [0, 1]], may_release: false, without: None }
        .holds_and_needs(&[Rule::TakerChecksAllClaimsAgain]);
}
