//! Renewing the pins of the snapshots and templates that this node keeps.

use std::sync::Arc;

use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::table::Table;
use crate::backing::store::pin::{LONGEST_SLEEP, RETRY_PAUSE};
use crate::services::Services;

#[derive(Default)]
pub struct Renewer {
    /// This is notified when a table gets an entry.
    pub has_work: Notify,
}

impl Renewer {
    /// It never returns.
    pub async fn run(&self, services: &Arc<Services>, tables: [&Table; 2]) {
        loop {
            let (mut next, mut has_failed) = (LONGEST_SLEEP, false);
            // An entry that is deleted meanwhile must not stay for as long as the store is down.
            let entries: Vec<_> =
                tables.into_iter().flat_map(Table::all).map(|it| Arc::downgrade(&it)).collect();
            for entry in entries {
                let share =
                    entry.upgrade().and_then(|it| Some(it.capture.pin.as_ref()?.share.clone()));
                let Some(share) = share else { continue };
                match share.renew_when_due().await {
                    Ok((_, left)) => next = next.min(left),
                    Err(error) => {
                        tracing::warn!("the pin of a snapshot could not be renewed: {error}");
                        has_failed = true;
                        if error.is_transient() {
                            break;
                        }
                    }
                }
                if let Some(entry) = entry.upgrade().filter(|it| it.has_stale_pin()) {
                    let all = services.clone();
                    has_failed |= services.blocking(move || entry.save_pin(&all)).await.is_err();
                }
            }
            // A new pin needs nothing for at least this long.
            sleep(next.min(RETRY_PAUSE)).await;
            if !has_failed {
                let _ = timeout(next.saturating_sub(RETRY_PAUSE), self.has_work.notified()).await;
            }
        }
    }
}
