//! Turning an ephemeral disk into an ordinary one.

use mica_store::{Head, Purpose, Store, Subject};

use super::ownership::Ownership;
use crate::local::{LocalDisk, SaveGuard};
use crate::{Error, Result};

pub async fn persist(
    local: &LocalDisk,
    ownership: &Ownership,
    guard: &SaveGuard<'_>,
) -> Result<()> {
    local.state.get().check_not_outgoing(&local.name, "persisted")?;
    let (services, subject) = (&local.services, Subject::disk(&local.name));
    // The pin lasts until a commit has the same root, so a collector sees one or the other.
    ownership.check_base().await?;
    let operation = services.journal.begin_on(&subject).await;
    let created = create_in_store(local, &operation.store, &subject).await?;
    let claimed =
        operation.store.claim_at(&subject, &services.holder, Purpose::Open, Some(&created)).await?;
    let record = local.state.update(move |state| {
        (state.claim, state.head) = (Some(claimed.claim), claimed.head.unwrap_or(created));
        (state.pin, state.is_ephemeral) = (None, false);
    });
    record.await?;
    operation.hand_over();
    *local.health.save_error.lock() = None;
    local.log.move_to(&services.budget);
    ownership.mark_confirmed();
    ownership.adopt_claim();
    local.lifecycle.become_writer();
    ownership.gate.reload();
    local.log.dirtied.notify_one();
    ownership.pin.release(guard).await;
    Ok(())
}

/// Creates the disk as it was before any write. An interrupted attempt may have done that already.
async fn create_in_store(local: &LocalDisk, store: &Store, subject: &Subject) -> Result<Head> {
    let mut own = local.head().contents;
    // With these, the record would tell a taker that it has every flushed write.
    own.settings.retain(|key, _| !["mode", mica_format::mirror::SETTING].contains(&key.as_str()));
    match store.create(subject, &local.services.holder, own.clone(), None).await {
        Err(mica_store::Error::Exists(_)) => {
            let found = store.summary(subject).await?.head;
            let is_own = (found.contents.uuid, &found.contents.root) == (own.uuid, &own.root);
            if is_own { Ok(found) } else { Err(Error::NameTaken(local.name.clone())) }
        }
        created => Ok(created?),
    }
}
