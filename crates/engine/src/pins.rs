//! The pins in the store that keep the commits of read-only disks, ephemeral disks and local
//! snapshots from GC. All on this node that use one commit share one pin.

use std::collections::HashMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::Duration;

use mica_format::node::Root;
use mica_format::record::{Contents, Holder, RecordId};
use mica_store::{Head, Origin, Pin, Result, Store, Subject};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

/// A deferred pin is stored after this long, even if its disk writes no record. Many snapshots are
/// deleted sooner, and so never cost a request.
const DEFER_FOR: Duration = Duration::from_secs(60);

pub struct Pins {
    store: Store,
    holder: Holder,
    shared: Mutex<HashMap<Origin, Weak<SharedPin>>>,
    dropped: Arc<Dropped>,
}

/// The shares whose holders could not wait for the store.
#[derive(Default)]
struct Dropped {
    shares: Mutex<Vec<Arc<PinShare>>>,
    added: Notify,
}

/// A share that is released in the background when it is dropped. Whatever lasts through a restart
/// must keep it for as long as [`Pins::run`] runs.
pub struct PinRef {
    pub share: Arc<PinShare>,
    dropped: Arc<Dropped>,
}

impl Clone for PinRef {
    fn clone(&self) -> Self {
        self.share.0.users.fetch_add(1, SeqCst);
        Self { share: Arc::new(PinShare(self.share.0.clone())), dropped: self.dropped.clone() }
    }
}

impl Drop for PinRef {
    fn drop(&mut self) {
        self.dropped.shares.lock().push(self.share.clone());
        self.dropped.added.notify_one();
    }
}

struct SharedPin {
    store: Store,
    holder: Holder,
    origin: Origin,
    /// Whichever disk renews the pin, its bytes are the same.
    head: Head,
    since: Instant,
    users: AtomicUsize,
    pin: Mutex<Option<Pin>>,
    /// This is held by whoever changes the pin in the store.
    changing: tokio::sync::Mutex<()>,
}

/// A disk's share in a pin. Dropping it leaves the pin in the store, as a crash would.
pub struct PinShare(Arc<SharedPin>);

impl Pins {
    pub fn new(store: &Store, holder: &Holder) -> Self {
        Self {
            store: store.clone(),
            holder: holder.clone(),
            shared: Mutex::default(),
            dropped: Arc::default(),
        }
    }

    /// Releases the shares that were dropped. It never returns.
    pub async fn run(&self) {
        loop {
            self.dropped.added.notified().await;
            let shares = std::mem::take(&mut *self.dropped.shares.lock());
            for share in shares {
                share.release().await;
            }
        }
    }

    pub fn release_on_drop(&self, share: Arc<PinShare>) -> PinRef {
        PinRef { share, dropped: self.dropped.clone() }
    }

    /// Shares a pin on a commit that a claim of this node keeps for now. This makes no request.
    pub fn defer(&self, origin: &Origin, root: &Root) -> PinRef {
        self.release_on_drop(self.share(
            origin,
            root,
            Some(&Pin::deferred(&self.store, &self.holder)),
        ))
    }

    /// Stores the deferred pins on the commits of `disk`, because the record `next` is about to follow.
    pub async fn store_deferred(&self, disk: &Subject, next: RecordId) -> Result<()> {
        let is_due = |origin: &Origin| origin.subject == *disk && origin.id != next;
        let mut due: Vec<_> = {
            let all = self.shared.lock();
            all.iter()
                .filter(|(origin, _)| is_due(origin))
                .filter_map(|(_, it)| it.upgrade())
                .collect()
        };
        due.sort_by_key(|it| it.origin.id.point());
        for share in
            due.into_iter().map(PinShare).filter(|it| it.pin().is_some_and(|pin| pin.is_deferred()))
        {
            share.ensure().await?;
        }
        Ok(())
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
                since: Instant::now(),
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
    pub fn origin(&self) -> &Origin {
        &self.0.origin
    }

    pub fn pin(&self) -> Option<Pin> {
        self.0.pin.lock().clone()
    }

    /// As [`Self::ensure`], but leaves a deferred pin as it is for a while.
    pub async fn renew_when_due(&self) -> Result<(Pin, Duration)> {
        let left = DEFER_FOR.saturating_sub(self.0.since.elapsed());
        match self.pin() {
            Some(pin) if pin.is_deferred() && !left.is_zero() => Ok((pin, left)),
            _ => self.ensure().await,
        }
    }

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
            // Its last share was released meanwhile, so nobody would release a new one.
            _ if self.0.users.load(SeqCst) == 0 => {
                return Ok((Pin::deferred(store, holder), Pin::RENEW_EVERY));
            }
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
        if self.0.users.fetch_sub(1, SeqCst) > 1 {
            return;
        }
        let _changing = self.0.changing.lock().await;
        let unused = self.0.pin.lock().take_if(|_| self.0.users.load(SeqCst) == 0);
        if let Some(pin) = unused {
            let _ = pin.release(&self.0.store).await;
        }
    }
}
