//! An image in a registry.

use std::fs::File;
use std::io::{Cursor, Read};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use futures::StreamExt;
use oci_client::client::{BlobResponse, ClientConfig, ClientProtocol};
use oci_client::errors::OciDistributionError::{self, *};
use oci_client::errors::OciErrorCode;
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, manifest};
use tokio::runtime::{Builder, Runtime};

use super::login;
use super::manifest::Descriptor;
use super::source::Blobs;
use crate::error::invalid;
use crate::stream::Stream;
use crate::{Error, ErrorKind, Result};

const MANIFEST_TYPES: [&str; 4] = [
    manifest::OCI_IMAGE_INDEX_MEDIA_TYPE,
    manifest::OCI_IMAGE_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_MEDIA_TYPE,
];
const TIMEOUT: Duration = Duration::from_secs(30);
/// Each pause is twice the last, so that these retries span half a minute.
const RETRIES: u32 = 6;
const FIRST_PAUSE: Duration = Duration::from_millis(500);

pub struct Registry {
    runtime: Runtime,
    client: Client,
    image: Reference,
    login: RegistryAuth,
}

/// The part of a blob that has arrived.
struct Download {
    file: File,
    len: u64,
}

/// A failed request, and how many retries this kind of failure deserves.
struct Failure {
    retries: u32,
    error: Error,
}

impl Failure {
    fn new(retries: u32, error: Error) -> Self {
        Self { retries, error }
    }
}

#[derive(Default)]
struct Backoff {
    retried: u32,
}

impl Backoff {
    /// Pauses before the next try, or returns the error if there is to be none.
    fn wait(&mut self, failure: Failure) -> Result<()> {
        if self.retried >= failure.retries {
            return Err(failure.error);
        }
        std::thread::sleep(FIRST_PAUSE * (1 << self.retried));
        self.retried += 1;
        Ok(())
    }
}

impl Registry {
    /// Also returns the manifest or index that `reference` names.
    pub fn open(reference: &str) -> Result<(Self, Vec<u8>)> {
        let image: Reference = reference.parse().map_err(|cause| {
            ErrorKind::NotFound.error(format!(
                "{reference:?} is neither a file nor an image like HOST/NAME:TAG ({cause})."
            ))
        })?;
        let cannot = |cause: &dyn std::fmt::Display| {
            ErrorKind::Failed.error(format!("cannot pull {image}: {cause}."))
        };
        let runtime =
            Builder::new_current_thread().enable_all().build().map_err(|cause| cannot(&cause))?;
        let host = image.registry().split(':').next().unwrap_or_default();
        let is_loopback = host == "localhost"
            || host.parse::<std::net::IpAddr>().is_ok_and(|it| it.is_loopback());
        let plain = is_loopback.then(|| image.registry().into());
        let config = ClientConfig {
            protocol: ClientProtocol::HttpsExcept(plain.into_iter().collect()),
            connect_timeout: Some(TIMEOUT),
            read_timeout: Some(TIMEOUT),
            ..ClientConfig::default()
        };
        let client = Client::try_from(config).map_err(|cause| cannot(&cause))?;
        let login = login::saved(image.registry(), image.repository())?;
        let registry = Self { runtime, client, image, login };
        let top = registry.pull_manifest(&registry.image, false)?;
        Ok((registry, top))
    }

    /// Until the registry has answered once, a failure to connect most likely means a wrong name.
    fn pull_manifest(&self, image: &Reference, has_answered: bool) -> Result<Vec<u8>> {
        let mut backoff = Backoff::default();
        loop {
            let request = self.client.pull_manifest_raw(image, &self.login, &MANIFEST_TYPES);
            let cause = match self.runtime.block_on(request) {
                Ok((bytes, _)) => return Ok(bytes.into()),
                Err(cause) => cause,
            };
            if matches!(&cause, RequestError(it) if it.is_connect()) && !has_answered {
                return Err(self.classify(cause).error);
            }
            backoff.wait(self.classify(cause))?;
        }
    }

    /// Asks for what `download` lacks. The caller checks the whole against its digest.
    async fn download(&self, blob: &Descriptor, download: &mut Download) -> Result<(), Failure> {
        let (client, digest) = (&self.client, blob.digest.as_str());
        let response = match download.len {
            0 => client.pull_blob_stream(&self.image, digest).await.map(BlobResponse::Full),
            len => client.pull_blob_stream_partial(&self.image, digest, len, None).await,
        };
        let mut stream = match response.map_err(|cause| self.classify(cause))? {
            BlobResponse::Partial(stream) => stream,
            // Not every registry serves ranges.
            BlobResponse::Full(stream) => {
                download.len = 0;
                stream
            }
        };
        let again = |cause: &dyn std::error::Error| Failure::new(RETRIES, self.cannot_pull(cause));
        while blob.size.is_none_or(|size| download.len < size) {
            let bytes = match stream.next().await {
                Some(bytes) => bytes.map_err(|cause| again(&cause))?,
                None if blob.size.is_none() => break,
                None => return Err(again(&invalid("a blob ends before its stated size"))),
            };
            let written = download.file.write_all_at(&bytes, download.len);
            written.map_err(|cause| Failure::new(0, Error::spooling(cause)))?;
            download.len += bytes.len() as u64;
        }
        Ok(())
    }

    fn classify(&self, cause: OciDistributionError) -> Failure {
        use OciErrorCode::{Denied, ManifestUnknown, NameUnknown, Other, Toomanyrequests};
        let codes: Vec<_> = match &cause {
            RegistryError { envelope, .. } => envelope.errors.iter().map(|it| &it.code).collect(),
            _ => Vec::new(),
        };
        let image = &self.image;
        let missing = || {
            ErrorKind::NotFound
                .error(format!("the registry has no image {image}. Check its name and tag."))
        };
        let refused = || {
            ErrorKind::Failed.error(format!(
                "the registry refuses access to {image}. Check its name, or log in with `docker login` or `podman login`."
            ))
        };
        let (retries, error) = match &cause {
            ImageManifestNotFoundError(_) | ServerError { code: 404, .. } => (0, missing()),
            _ if codes.iter().any(|it| matches!(it, ManifestUnknown | NameUnknown)) => {
                (0, missing())
            }
            _ if codes.contains(&&Denied) => (0, refused()),
            // The client goes on without a token if asking for one fails, so this may be an outage.
            UnauthorizedError { .. } | AuthenticationFailure(_) => (2, refused()),
            RequestError(_) | ServerError { code: 408 | 429 | 500.., .. } => {
                (RETRIES, self.cannot_pull(&cause))
            }
            // The client hides the status of a reply that has a list of errors.
            RegistryError { .. }
                if codes.iter().all(|it| matches!(it, Toomanyrequests | Other(_))) =>
            {
                (RETRIES, self.cannot_pull(&cause))
            }
            _ => (0, self.cannot_pull(&cause)),
        };
        Failure::new(retries, error)
    }

    fn cannot_pull(&self, cause: &dyn std::error::Error) -> Error {
        let cause = std::iter::successors(Some(cause), |it| it.source()).last().unwrap_or(cause);
        let image = &self.image;
        ErrorKind::Failed
            .error(format!("cannot pull {image}: {cause}. Check the name and the network."))
    }
}

impl Blobs for Registry {
    fn blob(&self, blob: &Descriptor) -> Result<Stream<'_>> {
        let mut download = Download { file: crate::content::temporary_file()?, len: 0 };
        let (mut backoff, mut furthest) = (Backoff::default(), 0);
        while let Err(failure) = self.runtime.block_on(self.download(blob, &mut download)) {
            // A link that breaks often still carries a blob of any size, as long as it makes progress.
            if download.len > furthest {
                (backoff, furthest) = (Backoff::default(), download.len);
            }
            backoff.wait(failure)?;
        }
        Ok(Box::new(download.file.take(download.len)))
    }

    fn manifest(&self, manifest: &Descriptor) -> Result<Stream<'_>> {
        let image = self.image.clone_with_digest(manifest.digest.clone());
        Ok(Box::new(Cursor::new(self.pull_manifest(&image, true)?)))
    }
}
