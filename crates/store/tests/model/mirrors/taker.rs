//! A node that fails the disk over.

use super::{Commit, Rule, SECOND_MIRROR, Scenario, Session, State};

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
pub struct Taker {
    step: Step,
    pub epoch: u8,
    /// The state in its first listing, which its claim names.
    pub follows: Commit,
    /// The state that it starts from, with the session that it reads.
    base: Commit,
    /// The last write that it has.
    pub data: u8,
}

impl Taker {
    pub const NEW: Self =
        Self { step: Step::List, epoch: 0, follows: Commit::NONE, base: Commit::NONE, data: 0 };

    pub fn has_claim(&self) -> bool {
        !matches!(self.step, Step::List | Step::Claim | Step::Withdrawn)
    }

    pub fn serves(&self) -> bool {
        matches!(self.step, Step::Serve | Step::Saved)
    }

    pub fn serves_a_write_from(&self, session: Session) -> bool {
        self.serves() && self.base.session == Some(session) && self.data > self.base.root
    }

    /// Whether it has chosen the incoming node's copy instead of a hand-over record's mirror.
    pub fn uses_the_incoming_log(&self) -> bool {
        self.base.is_hand_over && self.base.session == Some(SECOND_MIRROR)
    }

    pub fn withdraw(&mut self) -> Option<()> {
        matches!(self.step, Step::ListAgain | Step::Seal | Step::Read | Step::Commit)
            .then(|| *self = Self { step: Step::Withdrawn, epoch: self.epoch, ..Self::NEW })
    }
}

impl Scenario {
    /// The taker turns to its own node's copy, and so leaves the record's mirror unsealed.
    pub fn use_incoming_log(&self, state: &mut State, index: usize) -> Option<()> {
        let is_usable =
            !state.replica(SECOND_MIRROR).is_used || !self.has(Rule::TakerAvoidsAUsedLog);
        let taker = &mut state.takers[index];
        (taker.step == Step::Seal && taker.base.is_hand_over && is_usable)
            .then(|| taker.base.session = Some(SECOND_MIRROR))
    }

    pub fn advance(&self, state: &mut State, index: usize) -> Option<()> {
        let (mut taker, newest) = (state.takers[index], state.newest);
        let session = taker.base.session.filter(|_| self.has(Rule::TakeoverNamesTheSession));
        let takeover =
            Commit { point: (taker.epoch, 1), root: taker.base.root, session, is_hand_over: false };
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
                self.is_protected(taker.base).then_some(())?;
                if seals_first { Step::Seal } else { Step::Read }
            }
            Step::Seal => {
                taker.base.session.into_iter().for_each(|it| state.replica(it).seal());
                if seals_first { Step::Read } else { Step::Commit }
            }
            Step::Read => {
                taker.data = state.recover(taker.base, |it| it.received)?;
                if seals_first { Step::Commit } else { Step::Seal }
            }
            Step::Commit => {
                state.store(takeover);
                Step::Confirm
            }
            Step::Confirm => state.counts(takeover).then_some(Step::Serve)?,
            Step::Serve => {
                state.store(Commit { point: (taker.epoch, 2), root: taker.data, ..Commit::NONE });
                Step::Saved
            }
            Step::Saved | Step::Withdrawn => return None,
        };
        state.takers[index] = taker;
        Some(())
    }
}
