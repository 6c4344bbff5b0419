//! The folder of a volume's filesystem that containers see.

use std::os::unix::fs::{DirBuilderExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};
use std::{fs, io};

/// PostgreSQL, for one, refuses a folder that holds `lost+found`.
const SUBFOLDER: &str = "mica-volume";
/// Marks a filesystem that has no such folder, whatever a container creates in it.
const SHOWS_TOP: &str = "trusted.mica.volume";

/// What containers get of the filesystem on `top`. One that came with files of its own shows those.
pub(crate) fn folder_in(top: &Path, owner: Option<(u32, u32)>) -> io::Result<PathBuf> {
    let folder = top.join(SUBFOLDER);
    let shows_top = rustix::fs::getxattr(top, SHOWS_TOP, &mut [0; 0]).is_ok();
    if !shows_top && folder.symlink_metadata().is_ok_and(|found| found.is_dir()) {
        return Ok(folder);
    }
    let names =
        fs::read_dir(top)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    if shows_top || names.iter().any(|name| name != "lost+found") {
        let _ = rustix::fs::setxattr(top, SHOWS_TOP, &[], rustix::fs::XattrFlags::empty());
        // Only an empty one goes.
        let _ = fs::remove_dir(top.join("lost+found"));
        return Ok(top.into());
    }
    fs::DirBuilder::new().mode(0o755).create(&folder)?;
    fs::set_permissions(&folder, PermissionsExt::from_mode(0o755))?;
    let (uid, gid) = owner.unzip();
    lchown(&folder, uid, gid).map(|()| folder)
}
