//! Telling whose a block device is, and giving it a device node in `/dev/mica`.
//!
//! A device carries its label for as long as it exists, so a daemon finds what the previous one left
//! without a list that could be out of date.

use std::fs;
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use mica_format::Name;
use mica_linux::accounts::Group;
use mica_linux::block_device::{number_of, remove_node};
use mica_linux::{busy, loop_device};
use rustix::fs::{CWD, FileType, Mode, major, minor, mknodat};

const FOLDER: &str = "/dev/mica";

/// The mica node and the disk that a device belongs to. A loop device carries it as the name of its
/// file, and a ublk device in a marker file in `/dev/mica`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Label {
    pub node: String,
    pub disk: Name,
}

impl std::fmt::Display for Label {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "mica.{}.{}", self.node, self.disk)
    }
}

impl Label {
    pub fn new(node: &str, disk: &Name) -> Self {
        Self { node: node.into(), disk: disk.clone() }
    }

    /// Reads a device's label. `device` is the kernel's name, such as `loop3`.
    pub fn of(device: &str) -> Option<Self> {
        let text = fs::read_to_string(format!("/sys/block/{device}/loop/backing_file"))
            .or_else(|_| fs::read_to_string(marker(device)))
            .ok()?;
        let text = text.split_whitespace().next()?.trim_start_matches('/');
        let (node, disk) = text.strip_prefix("mica.")?.split_once('.')?;
        Some(Self { node: node.into(), disk: disk.parse().ok()? })
    }

    pub fn of_number(number: u64) -> Option<Self> {
        let link = fs::read_link(format!("/sys/dev/block/{}:{}", major(number), minor(number)));
        Self::of(link.ok()?.file_name()?.to_str()?)
    }

    pub fn put_on(&self, device: &str) -> io::Result<()> {
        create_folder()?;
        fs::write(marker(device), self.to_string())
    }

    /// Returns where the device node may be. The second path is used if another mica node on this
    /// machine has a disk of the same name.
    pub fn paths(&self) -> [PathBuf; 2] {
        [self.disk.to_string(), format!("{}@{:.8}", self.disk, self.node)]
            .map(|name| Path::new(FOLDER).join(name))
    }

    /// Makes the device node for the device `number`, unless it exists. udev leaves it alone.
    pub fn publish(&self, number: u64, group: Group) -> io::Result<PathBuf> {
        let number_at = |path: &Path| fs::symlink_metadata(path).ok().map(|node| node.rdev());
        let paths = self.paths();
        if let Some(path) = paths.iter().find(|path| number_at(path) == Some(number)) {
            return group.share(path, 0o060).map(|()| path.clone());
        }
        create_folder()?;
        for path in paths {
            match number_at(&path).map(Self::of_number) {
                Some(Some(other)) if other.disk == self.disk && other.node != self.node => continue,
                Some(_) => remove_node(&path),
                None => {}
            }
            match mknodat(CWD, &path, FileType::BlockDevice, Mode::from_raw_mode(0o600), number) {
                Err(rustix::io::Errno::EXIST) => {}
                made => {
                    return made
                        .map_err(Into::into)
                        .and_then(|()| group.share(&path, 0o060))
                        .map(|()| path);
                }
            }
        }
        Err(io::ErrorKind::AlreadyExists.into())
    }
}

fn create_folder() -> io::Result<()> {
    fs::create_dir_all(FOLDER)?;
    fs::set_permissions(FOLDER, PermissionsExt::from_mode(0o755))
}

/// Returns the file that holds a ublk device's label. mica's udev rule looks for it too.
fn marker(device: &str) -> PathBuf {
    Path::new(FOLDER).join(format!(".{device}"))
}

pub fn remove_marker(device: &str) {
    let _ = fs::remove_file(marker(device));
}

/// Returns the number that the kernel stores with each ublk device of the node.
pub fn ublk_owner(node: &str) -> u64 {
    u64::from_str_radix(&crate::root::short_hash(node.as_bytes()), 16).unwrap_or_default()
}

pub fn ublk_name(device: &mica_ublk::Device) -> String {
    format!("ublkb{}", device.id())
}

/// One of the node's devices, as the kernel lists it.
pub struct FoundDevice {
    pub kernel_name: String,
    /// It is `None` if the device was never finished, or is being removed.
    pub disk: Option<Name>,
    pub ublk: Option<mica_ublk::Device>,
}

pub fn find(node: &str) -> Vec<FoundDevice> {
    let ours = |name: &str| Label::of(name).filter(|label| label.node == node).map(|it| it.disk);
    let names = fs::read_dir("/sys/block").into_iter().flatten().flatten();
    let names = names.filter_map(|entry| entry.file_name().into_string().ok());
    let loops = names.filter(|name| name.starts_with("loop")).filter_map(|name| {
        // `losetup -d` marks a device that is in use too, but only a detach takes its node away.
        let is_marked = fs::read(format!("/sys/block/{name}/loop/autoclear")).ok()? != b"0\n";
        let is_leaving = is_marked && nodes_of(&name).next().is_none();
        Some(FoundDevice {
            disk: Some(ours(&name)?).filter(|_| !is_leaving),
            kernel_name: name,
            ublk: None,
        })
    });
    let ublks = mica_ublk::Device::all().into_iter().filter(|it| it.owner() == ublk_owner(node));
    let ublks = ublks.map(|device| {
        let name = ublk_name(&device);
        FoundDevice {
            disk: ours(&name).filter(|_| device.was_started()),
            kernel_name: name,
            ublk: Some(device),
        }
    });
    loops.chain(ublks).collect()
}

/// Lists the device's nodes in `/dev/mica`.
fn nodes_of(device: &str) -> impl Iterator<Item = PathBuf> {
    let (number, paths) =
        (number_of(device).ok(), Label::of(device).into_iter().flat_map(|label| label.paths()));
    paths.filter(move |path| fs::symlink_metadata(path).is_ok_and(|it| Some(it.rdev()) == number))
}

/// Lists the paths to which the device's node is bound, such as that of a raw block volume. While
/// there is one, the device must keep its number, or the path would lead to another disk.
pub fn binds_of(device: &str) -> Vec<PathBuf> {
    let folder = FOLDER.trim_start_matches("/dev/");
    number_of(device).map(|number| busy::binds_of_node(folder, number)).unwrap_or_default()
}

/// Removes the node's devices, except those with the `spared` kernel names. A dead loop device whose
/// node is bound somewhere stays for a later sweep, and fails all I/O.
pub fn sweep(node: &str, spared: &[String]) {
    for FoundDevice { kernel_name: name, ublk, .. } in
        find(node).into_iter().filter(|it| !spared.contains(&it.kernel_name))
    {
        nodes_of(&name).for_each(|path| remove_node(&path));
        remove_marker(&name);
        let _ = match ublk {
            // Requests to a ublk device without a server would wait, and not fail.
            Some(device) => device.delete(),
            None if binds_of(&name).is_empty() => loop_device::clear(&name),
            None => Ok(()),
        };
    }
}
