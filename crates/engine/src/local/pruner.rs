//! Letting go of the segments in a disk's layer that its own writes have replaced.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::log::Log;
use crate::services::Services;
use crate::state::StateFile;

/// Each look reads the whole index.
const PAUSE: Duration = Duration::from_secs(30);
const PAUSE_UNDER_PRESSURE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Pruner {
    /// This is notified when the log gets a layer.
    pub has_layer: Notify,
}

impl Pruner {
    /// It never returns.
    pub async fn run(&self, services: &Arc<Services>, log: &Arc<Log>, state: &Arc<StateFile>) {
        let (budget, mut urgent_at) = (&services.ephemeral_budget, None);
        loop {
            if !log.has_layer() {
                self.has_layer.notified().await;
                continue;
            }
            sleep(PAUSE_UNDER_PRESSURE).await;
            let _ = timeout(PAUSE, budget.watch_pressure().changed()).await;
            // Only a write can have replaced more since the last look of this kind.
            let sequence = Some(log.last_sequence());
            let is_urgent =
                budget.is_half_used() && std::mem::replace(&mut urgent_at, sequence) != sequence;
            let (shared, all) = (log.clone(), services.clone());
            let Some(pruned) =
                services.blocking(move || shared.pruned_layer(&all.layers, is_urgent)).await
            else {
                continue;
            };
            let (segments, sequence) = (pruned.layer.segments.to_vec(), pruned.sequence);
            let update = state.update(move |state| {
                if let Some(layer) = state.layer.as_mut().filter(|it| it.sequence == sequence) {
                    layer.segments = segments;
                }
            });
            if update.await.is_ok() {
                log.replace_layer(pruned);
            }
        }
    }
}
