//! The folder of a volume's filesystem that containers see.

use std::os::unix::fs::{DirBuilderExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};
use std::{fs, io};

use mica_linux::accounts::Owner;

/// Containers get a subfolder, because programs such as PostgreSQL refuse a folder that holds `lost+found`.
const SUBFOLDER: &str = "mica-volume";
/// This attribute marks a filesystem whose top folder is shown instead, so that a container cannot
/// change that by creating the subfolder.
const SHOWS_TOP: &str = "trusted.mica.volume";

/// Returns the folder that containers get of the filesystem on `top`, and creates it for `owner` if
/// the filesystem is empty. A filesystem that came with files of its own is shown whole.
pub fn prepare(top: &Path, owner: Option<Owner>) -> io::Result<PathBuf> {
    let folder = top.join(SUBFOLDER);
    let shows_top = rustix::fs::getxattr(top, SHOWS_TOP, &mut [0; 0]).is_ok();
    if !shows_top && folder.symlink_metadata().is_ok_and(|found| found.is_dir()) {
        return Ok(folder);
    }
    let names =
        fs::read_dir(top)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    if shows_top || names.iter().any(|name| name != "lost+found") {
        let _ = rustix::fs::setxattr(top, SHOWS_TOP, &[], rustix::fs::XattrFlags::empty());
        // This removes the folder only if it is empty.
        let _ = fs::remove_dir(top.join("lost+found"));
        return Ok(top.into());
    }
    fs::DirBuilder::new().mode(0o755).create(&folder)?;
    fs::set_permissions(&folder, PermissionsExt::from_mode(0o755))?;
    lchown(&folder, owner.map(|it| it.uid), owner.map(|it| it.gid)).map(|()| folder)
}
