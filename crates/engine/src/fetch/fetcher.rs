//! Getting whole frames from the cache, from peers, or from the store.

use std::collections::{HashMap, HashSet};
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use mica_format::frame::FrameRef;
use mica_format::{CHUNK_BYTES, Hash, PAGE};
use mica_store::host::{Host, Work};
use mica_store::{Error, Pace, Result, Store};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use super::downloads::{Arrival, Downloads, Reservation, Table};
use super::gate::{Permit, PrefetchGate};
use super::peers::{Order, PeerSource, Route};
use super::source::FrameSource;
use super::window::{self, Get, Window};
use crate::Cache;
use crate::cache::Placement;
use crate::files::Wait;
use crate::peers::{PeerError, Peers};

const MISSES_IN_FLIGHT: usize = 64;
/// A disk that floods the node with misses has to leave some slots to the others.
const MISSES_OF_ONE_DISK: usize = 48;
/// Downloads for peers share slots as if they were those of a disk with this owner.
const PEERS_SHARE: u64 = u64::MAX;
/// One GET can hold a whole chunk, however badly that compresses.
const MAX_GET_BYTES: u64 = CHUNK_BYTES + (64 << 10);
/// How long a reader waits for a frame that a profile is about to bring.
const HINT_WAIT: Duration = Duration::from_secs(2);
/// Whoever waits for one frame also waits while the others of its batch are decoded.
const DECODED_AT_ONCE: usize = 8;
/// Decoding needs a thread for each core, and at least these, since it also waits for the SSD.
const MIN_THREADS: usize = 16;

pub struct Fetcher {
    /// The store has the keys that decode frames, wherever those come from.
    store: Store,
    source: Box<dyn FrameSource>,
    pub peers: PeerSource,
    cache: Arc<Cache>,
    downloads: Downloads,
    gate: Arc<PrefetchGate>,
    slots: Semaphore,
    threads: Arc<dyn Host>,
    /// Each disk's share of the slots, by the owner of its [`Placement`].
    shares: Mutex<HashMap<u64, Weak<Semaphore>>>,
}

#[derive(Default)]
pub struct Fetched {
    /// The pages of each frame, by its id.
    pub frames: HashMap<Hash, Bytes>,
    /// Whether it took a GET that nobody else had begun.
    pub was_cold: bool,
}

/// Where each of the frames of a request is to come from.
#[derive(Default)]
struct Lookup {
    cached: Vec<FrameRef>,
    /// Each comes with whether it is only a hint.
    arriving: Vec<(Hash, Arrival, bool)>,
    is_cold: bool,
}

impl Fetcher {
    pub fn new(
        store: &Store,
        source: Box<dyn FrameSource>,
        cache: Arc<Cache>,
        peers: Arc<Peers>,
    ) -> Arc<Self> {
        let (downloads, gate, slots) =
            (Downloads::default(), Arc::default(), Semaphore::new(MISSES_IN_FLIGHT));
        let threads = store.host().clone().limited_to(store.host().cores().max(MIN_THREADS));
        Arc::new(Self {
            store: store.patient(),
            peers: PeerSource::new(store, peers, cache.clone(), downloads.clone(), threads.clone()),
            threads,
            source,
            cache,
            downloads,
            gate,
            slots,
            shares: Mutex::default(),
        })
    }

    /// The pace by which downloads are sized.
    pub fn pace(&self) -> Pace {
        self.peers.pace(self.source.pace())
    }

    /// Returns as soon as the `wanted` frames are there. The rest of the window follows.
    pub async fn frames(
        self: &Arc<Self>,
        wanted: &[FrameRef],
        nearby: &[FrameRef],
        window: Window,
        place: Placement,
        route: Route,
    ) -> Result<Fetched> {
        let mut seen = HashSet::new();
        let mut lacking: Vec<_> =
            wanted.iter().copied().filter(|frame| seen.insert(frame.id)).collect();
        let (mut fetched, mut is_first_round) = (Fetched::default(), true);
        // Frames that the cache has lost after all, or that a profile fails to bring, take another
        // round.
        while !lacking.is_empty() {
            let Lookup { cached, arriving, is_cold } =
                self.join_or_start(&lacking, nearby, window, place, route, is_first_round);
            let _miss = is_cold.then(|| self.gate.miss());
            fetched.was_cold |= is_cold;
            fetched.frames.extend(self.read_cached(cached).await);
            let deadline = Instant::now() + HINT_WAIT;
            for (id, arrival, is_hint) in arriving {
                let delivered = match is_hint {
                    true => {
                        let delivered = timeout_at(deadline, arrival).await;
                        delivered
                            .inspect_err(|_| self.downloads.table().forget_hints())
                            .ok()
                            .and_then(Result::ok)
                    }
                    false => arrival.await.ok(),
                };
                fetched.frames.extend(delivered.transpose()?.map(|pages| (id, pages)));
            }
            lacking.retain(|frame| !fetched.frames.contains_key(&frame.id));
            is_first_round = false;
        }
        Ok(fetched)
    }

    /// Starts the downloads of those `frames` that a peer needs and that are not under way already.
    /// It returns the frames that are cached, and the arrivals of the others.
    pub fn start_for_peer(
        self: &Arc<Self>,
        frames: &[FrameRef],
    ) -> (Vec<FrameRef>, Vec<(Hash, Arrival)>) {
        // In a full cache, they must not push out what this node's own guests read.
        let place = Placement { is_stream: true, ..Placement::default() };
        let route = Route { is_for_peer: true, ..Route::default() };
        let found = self.join_or_start(frames, &[], Window::default(), place, route, true);
        (found.cached, found.arriving.into_iter().map(|(id, arrival, _)| (id, arrival)).collect())
    }

    fn join_or_start(
        self: &Arc<Self>,
        wanted: &[FrameRef],
        nearby: &[FrameRef],
        window: Window,
        place: Placement,
        route: Route,
        is_first_round: bool,
    ) -> Lookup {
        let (mut lookup, mut absent, mut table) =
            (Lookup::default(), Vec::new(), self.downloads.table());
        for frame in wanted {
            match table.find(&frame.id) {
                Some(is_hint) if is_first_round || !is_hint => {
                    lookup.arriving.push((frame.id, table.wait_for(&frame.id), is_hint))
                }
                None if is_first_round && self.cache.contains(&frame.id) => {
                    lookup.cached.push(*frame)
                }
                _ => absent.push(*frame),
            }
        }
        if absent.is_empty() {
            return lookup;
        }
        let nearby = self.new_among(&table, nearby, wanted.iter().map(|frame| frame.id).collect());
        let gets = window::plan(&absent, &nearby, window, MAX_GET_BYTES);
        let reserved: Vec<_> =
            gets.into_iter().map(|get| (self.reserve(&mut table, &get), get)).collect();
        lookup
            .arriving
            .extend(absent.iter().map(|frame| (frame.id, table.wait_for(&frame.id), false)));
        drop(table);
        let owner = if route.is_for_peer { PEERS_SHARE } else { place.owner };
        for (reservation, get) in reserved {
            let (fetcher, share) = (self.clone(), self.share_of(owner));
            tokio::spawn(async move {
                let _slots = (share.acquire().await, fetcher.slots.acquire().await);
                fetcher.fetch(get, reservation, None, place, route).await
            });
        }
        Lookup { is_cold: true, ..lookup }
    }

    fn share_of(&self, owner: u64) -> Arc<Semaphore> {
        let mut shares = self.shares.lock();
        shares.get(&owner).and_then(Weak::upgrade).unwrap_or_else(|| {
            let share = Arc::new(Semaphore::new(MISSES_OF_ONE_DISK));
            shares.retain(|_, share| share.strong_count() > 0);
            shares.insert(owner, Arc::downgrade(&share));
            share
        })
    }

    /// Returns the frames that are neither cached, nor pending, nor `seen`, without duplicates.
    fn new_among(
        &self,
        table: &Table,
        frames: &[FrameRef],
        mut seen: HashSet<Hash>,
    ) -> Vec<FrameRef> {
        let is_new = |id: &Hash| table.find(id).is_none() && !self.cache.contains(id);
        frames.iter().copied().filter(|frame| is_new(&frame.id) && seen.insert(frame.id)).collect()
    }

    fn reserve(&self, table: &mut Table, get: &Get) -> Reservation {
        let mut reservation = self.downloads.reservation(table, false);
        get.frames.iter().for_each(|frame| table.reserve(&mut reservation, frame.id));
        reservation
    }

    /// Adds GETs for the missing `frames` to `gets`, each once the link has room for it. Until
    /// then, a guest's miss does not wait for that GET. `following` returns frames that come after
    /// a frame in its object, and that are worth making its GET longer for.
    pub async fn prefetch(
        self: &Arc<Self>,
        frames: &[FrameRef],
        following: impl Fn(&FrameRef) -> Vec<FrameRef>,
        place: Placement,
        route: Route,
        gets: &mut JoinSet<Result<()>>,
    ) {
        let plan = |table: &Table, frames: &[FrameRef]| {
            let max_bytes = window::depth_bytes(self.pace()).min(MAX_GET_BYTES);
            window::plan(
                &self.new_among(table, frames, HashSet::new()),
                &[],
                Window::default(),
                max_bytes,
            )
        };
        let mut left = self.new_among(&self.downloads.table(), frames, HashSet::new());
        loop {
            // GETs are planned one at a time, since the pace may have changed.
            let Some(planned) = plan(&self.downloads.table(), &left).into_iter().next() else {
                return;
            };
            let later = planned.frames.last().map(&following).unwrap_or_default();
            let frames = [planned.frames, later].concat();
            let Some(planned) = plan(&self.downloads.table(), &frames).into_iter().next() else {
                continue;
            };
            left.retain(|frame| planned.frames.iter().all(|it| it.id != frame.id));
            let permit = Arc::new(self.permit(&planned).await);
            let reserved: Vec<_> = {
                let mut table = self.downloads.table();
                plan(&table, &planned.frames)
                    .into_iter()
                    .map(|get| (self.reserve(&mut table, &get), get))
                    .collect()
            };
            for (reservation, get) in reserved {
                let (fetcher, permit) = (self.clone(), permit.clone());
                gets.spawn(async move {
                    fetcher.fetch(get, reservation, Some(&permit), place, route).await
                });
            }
        }
    }

    pub async fn permit(&self, get: &Get) -> Permit {
        self.gate.permit(|| self.pace(), get.range.end - get.range.start).await
    }

    pub fn hints(&self) -> Reservation {
        self.downloads.reservation(&mut self.downloads.table(), true)
    }

    /// Makes readers of these frames wait for a moment, instead of making a GET of their own.
    pub fn announce(&self, hints: &mut Reservation, frames: &[FrameRef]) {
        let mut table = self.downloads.table();
        for frame in self.new_among(&table, frames, HashSet::new()) {
            table.reserve(hints, frame.id);
        }
    }

    pub async fn read_cached(&self, frames: Vec<FrameRef>) -> Vec<(Hash, Bytes)> {
        if frames.is_empty() {
            return Vec::new();
        }
        let cache = self.cache.clone();
        let read = move |frame: FrameRef| {
            let mut pages = vec![0; usize::from(frame.pages) * PAGE];
            cache.read(&frame.id, 0, &mut pages, Wait::Yes).then(|| (frame.id, pages.into()))
        };
        self.threads
            .run(Work::Blocking, move || frames.into_iter().filter_map(read).collect())
            .await
    }

    /// Runs one GET. A damaged frame fails only its own readers.
    async fn fetch(
        &self,
        get: Get,
        _reservation: Reservation,
        permit: Option<&Permit>,
        place: Placement,
        route: Route,
    ) -> Result<()> {
        let mut failures = self.transfer_by(route, &get, permit, place).await;
        if route.is_for_peer {
            // A reader that waits for one of the failed frames now makes a download of its own.
            return Ok(());
        }
        // An object is lost only if the store around it is still there.
        if failures.iter().any(|(_, error)| matches!(error, Error::Missing(_)))
            && let Err(absence) = self.source.check_present().await
        {
            failures.iter_mut().for_each(|(_, error)| *error = absence.clone());
        }
        if failures.iter().any(|(_, error)| matches!(error, Error::Format { .. })) {
            self.source.report_damaged(get.frames[0].object).await;
        }
        failures.iter().for_each(|(id, error)| self.downloads.deliver(id, Err(error.clone())));
        failures.pop().map_or(Ok(()), |(_, error)| Err(error))
    }

    /// As [`Self::transfer`], but it asks the peers on `route` first. Once the last is late, the
    /// store is asked as well, and whichever is faster delivers.
    async fn transfer_by(
        &self,
        route: Route,
        get: &Get,
        permit: Option<&Permit>,
        place: Placement,
    ) -> Vec<(Hash, Error)> {
        let order = Order::new(&get.frames, place, permit);
        let rest = || {
            let missing = order.missing();
            // The neighbours of a miss are not worth a GET of their own.
            let table = self.downloads.table();
            let is_needed = permit.is_some() || missing.iter().any(|it| table.has_waiters(&it.id));
            Get::of(&get.key, missing).filter(|_| is_needed)
        };
        let mut suppliers = self.peers.suppliers(route).into_iter();
        while let Some(supplier) = suppliers.next() {
            if rest().is_none() {
                return Vec::new();
            }
            let mut asking = pin!(self.peers.ask_for_read(&supplier, &order));
            tokio::select! {
                biased;
                () = &mut asking => continue,
                () = self.peers.until_late(&supplier, supplier.patience) => {}
            }
            if suppliers.len() > 0 {
                self.peers.avoid(&supplier, &PeerError::Slow);
                continue;
            }
            let Some(get) = rest() else { return Vec::new() };
            let mut direct = pin!(self.transfer(&get, permit, place, |_| ()));
            let mut failures = tokio::select! {
                biased;
                () = &mut asking => if rest().is_some() { direct.await } else { Vec::new() },
                failures = &mut direct => {
                    match failures.is_empty() {
                        true => self.peers.avoid(&supplier, &PeerError::Slow),
                        false => asking.await,
                    }
                    failures
                }
            };
            failures.retain(|(id, _)| !order.has(id));
            return failures;
        }
        match rest() {
            Some(get) => self.transfer(&get, permit, place, |_| ()).await,
            None => Vec::new(),
        }
    }

    /// Delivers the frames as they arrive, and returns those that fail. `before_batch` is called
    /// with the last frame of each batch before that is delivered.
    pub async fn transfer(
        &self,
        get: &Get,
        permit: Option<&Permit>,
        place: Placement,
        before_batch: impl Fn(&FrameRef),
    ) -> Vec<(Hash, Error)> {
        let (sender, mut chunks) = mpsc::unbounded_channel();
        let download = async move {
            self.store.open().await?;
            let sink = move |chunk: Bytes| {
                permit.inspect(|permit| permit.count_arrival(chunk.len() as u64));
                let _ = sender.send(chunk);
            };
            let (bytes, began) = (get.range.end - get.range.start, Instant::now());
            let outcome = self.source.download(get, &sink).await;
            outcome.inspect(|()| self.peers.count_download(bytes, began.elapsed()))
        };
        let (mut waiting, mut failures) = (&get.frames[..], Vec::new());
        let unpack = async {
            // `buffer` starts at `at` of the object.
            let (mut buffer, mut at, mut arrived) = (BytesMut::new(), get.range.start, Vec::new());
            while chunks.recv_many(&mut arrived, 64).await > 0 {
                arrived.drain(..).for_each(|chunk| buffer.extend_from_slice(&chunk));
                let end = at + buffer.len() as u64;
                let whole = waiting.iter().take_while(|frame| frame.range().end <= end).count();
                for batch in waiting.split_off(..whole).unwrap_or_default().chunks(DECODED_AT_ONCE)
                {
                    let cut = |frame: &FrameRef| {
                        buffer.advance((frame.range().start.saturating_sub(at)) as usize);
                        let len = frame.range().end.saturating_sub(at.max(frame.range().start));
                        at = at.max(frame.range().end);
                        (*frame, buffer.split_to(len as usize).freeze())
                    };
                    batch.last().inspect(|last| before_batch(last));
                    failures.extend(
                        self.decode(&get.key, batch.iter().map(cut).collect(), place).await,
                    );
                }
            }
        };
        let (outcome, ()) = tokio::join!(biased; download, unpack);
        let short = || Error::format(&get.key)(mica_format::Error::Damaged("it is cut short"));
        failures.extend(
            waiting.iter().map(|frame| (frame.id, outcome.clone().err().unwrap_or_else(short))),
        );
        failures
    }

    async fn decode(
        &self,
        key: &str,
        frames: Vec<(FrameRef, Bytes)>,
        place: Placement,
    ) -> Vec<(Hash, Error)> {
        let (codec, cache, downloads) =
            (self.store.codec().clone(), self.cache.clone(), self.downloads.clone());
        let deliver = move |(frame, bytes): (FrameRef, Bytes)| {
            let delivered = codec.decode(&frame, &bytes).map(|pages| {
                cache.insert(&frame.id, &pages, place);
                downloads.deliver(&frame.id, Ok(pages.into()));
            });
            delivered.err().map(|cause| (frame.id, cause))
        };
        let failures: Vec<_> = self
            .threads
            .run(Work::Blocking, move || frames.into_iter().filter_map(deliver).collect())
            .await;
        failures.into_iter().map(|(id, cause)| (id, Error::format(key)(cause))).collect()
    }
}
