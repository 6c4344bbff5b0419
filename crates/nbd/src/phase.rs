//! Whether a server is serving, and if not, how it stops.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Serving,
    HandingOver,
    Closing,
}

/// Cancels `work` when the server stops, or `grace` later if it is being handed over.
pub async fn while_serving<T>(
    mut phase: watch::Receiver<Phase>,
    grace: Duration,
    work: impl Future<Output = T>,
) -> Option<T> {
    let stopped = async {
        let next = phase.wait_for(|phase| *phase != Phase::Serving).await.map(|phase| *phase);
        if next.is_ok_and(|next| next == Phase::HandingOver) && !grace.is_zero() {
            sleep(grace).await;
        }
    };
    tokio::select! {
        biased;
        () = stopped => None,
        result = work => Some(result),
    }
}
