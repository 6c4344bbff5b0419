//! Where a source is: on this machine, or in a registry.

use std::path::{Path, PathBuf};

use crate::{Error, Result};

pub enum Location {
    /// A file or a folder, and optionally the tag of an image in it.
    Path(PathBuf, Option<String>),
    Registry(String),
}

impl Location {
    /// A name is sent to a registry only if it has a tag or a port, and so cannot be a mistyped
    /// path.
    pub fn of(source: &Path) -> Result<Self> {
        let text = source.to_str().filter(|_| source.symlink_metadata().is_err());
        let Some(text) = text else { return Ok(Self::Path(source.into(), None)) };
        let after = |prefixes: &[&str]| prefixes.iter().find_map(|it| text.strip_prefix(it));
        if let Some(reference) = after(&["docker://", "oci://"]) {
            return Ok(Self::Registry(reference.into()));
        }
        let local = after(&["oci:", "oci-archive:", "docker-archive:", "dir:"]);
        let path = local.unwrap_or(text);
        let mut splits = path.match_indices(':').map(|(at, _)| (&path[..at], &path[at + 1..]));
        let is_image = |path: &Path| path.is_file() || crate::oci::is_image(path);
        if let Some((path, tag)) = splits.find(|(path, _)| is_image(path.as_ref())) {
            return Ok(Self::Path(path.into(), Some(tag.into())));
        }
        if text.contains("://") {
            return Err(Error::usage(
                source,
                "is a URL. Download it, or give an image as docker://HOST/NAME:TAG.",
            ));
        }
        let is_reference = local.is_none() && text.contains(':') && !text.starts_with(['/', '.']);
        Ok(if is_reference { Self::Registry(text.into()) } else { Self::Path(path.into(), None) })
    }
}
