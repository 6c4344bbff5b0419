//! Both sides of a hand-over. Until then, the incoming node is only a mirror.
//!
//! A forwarded write is a write of the owner, so forwarding has no steps of its own.

use stateright::Property;

use super::owner::{Owner, running};
use super::replica::{Phase, Replica};
use super::{Commit, OLD_LOG, Rule, SECOND_MIRROR, Scenario, Side, State};

/// How far the old owner has come.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub enum Outgoing {
    Serving,
    /// The incoming node has synced the log, and knows the record's number.
    Stopped,
    /// Its own log has become a session.
    Linked,
    /// The record is its prepared commit, which it may send at any time from now on.
    Saved,
}

/// How far the incoming node has come.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, PartialOrd, Ord)]
pub enum Incoming {
    Forwarding,
    HasRecord,
    Checked,
    /// It has saved the disk's state, with its copy of the log as the disk's own.
    Saved,
    /// It has marked that copy as used.
    Marked,
    Serving,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    AdvanceOld,
    AdvanceNew,
    /// The old owner goes on with its sessions as they are.
    CallOff,
    Restart(Side),
    /// The incoming node forgets the disk, by calling the move off or with `detach --discard`. It
    /// may then be attached again.
    Forget,
    /// The incoming node continues the old owner's log, and begins to serve.
    Continue,
    LandLate,
}

pub const ACTIONS: [Action; 8] = {
    use Action::*;
    [
        AdvanceOld,
        AdvanceNew,
        CallOff,
        Restart(Side::Old),
        Restart(Side::New),
        Forget,
        Continue,
        LandLate,
    ]
};

const OLD: usize = Side::Old as usize;
const NEW: usize = Side::New as usize;

impl Scenario {
    pub fn act_in_move(&self, state: &mut State, action: Action) -> Option<()> {
        match action {
            Action::AdvanceOld => self.hand_over(state)?,
            Action::AdvanceNew => self.adopt(state)?,
            Action::CallOff => self.call_off(state),
            Action::Restart(Side::Old) => {
                end_sessions(state, OLD);
                state.replica(OLD_LOG).end();
                self.call_off(state);
            }
            Action::Restart(Side::New) => {
                end_sessions(state, NEW);
                state.replica(SECOND_MIRROR).end();
                match state.incoming {
                    Incoming::HasRecord | Incoming::Checked => forget(state),
                    Incoming::Saved | Incoming::Marked => state.incoming = Incoming::Serving,
                    _ => {}
                }
            }
            Action::Forget => {
                end_sessions(state, NEW);
                state.late = state.owners[NEW].prepared.or(state.late);
                state.was_discarded |= state.incoming >= Incoming::Saved;
                forget(state);
            }
            Action::Continue => self.continue_old_log(state)?,
            Action::LandLate => {
                let late = state.late.take()?;
                state.store(late);
            }
        }
        Some(())
    }

    fn hand_over(&self, state: &mut State) -> Option<()> {
        let owner = state.owners[OLD];
        let (root, sequence) = (owner.counted.root, owner.counted.point.1 + 1);
        let record =
            Commit { point: (1, sequence), root, session: Some(OLD_LOG), is_hand_over: true };
        state.outgoing = match state.outgoing {
            Outgoing::Serving => {
                let is_synced =
                    owner.has_synced(SECOND_MIRROR) || !self.has(Rule::IncomingSyncsTheWholeLog);
                (is_synced && owner.prepared.is_none()).then_some(())?;
                let replica = running(state, SECOND_MIRROR)?;
                if self.has(Rule::HandOverIsAnnounced) {
                    replica.announced = sequence;
                }
                Outgoing::Stopped
            }
            Outgoing::Stopped => {
                (state.replica(OLD_LOG).phase == Phase::Unused).then_some(())?;
                let is_synced = self.has(Rule::OwnerSyncsItsOwnLog);
                *state.replica(OLD_LOG) = Replica {
                    phase: Phase::Waiting,
                    received: owner.written,
                    durable: if is_synced { owner.written } else { state.acknowledged.max(root) },
                    announced: sequence,
                    ..Replica::running_from(root)
                };
                Outgoing::Linked
            }
            Outgoing::Linked => {
                if !self.has(Rule::SaveTheRecordBeforeSendingIt) {
                    state.late = Some(record);
                    return Some(());
                }
                state.owners[OLD].prepared = Some(record);
                end_sessions(state, OLD);
                Outgoing::Saved
            }
            Outgoing::Saved => {
                state.store(record);
                Outgoing::Saved
            }
        };
        Some(())
    }

    fn call_off(&self, state: &mut State) {
        if state.outgoing == Outgoing::Saved {
            if self.has(Rule::SavedRecordIsFinal) {
                return;
            }
            state.late = state.owners[OLD].prepared.take();
        }
        state.outgoing = Outgoing::Serving;
        state.replica(OLD_LOG).end();
    }

    fn adopt(&self, state: &mut State) -> Option<()> {
        let record = state.owners[NEW].counted;
        state.incoming = match state.incoming {
            Incoming::Forwarding if state.newest.is_hand_over => {
                state.owners[NEW].counted = state.newest;
                Incoming::HasRecord
            }
            Incoming::HasRecord
                if state.counts(record) || !self.has(Rule::IncomingChecksOwnership) =>
            {
                Incoming::Checked
            }
            Incoming::Checked => {
                (!state.was_discarded || !self.has(Rule::AdoptOnlyOnce)).then_some(())?;
                state.replica(SECOND_MIRROR).seal();
                state.owners[NEW].written = incoming_copy(state, record)?;
                Incoming::Saved
            }
            Incoming::Saved => {
                let is_taken = state.takers.iter().any(|taker| taker.uses_the_incoming_log());
                (!is_taken || !self.has(Rule::LocalTakerExcludesTheAdoption)).then_some(())?;
                let replica = state.replica(SECOND_MIRROR);
                replica.is_used =
                    replica.phase != Phase::Deleted && self.has(Rule::MarkBeforeContinuing);
                Incoming::Marked
            }
            // It does without the old owner's log if that does not answer.
            Incoming::Marked => Incoming::Serving,
            _ => return None,
        };
        if state.incoming == Incoming::Checked && !self.has(Rule::SaveTheStateBeforeTheMark) {
            state.replica(SECOND_MIRROR).is_used = true;
        }
        Some(())
    }

    /// Nothing is copied, since both nodes have the same log.
    fn continue_old_log(&self, state: &mut State) -> Option<()> {
        let may_ask = state.incoming == Incoming::Marked
            || (state.incoming == Incoming::Serving && !self.has(Rule::ContinueOnlyAtTheAdoption));
        let replica = state.replica(OLD_LOG);
        let may_answer = replica.phase == Phase::Waiting
            || (replica.phase == Phase::Sealed && !self.has(Rule::SealedLogIsNeverContinued));
        (may_ask && may_answer).then(|| replica.phase = Phase::Running)?;
        let owner = &mut state.owners[NEW];
        *owner.feed(OLD_LOG) = Some(owner.written);
        state.incoming = Incoming::Serving;
        Some(())
    }
}

fn end_sessions(state: &mut State, side: usize) {
    state.owners[side].sessions().for_each(|session| state.replica(session).end());
    state.owners[side].feeds = [None; 3];
}

fn forget(state: &mut State) {
    (state.incoming, state.owners[NEW]) = (Incoming::Forwarding, Owner::NONE);
}

/// Returns the last write of the disk that the record and the incoming node's copy make.
fn incoming_copy(state: &State, record: Commit) -> Option<u8> {
    state.recover(Commit { session: Some(SECOND_MIRROR), ..record }, |it| it.durable)
}

pub fn promises() -> [Property<Scenario>; 3] {
    [
        Property::always("at most one side serves", |_, state: &State| {
            state.outgoing != Outgoing::Serving || state.incoming != Incoming::Serving
        }),
        // A guest that has moved also relies on the writes that it has not flushed.
        Property::always("the incoming node serves every write", |_, state: &State| {
            let wanted = state.owners[OLD].written.max(state.acknowledged);
            state.incoming != Incoming::Serving || state.owners[NEW].written >= wanted
        }),
        Property::always("the incoming node alone has every flushed write", |_, state: &State| {
            let is_used = state.replicas[usize::from(SECOND_MIRROR)].is_used;
            let held = match state.incoming {
                _ if !state.newest.is_hand_over || state.was_discarded => return true,
                Incoming::Saved | Incoming::Marked | Incoming::Serving => {
                    Some(state.owners[NEW].written)
                }
                _ => incoming_copy(state, state.newest).filter(|_| !is_used),
            };
            held >= Some(state.acknowledged)
        }),
    ]
}

/// What has to be possible, lest the promises hold only because nothing happens.
pub fn outcomes() -> [Property<Scenario>; 3] {
    [
        Property::sometimes("a flush follows a call-off", |_, state: &State| {
            state.outgoing == Outgoing::Serving
                && state.acknowledged > state.replicas[usize::from(OLD_LOG)].received
                && state.replicas[usize::from(OLD_LOG)].phase == Phase::Ended
        }),
        Property::sometimes("a taker gets the new owner's write", |_, state: &State| {
            state.owners[OLD].written < state.acknowledged
                && state.takers.iter().any(|taker| taker.serves_a_write_from(OLD_LOG))
        }),
        Property::sometimes("a taker does without the old owner", |_, state: &State| {
            state.serving_takers().any(|taker| taker.uses_the_incoming_log())
        }),
    ]
}
