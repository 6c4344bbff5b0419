//! One run of a copy. It goes through the names in rounds, and starts another round if a store has
//! changed under it.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use mica_format::group::CutMember;
use mica_format::record::{Holder, RecordId, RecordKind};
use mica_format::{Id, Name};

use super::bases::Bases;
use super::choose::{Choice, Chosen, Options, choose, describe, earlier_points};
use super::destination::{Copied, Destination, Names};
use super::frames::NodeCache;
use super::name::{CommitCopy, Staged, commit};
use super::outcome::{CopyError, Outcome, Refusal};
use super::prune::Pruner;
use super::transfer::Link;
use crate::ownership::check_origin;
use crate::{Error, Head, Origin, Progress, Result, Store, Subject};

/// Each round keeps what the one before has copied, and so does the next run.
const MAX_ROUNDS: u32 = 16;

pub struct Run<'a> {
    pub source: &'a Store,
    pub destination: &'a Destination,
    pub holder: &'a Holder,
    pub options: &'a Options,
    pub progress: Arc<Progress>,
    /// It is called with each commit that was copied, as soon as that counts.
    pub on_copied: &'a (dyn Fn(&Subject, &Head) + Sync),
}

/// What a run has done so far.
#[derive(Default)]
struct Ledger {
    outcomes: BTreeMap<Subject, Outcome>,
    /// The names for which this round does nothing more.
    stopped: HashSet<Subject>,
    /// The names that another round may do better with, and why this one has failed.
    stale: Vec<(Subject, Error)>,
}

impl Ledger {
    fn record(&mut self, subject: &Subject, mut outcome: Outcome) {
        match (self.outcomes.get(subject), &mut outcome) {
            (Some(Outcome::Copied { .. }), Outcome::Unchanged) => return,
            (Some(Outcome::Copied { bytes: before, .. }), Outcome::Copied { bytes, .. }) => {
                *bytes += before
            }
            (_, Outcome::Refused(_) | Outcome::Failed(_)) => {
                _ = self.stopped.insert(subject.clone())
            }
            _ => {}
        }
        self.outcomes.insert(subject.clone(), outcome);
    }

    /// Only a store that does not answer ends the whole run.
    fn settle(&mut self, subject: &Subject, outcome: Result<Outcome>) -> Result<()> {
        use Error::{Collected, Contended, Exists, Fenced, Held, Moved, NotFound};
        match outcome {
            Ok(outcome) => self.record(subject, outcome),
            Err(error) if error.is_transient() => return Err(error),
            Err(Held { .. }) => self.record(subject, Outcome::Refused(Refusal::Held)),
            Err(
                error @ (Collected(_)
                | Contended(_)
                | Exists(_)
                | Fenced(_)
                | Moved { .. }
                | NotFound(_)),
            ) => {
                self.stopped.insert(subject.clone());
                self.stale.push((subject.clone(), error));
            }
            Err(error) => self.record(subject, Outcome::Failed(error)),
        }
        Ok(())
    }
}

impl Run<'_> {
    /// Both stores must exist. It returns what became of each name.
    pub async fn copy(self) -> Result<BTreeMap<Subject, Outcome>, CopyError> {
        let (source, destination) = (self.source.patient(), self.destination.store().clone());
        let source_id = source.open().await?.id;
        if source_id == destination.open().await?.id {
            return Err(CopyError::SameStore(destination.url().into()));
        }
        let (source_nodes, destination_nodes) =
            (NodeCache::new(&source), NodeCache::new(&destination));
        let progress = self.progress.clone();
        let link = Link { source, destination, source_nodes, destination_nodes, progress };
        let mut ledger = Ledger::default();
        for round in 0..MAX_ROUNDS {
            (ledger.stopped, ledger.stale) = Default::default();
            let choice = choose(&link.source, self.options).await?;
            let names = self.survey(source_id, &choice.chosen).await?;
            if round == 0 {
                self.check_names(&choice, &names)?;
            }
            for (subject, error) in &choice.unreadable {
                ledger.settle(subject, Err(error.clone()))?;
            }
            Box::pin(self.copy_all(&link, &choice.chosen, &names, &mut ledger)).await?;
            if self.options.delete {
                Box::pin(self.delete_all(&link, &choice, &names, &mut ledger)).await?;
            }
            if ledger.stale.is_empty() {
                break;
            }
        }
        let failures = ledger.stale.into_iter().map(|(name, error)| (name, Outcome::Failed(error)));
        ledger.outcomes.extend(failures);
        Ok(ledger.outcomes)
    }

    /// Describes the destination's names. A name that is new there may share data with any of them.
    async fn survey(&self, source: Id, chosen: &[Chosen]) -> Result<Names> {
        if let Some(subjects) = self.options.subjects() {
            let names = self.destination.names(source, Some(&subjects)).await?;
            if chosen.iter().all(|it| names.contains_key(&it.subject)) {
                return Ok(names);
            }
        }
        self.destination.names(source, None).await
    }

    fn check_names(&self, choice: &Choice, names: &Names) -> Result<(), CopyError> {
        let in_source: HashSet<_> = choice.subjects().collect();
        let exists =
            |it: Subject| in_source.contains(&it) || self.options.delete && names.contains_key(&it);
        let unknown = self.options.names.iter().find(|it| !it.subjects().any(&exists));
        unknown.map_or(Ok(()), |it| Err(CopyError::NoSuchName(it.name.clone())))
    }

    /// Copies the commits of all names in the order of their times. Each then differs little from
    /// one that was copied before it, and shares the rest with that.
    async fn copy_all(
        &self,
        link: &Link,
        chosen: &[Chosen],
        names: &Names,
        ledger: &mut Ledger,
    ) -> Result<()> {
        let (mut bases, mut commits) = (Bases::default(), Vec::new());
        chosen.iter().for_each(|it| bases.learn_parent(&it.subject, &it.head.contents));
        names.values().flatten().for_each(|copy| bases.insert(copy.clone()));
        let mut groups = BTreeMap::<&Name, Vec<(&Subject, Head)>>::new();
        for name in chosen {
            match self.plan(link, name, names.get(&name.subject)).await {
                Ok(Ok(_)) if let Some(group) = &name.group => {
                    groups.entry(group).or_default().push((&name.subject, name.head.clone()));
                }
                Ok(Ok(heads)) => {
                    // A name's own commits stay in order, even if their clocks disagree.
                    let mut time_ms = 0;
                    for head in heads {
                        time_ms = head.time_ms.max(time_ms);
                        commits.push((time_ms, vec![(&name.subject, head)]));
                    }
                }
                Ok(Err(outcome)) => ledger.record(&name.subject, outcome),
                Err(error) => ledger.settle(&name.subject, Err(error))?,
            }
        }
        for (group, members) in groups {
            if members.len() == chosen.iter().filter(|it| it.group.as_ref() == Some(group)).count()
            {
                let time_ms = members.iter().map(|(_, head)| head.time_ms).max();
                commits.push((time_ms.unwrap_or_default(), members));
            } else {
                for (subject, _) in members {
                    ledger.record(subject, Outcome::Refused(Refusal::Group));
                }
            }
        }
        commits.sort_by_key(|(time_ms, _)| *time_ms);
        for (_, together) in &commits {
            if together.iter().any(|(subject, _)| ledger.stopped.contains(*subject)) {
                continue;
            }
            let outcomes = self.copy_together(link, together, &mut bases).await;
            for (index, (subject, _)) in together.iter().enumerate() {
                ledger.settle(subject, outcomes.clone().map(|mut all| all.swap_remove(index)))?;
            }
        }
        Ok(())
    }

    /// Returns the name's commits to copy, oldest first, or why there are none.
    async fn plan(
        &self,
        link: &Link,
        chosen: &Chosen,
        there: Option<&Result<Copied, Refusal>>,
    ) -> Result<Result<Vec<Head>, Outcome>> {
        let (Chosen { subject, head, .. }, mut copied) = (chosen, None);
        let refuse = |refusal| Ok(Err(Outcome::Refused(refusal)));
        match there {
            None => {}
            Some(Err(refusal)) => return refuse(*refusal),
            Some(Ok(copy)) if copy.head.contents.uuid != head.contents.uuid => {
                let was_deleted = was_deleted(&link.source, subject, head.id, copy).await?;
                if was_deleted && !self.options.delete {
                    return refuse(Refusal::Recreated);
                }
                if copy.head.contents.is_protected() {
                    return refuse(Refusal::Protected);
                }
            }
            Some(Ok(copy)) if copy.provenance.commit.point() > head.id.point() => {
                // Another run may have copied a commit that came after this one's choice.
                let state = link.source.listing(subject).await?.state().map(|it| it.point());
                if state < Some(copy.provenance.commit.point()) {
                    return refuse(Refusal::Newer);
                }
                return Ok(Err(Outcome::Unchanged));
            }
            Some(Ok(copy)) => copied = Some(copy.provenance.commit.point()),
        }
        let mut heads = Vec::new();
        if self.options.history {
            heads = earlier_points(&link.source, chosen, copied).await?;
        }
        heads.push(head.clone());
        Ok(Ok(heads))
    }

    /// Copies one commit, or one of each member of a group. It returns an outcome for each.
    async fn copy_together(
        &self,
        link: &Link,
        together: &[(&Subject, Head)],
        bases: &mut Bases,
    ) -> Result<Vec<Outcome>> {
        let (destination, options) = (self.destination, self.options);
        let (mut staged, mut unchanged, mut outcomes) = (Vec::new(), Vec::new(), Vec::new());
        for (subject, head) in together {
            let (subject, own) = (*subject, bases.get(subject));
            if let Some(Copied { head: there, provenance, .. }) = own
                && provenance.root == head.contents.root
                && there.contents
                    == describe(&head.contents, there.contents.root.clone(), Some(there), options)
            {
                let (disk, same_since) = (subject.name.clone(), there.same_since);
                unchanged.push(CutMember { disk, commit: there.id, same_since, record: None });
                outcomes.push(Outcome::Unchanged);
                continue;
            }
            let (replaces, base) = (own.map(|own| &own.head), bases.best_for(subject, head));
            let copy = CommitCopy { link, destination, options, subject, head, replaces, base };
            let bytes_before = self.progress.finished_bytes();
            match Box::pin(copy.stage(self.holder)).await {
                Ok(one) => staged.push(one),
                Err(mut error) => {
                    for one in staged {
                        error = Staged::abandon(one, error).await;
                    }
                    // A missing object is no damage if the source has collected the commit.
                    if matches!(error, Error::Missing(_) | Error::Format { .. }) {
                        let origin = Origin { subject: subject.clone(), id: head.id };
                        check_origin(&link.source, &origin).await?;
                    }
                    return Err(error);
                }
            }
            let bytes = self.progress.finished_bytes() - bytes_before;
            outcomes.push(Outcome::Copied { point: head.id.point(), bytes });
        }
        let copies = Box::pin(commit(destination, staged, unchanged)).await?;
        for copied in copies {
            bases.insert(copied);
        }
        for ((subject, head), outcome) in together.iter().zip(&outcomes) {
            if matches!(outcome, Outcome::Copied { .. }) {
                (self.on_copied)(subject, head);
            }
        }
        Ok(outcomes)
    }

    async fn delete_all(
        &self,
        link: &Link,
        choice: &Choice,
        names: &Names,
        ledger: &mut Ledger,
    ) -> Result<()> {
        let Self { destination, holder, options, .. } = *self;
        let (pruner, wanted) =
            (Pruner { source: &link.source, destination, holder }, options.subjects());
        let in_source: HashSet<_> = choice.subjects().cloned().collect();
        // A renamed disk keeps its old copy until it has one under the new name.
        let uncopied = choice.chosen.iter().filter(|it| ledger.stopped.contains(&it.subject));
        let uncopied: HashSet<_> = uncopied.map(|it| it.head.contents.uuid).collect();
        for (subject, state) in names {
            if let Ok(copy) = state
                && !uncopied.contains(&copy.head.contents.uuid)
                && !in_source.contains(subject)
                && wanted.as_ref().is_none_or(|wanted| wanted.contains(subject))
            {
                let outcome = pruner.delete(copy).await;
                ledger.settle(subject, outcome)?;
            }
        }
        if wanted.is_none() && ledger.stale.is_empty() {
            pruner.sweep(&in_source).await?;
        }
        Ok(())
    }
}

/// Whether the source has deleted the name since `copy` was made, and has not just replaced it.
async fn was_deleted(
    source: &Store,
    subject: &Subject,
    mut id: RecordId,
    copy: &Copied,
) -> Result<bool> {
    while id.point() > copy.provenance.commit.point() && id.kind != RecordKind::Tombstone {
        let record = match source.record(subject, &id).await {
            // Nothing shows any more which it was, so it may have been a deletion.
            Err(Error::Missing(_)) => return Ok(true),
            read => read?.0,
        };
        let Some(follows) = record.follows.filter(|it| it.point() < id.point()) else { break };
        id = follows;
    }
    Ok(id != copy.provenance.commit)
}
