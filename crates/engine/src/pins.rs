//! One pin in the store for each commit that this node's disks lie on without a claim.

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
    shared: Mutex<HashMap<Origin, Weak<Shared>>>,
}

struct Shared {
    store: Store,
    holder: Holder,
    origin: Origin,
    /// Whichever disk renews the pin, its bytes are the same.
    head: Head,
    users: AtomicUsize,
    pin: Mutex<Option<Pin>>,
    /// Held by whoever changes the pin in the store.
    turn: tokio::sync::Mutex<()>,
}

/// A disk's share in a pin. Dropping it leaves the pin in the store, as a crash would.
pub struct Share(Arc<Shared>);

impl Pins {
    pub fn new(store: &Store, holder: &Holder) -> Self {
        Self { store: store.clone(), holder: holder.clone(), shared: Mutex::default() }
    }

    /// `known` is what a disk has noted before a restart. It makes no request.
    pub fn share(&self, origin: &Origin, root: &Root, known: Option<&Pin>) -> Share {
        let mut all = self.shared.lock();
        all.retain(|_, shared| shared.strong_count() > 0);
        let shared = all.get(origin).and_then(Weak::upgrade).unwrap_or_else(|| {
            let contents = Contents { root: root.clone(), ..Contents::default() };
            let head = Head { id: origin.id, time_ms: 0, contents, same_since: origin.id };
            let (users, pin, turn) = Default::default();
            let (store, holder) = (self.store.clone(), self.holder.clone());
            Arc::new(Shared { store, holder, origin: origin.clone(), head, users, pin, turn })
        });
        all.insert(origin.clone(), Arc::downgrade(&shared));
        shared.users.fetch_add(1, SeqCst);
        let candidates = known.cloned().into_iter();
        let mut pin = shared.pin.lock();
        *pin = candidates.chain(pin.take()).max_by_key(|pin| pin.renewed_ms);
        drop(pin);
        Share(shared)
    }
}

impl Share {
    /// The pin, which is made or renewed if it has to be, and how long it needs no renewal.
    pub async fn secure(&self) -> Result<(Pin, Duration)> {
        let Shared { store, holder, origin, head, .. } = &*self.0;
        let _turn = self.0.turn.lock().await;
        let left = |pin: &Pin| {
            let age_ms = store.host().wall_ms().saturating_sub(pin.renewed_ms);
            Pin::RENEW_EVERY.saturating_sub(Duration::from_millis(age_ms))
        };
        let known = self.0.pin.lock().clone();
        let pin = match known {
            None => Pin::create(store, holder, &origin.subject, head).await?,
            Some(pin) if left(&pin).is_zero() => pin.renew(store, &origin.subject, head).await?,
            Some(pin) => pin,
        };
        *self.0.pin.lock() = Some(pin.clone());
        Ok((pin.clone(), left(&pin)))
    }

    /// The last share releases the pin. If that fails, it lapses within a week.
    pub async fn give_up(self: Arc<Self>) {
        self.0.users.fetch_sub(1, SeqCst);
        let _turn = self.0.turn.lock().await;
        let unused = self.0.pin.lock().take_if(|_| self.0.users.load(SeqCst) == 0);
        if let Some(pin) = unused {
            let _ = pin.release(&self.0.store).await;
        }
    }
}
