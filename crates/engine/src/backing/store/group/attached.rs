//! How the members of a group find each other on their node.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};

use mica_format::Name;
use mica_format::record::RecordId;
use parking_lot::Mutex;

use crate::Error;
use crate::backing::store::ownership::Ownership;
use crate::local::{Access, LocalDisk, Phase, SharedLock};
use crate::state::{DiscardedMember, State};

/// No other lock is taken while one of these is held.
#[derive(Default)]
pub struct AttachedGroups {
    /// Any disk in the store can join a group, so this has all that are open.
    disks: Mutex<BTreeMap<Name, Weak<Ownership>>>,
    /// The disks whose folders could not be opened. They may have unsaved writes.
    unopened: Mutex<BTreeSet<Name>>,
    save_locks: Mutex<BTreeMap<Name, Weak<SharedLock>>>,
}

/// Keeps a disk in [`AttachedGroups`].
pub struct Registration {
    groups: Arc<AttachedGroups>,
    ownership: Arc<Ownership>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        let (mut disks, name) = (self.groups.disks.lock(), &self.ownership.local.name);
        // The disk may have been attached again by now.
        if disks.get(name).is_some_and(|it| it.as_ptr() == Arc::as_ptr(&self.ownership)) {
            disks.remove(name);
        }
    }
}

impl AttachedGroups {
    /// Adds a disk that is being opened, before it can take a write.
    pub fn register(self: &Arc<Self>, ownership: &Arc<Ownership>) -> Registration {
        let local = &ownership.local;
        let (group, discarded) = {
            let state = local.state.get();
            (state.group(), state.discarded_member.clone())
        };
        if let Some((group, guard)) = group.zip(local.save_lock.try_acquire()) {
            local.save_lock.replace(guard, self.save_lock(&group));
        }
        discarded.into_iter().for_each(|member| stop(local, &member));
        self.disks.lock().insert(local.name.clone(), Arc::downgrade(ownership));
        Registration { groups: self.clone(), ownership: ownership.clone() }
    }

    pub fn set_unopened(&self, name: &Name, is_unopened: bool) {
        let mut unopened = self.unopened.lock();
        if is_unopened {
            unopened.insert(name.clone())
        } else {
            unopened.remove(name)
        };
    }

    pub(super) fn is_unopened(&self, name: &Name) -> bool {
        self.unopened.lock().contains(name)
    }

    /// Returns the disk, if this node has a claim on it.
    pub(super) fn writer(&self, name: &Name) -> Option<Arc<Ownership>> {
        let found = self.disks.lock().get(name)?.upgrade()?;
        let lifecycle = &found.local.lifecycle;
        (lifecycle.access() == Access::Writer && lifecycle.phase() != Phase::Detached)
            .then_some(found)
    }

    /// Returns the writers that have `name` as another member of their group.
    pub(super) fn others(&self, name: &Name) -> Vec<Arc<Ownership>> {
        let names: Vec<_> = self.disks.lock().keys().filter(|it| *it != name).cloned().collect();
        let has_it = |disk: &Arc<Ownership>| {
            disk.local.state.get().membership().is_some_and(|it| it.members.contains(name))
        };
        names.iter().filter_map(|it| self.writer(it)).filter(has_it).collect()
    }

    /// Whether any member of any group is open.
    pub fn has_members(&self) -> bool {
        self.save_locks.lock().values().any(|lock| lock.strong_count() > 0)
    }

    fn save_lock(&self, group: &Name) -> Arc<SharedLock> {
        let mut locks = self.save_locks.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        let known = locks.get(group).and_then(Weak::upgrade);
        let lock = known.unwrap_or_else(|| Arc::new(SharedLock::for_group()));
        locks.insert(group.clone(), Arc::downgrade(&lock));
        lock
    }

    /// Gives the disk the save lock of its group, if it is in one.
    pub async fn share_lock(&self, local: &LocalDisk) {
        let group = local.state.get().group();
        if let Some(group) = group {
            self.share_lock_of(&group, local).await;
        }
    }

    pub async fn share_lock_of(&self, group: &Name, local: &LocalDisk) {
        let lock = self.save_lock(group);
        if !local.save_lock.is(&lock) {
            local.save_lock.replace(local.save_lock.acquire().await, lock);
        }
    }

    /// Gives the disk a save lock of its own again, unless it is in a group.
    pub async fn unshare_lock(&self, local: &LocalDisk) {
        let guard = local.save_lock.acquire().await;
        if local.state.get().group().is_none() {
            local.save_lock.replace(guard, Arc::default());
        }
    }

    /// Forgets each prepared cut that a crash has kept from reaching the states of all its members. None
    /// of it has been sent. This comes after a restart has opened all disks, and before any runs.
    pub async fn forget_partial_cuts(&self) {
        let all: Vec<_> = self.disks.lock().values().filter_map(Weak::upgrade).collect();
        let lacks = |(name, record): &(Name, RecordId)| {
            self.writer(name).is_some_and(|it| has_never_saved(&it.local.state.get(), record))
        };
        let is_partial = |disk: &&Arc<Ownership>| {
            let prepared = disk.local.state.get().prepared.clone();
            prepared.is_some_and(|it| it.cut().iter().any(lacks))
        };
        for disk in all.iter().filter(is_partial).collect::<Vec<_>>() {
            if let Err(error) = disk.local.state.update(|state| state.prepared = None).await {
                disk.local.log.fail(format!("its state could not be written ({error})"));
                self.stop_members_of(&disk.local, &error);
            }
            disk.gate.reload();
        }
    }

    /// Stops the disks of the cut that `local` has prepared, so that they make no other record.
    fn stop_members_of(&self, local: &LocalDisk, error: &Error) {
        let prepared = local.state.get().prepared.clone();
        for member in prepared.iter().flat_map(|it| it.cut()).filter_map(|it| self.writer(&it.0)) {
            member.local.log.fail(format!("a commit of its group could not be saved ({error})"));
        }
    }
}

fn has_never_saved(state: &State, record: &RecordId) -> bool {
    let is_next = |claim: &mica_store::Claim| {
        claim.writer() == record.writer && claim.next_sequence() == record.sequence
    };
    state.prepared.is_none() && state.claim.as_ref().is_some_and(is_next)
}

pub(super) fn stop(local: &LocalDisk, DiscardedMember { name, .. }: &DiscardedMember) {
    local.log.fail(format!(
        "the unsaved writes of disk \"{name}\" were discarded, so its own no longer fit their group, and it must not go on even after a restart"
    ));
}
