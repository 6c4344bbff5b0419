//! The JSON documents of an image, and choosing among several by name.

use std::collections::BTreeMap;
use std::io::Read;

use oci_client::manifest::{IMAGE_CONFIG_MEDIA_TYPE, IMAGE_DOCKER_CONFIG_MEDIA_TYPE};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::platform::Platform;
use crate::{Error, ErrorKind, Result};

const MAX_DOCUMENT_BYTES: u64 = 4 << 20;
const NAME_KEYS: [&str; 2] = ["org.opencontainers.image.ref.name", "io.containerd.image.name"];

/// An index or a manifest.
#[derive(Deserialize)]
pub struct Document {
    pub manifests: Option<Vec<Descriptor>>,
    pub layers: Option<Vec<Descriptor>>,
    pub config: Option<Descriptor>,
}

#[derive(Deserialize)]
pub struct Config {
    #[serde(flatten)]
    pub platform: Platform,
    #[serde(default)]
    pub rootfs: Rootfs,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Rootfs {
    /// The digests of the layers, uncompressed.
    pub diff_ids: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    pub digest: String,
    pub size: Option<u64>,
    pub media_type: Option<String>,
    pub platform: Option<Platform>,
    annotations: Option<BTreeMap<String, String>>,
}

/// An image in the `manifest.json` of `docker save`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Saved {
    pub repo_tags: Option<Vec<String>>,
    pub config: String,
    pub layers: Vec<String>,
}

pub fn parse<T: DeserializeOwned>(stream: impl Read, name: &str) -> Result<T> {
    let mut bytes = Vec::new();
    stream
        .take(MAX_DOCUMENT_BYTES + 1)
        .read_to_end(&mut bytes)
        .map_err(|cause| Error::damaged(name, cause))?;
    if bytes.len() as u64 > MAX_DOCUMENT_BYTES {
        return Err(Error::damaged(name, "a manifest has at most 4 MiB"));
    }
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    serde_json::from_slice(text).map_err(|cause| Error::damaged(name, cause))
}

impl Descriptor {
    /// The digest without its algorithm.
    pub fn hex(&self) -> &str {
        self.digest.rsplit(':').next().unwrap_or_default()
    }

    /// An artifact's config may be anything.
    pub fn is_image_config(&self) -> bool {
        let types = [IMAGE_CONFIG_MEDIA_TYPE, IMAGE_DOCKER_CONFIG_MEDIA_TYPE];
        self.media_type.as_deref().is_none_or(|it| types.contains(&it))
    }

    pub fn names(&self) -> Vec<String> {
        NAME_KEYS.iter().filter_map(|key| self.annotations.as_ref()?.get(*key).cloned()).collect()
    }
}

/// Returns the images with the tag, or all if they have the same names. The result is never empty.
pub fn choose_named<T>(
    mut images: Vec<T>,
    tag: Option<&str>,
    names: impl Fn(&T) -> Vec<String>,
) -> Result<Vec<T>> {
    let all = images.iter().flat_map(&names).collect::<Vec<_>>().join(", ");
    if let Some(tag) = tag {
        let matches = |name: &String| {
            name.strip_suffix(tag).is_some_and(|rest| rest.is_empty() || rest.ends_with([':', '/']))
        };
        images.retain(|image| names(image).iter().any(matches));
    }
    match images.first().map(&names) {
        None => {
            Err(ErrorKind::NotFound.error(format!("the source has no such image. It has: {all}.")))
        }
        Some(first) if images.iter().all(|image| names(image) == first) => Ok(images),
        Some(_) => Err(ErrorKind::Usage
            .error(format!("the source has several images: {all}. Choose one, as SOURCE:TAG."))),
    }
}
