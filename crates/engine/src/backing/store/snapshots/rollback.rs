//! Rolling a disk back while it is attached.

use mica_store::Head;

use super::Capture;
use crate::backing::store::ownership::Ownership;
use crate::local::LocalDisk;
use crate::log::BaseLayer;
use crate::settings::check_unprotected;
use crate::state::{LayerState, State};
use crate::{Error, Result};

/// Gives the disk the bytes of `to`, and makes no request. Like a write, that survives a power cut at
/// once, and reaches the store with the next checkpoint. The disk never gets smaller.
pub async fn roll_back(local: &LocalDisk, ownership: &Ownership, to: Capture) -> Result<()> {
    let (services, name) = (&local.services, local.name.clone());
    local.check_running().and_then(|()| local.check_owned())?;
    if local.lifecycle.is_read_only() {
        return Err(Error::ReadOnly(name));
    }
    let layer = to.layer.clone().unwrap_or_else(|| services.layers.open(&[]));
    let reading = layer.clone();
    let index = services.blocking(move || reading.index().map(|index| index.share())).await;
    let index = index.map_err(Error::file(services.layers.pool.dir()))?;

    let _guard = local.save_lock.preempt().await;
    local.check_running()?;
    local.log.set_paused(true);
    let (sequence, is_rollback) = (local.log.last_sequence() + 1, !local.lifecycle.is_ephemeral());
    let (contents, pin, segments) = (to.contents.clone(), to.stored_pin(), to.segments());
    let change = move |state: &mut State| {
        check_unprotected(&name, &state.description)?;
        state.check_not_outgoing(&name, "rolled back")?;
        let mut base = state.head.clone();
        (base.contents.root, base.contents.image) = (contents.root, contents.image);
        let size_bytes = &mut state.description.root.size_bytes;
        *size_bytes = base.contents.root.size_bytes.max(*size_bytes);
        state.description.image = contents.image;
        (state.covered, state.pin) = (sequence - 1, pin);
        let base: Option<Head> = if is_rollback {
            Some(base)
        } else {
            state.head = base;
            None
        };
        state.layer = Some(LayerState { segments, sequence, base });
        Ok(())
    };
    let saved = local.state.try_update(change).await;
    match &saved {
        Ok(()) => {
            let (base, log) = (local.state.get().base().clone(), local.log.clone());
            let old = log.roll_back(BaseLayer { layer, sequence, is_rollback }, &index, &base);
            drop(services.blocking(move || {
                drop(old);
                log.reclaimable.notify_one();
            }));
            ownership.pin.reload();
            ownership.gate.take_over_log();
            local.apply_description();
            local.quota.recount();
            local.pruner.has_layer.notify_one();
        }
        Err(error @ Error::File { .. }) => {
            // The SSD may have either state, so the disk stops, and the layer stays until a restart.
            local.log.fail(format!("its rollback could not be saved ({error})"));
            std::mem::forget(to);
        }
        Err(_) => {}
    }
    local.resume_writes();
    saved
}
