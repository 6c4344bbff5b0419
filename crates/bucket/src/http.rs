//! The one HTTP client for a store and its credential services. It sees each reply before
//! `object_store` turns it into text, and fails the request with a [`BucketError`].

use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use async_trait::async_trait;
use futures::StreamExt;
use http::{Method, StatusCode, Uri};
use hyper_util::client::proxy::matcher::Matcher;
use mica_store::bucket::BucketError;
use mica_store::host::Host;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
    ReqwestConnector,
};
use object_store::{ClientConfigKey, ClientOptions};
use parking_lot::Mutex;

use crate::replies::{self, ErrorReply};

const MAX_ERROR_BODY_BYTES: usize = 16 << 10;

/// Marks the reply about an object that is in an archive storage class.
#[derive(Clone)]
pub struct Archived;

/// Marks the reply that ends a listing, whatever token it holds.
#[derive(Clone)]
pub struct LastPage;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Server {
    Store,
    CredentialService,
}

#[derive(Clone)]
pub struct Http {
    client: HttpClient,
    server: Server,
    /// The same rules by which the client chooses a proxy.
    proxies: Arc<Matcher>,
    host: Arc<dyn Host>,
    pause: Arc<Mutex<Option<Pause>>>,
}

/// A server's request, by `Retry-After`, to be left alone.
struct Pause {
    until: Instant,
    /// The error that came with it, which every request fails with until then.
    error: BucketError,
}

impl Http {
    /// Makes the client for the store itself.
    pub fn new(options: &ClientOptions, host: &Arc<dyn Host>) -> object_store::Result<Self> {
        let setting = |key| options.get_config_value(&key);
        let proxies = setting(ClientConfigKey::ProxyUrl).map_or_else(Matcher::from_system, |url| {
            let excludes = setting(ClientConfigKey::ProxyExcludes).unwrap_or_default();
            Matcher::builder().all(url).no(excludes).build()
        });
        Ok(Self {
            client: ReqwestConnector::default().connect(options)?,
            server: Server::Store,
            proxies: Arc::new(proxies),
            host: host.clone(),
            pause: Arc::default(),
        })
    }

    /// Makes a client for credential services, with the same connections, proxy and certificates.
    pub fn for_credentials(&self) -> Self {
        Self { server: Server::CredentialService, pause: Arc::default(), ..self.clone() }
    }

    pub fn now(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_millis(self.host.wall_ms())
    }

    pub async fn send(&self, request: HttpRequest) -> Result<HttpResponse, BucketError> {
        // The caller retries on its own schedule, but no attempt leaves before the pause is over.
        if let Some(Pause { until, error }) = &*self.pause.lock()
            && Instant::now() < *until
        {
            return Err(error.clone());
        }
        let (uri, is_put) = (request.uri().clone(), request.method() == Method::PUT);
        let unreachable = |error| self.unreachable(&uri, &error);
        let mut reply = self.client.execute(request).await.map_err(unreachable)?;
        // `object_store` has to see this refusal of a token to fall back to IMDSv1.
        let is_token_refused = self.server == Server::CredentialService
            && is_put
            && reply.status() == StatusCode::FORBIDDEN;
        if !reply.status().is_success() && !is_token_refused {
            return Err(self.refusal(&uri, reply).await);
        }
        if replies::is_archived(reply.headers()) {
            reply.extensions_mut().insert(Archived);
        }
        if !uri.query().is_some_and(|query| query.split('&').any(|pair| pair == "list-type=2")) {
            return Ok(reply);
        }
        let (mut head, body) = reply.into_parts();
        let body = body.bytes().await.map_err(unreachable)?;
        if replies::is_last_page(&body)? {
            head.extensions.insert(LastPage);
        }
        Ok(HttpResponse::from_parts(head, body.into()))
    }

    async fn refusal(&self, uri: &Uri, reply: HttpResponse) -> BucketError {
        let (head, body) = reply.into_parts();
        let (mut pieces, mut body) = (body.bytes_stream(), Vec::new());
        while body.len() < MAX_ERROR_BODY_BYTES
            && let Some(piece) = pieces.next().await
        {
            match piece {
                Ok(piece) => body.extend_from_slice(&piece),
                // Without its code, a 404 could be taken for a missing object.
                Err(error) => return self.unreachable(uri, &error),
            }
        }
        let failure = ErrorReply::new(head.status, &head.headers, &body, self.now());
        let error = match (self.proxy_for(uri), self.server) {
            (Some(proxy), _) if matches!(head.status.as_u16(), 407 | 502 | 504) => {
                proxy_failed(&proxy, &failure.detail())
            }
            (_, Server::Store) => failure.of_store(),
            (_, Server::CredentialService) => failure.of_credential_service(&address(uri)),
        };
        if let Some(pause) = failure.retry_after() {
            *self.pause.lock() =
                Some(Pause { until: Instant::now() + pause, error: error.clone() });
        }
        error
    }

    fn proxy_for(&self, uri: &Uri) -> Option<String> {
        self.proxies.intercept(uri).map(|proxy| address(proxy.uri()))
    }

    fn unreachable(&self, uri: &Uri, error: &HttpError) -> BucketError {
        let (cause, address) = (root_cause(error), address(uri));
        if let Some(rustls::Error::InvalidCertificate(_)) = find(error) {
            return BucketError::Rejected(format!(
                "cannot be used, because the certificate of {address} is not trusted ({cause}). If a private CA has signed it, name that CA's PEM file in AWS_CA_BUNDLE or SSL_CERT_FILE."
            ));
        }
        match (self.proxy_for(uri), self.server) {
            (Some(proxy), _) => proxy_failed(&proxy, &cause),
            (None, Server::Store) => BucketError::unavailable(&cause),
            (None, Server::CredentialService) => BucketError::Unavailable(format!(
                "cannot be used, because the credential service at {address} does not answer ({cause}). Check its address and the network."
            )),
        }
    }
}

fn proxy_failed(proxy: &str, cause: &str) -> BucketError {
    BucketError::Unavailable(format!(
        "is not available through the proxy {proxy} ({cause}). Check the proxy in HTTP_PROXY, HTTPS_PROXY or the config, or exempt the endpoint with NO_PROXY."
    ))
}

/// The host and the port, without a user or a password.
fn address(uri: &Uri) -> String {
    let port = uri.port().map(|port| format!(":{port}")).unwrap_or_default();
    format!("{}{port}", uri.host().unwrap_or_default())
}

/// The error and its causes, outermost first.
pub fn causes<'a>(
    error: &'a (dyn Error + 'static),
) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| match error.downcast_ref::<std::io::Error>() {
        // Its `source` would skip the error that it wraps.
        Some(error) => error.get_ref().map(|inner| inner as _),
        None => error.source(),
    })
}

pub fn find<'a, T: Error + 'static>(error: &'a (dyn Error + 'static)) -> Option<&'a T> {
    causes(error).find_map(|cause| cause.downcast_ref())
}

/// The innermost cause, such as "Connection refused", which names neither URL nor header.
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    brief(causes(error).last().unwrap_or(error))
}

/// The start of the error's text, without a closing full stop.
pub fn brief(error: &(dyn Error + 'static)) -> String {
    let text: String = error.to_string().chars().take(200).collect();
    text.split(['\n', '<', '?']).next().unwrap_or_default().trim().trim_end_matches('.').into()
}

impl fmt::Debug for Http {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.server.fmt(f)
    }
}

impl HttpConnector for Http {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait]
impl HttpService for Http {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        self.send(request).await.map_err(|error| HttpError::new(HttpErrorKind::Unknown, error))
    }
}
