//! The audit log: who has asked for each change, and how that ended.
//!
//! A request gets a line before it begins, which is synced, and another when it ends. If a line
//! cannot be written, it goes to the daemon's log and the request goes ahead, because a deletion
//! has to work on a full SSD.

pub mod callers;
mod file;
mod redact;

use std::sync::Arc;
use std::time::Duration;

use file::AuditFile;
use mica_api::types::{AuditCaller, AuditEntry, AuditOutcome, AuditQuery, time};
use mica_api::{Error, Result};
use mica_linux::accounts::user_name;
use mica_store::host::{Host, Work};
use serde_json::Value;

use crate::failure::{Audience, Failure};
use crate::root::Root;

const MAX_THREADS: usize = 16;
const DEFAULT_LIMIT: u16 = 100;
/// A reply waits this long for its line, which is written either way.
const END_PATIENCE: Duration = Duration::from_millis(100);

pub struct Audit {
    file: AuditFile,
    host: Arc<dyn Host>,
}

/// What someone has asked for. `request` may still hold secrets.
pub struct Act {
    pub caller: AuditCaller,
    pub action: String,
    pub target: String,
    pub request: Value,
}

/// A request whose first line is written. Dropping it logs that the request was interrupted.
pub struct Begun {
    entry: Option<AuditEntry>,
    file: AuditFile,
    host: Arc<dyn Host>,
}

impl Act {
    pub fn new(caller: AuditCaller, action: impl ToString, target: impl ToString) -> Self {
        Self {
            caller,
            action: action.to_string(),
            target: target.to_string(),
            request: Value::Null,
        }
    }

    pub fn asking(self, request: Value) -> Self {
        Self { request, ..self }
    }
}

impl Audit {
    pub fn new(root: &Root, host: Arc<dyn Host>) -> Self {
        Self { file: AuditFile(root.audit_log()), host: host.limited_to(MAX_THREADS) }
    }

    pub async fn begin(&self, Act { caller, action, target, request }: Act) -> Begun {
        let mut entry = AuditEntry {
            time: time(self.host.wall_ms()),
            id: format!("{:016x}", self.host.random()),
            outcome: AuditOutcome::Begun,
            action,
            target: Some(redact::text(&target)).filter(|it| !it.is_empty()),
            caller,
            request: redact::request(request),
            result: None,
            error: None,
        };
        let file = self.file.clone();
        let write = move || {
            entry.caller.user = entry.caller.uid.and_then(user_name);
            file.append(&entry);
            entry
        };
        let entry = Some(self.host.run(Work::Blocking, write).await);
        Begun { entry, file: self.file.clone(), host: self.host.clone() }
    }

    /// Logs `work`, which must not have started, and leaves out its result.
    pub async fn record<T, E: Clone + Into<Failure>>(
        &self,
        act: Act,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        let begun = self.begin(act).await;
        let outcome = work.await;
        let error =
            outcome.as_ref().err().map(|it| it.clone().into().to_error(Audience::CommandLine));
        begun.end(error.as_ref().map_or(Ok(&Value::Null), Err)).await;
        outcome
    }

    /// Returns the last line of each of the newest requests, from old to new.
    pub async fn read(&self, AuditQuery { name, limit }: AuditQuery) -> Result<Vec<AuditEntry>> {
        let (file, limit) = (self.file.clone(), limit.unwrap_or(DEFAULT_LIMIT).into());
        let is_wanted = move |entry: &AuditEntry| {
            let Some(name) = name.as_deref() else { return true };
            let fields =
                entry.request.iter().filter_map(Value::as_object).flat_map(|it| it.values());
            entry
                .target
                .as_deref()
                .into_iter()
                .chain(fields.filter_map(Value::as_str))
                .any(|it| it == name)
        };
        self.host.run(Work::Blocking, move || file.newest(limit, is_wanted)).await
    }
}

impl Begun {
    pub async fn end(mut self, outcome: Result<&Value, &Error>) {
        let Some(entry) = self.entry.take() else { return };
        let entry = match outcome {
            Ok(reply) => AuditEntry { result: redact::reply(reply), ..entry },
            Err(error) => {
                AuditEntry { error: Some(error.kind.error(redact::text(&error.message))), ..entry }
            }
        };
        let outcome = if outcome.is_ok() { AuditOutcome::Done } else { AuditOutcome::Failed };
        let _ = tokio::time::timeout(END_PATIENCE, self.write(entry, outcome)).await;
    }

    /// The line is written even if the future is dropped.
    fn write(&self, entry: AuditEntry, outcome: AuditOutcome) -> impl Future<Output = ()> + use<> {
        let (file, time) = (self.file.clone(), time(self.host.wall_ms()));
        self.host.run(Work::Blocking, move || file.append(&AuditEntry { time, outcome, ..entry }))
    }
}

impl Drop for Begun {
    fn drop(&mut self) {
        if let Some(entry) = self.entry.take() {
            drop(self.write(entry, AuditOutcome::Interrupted));
        }
    }
}
