//! Requests to the daemon over its socket.

use std::path::Path;
use std::time::Duration;

use reqwest::{Method, RequestBuilder, Response};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::types::Status;
use crate::{Error, ErrorKind, Result};

/// The daemon words its errors for this `User-Agent` with commands and flags, and for every other
/// with routes and fields.
pub const CLI_USER_AGENT: &str = "mica-cli";
/// The daemon reports its status without asking the store, so only a hung one takes this long.
const STATUS_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Client {
    http: reqwest::Client,
    /// Whatever the socket's path is borrowed from, such as an open folder under `/proc/self/fd`.
    _socket: Box<dyn Send + Sync>,
}

impl Client {
    /// Returns a client and the daemon's status, or `None` if no daemon answers on the socket.
    pub async fn connect(
        socket: impl AsRef<Path> + Send + Sync + 'static,
        user_agent: &str,
    ) -> Result<Option<(Self, Status)>> {
        let http = reqwest::Client::builder()
            .unix_socket(socket.as_ref().to_owned())
            .user_agent(user_agent)
            .no_proxy()
            .tls_certs_only([])
            .build();
        let http = http.map_err(|error| {
            ErrorKind::Failed.error(format!("cannot reach the daemon: {error}."))
        })?;
        let client = Self { http, _socket: Box::new(socket) };
        match client.request(Method::GET, "status").timeout(STATUS_TIMEOUT).send().await {
            Ok(response) => Ok(Some((client, decode(response).await?))),
            Err(error) if error.is_timeout() => Err(lost(error)),
            Err(_) => Ok(None),
        }
    }

    /// Begins a request for `path`, which is relative to `/v1/`.
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("http://mica/v1/{path}"))
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.call(self.request(Method::GET, path)).await
    }

    pub async fn put<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T> {
        self.call(self.request(Method::PUT, path).json(body)).await
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T> {
        self.call(self.request(Method::POST, path).json(body)).await
    }

    pub async fn delete<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.call(self.request(Method::DELETE, path)).await
    }

    pub async fn call<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        decode(request.send().await.map_err(lost)?).await
    }

    /// Sends a request whose reply is not one JSON value.
    pub async fn stream(&self, request: RequestBuilder) -> Result<Response> {
        check(request.send().await.map_err(lost)?).await
    }
}

async fn check(response: Response) -> Result<Response> {
    if response.status().is_success() {
        return Ok(response);
    }
    Err(response.json().await.unwrap_or_else(lost))
}

async fn decode<T: DeserializeOwned>(response: Response) -> Result<T> {
    check(response).await?.json().await.map_err(lost)
}

fn lost(error: reqwest::Error) -> Error {
    let what = if error.is_timeout() { "does not answer" } else { "went away before it answered" };
    ErrorKind::Failed
        .error(format!("the daemon {what}. See `mica service logs`, and run the command again."))
}
