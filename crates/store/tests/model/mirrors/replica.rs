//! A session's log on its mirror.

use super::{OLD_LOG, Rule, SECOND_MIRROR, Scenario, Session, State};

#[derive(Clone, Copy, Debug, Default, Hash, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Unused,
    /// The old owner's log waits for the incoming node to continue it.
    Waiting,
    /// A taker has ended that wait.
    Sealed,
    Running,
    Ended,
    Deleted,
}

/// It has the writes after `trimmed`, up to `received`.
#[derive(Clone, Copy, Debug, Default, Hash, PartialEq, Eq)]
pub struct Replica {
    pub phase: Phase,
    pub trimmed: u8,
    pub received: u8,
    pub durable: u8,
    /// The sequence number of the last commit that the owner has announced.
    pub announced: u8,
    /// Whether the incoming node has marked it as the log that it has adopted. It may then be deleted.
    pub is_used: bool,
}

impl Replica {
    pub fn running_from(root: u8) -> Self {
        let (trimmed, received, durable) = (root, root, root);
        Self { phase: Phase::Running, trimmed, received, durable, ..Self::default() }
    }

    /// Its connection is gone.
    pub fn end(&mut self) {
        if matches!(self.phase, Phase::Running | Phase::Waiting) {
            self.phase = Phase::Ended;
        }
    }

    pub fn seal(&mut self) {
        match self.phase {
            Phase::Running => (self.phase, self.durable) = (Phase::Ended, self.received),
            Phase::Waiting => self.phase = Phase::Sealed,
            _ => {}
        }
    }
}

impl Scenario {
    /// The mirror's power is cut, and it starts again.
    pub fn crash(&self, state: &mut State, session: Session) -> Option<()> {
        let replica = state.replica(session);
        let waits_again = replica.phase == Phase::Sealed && !self.has(Rule::SealOutlastsARestart);
        replica.phase = if waits_again { Phase::Waiting } else { Phase::Ended };
        replica.received = replica.durable;
        Some(())
    }

    pub fn delete(&self, state: &mut State, session: Session) -> Option<()> {
        let (newest, announced) = (state.newest, state.replica(session).announced);
        let is_past = newest.point >= (1, announced)
            || !self.has(Rule::DeleteAfterTheAnnouncedCommit)
            || (session == OLD_LOG && !self.has(Rule::OldLogWaitsForTheRecord));
        let counts = state.open_claims().all(|it| it.follows == newest)
            || !self.has(Rule::DeleteAfterItCounts);
        let is_named = newest.session == Some(session)
            || (newest.is_hand_over
                && session == SECOND_MIRROR
                && self.has(Rule::RecordKeepsTheIncomingLog));
        (state.replica(session).is_used || (is_past && counts && !is_named)).then_some(())?;
        *state.replica(session) = Replica { phase: Phase::Deleted, ..Replica::default() };
        Some(())
    }
}
