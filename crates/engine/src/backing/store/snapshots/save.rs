//! Uploading a capture, as a new disk or snapshot in the store.

use mica_format::Space;
use mica_format::record::{Contents, Coverage};
use mica_store::{Head, PackNumbers, Subject};

use super::Capture;
use crate::backing::store::pin::check_base;
use crate::backing::store::upload::upload_layer;
use crate::log::Index;
use crate::services::Services;
use crate::{Error, Result};

/// `new` describes what is created. If the store has that already, an earlier attempt has worked.
pub async fn save(
    services: &Services,
    capture: &Capture,
    subject: &Subject,
    new: Contents,
    replace: bool,
) -> Result<Head> {
    let operation = services.journal.begin_on(subject).await;
    let store = &operation.store;
    let claim = match store.claim_to_publish(subject, &services.holder, replace).await {
        Err(error @ mica_store::Error::Exists(_)) => {
            let found = store.summary(subject).await?.head;
            let is_saved = found.contents.uuid == new.uuid;
            return if is_saved { Ok(found) } else { Err(Error::of_publish(error, replace)) };
        }
        claimed => claimed?,
    };
    let upload = async {
        let (base, layer) = (capture.contents.root.clone(), capture.layer.clone());
        check_base(services, capture.pin.as_ref().map(|pin| &*pin.share), &base).await?;
        let read = move || layer.map_or(Ok(Index::default()), |it| it.index().map(Index::share));
        let writes =
            services.blocking(read).await.map_err(Error::file(services.layers.pool.dir()))?;
        let size_bytes = new.root.size_bytes.max(base.size_bytes);
        upload_layer(services, writes, base, PackNumbers::new(claim.writer(), 0), size_bytes).await
    };
    let root = match upload.await {
        Ok(root) => root,
        Err(error) => return Err(claim.abandon(store, error).await),
    };
    let image = if subject.space == Space::Snapshot { root.image() } else { new.image };
    services.profiles.derive(image, new.image).await;
    let head = store.release(claim, Contents { root, image, ..new }, Coverage::default()).await?;
    services.snapshot_times.note(subject, &head.contents);
    Ok(head)
}
