//! Where an image's blobs and files come from.

use std::fs::File;
use std::path::Path;

use super::manifest::Descriptor;
use crate::stream::Stream;
use crate::{Error, Result};

pub const MANIFEST: &str = "manifest.json";

/// The source of an image's blobs. Digests are validated before they get here.
pub trait Blobs {
    fn blob(&self, blob: &Descriptor) -> Result<Stream<'_>>;

    fn manifest(&self, manifest: &Descriptor) -> Result<Stream<'_>> {
        self.blob(manifest)
    }
}

/// A folder or a tar file.
pub trait Files {
    fn has(&self, path: &str) -> bool;
    fn open(&self, path: &str) -> Result<Stream<'_>>;
}

impl Files for &Path {
    fn has(&self, path: &str) -> bool {
        self.join(path).is_file()
    }

    fn open(&self, path: &str) -> Result<Stream<'_>> {
        let path = self.join(normalize(path));
        Ok(Box::new(File::open(&path).map_err(|cause| Error::damaged(path.display(), cause))?))
    }
}

pub struct Layout<'a>(pub &'a dyn Files);

impl Blobs for Layout<'_> {
    fn blob(&self, blob: &Descriptor) -> Result<Stream<'_>> {
        self.0.open(&format!("blobs/{}", blob.digest.replace(':', "/")))
    }
}

pub struct SkopeoDir<'a>(pub &'a dyn Files);

impl Blobs for SkopeoDir<'_> {
    fn blob(&self, blob: &Descriptor) -> Result<Stream<'_>> {
        self.0.open(blob.hex())
    }

    fn manifest(&self, manifest: &Descriptor) -> Result<Stream<'_>> {
        self.0.open(&format!("{}.{MANIFEST}", manifest.hex()))
    }
}

/// Resolves `.` and `..`, so that the path cannot lead out of an image's folder.
pub fn normalize(path: &str) -> String {
    let mut names = Vec::new();
    for name in path.split('/') {
        match name {
            "" | "." => {}
            ".." => _ = names.pop(),
            name => names.push(name),
        }
    }
    names.join("/")
}
