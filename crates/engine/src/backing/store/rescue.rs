//! Turning the log of a fenced, failed or ephemeral disk into a new disk.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use mica_format::PAGE_BYTES;
use mica_format::node::Root;
use mica_format::record::{Contents, Coverage};
use mica_store::{Claim, Head, Origin, PackNumbers, Purpose, Subject, map};

use super::pin::PinKeeper;
use super::upload::upload;
use crate::compact::{Compactor, Policy, Step};
use crate::local::{LocalDisk, Phase};
use crate::units::format_size;
use crate::{Error, Result};

/// Creates `new` as the disk is on this node. A fenced disk is then detached. A failed one keeps
/// its log, and an ephemeral one goes on.
pub async fn rescue(local: &Arc<LocalDisk>, pin: &PinKeeper, new: &Subject) -> Result<Head> {
    let (services, guard) = (&local.services, local.save_lock.acquire().await);
    local.check_owned()?;
    let stays = local.log.failure().is_some() || local.lifecycle.is_ephemeral();
    match local.lifecycle.phase() {
        Phase::Fenced => {}
        Phase::Serving | Phase::Leaving if stays => {}
        _ => return Err(Error::NotFenced(local.name.clone())),
    }
    let operation = services.journal.begin_on(new).await;
    let store = &operation.store;
    let mut claim = store.claim(new, &services.holder, Purpose::Create).await?.claim;
    let contents = match stage(local, pin, &mut claim).await {
        Ok(contents) => contents,
        Err(error) => return Err(claim.abandon(store, error).await),
    };
    let head = store.release(claim, contents, Coverage::default()).await?;
    if !stays {
        local.erase(&guard).await?;
        local.finish_detach();
    }
    Ok(head)
}

async fn stage(local: &Arc<LocalDisk>, pin: &PinKeeper, claim: &mut Claim) -> Result<Contents> {
    let (new, packs) = (local.services.new_contents(), PackNumbers::new(claim.writer(), 0));
    let base = match borrow_base(local, pin, claim).await {
        // Unless the disk is fenced, its own commit is gone only if the store has lost it.
        Err(Error::Store(error)) if error.is_collected() && local.log.failure().is_some() => {
            match upload_base_again(local, packs.clone()).await {
                Err(Error::Store(mica_store::Error::Missing(_))) => {
                    fall_back_to_stored(local, claim).await?
                }
                uploaded => uploaded?,
            }
        }
        borrowed => borrowed?,
    };
    let frozen = local.log.freeze();
    let mut here = local.state.get().description.clone();
    crate::expiry::lift_if_passed(&mut here, new.created_ms);
    mica_format::group::leave(&mut here);
    let size_bytes = here.root.size_bytes.max(base.contents.root.size_bytes);
    let root = upload(local, frozen.index(), None, base.contents.root, packs, size_bytes).await?;
    let parent = Some(format!("disk:{}@{}", local.name, base.id.point()));
    Ok(Contents { uuid: new.uuid, created_ms: new.created_ms, parent, root, ..here })
}

/// Returns the last commit, after uploading from the cache whatever the store lacks of it.
async fn upload_base_again(local: &LocalDisk, packs: PackNumbers) -> Result<Head> {
    let (services, mut head) = (&local.services, local.state.get().base().clone());
    let (root, reader) = (&head.contents.root, &*services.reader);
    let rows = map::rows(reader, root).await?;
    let mut lacking: BTreeSet<_> = services.store.damaged_among(rows).await?.into_iter().collect();
    // The table does not list the objects that hold its own nodes.
    let table = map::nodes_under(reader, root.table.into_iter().collect()).await?;
    lacking.extend(table.iter().map(|node| node.object));
    let (lost_pages, first_lost) = (AtomicU64::new(0), AtomicU64::new(u64::MAX));
    let count_lost = |page| {
        lost_pages.fetch_add(1, Relaxed);
        first_lost.fetch_min(page, Relaxed);
    };
    let compactor = Compactor::new(services, Policy::THOROUGH).salvaging(&count_lost);
    head.contents.root = compactor.stage(&Step::Vacate(lacking), root, packs).await?;
    if let pages @ 1.. = lost_pages.into_inner() {
        local.health.report_damage(format!(
            "the rescue found {} neither in the store nor in the cache, from offset {} on. Reads of those pages fail in the new disk, unless they were written since.",
            format_size(pages * PAGE_BYTES),
            first_lost.into_inner() * PAGE_BYTES
        ));
    }
    Ok(head)
}

/// Without its map, nothing of the lost commit can be found. The log is then saved on top of the
/// commit that the store has of this disk, or on top of zeros if it has none.
async fn fall_back_to_stored(local: &LocalDisk, claim: &mut Claim) -> Result<Head> {
    let (store, subject) = (&local.services.store, Subject::disk(&local.name));
    let lost = local.state.get().base().clone();
    let stored = match store.summary(&subject).await {
        Err(mica_store::Error::NotFound(_)) => None,
        // The name may have belonged to another disk when the copy of the bucket was made.
        found => Some(found?.head).filter(|it| it.contents.uuid == lost.contents.uuid),
    };
    let below =
        stored.as_ref().map_or("zeros".into(), |it| format!("the commit {}", it.id.point()));
    if let Some(head) = &stored {
        claim.protect_root(store, &head.contents, &Origin { subject, id: head.id }).await?;
    }
    local.health.report_damage(format!(
        "the rescue found the commit {} neither in the store nor in the cache. The new disk has the unsaved writes on top of {below}, and lacks those in between. Check its filesystem.",
        lost.id.point()
    ));
    let root = Root::empty(lost.contents.root.size_bytes);
    Ok(stored.unwrap_or(Head { contents: Contents { root, ..lost.contents }, ..lost }))
}

/// The log applies to the last confirmed commit, and just as well to one that was prepared after
/// it. GC keeps whichever of the two the new owner started from.
async fn borrow_base(local: &LocalDisk, pin: &PinKeeper, claim: &mut Claim) -> Result<Head> {
    let state = local.state.get().clone();
    if state.is_rolled_back() || state.is_ephemeral || state.pin.is_some() {
        return pin.ensure().await.map(|()| state.base().clone());
    }
    let prepared = state.prepared.and_then(|it| Head::of(it.id, it.record));
    let subject = Subject::disk(&local.name);
    for base in [Some(state.head), prepared].into_iter().flatten() {
        let origin = Origin { subject: subject.clone(), id: base.id };
        match claim.protect_root(&local.services.store, &base.contents, &origin).await {
            Err(error) if error.is_collected() => {}
            borrowed => return Ok(borrowed.map(|()| base)?),
        }
    }
    Err(mica_store::Error::Collected(subject).into())
}
