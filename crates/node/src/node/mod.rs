//! A running node. It only builds its parts, lowest layer first, and holds them together.

mod prepared;

use std::sync::Arc;
use std::time::Duration;

use mica_api::ErrorKind;
use mica_api::types::Prices;
use mica_format::record::Holder;
use mica_linux::accounts::Group;
use mica_queue::Queues;
use mica_store::host::Host;
pub use prepared::Prepared;
use tokio::net::TcpListener;

use crate::attachments::Attachments;
use crate::cache::CacheAdmin;
use crate::catalog::Catalog;
use crate::copies::Copies;
use crate::endpoints::{Endpoints, Resources};
use crate::failure::{Failure, Result};
use crate::filesystems::Filesystems;
use crate::groups::{Groups, JointSnapshots};
use crate::keeper::{Keeper, Kept};
use crate::keys::Keys;
use crate::last_runs::LastRuns;
use crate::mounts::Mounts;
use crate::reports::Reports;
use crate::root::{Root, RootLock};
use crate::sandboxes::Sandboxes;
use crate::storage::{EngineSettings, Storage, still_in_use};
use crate::volumes::{KnownVolumes, MountedVolumes, Volumes};
use crate::{peers, published};

/// How long a start waits for the names that interrupted operations still hold to be released.
const RELEASE_PATIENCE: Duration = Duration::from_secs(2);

pub struct Node {
    pub root: Root,
    pub host: Arc<dyn Host>,
    /// Its members may use the API.
    pub group: Group,
    pub prices: Prices,
    pub keeper: Arc<Keeper>,
    pub cache: CacheAdmin,
    pub storage: Arc<Storage>,
    pub endpoints: Arc<Endpoints>,
    pub keys: Keys,
    pub filesystems: Arc<Filesystems>,
    pub catalog: Arc<Catalog>,
    pub copies: Arc<Copies>,
    pub sandboxes: Sandboxes,
    pub groups: Groups,
    pub joint_snapshots: Arc<JointSnapshots>,
    pub reports: Arc<Reports>,
    pub attachments: Arc<Attachments>,
    pub mounts: Arc<Mounts>,
    pub volumes: Volumes,
}

impl Node {
    /// Serves the disks that were attached when the previous daemon ended.
    pub async fn open(
        prepared: Prepared,
        lock: RootLock,
        peer_port: Option<TcpListener>,
    ) -> Result<Self> {
        let is_successor = prepared.is_successor;
        let (node, kept) = Self::build(prepared, lock, peer_port).await?;
        let disks = node.storage.engine().await.disks();
        if let Err(error) = node.endpoints.resume(disks, kept, is_successor).await {
            // Its threads are serving already, so the root's lock has to last as long as the process.
            std::mem::forget(node);
            return Err(error);
        }
        // Guests are served by now. Whoever started this daemon expects the names to be free.
        node.storage.engine().await.await_interrupted_operations(RELEASE_PATIENCE).await;
        Ok(node)
    }

    /// Also returns the descriptors that the previous daemon's keeper holds.
    async fn build(
        prepared: Prepared,
        lock: RootLock,
        peer_port: Option<TcpListener>,
    ) -> Result<(Self, Kept)> {
        let Prepared { root, host, group, cache, known_store, .. } = prepared;
        let mut file = root.identify(&lock, host.new_id().to_string())?;
        // The old daemon may have attached a disk since the store was chosen.
        if root.is_bound_to_store()
            && file.store.as_ref().is_some_and(|old| old.id != known_store.id)
        {
            return Err(still_in_use(&"another store"));
        }
        let host_name = rustix::system::uname().nodename().to_string_lossy().into();
        let holder = Holder { node: file.id()?, host: host_name };
        let settings = EngineSettings {
            cache: cache.cache(),
            peers: peers::options(&root, &lock, &holder, prepared.peers, peer_port)?,
            holder,
            log_limit_bytes: prepared.log_limit_bytes,
            ephemeral_quota_bytes: prepared.ephemeral_quota_bytes,
            checkpoint_interval: prepared.checkpoint_interval,
        };
        file.store = Some(known_store);
        root.save(&lock, &file)?;
        cache.restore_classes(&lock);

        let cannot = |what: &'static str| {
            move |error| Failure::new(ErrorKind::Failed, format!("cannot {what}: {error}."))
        };
        let node_id = file.node.clone();
        let queues = Queues::start(&tokio::runtime::Handle::current());
        let queues = Arc::new(queues.map_err(cannot("start the queue threads"))?);
        let (keeper, kept) =
            Keeper::open(&root, &node_id).map_err(cannot("reach the previous daemon's keeper"))?;
        let storage =
            Storage::open(root.clone(), lock, file, host.clone(), settings, prepared.store);
        let storage = Arc::new(storage.await?);
        if prepared.is_successor {
            // A disk that has a device must open, or else the old daemon goes on serving it.
            let engine = storage.engine().await;
            for name in published::devices::find(&node_id).iter().flat_map(|found| &found.disk) {
                engine.disk(name)?;
            }
        }

        let endpoints = Arc::new(Endpoints::new(Resources {
            root: root.clone(),
            node_id,
            group,
            host: host.clone(),
            queues,
            keeper: keeper.clone(),
        }));
        let filesystems = Arc::new(Filesystems::new(root.clone(), host.clone(), endpoints.clone()));
        let catalog = Arc::new(Catalog {
            storage: storage.clone(),
            endpoints: endpoints.clone(),
            filesystems: filesystems.clone(),
        });
        let copies = Arc::new(Copies::new(host.clone()));
        let reports = Arc::new(Reports {
            copies: copies.clone(),
            root: root.clone(),
            last_runs: LastRuns::new(root.clone()),
            cache: cache.cache(),
            storage: storage.clone(),
            endpoints: endpoints.clone(),
            filesystems: filesystems.clone(),
        });
        let attachments = Arc::new(Attachments {
            storage: storage.clone(),
            endpoints: endpoints.clone(),
            filesystems: filesystems.clone(),
            catalog: catalog.clone(),
            recent: Default::default(),
        });
        let mounts = Arc::new(Mounts {
            root: root.clone(),
            allowed_roots: prepared.mount_roots,
            storage: storage.clone(),
            endpoints: endpoints.clone(),
            filesystems: filesystems.clone(),
            attachments: attachments.clone(),
        });
        let volumes = Volumes {
            root: root.clone(),
            storage: storage.clone(),
            catalog: catalog.clone(),
            mounts: mounts.clone(),
            reports: reports.clone(),
            known: KnownVolumes(root.clone()),
            mounted: MountedVolumes {
                root: root.clone(),
                endpoints: endpoints.clone(),
                filesystems: filesystems.clone(),
                attachments: attachments.clone(),
                mounts: mounts.clone(),
                reports: reports.clone(),
                locks: Default::default(),
                may_be_unused: Default::default(),
            },
        };
        let node = Self {
            keys: Keys::new(root.clone(), storage.clone()),
            sandboxes: Sandboxes { storage: storage.clone(), filesystems: filesystems.clone() },
            groups: Groups::new(storage.clone()),
            joint_snapshots: Arc::new(JointSnapshots {
                storage: storage.clone(),
                filesystems: filesystems.clone(),
            }),
            prices: prepared.prices,
            root,
            host,
            group,
            keeper,
            cache,
            storage,
            endpoints,
            filesystems,
            catalog,
            copies,
            reports,
            attachments,
            mounts,
            volumes,
        };
        Ok((node, kept))
    }
}
