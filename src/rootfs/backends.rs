//! Choosing the backend that provisions or releases an image.

use std::path::Path;

use mica_api::{Error, ErrorKind, Result};

use super::paths::{snapshot_name, taken};
use super::report::{Backend, Method, Provisioned};
use super::{clone, lazy, mark};
use crate::args::{ForkArgs, Global};

pub async fn provision(
    global: &Global,
    source: &Path,
    dest: &Path,
    backend: Backend,
    fork: &ForkArgs,
) -> Result<Provisioned> {
    // This check only saves time. Each backend creates `dest` exclusively.
    if dest.symlink_metadata().is_ok() {
        return Err(taken(dest));
    }
    if let Some(folder) =
        dest.parent().filter(|it| *it != Path::new("") && it.try_exists().is_ok_and(|is| !is))
    {
        return Err(ErrorKind::Failed.error(format!(
            "the directory {} does not exist. Create it first.",
            folder.display()
        )));
    }
    let is_file = source.metadata().is_ok_and(|found| !found.is_dir());
    match (backend, snapshot_name(source)) {
        (Backend::Auto, Some(name)) if !is_file => lazy::provision(global, &name, dest, fork).await,
        (Backend::Lazy, Some(name)) => lazy::provision(global, &name, dest, fork).await,
        (Backend::Lazy, None) => Err(ErrorKind::Usage.error(format!(
            "the lazy backend needs a snapshot's name, and {} is none. Make one with `mica snapshot import`.",
            source.display()
        ))),
        (_, Some(_)) if source.try_exists().is_ok_and(|is| !is) => Err(ErrorKind::Failed.error(format!(
            "there is no file {}. Check its path; a snapshot needs --backend lazy.", source.display()
        ))),
        _ if *fork != ForkArgs::default() => Err(ErrorKind::Usage.error(format!(
            "only the fork of a snapshot has such options, and this would copy the file {}. Make a snapshot of it with `mica snapshot import`.",
            source.display()
        ))),
        _ => clone::provision(global, source, dest, backend),
    }
}

/// Returns how `dest` was made, or `None` if there was nothing to release.
pub async fn release(global: &Global, dest: &Path) -> Result<Option<Method>> {
    let foreign = || {
        ErrorKind::Failed.error(format!(
            "{} was not made by `mica rootfs provision` on this node, so it was left as it is.",
            dest.display()
        ))
    };
    match dest.symlink_metadata() {
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => {
            lazy::release_missing(global, dest).await
        }
        Err(cause) => Err(Error::file("release", dest)(cause)),
        Ok(found) if found.is_symlink() => {
            lazy::release(global, dest).await?.then_some(Some(Method::Lazy)).ok_or_else(foreign)
        }
        Ok(found) if found.is_file() => {
            mark::remove_if_marked(global, dest)?.map(Some).ok_or_else(foreign)
        }
        Ok(_) => Err(foreign()),
    }
}
