//! The jobs that could block on one of the node's own devices, and so run in a helper process.
//! [`mica_linux::helper`] explains why.

mod volume_folder;

use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use mica_api::ErrorKind;
use mica_linux::accounts::Owner;
use mica_linux::device_node::{self, DeviceNode};
use mica_linux::filesystem::Filesystem;
use mica_linux::helper::{self, answer};
use mica_linux::mount_options::MountOptions;
use mica_linux::mount_point::{self, MountPoint};
use mica_linux::mount_table::Entry;
use mica_linux::mounting::{self, Frozen, NewMount};
use mica_linux::{Error, block_device, loop_device};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::failure::Result;
use crate::published;

/// A filesystem is thawed after this long, whatever the daemon does.
const LONGEST_FREEZE: Duration = Duration::from_secs(60);

/// Each job answers with the result of the function that [`Job::work`] calls for it.
#[derive(Serialize, Deserialize)]
pub(crate) enum Job {
    AddLoop { file_name: String, read_only: bool, sector_bytes: u32 },
    GrowLoop(PathBuf),
    ClearLoop(String),
    FlushDevice(PathBuf),
    DropDeviceCache(PathBuf),
    ReleaseDevice { path: PathBuf, loop_name: Option<String> },
    SweepDevices { node: String, spared: Vec<String> },
    InspectNode(PathBuf),
    MakeNode { node: DeviceNode, number: u64 },
    RemoveNode { path: PathBuf, number: u64 },
    VolumeFolder { top: PathBuf, owner: Option<Owner> },
    InspectMountPoint(MountPoint),
    MakeMutable(PathBuf),
    CheckMountOptions(Filesystem, MountOptions),
    Mount(NewMount),
    Unmount(Entry),
    SetOwner(Entry, Owner),
    FlushFilesystem(Vec<Entry>),
    Freeze(Vec<Entry>),
}

impl Job {
    pub async fn run<T: DeserializeOwned>(self) -> Result<T> {
        self.run_with(Stdio::null()).await
    }

    pub async fn run_with<T: DeserializeOwned>(self, input: Stdio) -> Result<T> {
        let (answer, mut child) = helper::start(&self, input).await?;
        // The helper may have a device open until it has exited.
        let _ = child.wait().await;
        Ok(answer)
    }

    fn work(self) {
        match self {
            Self::AddLoop { file_name, read_only, sector_bytes } => {
                answer(loop_device::add(&file_name, read_only, sector_bytes))
            }
            Self::GrowLoop(path) => answer(loop_device::grow(&path)),
            Self::ClearLoop(name) => {
                answer(loop_device::clear(&name).map_err(Error::file("free", name.as_ref())))
            }
            Self::FlushDevice(path) => answer(block_device::flush(&path)),
            Self::DropDeviceCache(path) => answer(block_device::drop_cache(&path)),
            Self::ReleaseDevice { path, loop_name } => {
                answer(block_device::release(&path, loop_name.as_deref()))
            }
            Self::SweepDevices { node, spared } => {
                published::devices::sweep(&node, &spared);
                answer(Ok(()))
            }
            Self::InspectNode(path) => answer(device_node::inspect(&path)),
            Self::MakeNode { node, number } => answer(device_node::make(&node, number)),
            Self::RemoveNode { path, number } => answer(device_node::remove(&path, number)),
            Self::VolumeFolder { top, owner } => {
                answer(volume_folder::prepare(&top, owner).map_err(Error::file("prepare", &top)))
            }
            Self::InspectMountPoint(mount_point) => answer(mount_point.inspect()),
            Self::MakeMutable(dir) => answer(mount_point::make_mutable(&dir)),
            Self::CheckMountOptions(filesystem, options) => {
                answer(mounting::check_options(filesystem, &options))
            }
            Self::Mount(mount) => answer(mount.mount()),
            Self::Unmount(entry) => answer(mounting::unmount(&entry)),
            Self::SetOwner(entry, owner) => answer(mounting::set_owner(entry, owner)),
            Self::FlushFilesystem(mounts) => answer(mounting::flush(&mounts)),
            Self::Freeze(mounts) => helper::hold(LONGEST_FREEZE, || Frozen::new(&mounts)),
        }
    }
}

/// Runs one job for the daemon `parent`. This is the helper process's `main`.
pub fn run(parent: i32, job: &str) -> mica_api::Result<()> {
    let job: Job = serde_json::from_str(job).map_err(|error| ErrorKind::Usage.error(error))?;
    // The next daemon takes stock of the devices, and no leftover helper may change them meanwhile.
    // Only a freeze must outlive the daemon, to thaw its filesystem.
    if !matches!(job, Job::Freeze(_)) {
        helper::die_with_parent();
    }
    if helper::is_child_of(parent) {
        job.work();
    }
    Ok(())
}
