//! The disks and snapshots in the store, as far as they are not attached here.

use std::sync::Arc;

use mica_format::Name;
use mica_format::group::is_member;
use mica_format::record::Contents;
use mica_store::{Claimed, Head, Origin, Purpose, Subject};

use super::Capture;
use crate::Result;
use crate::backing::types::{AttachOptions, PendingAttach};
use crate::error::retry_if_collected;
use crate::services::Services;
use crate::settings::{Edit, check_not_member, check_unprotected};
use crate::state::State;

/// Each change is journalled, so that a crash leaves no name held.
pub struct StoreCatalog(pub Arc<Services>);

impl StoreCatalog {
    /// Claims the disk, or pins its newest commit for a reader.
    pub async fn begin_attach(
        &self,
        name: &Name,
        options: &AttachOptions,
    ) -> Result<PendingAttach> {
        let (services, subject) = (&self.0, Subject::disk(name));
        let expected = self.expected(&subject, options).await?;
        if options.read_only {
            return retry_if_collected(|| self.pin_newest(&subject, expected.as_ref())).await;
        }
        let operation = services.journal.begin_on(&subject).await;
        let store = &operation.store;
        let won =
            store.begin_claim(&subject, &services.holder, Purpose::Open, expected.as_ref()).await?;
        let last_owner = won.last_owner;
        let Claimed { claim, head } = won.commit(store).await?;
        let head = head.ok_or(mica_store::Error::NotFound(subject))?;
        if is_member(&head.contents)
            && let Err(error) = Box::pin(self.check_group_is_here(name)).await
        {
            return Err(claim.abandon(store, error).await);
        }
        let state = State::new(Some(claim), head);
        Ok(PendingAttach { operation: Some(operation), last_owner, ..state.into() })
    }

    /// Fails if another node holds a member of the disk's group. Like any check for rivals, this
    /// follows the claim.
    async fn check_group_is_here(&self, name: &Name) -> Result<()> {
        let members = self.0.store.members(name).await?;
        for member in members.into_iter().filter(|it| it.name != *name) {
            let mut holds = member.holds.into_iter();
            if let Some((_, holder, since_ms)) = holds.find(|it| it.1.node != self.0.holder.node) {
                let subject = Subject::disk(&member.name);
                return Err(mica_store::Error::Held { subject, holder, since_ms }.into());
            }
        }
        Ok(())
    }

    /// Returns the commit that the disk has to be at, if the options name one.
    pub async fn expected(&self, disk: &Subject, options: &AttachOptions) -> Result<Option<Head>> {
        let Some(when) = options.expect else { return Ok(None) };
        Ok(Some(self.0.store.unchanged_since(disk, when).await?))
    }

    /// An ephemeral disk needs only a pin, which all forks of the commit `origin` share.
    pub async fn begin_ephemeral(
        &self,
        contents: Contents,
        origin: Option<Origin>,
    ) -> Result<PendingAttach> {
        let state = State { is_ephemeral: true, ..State::without_record(contents) };
        match origin {
            Some(origin) => self.pin(state, origin).await,
            None => Ok(state.into()),
        }
    }

    async fn pin_newest(
        &self,
        subject: &Subject,
        expected: Option<&Head>,
    ) -> Result<PendingAttach> {
        let (head, subject) = (self.0.store.summary(subject).await?.head, subject.clone());
        if expected.is_some_and(|expected| expected.id != head.id) {
            return Err(mica_store::Error::Moved { subject, to: head.id.point() }.into());
        }
        let origin = Origin { subject, id: head.id };
        self.pin(State::new(None, head), origin).await
    }

    pub async fn pin(&self, state: State, origin: Origin) -> Result<PendingAttach> {
        let share = self.0.pins.share(&origin, &state.head.contents.root, None);
        match share.ensure_as(state.incoming().is_some()).await {
            Ok((pin, _)) => {
                let state = State { pin: Some((origin, pin)), ..state };
                Ok(PendingAttach { pin: Some(share), ..state.into() })
            }
            Err(error) => {
                share.release().await;
                Err(error.into())
            }
        }
    }

    /// Pins the commit `origin`, which has these contents.
    pub async fn capture(&self, contents: Contents, origin: Option<Origin>) -> Result<Capture> {
        let pins = &self.0.pins;
        let pin =
            origin.map(|origin| pins.release_on_drop(pins.share(&origin, &contents.root, None)));
        if let Some(pin) = &pin {
            pin.share.ensure().await?;
        }
        Ok(Capture { contents, pin, layer: None, unsaved_bytes: 0 })
    }

    /// Fails if a node holds the disk, since that node may have newer writes.
    pub async fn newest_commit(&self, name: &Name) -> Result<Head> {
        let summary = self.0.store.summary(&Subject::disk(name)).await?;
        match summary.held {
            Some((holder, since_ms)) => {
                Err(mica_store::Error::Held { subject: summary.subject, holder, since_ms }.into())
            }
            None => Ok(summary.head),
        }
    }

    /// `origin` is the commit that the root of `contents` comes from.
    pub async fn create(
        &self,
        subject: &Subject,
        contents: Contents,
        origin: Option<&Origin>,
    ) -> Result<Head> {
        self.publish(subject, contents, origin, false).await
    }

    /// As [`Self::create`]. With `replace` the name may exist, and is never missing meanwhile.
    pub async fn publish(
        &self,
        subject: &Subject,
        contents: Contents,
        origin: Option<&Origin>,
        replace: bool,
    ) -> Result<Head> {
        let operation = self.0.journal.begin_on(subject).await;
        let published = operation.store.publish(subject, &self.0.holder, contents, origin, replace);
        let head = published.await.map_err(|error| crate::Error::of_publish(error, replace))?;
        self.0.snapshot_times.note(subject, &head.contents);
        Ok(head)
    }

    /// Claims the disk, commits it with `change`, and releases it.
    pub async fn amend(
        &self,
        name: &Name,
        origin: Option<&Origin>,
        change: impl FnOnce(&mut Contents) -> Result<()>,
    ) -> Result<Head> {
        let subject = Subject::disk(name);
        let operation = self.0.journal.begin_on(&subject).await;
        operation.store.amend(&subject, &self.0.holder, origin, change).await
    }

    pub async fn edit(&self, name: &Name, edit: Edit) -> Result<()> {
        // An edit that could never work is refused before it costs a claim.
        edit.apply(&mut Contents::default())?;
        let change = |contents: &mut Contents| {
            if is_member(contents) {
                edit.check_for_member(name, contents)?;
            }
            edit.apply(contents)
        };
        self.amend(name, None, change).await.map(drop)
    }

    pub async fn delete(&self, subject: &Subject) -> Result<()> {
        self.remove(subject, false, |_| Ok(())).await
    }

    /// See [`mica_store::Store::remove`].
    pub async fn remove(
        &self,
        subject: &Subject,
        purge: bool,
        allow: impl FnOnce(Option<&Contents>) -> Result<()>,
    ) -> Result<()> {
        let operation = self.0.journal.begin_on(subject).await;
        let check = |contents: Option<&Contents>| {
            contents.map_or(Ok(()), |it| check_unprotected(&subject.name, it))?;
            contents.map_or(Ok(()), |it| check_not_member(&subject.name, it, "deleted"))?;
            allow(contents)
        };
        operation.store.remove(subject, &self.0.holder, purge, check).await?;
        crate::warm::unpin(&self.0, subject).await.map(drop)
    }
}
