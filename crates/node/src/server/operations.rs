//! Every request that changes something is an operation. It can be retried by its idempotency key,
//! left to run in the background, and watched.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::http::StatusCode;
use axum::http::header::LOCATION;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use futures::future::BoxFuture;
use mica_api::types::{Operation, OperationState, Wait, time};
use mica_api::{ErrorKind, Result};
use mica_store::host::Host;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::SetOnce;

use super::progress::Meter;

pub const KEY_PATTERN: &str = "^[A-Za-z0-9][A-Za-z0-9._:-]{0,127}$";
/// How many ended operations are kept. Only those with a key or in the background count.
const REMEMBERED: usize = 4096;
const LONGEST_WAIT: Duration = Duration::from_secs(600);

/// What identifies a request, and whether its caller waits for it.
pub struct Submission {
    key: Option<String>,
    is_async: bool,
    request: String,
    body: blake3::Hash,
}

impl Submission {
    pub fn of(parts: &Parts, body: &[u8]) -> Result<Self> {
        let header = |name| {
            parts
                .headers
                .get(name)
                .map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned())
        };
        let is_key = |key: &str| {
            key.len() <= 128
                && key.starts_with(|c: char| c.is_ascii_alphanumeric())
                && key.chars().all(|c| c.is_ascii_alphanumeric() || "._:-".contains(c))
        };
        let key = header("idempotency-key").map(|key| key.trim_matches('"').to_owned());
        if key.as_deref().is_some_and(|key| !is_key(key)) {
            return Err(ErrorKind::Usage.error(
                "an Idempotency-Key has up to 128 letters, digits and ._:- signs, as a UUID has.",
            ));
        }
        let is_async =
            header("prefer").is_some_and(|it| it.to_ascii_lowercase().contains("respond-async"));
        Ok(Self {
            key,
            is_async,
            request: format!("{} {}", parts.method, parts.uri.path()),
            body: blake3::hash(body),
        })
    }
}

struct Entry {
    id: String,
    submission: Submission,
    began_ms: u64,
    meter: Meter,
    outcome: SetOnce<Result<Value>>,
}

impl Entry {
    fn describe(&self) -> Operation {
        let (state, result, error) = match self.outcome.get().cloned() {
            None => (OperationState::Running, None, None),
            Some(Ok(result)) => (OperationState::Done, Some(result), None),
            Some(Err(error)) => (OperationState::Failed, None, Some(error)),
        };
        let progress = self.meter.read();
        Operation {
            id: self.id.clone(),
            request: self.submission.request.clone(),
            began: time(self.began_ms),
            state,
            progress,
            result,
            error,
        }
    }
}

/// The operations that are running or remembered, newest first.
#[derive(Default)]
pub struct Operations(Arc<Mutex<VecDeque<Arc<Entry>>>>);

impl Operations {
    /// If the request repeats an earlier one, it gets that one's result, and `work` never starts.
    pub async fn run(
        &self,
        host: &(dyn Host + 'static),
        submission: Submission,
        meter: Meter,
        work: BoxFuture<'static, Result<Value>>,
    ) -> Result<Response> {
        let is_async = submission.is_async;
        let id = submission.key.clone().unwrap_or_else(|| host.new_id().to_string());
        let entry = self.join_or_begin(
            Entry { id, submission, began_ms: host.wall_ms(), meter, outcome: SetOnce::new() },
            work,
        )?;
        if is_async {
            let location = format!("/v1/operations/{}", entry.id);
            return Ok((StatusCode::ACCEPTED, [(LOCATION, location)], Json(entry.describe()))
                .into_response());
        }
        entry.outcome.wait().await.clone().map(|result| Json(result).into_response())
    }

    fn join_or_begin(
        &self,
        new: Entry,
        work: BoxFuture<'static, Result<Value>>,
    ) -> Result<Arc<Entry>> {
        let mut entries = self.0.lock();
        if let Some(index) = entries.iter().position(|it| it.id == new.id) {
            let old = &entries[index];
            if (&old.submission.request, old.submission.body)
                != (&new.submission.request, new.submission.body)
            {
                return Err(ErrorKind::Conflict.error(format!(
                    "the key {} was used for another request. Give each its own.",
                    new.id
                )));
            }
            // Only an operation that failed is run again.
            if !matches!(old.outcome.get(), Some(Err(_))) {
                return Ok(old.clone());
            }
            entries.remove(index);
        }
        let (entry, all) = (Arc::new(new), self.0.clone());
        entries.push_front(entry.clone());
        let running = entry.clone();
        tokio::spawn(async move {
            let outcome = work.await;
            running.meter.clear();
            let (mut entries, mut ended) = (all.lock(), 0);
            let _ = running.outcome.set(outcome);
            entries.retain(|it| {
                let is_wanted = it.submission.key.is_some() || it.submission.is_async;
                ended += usize::from(is_wanted && it.outcome.initialized());
                !it.outcome.initialized() || (is_wanted && ended <= REMEMBERED)
            });
        });
        Ok(entry)
    }

    pub fn list(&self) -> Vec<Operation> {
        let entries = self.0.lock().clone();
        entries.iter().map(|entry| entry.describe()).collect()
    }

    /// `interrupted` ends the wait early.
    pub async fn show(
        &self,
        id: &str,
        Wait { wait_ms }: Wait,
        interrupted: impl Future,
    ) -> Result<Operation> {
        let entry = self.0.lock().iter().find(|it| it.id == id).cloned().ok_or_else(|| {
            ErrorKind::NotFound.error(format!("there is no operation {id:?}. The daemon may have restarted; send the request again."))
        })?;
        tokio::select! {
            _ = tokio::time::timeout(Duration::from_millis(wait_ms).min(LONGEST_WAIT), entry.outcome.wait()) => {}
            _ = interrupted => {}
        }
        Ok(entry.describe())
    }
}
