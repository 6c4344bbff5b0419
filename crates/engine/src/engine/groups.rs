//! The operations on consistency groups: changing one, saving it, and taking it over.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use futures::future::BoxFuture;
use mica_block::Block;
use mica_format::Name;
use mica_format::group::{MAX_MEMBERS, Membership, SHARED_SETTINGS};
use mica_format::record::Contents;
use mica_store::{Head, Subject};
use parking_lot::Mutex;

use super::registry::Registry;
use crate::backing::{
    AttachOptions, Catalog, GroupChange, GroupTaker, Presence, TakeoverError, TakeoverMode,
};
use crate::services::Services;
use crate::settings::Edit;
use crate::{Disk, Error, Result};

#[derive(Debug, thiserror::Error)]
pub enum GroupError {
    #[error(transparent)]
    Failed(#[from] Error),
    #[error("a group has at most {MAX_MEMBERS} disks. Give fewer.")]
    TooMany,
    #[error("disk \"{disk}\" is in group \"{group}\" already. Remove it from that one first.")]
    InOtherGroup { disk: Name, group: Name },
    #[error("the members of a group share the setting {key}, and disks \"{}\" and \"{}\" have different values. Give them the same one first.", disks[0], disks[1])]
    Differs { key: &'static str, disks: [Name; 2] },
    #[error("disk \"{0}\" is moving between nodes. Finish the move, or call it off.")]
    Moving(Name),
    #[error("group \"{0}\" has changed meanwhile. Try again.")]
    Changed(Name),
}

/// The locks under which one takeover of a group runs at a time. Each of its members may ask for one.
#[derive(Default)]
pub(super) struct Takeovers(Mutex<BTreeMap<Name, Weak<tokio::sync::Mutex<()>>>>);

impl Takeovers {
    fn lock_of(&self, group: &Name) -> Arc<tokio::sync::Mutex<()>> {
        let mut locks = self.0.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(group).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(group.clone(), Arc::downgrade(&lock));
        lock
    }
}

/// The caller runs one operation at a time on each name.
#[derive(Clone, Copy)]
pub struct Groups<'a> {
    pub(super) services: &'a Arc<Services>,
    pub(super) catalog: &'a Catalog,
    pub(super) registry: &'a Registry,
    pub(super) takeovers: &'a Takeovers,
}

impl<'a> Groups<'a> {
    /// Returns the members of any group that are open on this node, in the order of their names.
    pub fn attached(self) -> Vec<(Membership, Arc<Disk>)> {
        if !self.catalog.groups.has_members() {
            return Vec::new();
        }
        let disks: Vec<_> = self.registry.attached().values().flatten().cloned().collect();
        disks.into_iter().filter_map(|disk| Some((disk.membership()?, disk))).collect()
    }

    /// Returns the other disks on this node that are in a group with `name`.
    pub fn others(self, name: &Name) -> Vec<Arc<Disk>> {
        let with_it = self.attached().into_iter().filter(|(it, _)| it.members.contains(name));
        with_it.map(|(_, disk)| disk).filter(|disk| disk.name() != name).collect()
    }

    /// A member that has stopped here may have writes that the group's next cut would lack.
    pub(super) fn check_none_has_stopped(self, name: &Name) -> Result<()> {
        self.others(name).iter().try_for_each(|disk| disk.check_running())
    }

    /// Makes `new` the members of `group` in place of `old`, and applies `edit` to the settings that they
    /// share. All of that is one cut. Disks that nobody holds are attached for as long as it takes.
    pub fn change(
        self,
        group: &'a Name,
        old: &'a [Name],
        new: &'a [Name],
        edit: &'a Edit,
    ) -> BoxFuture<'a, Result<(), GroupError>> {
        Box::pin(async move {
            if new.len() > MAX_MEMBERS {
                return Err(GroupError::TooMany);
            }
            edit.apply(&mut Contents::default())?;
            let mut names = [old, new].concat();
            names.sort();
            names.dedup();
            let (mut disks, mut borrowed) = (Vec::new(), Vec::new());
            let changed = async {
                for name in &names {
                    disks.push(self.attach_for_change(name, &mut borrowed).await?);
                }
                self.change_attached(group, &disks, old, new, edit).await
            };
            let mut outcome = changed.await;
            for disk in borrowed {
                outcome = outcome.and(disk.detach(false).await.map(drop).map_err(Into::into));
            }
            outcome
        })
    }

    async fn attach_for_change(
        self,
        name: &Name,
        borrowed: &mut Vec<Arc<Disk>>,
    ) -> Result<Arc<Disk>, GroupError> {
        self.registry.check_has_history(name)?;
        let Some(disk) = self.registry.get(name)? else {
            let options = AttachOptions::default();
            let pending = self.catalog.begin_attach(name, &options).await?;
            let disk = self.registry.attach(name, pending, options).await?;
            borrowed.push(disk.clone());
            return Ok(disk);
        };
        disk.check_running()?;
        match disk.moves().and_then(|it| it.status()) {
            _ if disk.is_read_only() => Err(Error::ReadOnly(name.clone()).into()),
            Some(_) => Err(GroupError::Moving(name.clone())),
            None => Ok(disk),
        }
    }

    async fn change_attached(
        self,
        group: &Name,
        disks: &[Arc<Disk>],
        old: &[Name],
        new: &[Name],
        edit: &Edit,
    ) -> Result<(), GroupError> {
        let Some(first) = disks.first() else { return Ok(()) };
        for disk in disks {
            let other = disk.local.state.get().group().filter(|it| it != group);
            if let Some(group) = other {
                return Err(GroupError::InOtherGroup { disk: disk.name().clone(), group });
            }
        }
        // Nobody else can change the group now, since all of its members are held here.
        if let Some(member) = old.first() {
            let members = self.services.store.members(member).await.map_err(Error::from)?;
            if !members.iter().all(|it| old.contains(&it.name)) {
                return Err(GroupError::Changed(group.clone()));
            }
        }
        for disk in disks {
            self.catalog.groups.share_lock_of(group, &disk.local).await;
        }
        let changed = async {
            let (mut members, leaving): (Vec<_>, Vec<_>) =
                disks.iter().map(|it| it.name().clone()).partition(|it| new.contains(it));
            members.sort();
            let mut settings = shared_settings(disks, old, &members)?;
            edit.apply(&mut settings)?;
            Ok(first
                .backing
                .change_group(group, &GroupChange { members, leaving, settings })
                .await?)
        };
        let outcome = changed.await;
        for disk in disks {
            self.catalog.groups.unshare_lock(&disk.local).await;
        }
        outcome
    }

    /// As [`Disk::sync_at`], and returns the commits of all of the disk's group that is attached here.
    pub async fn sync_at<F: Future>(
        self,
        disk: &Disk,
        quiesce: impl Fn() -> F,
    ) -> Result<BTreeMap<Name, Head>> {
        let heads = || {
            let others = self.others(disk.name());
            let all = others.iter().map(|it| &**it).chain([disk]);
            all.map(|it| (it.name().clone(), it.head())).collect()
        };
        disk.sync_at_then(quiesce, heads).await
    }

    /// Takes over all members of `group` that somebody holds, and attaches them with the disk `name`.
    /// Those that are moving to this node keep their guests.
    pub fn take_over(
        self,
        group: &Name,
        name: &'a Name,
        options: AttachOptions,
        mode: TakeoverMode,
    ) -> BoxFuture<'a, Result<Arc<Disk>, TakeoverError>> {
        let lock = self.takeovers.lock_of(group);
        Box::pin(async move {
            let _alone = lock.lock().await;
            let own = self.registry.get(name)?;
            let mut incoming = self.others(name);
            incoming.extend(own.clone());
            incoming.retain(|disk| disk.is_incoming());
            // The lock keeps the incoming members from arriving or stopping meanwhile.
            let guard = match incoming.first() {
                Some(disk) => Some(disk.local.save_lock.acquire().await),
                None => None,
            };
            if let Some(guard) = &guard {
                for moves in incoming.iter().filter_map(|disk| disk.moves()) {
                    moves.accept_stored_hand_over(guard).await?;
                }
            }
            let expected = self.catalog.store.expected(&Subject::disk(name), &options).await?;
            let locate = |name: &Name| Ok((self.registry.folder_of(name), self.presence(name)?));
            let (services, replicas, expected) =
                (self.services, &self.catalog.replicas, expected.as_ref());
            let taker = GroupTaker { services, replicas, name, mode, expected, locate: &locate };
            for (member, taken) in taker.take().await? {
                let arriving =
                    incoming.iter().find(|it| *it.name() == member).and_then(|it| it.moves());
                match arriving.zip(guard.as_ref()) {
                    Some((moves, guard)) => moves.arrive(taken, guard).await?,
                    None => {
                        let attachment = if member == *name {
                            options.attachment.clone()
                        } else {
                            String::new()
                        };
                        let options = AttachOptions { attachment, ..options.clone() };
                        self.registry.attach(&member, taken.into_attach(), options).await?;
                    }
                }
            }
            if let Some(disk) = self.registry.get(name)? {
                disk.local.check_owned()?;
                return Ok(disk);
            }
            let pending = self.catalog.begin_attach(name, &options).await?;
            Ok(self.registry.attach(name, pending, options).await?)
        })
    }

    fn presence(self, name: &Name) -> Result<Presence> {
        let Some(disk) = self.registry.get(name)? else { return Ok(Presence::Absent) };
        disk.check_running()?;
        let incoming = disk.local.state.get().incoming().cloned();
        match (incoming, disk.writer()) {
            (Some(moving), _) if disk.local.save_lock.is_of_group() => {
                Ok(Presence::Incoming(moving))
            }
            (None, Some(writer)) => {
                Ok(Presence::Running { writer, has_unsaved: disk.local.log.is_dirty() })
            }
            _ => Err(Error::Attached(name.clone())),
        }
    }
}

/// Returns the values of the `old` members, or for a new group those that any of its `members` has. A
/// disk that joins takes them on, unless it has another value.
fn shared_settings(
    disks: &[Arc<Disk>],
    old: &[Name],
    members: &[Name],
) -> Result<Contents, GroupError> {
    let mut shared = Contents::default();
    for key in SHARED_SETTINGS {
        let staying = disks.iter().filter(|it| members.contains(it.name()));
        let values: Vec<_> =
            staying.map(|it| (it.name(), it.description().settings.remove(key))).collect();
        let of_group = values.iter().find(|(name, _)| old.contains(name));
        let Some((first, value)) = of_group.or(values.iter().find(|(_, it)| it.is_some())) else {
            continue;
        };
        if let Some((other, _)) = values.iter().find(|(_, it)| it.is_some() && it != value) {
            return Err(GroupError::Differs { key, disks: [(*first).clone(), (*other).clone()] });
        }
        shared.settings.extend(value.clone().map(|it| (key.to_owned(), it)));
    }
    Ok(shared)
}
