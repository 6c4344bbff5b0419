//! The pins in the store that keep the commits of read-only and ephemeral disks from GC. All disks
//! of this node that use one commit share one pin.

use std::collections::HashMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::Duration;

use mica_format::node::Root;
use mica_format::record::{Contents, Holder};
use mica_store::{Head, Origin, Pin, Result, Store};
use parking_lot::Mutex;

pub struct Pins {
    store: Store,
    holder: Holder,
    shared: Mutex<HashMap<Origin, Weak<SharedPin>>>,
}

struct SharedPin {
    store: Store,
    holder: Holder,
    origin: Origin,
    /// Whichever disk renews the pin, its bytes are the same.
    head: Head,
    users: AtomicUsize,
    pin: Mutex<Option<Pin>>,
    /// This is held by whoever changes the pin in the store.
    changing: tokio::sync::Mutex<()>,
}

/// A disk's share in a pin. Dropping it leaves the pin in the store, as a crash would.
pub struct PinShare(Arc<SharedPin>);

impl Pins {
    pub fn new(store: &Store, holder: &Holder) -> Self {
        Self { store: store.clone(), holder: holder.clone(), shared: Mutex::default() }
    }

    /// `known` is the pin that a disk has stored before a restart. This makes no request.
    pub fn share(&self, origin: &Origin, root: &Root, known: Option<&Pin>) -> Arc<PinShare> {
        let mut all = self.shared.lock();
        all.retain(|_, shared| shared.strong_count() > 0);
        let shared = all.get(origin).and_then(Weak::upgrade).unwrap_or_else(|| {
            let contents = Contents { root: root.clone(), ..Contents::default() };
            let head = Head { id: origin.id, time_ms: 0, contents, same_since: origin.id };
            let (users, pin, changing) = Default::default();
            let (store, holder) = (self.store.clone(), self.holder.clone());
            Arc::new(SharedPin {
                store,
                holder,
                origin: origin.clone(),
                head,
                users,
                pin,
                changing,
            })
        });
        all.insert(origin.clone(), Arc::downgrade(&shared));
        shared.users.fetch_add(1, SeqCst);
        let candidates = known.cloned().into_iter();
        let mut pin = shared.pin.lock();
        *pin = candidates.chain(pin.take()).max_by_key(|pin| pin.renewed_ms);
        drop(pin);
        Arc::new(PinShare(shared))
    }
}

impl PinShare {
    /// Creates or renews the pin if necessary. It returns the pin, and how long that needs no
    /// renewal.
    pub async fn ensure(&self) -> Result<(Pin, Duration)> {
        self.ensure_as(false).await
    }

    /// As [`Self::ensure`]. While another node's pin keeps the commit, its record may be gone.
    pub async fn ensure_as(&self, is_pinned_elsewhere: bool) -> Result<(Pin, Duration)> {
        let SharedPin { store, holder, origin, head, .. } = &*self.0;
        let _changing = self.0.changing.lock().await;
        let left = |pin: &Pin| {
            let age_ms = store.host().wall_ms().saturating_sub(pin.renewed_ms);
            Pin::RENEW_EVERY.saturating_sub(Duration::from_millis(age_ms))
        };
        let known = self.0.pin.lock().clone();
        let pin = match known {
            None if is_pinned_elsewhere => Pin::create_unchecked(store, holder, head).await?,
            None => Pin::create(store, holder, &origin.subject, head).await?,
            Some(pin) if left(&pin).is_zero() => pin.renew(store, &origin.subject, head).await?,
            Some(pin) => pin,
        };
        *self.0.pin.lock() = Some(pin.clone());
        Ok((pin.clone(), left(&pin)))
    }

    /// The last share releases the pin. If that fails, it lapses within a week.
    pub async fn release(self: Arc<Self>) {
        self.0.users.fetch_sub(1, SeqCst);
        let _changing = self.0.changing.lock().await;
        let unused = self.0.pin.lock().take_if(|_| self.0.users.load(SeqCst) == 0);
        if let Some(pin) = unused {
            let _ = pin.release(&self.0.store).await;
        }
    }
}
