//! What `volume create -o` takes.

use std::collections::BTreeMap;

use mica_api::types::{CreateDisk, Filesystem};
use mica_api::{ErrorKind, Result};
use mica_engine::settings;
use mica_engine::units::parse_size;
use mica_linux::accounts::Owner;
use mica_linux::mount_options::MountOptions;

pub const LABEL: &str = "volume";
pub const FS_LABEL: &str = "volume.fs";
pub const OWNER_LABEL: &str = "volume.owner";
pub const FAILOVER_LABEL: &str = "volume.failover";
pub const OPTIONS_LABEL: &str = "volume.options";
const DEFAULT_BYTES: u64 = 10 << 30;

pub struct NewVolume {
    pub disk: CreateDisk,
    /// A fork starts with the size of its source, and is then grown to this.
    pub grow_to: Option<u64>,
}

/// The daemon mounts a volume as root, but any user of any node can set the label with its options.
pub fn mount_options(list: &str) -> Result<MountOptions> {
    let options = MountOptions::parse(&[list.into()])?;
    options.check_unprivileged()?;
    Ok(options)
}

pub fn parse(options: BTreeMap<String, String>) -> Result<NewVolume> {
    let (mut disk, mut size, mut fs) = (CreateDisk::default(), None, Filesystem::default());
    for (written, value) in options {
        let (key, value) =
            (written.trim().to_ascii_lowercase().replace('_', "-"), value.trim().to_owned());
        let invalid = |cause: String| ErrorKind::Usage.error(format!("the option {key}: {cause}"));
        match key.as_str() {
            "size" => size = Some(parse_size(&value).map_err(invalid)?),
            "from-snapshot" => disk.from_snapshot = Some(value),
            "from-disk" => disk.from_disk = Some(value),
            "inherit" => {
                let parsed = value.to_ascii_lowercase().parse();
                disk.inherit = parsed.map_err(|_| invalid("write true or false.".into()))?;
            }
            "fs" => {
                fs = value.parse().map_err(invalid)?;
                disk.labels.insert(FS_LABEL.into(), fs.to_string());
            }
            "failover" => match value.to_ascii_lowercase().parse() {
                Ok(true) => _ = disk.labels.insert(FAILOVER_LABEL.into(), "true".into()),
                Ok(false) => {}
                Err(_) => return Err(invalid("write true or false.".into())),
            },
            // Docker's own driver calls it `o`.
            "options" | "o" => {
                disk.labels.insert(OPTIONS_LABEL.into(), mount_options(&value)?.to_string());
            }
            "owner" => {
                // The numbers are stored, because another node may not know the names.
                let Owner { uid, gid } = Owner::parse(&value)?;
                disk.labels.insert(OWNER_LABEL.into(), format!("{uid}:{gid}"));
            }
            _ if settings::keys().any(|known| known == key) || written.starts_with("label.") => {
                _ = disk.settings.insert(written, value)
            }
            _ => {
                return Err(ErrorKind::Usage.error(format!(
                    "there is no option {written:?}. Use size, from-snapshot, from-disk, inherit, fs, options, owner, failover, or a key of `mica disk set`."
                )));
            }
        }
    }
    let min_mib: u64 = match fs {
        Filesystem::Ext4 => 16,
        Filesystem::Xfs => 300,
        Filesystem::Btrfs => 128,
    };
    if size.is_some_and(|bytes| bytes < min_mib << 20) {
        return Err(ErrorKind::Usage
            .error(format!("the option size: a volume needs {min_mib}M or more for {fs}.")));
    }
    disk.labels.insert(LABEL.into(), "true".into());
    if disk.from_snapshot.is_none() && disk.from_disk.is_none() {
        disk.size = Some(size.take().unwrap_or(DEFAULT_BYTES));
    }
    Ok(NewVolume { disk, grow_to: size })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn volume(options: &[(&str, &str)]) -> Result<NewVolume> {
        parse(options.iter().map(|&(key, value)| (key.into(), value.into())).collect())
    }

    #[test]
    fn size_makes_a_new_disk_but_grows_a_fork() {
        let sizes = |options| volume(options).map(|it| (it.disk.size, it.grow_to)).ok();
        assert_eq!(sizes(&[]), Some((Some(DEFAULT_BYTES), None)));
        assert_eq!(sizes(&[("Size", "1G")]), Some((Some(1 << 30), None)));
        assert_eq!(sizes(&[("size", "1G"), ("from_snapshot", "s")]), Some((None, Some(1 << 30))));
        assert_eq!(sizes(&[("size", "200M"), ("fs", "xfs")]), None);
    }
}
