//! A node that serves the disk, feeds its mirrors and commits.

use super::moves::{Incoming, Outgoing};
use super::replica::{Phase, Replica};
use super::{Commit, Rule, SECOND_MIRROR, SESSIONS, Scenario, Session, Side, State};

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct Owner {
    pub written: u8,
    /// For each session that it feeds, how far that has said it is synced.
    pub feeds: [Option<u8>; 3],
    pub counted: Commit,
    pub prepared: Option<Commit>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Write,
    Flush,
    Open,
    Deliver(Session),
    Sync(Session),
    Trim(Session),
    GiveUp(Session),
    /// A commit may also do without a mirror that runs, as one that turns write-through on does.
    Prepare {
        is_checkpoint: bool,
        names: Option<Session>,
    },
    Send,
    Confirm,
}

impl Owner {
    pub const NONE: Self = Self::at(Commit::NONE, 0);

    pub const fn at(counted: Commit, written: u8) -> Self {
        Self { written, feeds: [None; 3], counted, prepared: None }
    }

    pub fn feed(&mut self, session: Session) -> &mut Option<u8> {
        &mut self.feeds[usize::from(session)]
    }

    pub fn has_synced(&self, session: Session) -> bool {
        self.feeds[usize::from(session)] >= Some(self.written)
    }

    pub fn sessions(self) -> impl Iterator<Item = Session> {
        SESSIONS.into_iter().filter(move |&it| self.feeds[usize::from(it)].is_some())
    }
}

impl Scenario {
    pub fn owner_actions(&self, state: &State, side: Side, mut offer: impl FnMut(Action)) {
        use Action::*;
        match (side, state.outgoing, state.incoming) {
            (Side::Old, Outgoing::Serving, _) | (Side::New, _, Incoming::Serving) => {}
            (Side::Old, Outgoing::Stopped, _) if !self.has(Rule::OwnerStopsFirst) => {
                return offer(Write);
            }
            _ => return,
        }
        [Write, Flush, Open, Send, Confirm].into_iter().for_each(&mut offer);
        let owner = state.owners[side as usize];
        owner
            .sessions()
            .flat_map(|it| [Deliver(it), Sync(it), Trim(it), GiveUp(it)])
            .for_each(&mut offer);
        for names in owner.sessions().map(Some).chain([None]) {
            [false, true]
                .into_iter()
                .for_each(|is_checkpoint| offer(Prepare { is_checkpoint, names }));
        }
    }

    pub fn act_as_owner(&self, state: &mut State, side: Side, action: Action) -> Option<()> {
        let mut owner = state.owners[side as usize];
        let Owner { written, counted, prepared, .. } = owner;
        match action {
            Action::Write if written < self.writes => owner.written += 1,
            Action::Flush if self.may_acknowledge(&owner) => {
                state.acknowledged = written.max(state.acknowledged);
            }
            // In a move, the first mirror goes on while the log is copied.
            Action::Open
                if state.replica(SECOND_MIRROR).phase == Phase::Unused
                    && (self.moves || owner.sessions().next().is_none()) =>
            {
                *state.replica(SECOND_MIRROR) = Replica::running_from(counted.root);
                *owner.feed(SECOND_MIRROR) = Some(counted.root);
            }
            Action::Deliver(session) => running(state, session)?.received = written,
            Action::Sync(session) => {
                let replica = running(state, session)?;
                if self.has(Rule::MirrorSyncsBeforeItAnswers) {
                    replica.durable = replica.received;
                }
                *owner.feed(session) = Some(replica.received);
            }
            Action::Trim(session) => {
                let commit =
                    prepared.filter(|_| !self.has(Rule::TrimAfterItCounts)).unwrap_or(counted);
                let replica = running(state, session)?;
                replica.trimmed = commit.root.min(replica.received).max(replica.trimmed);
            }
            Action::GiveUp(session) => {
                state.replica(session).end();
                *owner.feed(session) = None;
            }
            Action::Prepare { is_checkpoint, names } if prepared.is_none() => {
                let sequence = counted.point.1 + 1;
                let may_commit = match side {
                    Side::Old => counted.point.1 <= self.commits,
                    Side::New => counted.is_hand_over,
                };
                may_commit.then_some(())?;
                let root = if is_checkpoint { written } else { counted.root };
                let session = match names {
                    Some(it) if !owner.has_synced(it) && self.has(Rule::CatchUpFirst) => {
                        return None;
                    }
                    Some(it) => {
                        running(state, it)?.announced = sequence;
                        names
                    }
                    None if state.acknowledged <= root || !self.is_mirrored => None,
                    None => counted
                        .session
                        .filter(|_| self.has(Rule::CommitKeepsALostMirrorUntilItCoversAllFlushes)),
                };
                owner.prepared =
                    Some(Commit { point: (1, sequence), root, session, is_hand_over: false });
            }
            Action::Send => state.store(prepared?),
            Action::Confirm if state.counts(prepared?) => {
                (owner.counted, owner.prepared) = (prepared?, None)
            }
            _ => return None,
        }
        state.owners[side as usize] = owner;
        Some(())
    }

    fn may_acknowledge(&self, owner: &Owner) -> bool {
        let keeps =
            |commit: Commit| commit.session.map_or(!self.is_mirrored, |it| owner.has_synced(it));
        let last_is_kept = keeps(owner.counted)
            || (owner.prepared.is_some_and(keeps)
                && !self.has(Rule::FlushIsSafeUnderTheLastCommit));
        let next_is_kept =
            owner.prepared.is_none_or(keeps) || !self.has(Rule::FlushIsSafeUnderThePreparedCommit);
        owner.counted.root >= owner.written || (last_is_kept && next_is_kept)
    }
}

pub fn running(state: &mut State, session: Session) -> Option<&mut Replica> {
    Some(state.replica(session)).filter(|it| it.phase == Phase::Running)
}
