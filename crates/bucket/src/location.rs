//! A store's URL, and the bucket that it leads to.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use mica_api::{Error, ErrorKind, Result};
use mica_store::bucket::Bucket;
use mica_store::host::Host;
use object_store::path::Path;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use crate::adapter::Adapter;
use crate::clouds;
use crate::options::{Cloud, Options, ReadConfig};
use crate::rotation::Rotating;

/// A store's URL, normalised so that two spellings of one store are equal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    Folder(PathBuf),
    Cloud { cloud: Cloud, bucket: String, prefix: Path },
}

const SCHEMES: [(Cloud, &str); 3] = [(Cloud::S3, "s3"), (Cloud::Gcs, "gs"), (Cloud::Azure, "az")];

impl std::str::FromStr for Location {
    type Err = Error;

    fn from_str(url: &str) -> Result<Self> {
        let refuse = |why: &str| {
            // Either character may start or end a secret.
            let shown = if url.contains(['@', '?']) {
                "the store's URL".into()
            } else {
                format!("the store's URL {url:?}")
            };
            ErrorKind::Usage.error(format!("{shown} {why}. Write it like s3://bucket/prefix, gs://bucket, az://container or file:///dir."))
        };
        let (scheme, rest) = url.trim().split_once("://").ok_or_else(|| refuse("has no scheme"))?;
        if scheme.eq_ignore_ascii_case("file") {
            let path =
                percent_decode_str(rest.strip_prefix("localhost").unwrap_or(rest)).decode_utf8();
            let path = PathBuf::from(&*path.map_err(|_| refuse("is not valid Unicode"))?);
            return if path.is_absolute() {
                Ok(Self::Folder(path.components().collect()))
            } else {
                Err(refuse("has no absolute path"))
            };
        }
        let cloud = SCHEMES
            .iter()
            .find(|(_, known)| scheme.eq_ignore_ascii_case(known))
            .ok_or_else(|| refuse("has an unknown scheme"))?
            .0;
        if rest.contains(['@', '?']) {
            return Err(refuse(
                "holds credentials or options, which belong in the environment or the config",
            ));
        }
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        if bucket.is_empty()
            || !bucket.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        {
            return Err(refuse("has no valid bucket name"));
        }
        let prefix = Path::parse(prefix.trim_matches('/'))
            .map_err(|_| refuse("has an empty, \".\" or \"..\" part in its prefix"))?;
        Ok(Self::Cloud { cloud, bucket: bucket.into(), prefix })
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
        match self {
            Self::Folder(path) => {
                f.write_str("file://")?;
                let mut bytes = [0; 4];
                path.to_string_lossy().chars().try_for_each(|c| match c.is_ascii() {
                    true => utf8_percent_encode(c.encode_utf8(&mut bytes), ESCAPED).fmt(f),
                    false => c.fmt(f),
                })
            }
            Self::Cloud { cloud, bucket, prefix } => {
                let slash = if prefix.as_ref().is_empty() { "" } else { "/" };
                write!(f, "{}://{bucket}{slash}{prefix}", SCHEMES[*cloud as usize].1)
            }
        }
    }
}

impl Location {
    /// Makes the client, without any request. When the store refuses its credentials, it calls
    /// `read_config` to look for newer ones.
    pub fn bucket(
        &self,
        options: &Options,
        host: &Arc<dyn Host>,
        read_config: ReadConfig,
    ) -> Result<Arc<dyn Bucket>> {
        let client = self.client(options, host)?;
        if let Self::Folder(_) = self {
            return Ok(client);
        }
        let (location, options, own_host) = (self.clone(), options.clone(), host.clone());
        let reload = move || location.client(&options.reloaded(read_config)?, &own_host).ok();
        Ok(Arc::new(Rotating::new(client, Box::new(reload), host.clone())))
    }

    fn client(&self, options: &Options, host: &Arc<dyn Host>) -> Result<Arc<dyn Bucket>> {
        Ok(Arc::new(match self {
            Self::Folder(path) => Adapter::folder(path).map_err(|_| {
                ErrorKind::Usage.error(format!(
                    "{self} cannot be a store. Choose a path without \"..\" or control characters."
                ))
            })?,
            Self::Cloud { cloud: Cloud::S3, bucket, prefix } => {
                Adapter::cloud(clouds::s3(bucket, options, host)?, prefix)
            }
            Self::Cloud { cloud: Cloud::Gcs, bucket, prefix } => {
                Adapter::cloud(clouds::gcs(bucket, options, host)?, prefix)
            }
            Self::Cloud { cloud: Cloud::Azure, bucket, prefix } => {
                Adapter::cloud(clouds::azure(bucket, options, host)?, prefix)
            }
        }))
    }
}
