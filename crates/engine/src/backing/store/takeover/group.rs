//! Taking all members of a consistency group from their owner, at one instant.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use mica_format::record::Holder;
use mica_format::{Name, WriterId};
use mica_store::{Claimed, Head, Member, Purpose, Subject, Takeover};

use super::{Protection, Recovered, Refusal, Taken, TakeoverError, TakeoverMode, Taker};
use crate::Error;
use crate::journal::Operation;
use crate::replicas::Replicas;
use crate::services::Services;
use crate::state::IncomingMove;

/// The takeover begins again if it meets a rival, or a member that it has not claimed.
const ATTEMPTS: u32 = 6;
const FIRST_PAUSE: Duration = Duration::from_millis(50);

/// What this node has of a member.
pub enum Presence {
    Absent,
    Incoming(IncomingMove),
    /// It has been handed over or taken over already.
    Running {
        writer: WriterId,
        has_unsaved: bool,
    },
}

pub struct GroupTaker<'a> {
    pub services: &'a Arc<Services>,
    pub replicas: &'a Replicas,
    /// The member that was asked for. It is claimed even if nobody holds it.
    pub name: &'a Name,
    pub mode: TakeoverMode,
    pub expected: Option<&'a Head>,
    /// Returns a member's folder on this node, and its presence.
    pub locate: &'a (dyn Fn(&Name) -> crate::Result<(PathBuf, Presence)> + Sync),
}

/// A member that is to be claimed.
struct Wanted {
    name: Name,
    dir: PathBuf,
    incoming: Option<IncomingMove>,
    /// This is `None` if nobody holds it.
    owner: Option<Holder>,
}

/// What the store and this node have of the group.
struct Survey {
    wanted: Vec<Wanted>,
    /// A member that runs here, and has writes beyond the last cut.
    ahead: Option<Name>,
}

impl GroupTaker<'_> {
    /// Returns the members that it has claimed. There are none if nobody holds any.
    pub async fn take(&self) -> Result<Vec<(Name, Taken)>, TakeoverError> {
        for attempt in 0..ATTEMPTS {
            let members = self.services.store.members(self.name).await?;
            let survey = self.survey(&members, &[])?;
            if survey.wanted.iter().all(|it| it.owner.is_none()) {
                return Ok(Vec::new());
            }
            self.check_before_claims(&survey, &members).await?;
            if let Some(taken) = Box::pin(self.attempt(&survey.wanted)).await? {
                return Ok(taken);
            }
            self.services.back_off(FIRST_PAUSE * (1 << attempt)).await;
        }
        Err(mica_store::Error::Contended(Subject::disk(self.name)).into())
    }

    /// It overlooks the holds of this takeover's own `claims`.
    fn survey(&self, members: &[Member], claims: &[WriterId]) -> Result<Survey, TakeoverError> {
        let (mut wanted, mut ahead) = (Vec::new(), None);
        for Member { name, holds, .. } in members {
            let (dir, presence) = (self.locate)(name)?;
            let mut holds = holds.iter().filter(|(record, ..)| !claims.contains(&record.writer));
            let incoming = match presence {
                Presence::Running { writer, has_unsaved } => {
                    if holds.any(|(record, ..)| record.writer != writer) {
                        return Err(mica_store::Error::Contended(Subject::disk(name)).into());
                    }
                    ahead = ahead.or(has_unsaved.then(|| name.clone()));
                    continue;
                }
                Presence::Incoming(moving) => Some(moving),
                Presence::Absent => None,
            };
            // This node's own claim is of an attach that was interrupted.
            let hold = holds.find(|(record, holder, _)| {
                record.kind.keeps_hold() || holder.node != self.services.holder.node
            });
            let owner = hold.map(|(_, holder, _)| holder.clone());
            if owner.is_some() || name == self.name {
                wanted.push(Wanted { name: name.clone(), dir, incoming, owner });
            }
        }
        Ok(Survey { wanted, ahead })
    }

    fn taker<'a>(&'a self, wanted: &'a Wanted) -> Taker<'a> {
        let Self { services, replicas, mode, .. } = *self;
        let Wanted { name, dir, incoming, owner } = wanted;
        let owner = owner.clone().unwrap_or_else(|| services.holder.clone());
        Taker { services, replicas, name, mode, dir, owner, incoming: incoming.as_ref() }
    }

    /// Refuses what would be refused after the claims, so that the owner notices nothing.
    async fn check_before_claims(
        &self,
        survey: &Survey,
        members: &[Member],
    ) -> Result<(), TakeoverError> {
        if let Some(wanted) = unprotected(survey, members) {
            return self.check_may_go_back(survey, wanted, members);
        }
        for (wanted, member) in held(survey, members) {
            self.taker(wanted).check_before_claim(member.head()).await?;
        }
        Ok(())
    }

    /// Fails unless all members may go back to the last cut, as `cause` has to.
    fn check_may_go_back(
        &self,
        survey: &Survey,
        cause: &Wanted,
        members: &[Member],
    ) -> Result<(), TakeoverError> {
        let taker = self.taker(cause);
        if self.mode == TakeoverMode::Failover {
            return Err(taker.refuse(Refusal::Unprotected));
        }
        if let Some(ahead) = &survey.ahead {
            return Err(taker.refuse(Refusal::MemberIsAhead(ahead.clone())));
        }
        held(survey, members).try_for_each(|(wanted, member)| {
            self.taker(wanted).check_protection(member.head(), Protection::None)
        })
    }

    /// Returns `None` if it has withdrawn its claims, and should begin again.
    async fn attempt(
        &self,
        wanted: &[Wanted],
    ) -> Result<Option<Vec<(Name, Taken)>>, TakeoverError> {
        let (mut operations, mut takeovers) = (Vec::new(), Vec::new());
        let prepared = self.claim_and_recover(wanted, &mut operations, &mut takeovers).await;
        let Ok(Some(Prepared { survey, members, logs })) = prepared else {
            self.erase_folders(wanted).await;
            for (takeover, operation) in takeovers.into_iter().zip(&operations) {
                takeover.claim.abandon(&operation.store, ()).await;
            }
            return prepared.map(|_| None);
        };
        let claimed = match self.services.store.commit_takeovers(takeovers, &members).await {
            Ok(claimed) => claimed,
            Err(error) => {
                self.erase_folders(wanted).await;
                return Err(error.into());
            }
        };
        let takers: Vec<_> = survey.wanted.iter().map(|it| self.taker(it)).collect();
        let telling: Vec<_> =
            takers.iter().zip(&logs).map(|(it, log)| it.tell_old_owner(log.is_some())).collect();
        join_all(telling).await;
        let mut taken = Vec::new();
        for (taker, ((operation, log), Claimed { claim, head })) in
            takers.iter().zip(operations.into_iter().zip(logs).zip(claimed))
        {
            let head =
                head.ok_or_else(|| mica_store::Error::NotFound(Subject::disk(taker.name)))?;
            let old_owner = taker.owner.node;
            taken.push((taker.name.clone(), Taken { operation, claim, head, log, old_owner }));
        }
        Ok(Some(taken))
    }

    /// Nothing is committed here, so the caller can still withdraw the claims.
    async fn claim_and_recover(
        &self,
        wanted: &[Wanted],
        operations: &mut Vec<Operation>,
        takeovers: &mut Vec<Takeover>,
    ) -> Result<Option<Prepared>, TakeoverError> {
        let Services { journal, holder, store, .. } = &**self.services;
        for Wanted { name, .. } in wanted {
            let (subject, expected) =
                (Subject::disk(name), self.expected.filter(|_| name == self.name));
            let operation = journal.begin_on(&subject).await;
            takeovers.push(
                operation.store.begin_claim(&subject, holder, Purpose::Force, expected).await?,
            );
            operations.push(operation);
        }
        // If this node dies from here on, its claims must not stop a healthy owner.
        let mut notes = Vec::new();
        for (operation, takeover) in operations.iter().zip(takeovers.iter()) {
            notes.push(operation.while_unused(Some(&takeover.claim)).await);
        }
        let recovered = async {
            let Some(members) = store.confirm_takeovers(self.name, takeovers).await? else {
                return Ok(None);
            };
            let claims: Vec<_> = takeovers.iter().map(|it| it.claim.writer()).collect();
            let survey = self.survey(&members, &claims)?;
            let is_own = |it: &&Member| it.name == *self.name;
            let is_expected =
                |it: &Member| self.expected.is_none_or(|head| head.id == it.head().id);
            if !survey.wanted.iter().map(|it| &it.name).eq(wanted.iter().map(|it| &it.name))
                || !members.iter().filter(is_own).all(is_expected)
            {
                return Ok(None);
            }
            let logs = self.recover(&survey, &members, takeovers).await?;
            Ok(Some(Prepared { survey, members, logs }))
        };
        let recovered = recovered.await;
        for (note, Wanted { dir, .. }) in notes.into_iter().zip(wanted) {
            note.end().await.map_err(Error::file(dir))?;
        }
        recovered
    }

    /// Gets the mirrors' logs of all members, or of none. With some, the members that have them would be
    /// ahead of the others.
    async fn recover(
        &self,
        survey: &Survey,
        members: &[Member],
        takeovers: &mut [Takeover],
    ) -> Result<Vec<Option<Recovered>>, TakeoverError> {
        let (mut logs, mut lacking) = (Vec::new(), unprotected(survey, members));
        for (wanted, takeover) in survey.wanted.iter().zip(takeovers.iter_mut()) {
            if lacking.is_some() {
                break;
            }
            let has_mirror = takeover.session.is_some();
            let log = match wanted.owner {
                None if wanted.incoming.is_none() => None,
                _ => self.taker(wanted).recover(takeover).await?,
            };
            lacking = Some(wanted).filter(|_| has_mirror && log.is_none());
            logs.push(log);
        }
        let Some(cause) = lacking else { return Ok(logs) };
        self.check_may_go_back(survey, cause, members)?;
        drop(logs);
        for (wanted, takeover) in survey.wanted.iter().zip(takeovers) {
            self.taker(wanted).erase_folder().await.map_err(Error::file(&wanted.dir))?;
            takeover.session = None;
        }
        Ok(survey.wanted.iter().map(|_| None).collect())
    }

    async fn erase_folders(&self, wanted: &[Wanted]) {
        for wanted in wanted {
            let _ = self.taker(wanted).erase_folder().await;
        }
    }
}

/// A takeover that lacks only its commit.
struct Prepared {
    survey: Survey,
    members: Vec<Member>,
    logs: Vec<Option<Recovered>>,
}

/// Returns the wanted members that somebody holds.
fn held<'a>(
    survey: &'a Survey,
    members: &'a [Member],
) -> impl Iterator<Item = (&'a Wanted, &'a Member)> {
    let held = survey.wanted.iter().filter(|it| it.owner.is_some());
    held.filter_map(|wanted| Some((wanted, members.iter().find(|it| it.name == wanted.name)?)))
}

/// Returns a member whose newest flushed writes are only on its owner's SSD.
fn unprotected<'a>(survey: &'a Survey, members: &'a [Member]) -> Option<&'a Wanted> {
    let protection = |it: &Member| Protection::of(&it.head().contents, it.session());
    held(survey, members).find(|(_, member)| protection(member) == Protection::None).map(|it| it.0)
}
