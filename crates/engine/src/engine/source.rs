//! Finding the commit that a fork, a snapshot or a rollback starts from.

use mica_block::Block;
use mica_format::node::Root;
use mica_format::record::Contents;
use mica_format::rename::UnfinishedRename;
use mica_format::{Id, Name, Space, group};
use mica_store::{Origin, Subject, When};

use super::registry::Registry;
use crate::Result;
use crate::inherit::Heritage;
use crate::services::Services;
use crate::settings::check_size;

/// Where a disk's bytes come from.
#[derive(Clone, Debug)]
pub enum Source {
    Zeros {
        size_bytes: u64,
    },
    Snapshot(Name),
    /// A disk as it is now, or as it was then. One that is attached here is committed first.
    Disk(Name, Option<When>),
    /// What the store has of a disk, whoever holds it.
    LastCommit(Name),
}

impl Source {
    pub(super) fn space(&self) -> Space {
        if matches!(self, Self::Snapshot(_)) { Space::Snapshot } else { Space::Disk }
    }
}

/// The contents that a [`Source`] stands for.
pub struct Resolved {
    pub contents: Contents,
    /// The commit that has their root. Zeros have none.
    pub origin: Option<Origin>,
}

pub async fn resolve(
    services: &Services,
    registry: &Registry,
    source: &Source,
) -> Result<Resolved> {
    let store = &services.store;
    let subject = match source {
        Source::Zeros { size_bytes } => {
            let root = Root::empty(check_size(*size_bytes)?);
            return Ok(Resolved {
                contents: Contents { root, ..Contents::default() },
                origin: None,
            });
        }
        Source::Snapshot(name) => {
            registry.snapshots().check_stored(name).map(|()| Subject::snapshot(name))?
        }
        Source::Disk(name, _) | Source::LastCommit(name) => {
            registry.check_has_history(name).map(|()| Subject::disk(name))?
        }
    };
    let head = match source {
        Source::Disk(name, Some(when)) => {
            // A cut from before that time may be uploading, and only the next member would get it.
            let member = registry.get(name).ok().flatten().filter(|it| it.membership().is_some());
            if let Some(disk) =
                member.filter(|it| matches!(when, When::Time(_)) && it.check_running().is_ok())
            {
                drop(disk.local.save_lock.acquire().await);
            }
            store.restore_point(&subject, *when).await?
        }
        Source::Disk(name, None)
            if let Some(disk) = registry.get(name)?.filter(|disk| !disk.is_read_only()) =>
        {
            disk.sync().await?
        }
        _ => {
            let state = store.listing(&subject).await?.live_state();
            let state = state.ok_or_else(|| mica_store::Error::NotFound(subject.clone()))?;
            let head = store.head_at(&subject, state).await?;
            match group::is_member(&head.contents) {
                // Its node may have been lost halfway through a cut.
                true => {
                    let members = store.members(&subject.name).await?;
                    members
                        .iter()
                        .find(|it| it.name == subject.name)
                        .map_or(head, |it| it.head().clone())
                }
                false => head,
            }
        }
    };
    if let Some(UnfinishedRename { old_name, .. }) = UnfinishedRename::of(&head.contents) {
        return Err(crate::Error::Invalid(format!(
            "{subject} may be out of date, because the rename of disk \"{old_name}\" to it was interrupted. Repeat that rename."
        )));
    }
    Ok(Resolved { contents: head.contents, origin: Some(Origin { subject, id: head.id }) })
}

impl Resolved {
    /// Gives these bytes to the `new` contents of a disk or a snapshot, and starts `prefetch`
    /// downloads of their boot profile.
    pub fn fork(
        self,
        services: &Services,
        space: Space,
        mut new: Contents,
        prefetch: usize,
    ) -> Self {
        if let Some(origin) = self.origin.as_ref().filter(|_| space == Space::Snapshot) {
            new.settings.extend(Heritage::of(origin.subject.space, &self.contents).for_snapshot());
        }
        new.root = self.contents.root;
        new.parent = self.origin.as_ref().map(|Origin { subject, id }| match subject.space {
            Space::Snapshot => format!("snapshot:{}", subject.name),
            Space::Disk => format!("disk:{}@{}", subject.name, id.point()),
        });
        new.image = if space == Space::Snapshot { new.root.image() } else { self.contents.image };
        if new.image != Id::default() && prefetch > 0 {
            services.profiles.image(new.image).stream(prefetch);
        }
        Self { contents: new, origin: self.origin }
    }
}
