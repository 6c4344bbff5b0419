//! Getting frames from the caches of other nodes.
//!
//! A peer sends a frame's plain pages, and they are checked against the frame's id. So it can supply
//! whatever it has cached, in any form, and a wrong answer only costs time.

mod gauge;
mod link;
mod order;
mod route;
mod standing;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use gauge::Gauge;
use link::{Link, next_reply};
use mica_format::frame::FrameRef;
use mica_format::peer::{Registration, Reply};
use mica_format::supply::{Fill, PlainFrame, Query};
use mica_format::{Hash, Id, PAGE};
use mica_store::host::{Host, Work};
use mica_store::{Pace, Store};
pub use order::Order;
use order::stored_bytes;
use parking_lot::Mutex;
pub use route::Route;
pub use standing::Patience;
use tokio::time::{Instant, sleep_until};

use super::downloads::Downloads;
use crate::Cache;
use crate::cache::{FRAME_BYTES, Placement};
use crate::peers::{PeerError, Peers};

/// An image's home has to look the profile up before its download can begin. One that is known to
/// be alive gets this much time for that.
const PROFILE_HEAD_START: Duration = Duration::from_millis(500);

/// The totals since the daemon started. Bytes are not compressed.
#[derive(Clone, Copy, Debug, Default)]
pub struct PeerTraffic {
    pub received_bytes: u64,
    pub sent_bytes: u64,
    /// How often a peer was found dead, slow or wrong.
    pub failures: u64,
}

pub struct PeerSource {
    store: Store,
    peers: Arc<Peers>,
    cache: Arc<Cache>,
    downloads: Downloads,
    threads: Arc<dyn Host>,
    links: Mutex<HashMap<Id, Arc<Link>>>,
    gauge: Mutex<Gauge>,
    pub traffic: Mutex<PeerTraffic>,
}

/// A peer to ask, and whether it is to download what it lacks.
pub struct Supplier {
    node: Registration,
    link: Arc<Link>,
    fill: Option<Fill>,
    /// How long a guest's read waits for it.
    pub patience: Patience,
}

/// Choosing peers, and judging them.
impl PeerSource {
    /// See [`Self::needs_sample`].
    pub const SAMPLE_BYTES: u64 = gauge::SAMPLE_BYTES;

    pub(super) fn new(
        store: &Store,
        peers: Arc<Peers>,
        cache: Arc<Cache>,
        downloads: Downloads,
        threads: Arc<dyn Host>,
    ) -> Self {
        let (links, gauge, traffic) = Default::default();
        let store = store.clone();
        Self { store, peers, cache, downloads, threads, links, gauge, traffic }
    }

    /// Returns the peers to ask, in order. It makes no request.
    ///
    /// No peer is asked to download until this node has measured the store itself. Before that,
    /// nothing tells a slow peer from a slow store.
    pub fn suppliers(&self, route: Route) -> Vec<Supplier> {
        let mut suppliers = self.suppliers_on(route);
        if !self.gauge.lock().is_measured() {
            suppliers.iter_mut().for_each(|supplier| supplier.fill = None);
        }
        suppliers
    }

    /// Whether a peer would be asked to download, once a sample has come from the store.
    pub fn needs_sample(&self, route: Route) -> bool {
        let is_measured = self.gauge.lock().is_measured();
        !is_measured && self.suppliers_on(route).iter().any(|it| it.fill.is_some())
    }

    fn suppliers_on(&self, route: Route) -> Vec<Supplier> {
        let Some(own) = self.peers.own() else { return Vec::new() };
        let (known, now) = (self.peers.known(), Instant::now());
        let mut usable: Vec<_> = known.values().map(|it| it.node).collect();
        {
            let links = self.links.lock();
            usable.retain(|id| links.get(id).is_none_or(|it| !it.standing.lock().is_avoided(now)));
        }
        let supplier = |(id, fill)| {
            Some(self.supplier(known.values().find(|it| it.node == id)?.clone(), fill))
        };
        route.stops(own.node, &usable).into_iter().filter_map(supplier).collect()
    }

    fn supplier(&self, node: Registration, fill: Option<Fill>) -> Supplier {
        let link = self.links.lock().entry(node.node).or_default().clone();
        let patience = if fill.is_some() { Patience::Long } else { Patience::Short };
        Supplier { node, link, fill, patience }
    }

    /// Returns the node if it is known to be a peer, even one that is too slow for guests.
    pub fn known(&self, id: Id) -> Option<Supplier> {
        let node = self.peers.known().values().find(|it| it.node == id)?.clone();
        Some(self.supplier(node, None))
            .filter(|it| !it.link.standing.lock().is_wrong(Instant::now()))
    }

    /// The pace by which downloads are sized, given that of this node's own.
    pub(super) fn pace(&self, store: Pace) -> Pace {
        self.gauge.lock().to_plan(store)
    }

    pub(super) fn count_download(&self, bytes: u64, took: Duration) {
        let took = took.saturating_sub(self.store.pace().latency);
        self.gauge.lock().add_download(bytes, took);
    }

    fn pace_to_beat(&self) -> Pace {
        self.gauge.lock().to_beat(self.store.pace())
    }

    /// Returns once the peer has sent less than the store would have by now. Other queries share
    /// the link, so what they get counts too, up to the size of all that are under way.
    pub async fn until_late(&self, supplier: &Supplier, patience: Patience) {
        self.until_late_after(Duration::ZERO, supplier, patience).await;
    }

    async fn until_late_after(
        &self,
        head_start: Duration,
        supplier: &Supplier,
        patience: Patience,
    ) {
        let Link { arrived_bytes, asked_bytes, own_time, .. } = &*supplier.link;
        let own_before = *own_time.lock();
        let (began, before, mut asked) = (Instant::now(), arrived_bytes.load(Relaxed), 0);
        loop {
            asked = asked_bytes.load(Relaxed).max(asked);
            let due = (arrived_bytes.load(Relaxed) - before + FRAME_BYTES).min(asked);
            let limit = patience.limit(self.pace_to_beat(), due);
            let deadline = began + head_start + limit + limit.min(*own_time.lock() - own_before);
            if Instant::now() >= deadline {
                return;
            }
            sleep_until(deadline).await;
        }
    }

    /// Leaves the peer alone for a while.
    pub fn avoid(&self, supplier: &Supplier, error: &PeerError) {
        let (mut standing, now) = (supplier.link.standing.lock(), Instant::now());
        let is_wrong = matches!(error, PeerError::Malformed(_));
        let is_news = if is_wrong { standing.mark_wrong(now) } else { standing.fail(now) };
        drop(standing);
        self.traffic.lock().failures += u64::from(is_news);
        let Registration { host, node, .. } = &supplier.node;
        match (is_news, is_wrong) {
            (true, true) => {
                tracing::warn!("node {host} ({node}) {error}, so its cache is not used")
            }
            (true, false) => tracing::debug!("node {host} ({node}) {error}"),
            (false, _) => {}
        }
    }
}

/// Queries. A peer that fails one is avoided.
impl PeerSource {
    /// Makes a query that has one reply.
    pub async fn query(&self, supplier: &Supplier, query: Query) -> Result<Reply, PeerError> {
        let asked = supplier.link.ask(&self.peers, &supplier.node, &query).await;
        let (reply, channel) = asked.inspect_err(|error| self.avoid(supplier, error))?;
        supplier.link.keep(channel);
        Ok(reply)
    }

    /// Asks for what `order` still lacks. Frames go into the cache and to their readers as they come.
    pub async fn ask(&self, supplier: &Supplier, order: &Order<'_>) -> Result<(), PeerError> {
        let frames = order.missing();
        let _asked = supplier.link.count_asked(stored_bytes(&frames));
        for frames in frames.chunks(Fill::max_frames(supplier.fill)) {
            let outcome = self.ask_once(supplier, frames, order).await;
            outcome.inspect_err(|error| self.avoid(supplier, error))?;
        }
        Ok(())
    }

    /// As [`Self::ask`], but it gives up on a peer that is late.
    pub async fn ask_until_late(&self, supplier: &Supplier, order: &Order<'_>) {
        let has_head_start =
            matches!(supplier.fill, Some(Fill::Profile(_))) && supplier.link.has_answered();
        let head_start = if has_head_start { PROFILE_HEAD_START } else { Duration::ZERO };
        tokio::select! {
            biased;
            _ = self.ask(supplier, order) => {}
            () = self.until_late_after(head_start, supplier, Patience::Long) => self.avoid(supplier, &PeerError::Slow),
        }
    }

    /// As [`Self::ask`], for a read. A peer that is never late can still be slower than the store
    /// every time, or take long to say that it has nothing.
    pub(super) async fn ask_for_read(&self, supplier: &Supplier, order: &Order<'_>) {
        let link = &supplier.link;
        let own_before = *link.own_time.lock();
        let (began, had_frames) = (Instant::now(), order.arrived_frames());
        let (before, own_bytes) =
            (link.arrived_bytes.load(Relaxed), stored_bytes(&order.missing()));
        if self.ask(supplier, order).await.is_err() {
            return;
        }
        let pace = self.pace_to_beat();
        let shared_bytes = own_bytes.max(link.arrived_bytes.load(Relaxed) - before);
        let alone = pace.latency + pace.time_for(shared_bytes);
        let rest = if order.arrived_frames() == had_frames { alone } else { Duration::ZERO };
        let own_time = alone.min(*link.own_time.lock() - own_before);
        let (took, allowed) =
            (began.elapsed() + rest, supplier.patience.allowance(alone) + own_time);
        let is_slow = link.standing.lock().add_read(took, allowed);
        if is_slow {
            self.avoid(supplier, &PeerError::Slow);
        }
    }

    async fn ask_once(
        &self,
        supplier: &Supplier,
        frames: &[FrameRef],
        order: &Order<'_>,
    ) -> Result<(), PeerError> {
        let Supplier { node, link, fill, .. } = supplier;
        let mut awaited: HashMap<Hash, FrameRef> = frames.iter().map(|it| (it.id, *it)).collect();
        let query = Query::Frames { frames: frames.into(), fill: *fill };
        let (mut reply, mut channel) = link.ask(&self.peers, node, &query).await?;
        loop {
            match reply {
                Reply::Frames(plain) if !plain.is_empty() => {
                    let asked: Option<Vec<_>> =
                        plain.iter().map(|it| awaited.remove(&it.id)).collect();
                    let asked = asked.ok_or_else(PeerError::unexpected)?;
                    let received_at = Instant::now();
                    self.accept(asked.iter().copied().zip(plain).collect(), order.place).await?;
                    *link.own_time.lock() += received_at.elapsed();
                    link.arrived_bytes.fetch_add(stored_bytes(&asked), Relaxed);
                    order.add(&asked);
                }
                Reply::Supplied { bytes_per_second } => {
                    if fill.is_some() {
                        self.gauge.lock().add_report(bytes_per_second);
                    }
                    link.keep(channel);
                    return Ok(());
                }
                _ => return Err(PeerError::unexpected()),
            }
            reply = next_reply(&mut channel).await?;
        }
    }

    /// Checks each frame against its id, and only then caches and delivers it.
    async fn accept(
        &self,
        frames: Vec<(FrameRef, PlainFrame)>,
        place: Placement,
    ) -> Result<(), PeerError> {
        // The store was opened before the connection was.
        let (codec, cache, downloads) =
            (self.store.codec().clone(), self.cache.clone(), self.downloads.clone());
        let bytes: usize = frames.iter().map(|(_, plain)| plain.pages.len()).sum();
        let deliver = move |(frame, plain): (FrameRef, PlainFrame)| {
            let pages = Vec::from(plain.pages);
            let has_length = pages.len() == usize::from(frame.pages) * PAGE;
            let is_right = has_length && codec.hash(&pages) == frame.id;
            if is_right {
                cache.insert(&frame.id, &pages, place);
                downloads.deliver(&frame.id, Ok(pages.into()));
            }
            is_right
        };
        if !self.threads.run(Work::Blocking, move || frames.into_iter().all(deliver)).await {
            return Err(PeerError::Malformed("has a frame which does not match its hash".into()));
        }
        self.traffic.lock().received_bytes += bytes as u64;
        Ok(())
    }
}
