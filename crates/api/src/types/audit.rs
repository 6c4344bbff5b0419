//! The audit log.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Error;

/// A line of the audit log. A request has one when it begins, and another when it ends.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct AuditEntry {
    pub time: String,
    /// Both lines of a request have the same.
    pub id: String,
    pub outcome: AuditOutcome,
    /// For a route, this is its id in the OpenAPI document.
    pub action: String,
    /// The disk, the snapshot or whatever else the route's path names.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
    pub caller: AuditCaller,
    /// The request's fields, without secrets.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<Value>,
    /// The main fields of the reply.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub result: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Error>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum AuditOutcome {
    /// Without a later line, it is still running, or its process has died.
    Begun,
    Done,
    Failed,
    /// It was given up before its end, and may have been carried out in part.
    Interrupted,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct AuditCaller {
    /// `api`, `volume-plugin`, `peer`, `daemon`, or `command` for one that needs no daemon.
    pub via: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uid: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// The user who has logged in, which sudo does not change.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub login_uid: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub program: Option<String>,
    /// The name of the process that has started the program, such as a script.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent: Option<String>,
    /// The id of the peer that has passed the request on. Its own log has the user.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    /// Why the daemon has acted by itself, such as `expiry`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AuditQuery {
    /// Lists only the requests that name this disk or snapshot.
    pub name: Option<String>,
    /// Lists the newest so many. The default is 100.
    #[schemars(range(min = 0, max = 65_535))]
    pub limit: Option<u16>,
}
