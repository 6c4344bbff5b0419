//! Telling the background tasks of all disks that the logs are short of room.
//!
//! Tokio's `watch` would do, but it wakes its receivers in an order that no seed controls. The disks
//! would then save in another order each time that a simulation is replayed.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use tokio::sync::Notify;

#[derive(Default)]
pub struct Pressure {
    signals: AtomicU64,
    signalled: Notify,
}

pub struct PressureWatch {
    pressure: Arc<Pressure>,
    seen_signals: u64,
}

impl Pressure {
    pub fn signal(&self) {
        self.signals.fetch_add(1, SeqCst);
        self.signalled.notify_waiters();
    }

    pub fn watch(self: &Arc<Self>) -> PressureWatch {
        PressureWatch { pressure: self.clone(), seen_signals: self.signals.load(SeqCst) }
    }
}

impl PressureWatch {
    /// Returns once there has been a signal since it last returned. It can be cancelled.
    pub async fn changed(&mut self) {
        let Pressure { signals, signalled } = &*self.pressure;
        // This hears every signal from its creation on, so none is missed after the count is read.
        let next_signal = signalled.notified();
        if signals.load(SeqCst) == self.seen_signals {
            next_signal.await;
        }
        self.seen_signals = signals.load(SeqCst);
    }
}

#[test]
fn signal_is_kept_for_a_watcher_that_is_busy_and_is_seen_once() {
    use futures::FutureExt;

    let pressure = Arc::<Pressure>::default();
    let mut watch = pressure.watch();
    assert!(watch.changed().now_or_never().is_none());
    pressure.signal();
    assert!(watch.changed().now_or_never().is_some());
    assert!(watch.changed().now_or_never().is_none());
}
