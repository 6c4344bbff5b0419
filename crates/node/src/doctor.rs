//! Checks of a node's surroundings, each with its remedy. They need no daemon.

use std::os::unix::fs::MetadataExt;

use mica_api::types::{Check, Filesystem, Frontend};
use mica_block::ReadRing;
use mica_bucket::Options;
use mica_engine::files::SystemFiles;
use mica_engine::units::format_size;
use mica_linux::programs;
use mica_store::Store;

use crate::endpoints::probe;
use crate::failure::{Audience, Failure, Result};
use crate::published::devices::Label;
use crate::root::Root;
use crate::storage::{StoreChoice, system_host};

const MIN_FREE_BYTES: u64 = 256 << 20;
/// The first kernel with all the system calls that mica uses for loop devices and mounts.
const MIN_KERNEL: (u32, u32) = (5, 8);

/// Runs the checks in the calling process, on the store that a daemon would choose.
pub async fn doctor(
    root: &Root,
    url: Option<&str>,
    options: Options,
) -> mica_api::Result<Vec<Check>> {
    let to = Audience::CommandLine;
    let choice = StoreChoice::new(root, url, options).map_err(|failure| failure.to_error(to))?;
    root.prepare()?;
    let opened = async {
        let (store, _) = choice.open(&system_host()?, root.has_disks()).await?;
        store.open().await?;
        Ok::<_, Failure>(store)
    };
    Ok(check_all(root, opened.await, to).await)
}

/// Runs the checks in the daemon, on its own store.
pub async fn check_node(root: &Root, store: Store, to: Audience) -> Vec<Check> {
    let opened = store.check_present().await.map(|()| store).map_err(Into::into);
    check_all(root, opened, to).await
}

async fn check_all(root: &Root, store: Result<Store>, to: Audience) -> Vec<Check> {
    let mut checks = vec![
        Check::advice("kernel", kernel()),
        Check::advice(
            "ublk",
            driver(Frontend::Ublk, "Block devices use FUSE and loop instead").await,
        ),
        Check::advice(
            "FUSE and loop",
            driver(Frontend::Loop, "That matters only without ublk").await,
        ),
        Check::advice("memory reclaim", reclaim()),
        Check::advice("mkfs", mkfs()),
        filesystem(root),
        Check::advice("io_uring", io_uring()),
        Check::advice("direct I/O", direct_io(root)),
        Check::new("free space", free_space(root)),
    ];
    match store {
        Err(error) => checks.push(Check::new("store", Err(error.message(to).into()))),
        Ok(store) => {
            checks.push(Check::new("store", Ok(format!("{} opens.", store.url()))));
            let probed = store
                .probe()
                .await
                .map(|()| "listings are in order, and completed PUTs and DELETEs show at once in LIST and GET.".into());
            checks.push(Check::new("consistency", probed.map_err(|error| error.to_string())));
        }
    }
    checks
}

fn kernel() -> Result<String, String> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let mut numbers =
        release.split(|c: char| !c.is_ascii_digit()).map(|it| it.parse().unwrap_or(0));
    if (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) >= MIN_KERNEL {
        Ok(format!("Linux {release}."))
    } else {
        Err(format!(
            "Linux {release} is too old for block devices and mounts. Upgrade to 5.8 or later, or use NBD."
        ))
    }
}

async fn driver(frontend: Frontend, consequence: &str) -> Result<String, String> {
    match probe(frontend).await {
        Ok(()) => Ok("block devices can be made with it.".into()),
        Err(obstacle) if !rustix::process::geteuid().is_root() => {
            Err(format!("{obstacle}. Run this with sudo, or use NBD."))
        }
        Err(obstacle) => Err(format!(
            "{obstacle}. {consequence}; to have it, install a kernel with that module."
        )),
    }
}

fn reclaim() -> Result<String, String> {
    match rustix::process::is_io_flusher() {
        Ok(_) => Ok("the daemon may exempt itself from waiting for its own devices.".into()),
        Err(_) => Err("when memory is short, the daemon could wait for its own block devices. Give it CAP_SYS_RESOURCE, which growing a mounted ext4 needs too.".into()),
    }
}

fn mkfs() -> Result<String, String> {
    let programs = Filesystem::ALL.map(|filesystem| format!("mkfs.{filesystem}"));
    let missing: Vec<_> = programs.into_iter().filter(|it| programs::find(it).is_none()).collect();
    match missing.is_empty() {
        true => Ok("ext4, XFS and btrfs can be made.".into()),
        false => Err(format!(
            "missing: {}. Install e2fsprogs, xfsprogs or btrfs-progs to format disks that way.",
            missing.join(", ")
        )),
    }
}

fn filesystem(root: &Root) -> Check {
    const NAME: &str = "filesystem";
    let remedy = "Put the state directory on a local SSD, with --root.";
    if root.path().metadata().is_ok_and(|it| Label::of_number(it.dev()).is_some()) {
        return Check::new(NAME, Err(format!("the state directory is on a mica disk. {remedy}")));
    }
    let magic = rustix::fs::statfs(root.path()).map_or(0, |stats| stats.f_type as u32);
    let is = |kinds: &[libc::c_long]| kinds.iter().any(|&kind| kind as u32 == magic);
    let outcome = if is(&[libc::TMPFS_MAGIC]) {
        Err(format!(
            "the state directory is in memory, so a reboot loses what is unsaved. {remedy}"
        ))
    } else if is(&[libc::NFS_SUPER_MAGIC, libc::FUSE_SUPER_MAGIC, libc::OVERLAYFS_SUPER_MAGIC]) {
        Err(format!(
            "the state directory is on NFS, FUSE or an overlay, which is slow and may not be durable. {remedy}"
        ))
    } else {
        Ok("the state directory is on a local filesystem.".into())
    };
    Check::advice(NAME, outcome)
}

fn io_uring() -> Result<String, String> {
    match ReadRing::check() {
        Ok(()) => Ok("reads from the SSD can use it.".into()),
        Err(cause) => Err(format!(
            "it is not permitted ({cause}), so reads from the SSD use threads, which is slower. Allow it in the container's seccomp profile, and check the sysctl kernel.io_uring_disabled."
        )),
    }
}

fn direct_io(root: &Root) -> Result<String, String> {
    match SystemFiles::check_direct_io(root.path()) {
        Ok(()) => Ok("reads from the SSD can use it.".into()),
        Err(cause) => Err(format!(
            "it cannot be used ({cause}), so every read from the SSD goes through the page cache, which is slower. It needs Linux 6.5, and the state directory on ext4, XFS or btrfs."
        )),
    }
}

fn free_space(root: &Root) -> Result<String, String> {
    let stats = rustix::fs::statvfs(root.path())
        .map_err(|error| format!("the state directory cannot be examined: {error}."))?;
    let free_bytes = stats.f_bavail * stats.f_frsize;
    let found = format!("the state directory's filesystem has {} free.", format_size(free_bytes));
    if free_bytes >= MIN_FREE_BYTES {
        Ok(found)
    } else {
        Err(format!("{found} Make room there, or writes will wait."))
    }
}
