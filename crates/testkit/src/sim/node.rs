//! Nodes that run the real engine in a simulated world.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use mica_engine::{AttachOptions, Cache, Disk, Engine, EngineOptions, PeerOptions, Source};
use mica_format::cipher::Secret;
use mica_format::record::Holder;
use mica_format::{Id, Name};
use mica_store::Store;
use mica_store::host::Host;
use tokio::time::Instant;

use super::host::{Clock, SimHost};
use super::{Dice, Hdd, MemBucket, Net, Ssd};

pub fn name(text: &str) -> Name {
    text.parse().unwrap()
}

#[derive(Clone)]
pub struct World {
    pub dice: Dice,
    /// A link without faults.
    pub bucket: MemBucket,
    pub net: Net,
    clock: Clock,
    store_id: Id,
    key: Option<Secret>,
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub cache_bytes: u64,
    pub line_bytes: u64,
    pub log_limit_bytes: u64,
    pub checkpoint_interval: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            cache_bytes: 256 << 20,
            line_bytes: Cache::DEFAULT_LINE_BYTES,
            log_limit_bytes: 256 << 20,
            checkpoint_interval: Duration::from_secs(60),
        }
    }
}

pub struct SimNode {
    pub ssd: Ssd,
    /// This node's link to the bucket.
    pub bucket: MemBucket,
    pub holder: Holder,
    pub options: Options,
    /// Only a node with a zone has peers.
    zone: Option<String>,
    world: World,
    alive: Arc<AtomicBool>,
    engine: Option<Arc<Engine>>,
    cache: Option<Arc<Cache>>,
}

impl World {
    /// Every fifth seed has an encrypted store.
    pub(super) async fn new(seed: u64) -> Self {
        let (dice, clock) = (Dice::new(seed), Clock(Instant::now()));
        let key = (seed % 5 == 4).then_some(Secret([seed as u8; 32]));
        Self::with_store(dice, clock, key).await
    }

    /// Returns a world with the same clock, and a new store in a bucket of its own.
    pub async fn with_another_store(&self, key: Option<Secret>) -> Self {
        Self::with_store(self.dice.clone(), self.clock, key).await
    }

    async fn with_store(dice: Dice, clock: Clock, key: Option<Secret>) -> Self {
        let mut world = Self {
            bucket: MemBucket::new(&dice, clock),
            net: Net::new(&dice),
            dice,
            clock,
            store_id: Id::default(),
            key,
        };
        let store = Store::new(
            "sim://store",
            Arc::new(world.bucket.clone()),
            world.host(&Arc::new(true.into())),
            None,
            key,
        );
        store.init().await.unwrap();
        world.store_id = store.open().await.unwrap().id;
        world
    }

    pub fn elapsed(&self) -> Duration {
        self.clock.0.elapsed()
    }

    fn host(&self, alive: &Arc<AtomicBool>) -> Arc<dyn Host> {
        Arc::new(SimHost { dice: self.dice.clone(), clock: self.clock, alive: alive.clone() })
    }

    fn store_over(&self, bucket: &MemBucket, alive: &Arc<AtomicBool>) -> Store {
        Store::new(
            "sim://store",
            Arc::new(bucket.for_process(alive)),
            self.host(alive),
            Some(self.store_id),
            self.key,
        )
    }

    /// The store, over the link without faults.
    pub fn store(&self) -> Store {
        self.store_on(&self.bucket)
    }

    pub fn store_on(&self, link: &MemBucket) -> Store {
        self.store_over(link, &Arc::new(true.into()))
    }

    pub async fn node(&self) -> SimNode {
        self.node_with(Options::default()).await
    }

    pub async fn node_with(&self, options: Options) -> SimNode {
        self.start_node(None, options).await
    }

    /// Returns a node that is on the network.
    pub async fn peer(&self, zone: &str, options: Options) -> SimNode {
        self.start_node(Some(zone.into()), options).await
    }

    async fn start_node(&self, zone: Option<String>, options: Options) -> SimNode {
        let node = self.host(&Arc::default()).new_id();
        let (ssd, bucket) = (Ssd::new(&self.dice), self.bucket.another_link());
        let holder = Holder { node, host: format!("host-{}", node.0[0]) };
        let mut node = SimNode {
            ssd,
            bucket,
            holder,
            options,
            zone,
            world: self.clone(),
            alive: Arc::default(),
            engine: None,
            cache: None,
        };
        node.start().await;
        node
    }
}

impl SimNode {
    pub fn engine(&self) -> &Arc<Engine> {
        self.engine.as_ref().expect("the node runs")
    }

    pub fn cache(&self) -> &Cache {
        self.cache.as_ref().expect("the node runs")
    }

    /// False once the process is dead, which the SSD can bring about in the middle of a call.
    pub fn is_alive(&self) -> bool {
        self.alive.load(Relaxed)
    }

    pub fn alive(&self) -> Arc<AtomicBool> {
        self.alive.clone()
    }

    pub fn kill(&mut self) {
        self.alive.store(false, Relaxed);
        self.ssd.during_sync(None);
        self.engine = None;
    }

    pub fn cut_power(&mut self) {
        self.kill();
        self.ssd.cut_power();
    }

    /// The machine is lost for good, with its SSD. Its connections just fall silent.
    pub fn vanish(&mut self) {
        self.world.net.lose(&self.address());
        self.kill();
    }

    /// Kills the process, and returns a network with its address and key, for a test to misuse.
    pub fn replace_process(&mut self) -> Arc<dyn mica_engine::Network> {
        self.kill();
        self.world.net.join(&self.address(), &Arc::new(true.into()))
    }

    pub fn address(&self) -> String {
        self.holder.node.to_string()
    }

    /// Does what a daemon does last in an orderly restart.
    pub async fn hand_over(&self) {
        for disk in self.engine().disks() {
            disk.prepare_for_restart().await;
            disk.hand_over().await;
        }
    }

    /// Kills the process if it runs, and starts another. That one may die as it starts.
    pub async fn start(&mut self) {
        self.kill();
        self.alive = Arc::new(true.into());
        let files = self.ssd.mount(&self.alive);
        let Ok(cache) = Cache::open(
            &*files,
            "/cache".as_ref(),
            self.options.cache_bytes,
            self.options.line_bytes,
        ) else {
            return self.kill();
        };
        let peers = self.zone.clone().map(|zone| PeerOptions {
            network: self.world.net.join(&self.address(), &self.alive),
            address: self.address(),
            zone: Some(zone),
        });
        let options = EngineOptions {
            store: self.world.store_over(&self.bucket, &self.alive),
            files,
            cache: self.cache.insert(Arc::new(cache)).clone(),
            dir: "/disks".into(),
            holder: self.holder.clone(),
            log_limit_bytes: self.options.log_limit_bytes,
            checkpoint_interval: self.options.checkpoint_interval,
        };
        let opening = Engine::open_with_peers(options, peers);
        self.engine = tokio::time::timeout(Duration::from_secs(1), opening)
            .await
            .ok()
            .and_then(Result::ok)
            .map(Arc::new);
        assert!(self.engine.is_some() || !self.is_alive(), "the engine does not open");
    }

    /// Creates an empty disk, and attaches it.
    pub async fn create(&self, disk: &str, size_bytes: u64) -> Arc<Disk> {
        self.engine()
            .create_disk(&name(disk), &Source::Zeros { size_bytes }, &Default::default())
            .await
            .unwrap();
        self.attach(disk).await
    }

    /// Creates a disk on a new hard disk with these bytes, and attaches it. The drive's path is `/dev/` and its name.
    pub async fn create_on_device(&self, disk: &str, bytes: Vec<u8>) -> (Arc<Disk>, Hdd) {
        let (drive, path) = (Hdd::default(), format!("/dev/{disk}"));
        drive.lock().bytes = bytes;
        self.ssd.connect(&path, Some(&drive));
        self.engine()
            .create_device_disk(&name(disk), path.as_ref(), &Default::default())
            .await
            .unwrap();
        (self.attach(disk).await, drive)
    }

    pub fn load_classes(&self, rules: &str) {
        self.cache().load_classes(&*self.ssd.mount(&self.alive), rules).unwrap();
    }

    pub async fn attach(&self, disk: &str) -> Arc<Disk> {
        self.engine().attach(&name(disk), AttachOptions::default()).await.unwrap()
    }

    /// A disk that is attached here.
    pub fn disk(&self, disk: &str) -> Arc<Disk> {
        self.engine().disk(&name(disk)).unwrap().expect("the disk is attached")
    }
}
