//! Putting the requests of the route table into the audit log. A route needs no code for that.

use std::collections::BTreeMap;

use axum::body::Body;
use axum::extract::Query;
use axum::http::Uri;
use futures::{StreamExt, stream};
use mica_api::{Error, Result};
use serde_json::{Value, json};

use super::table::{Media, Route, Work, read_body};
use crate::audit::{Act, Audit, Begun};

/// A body that is not valid is refused before anything is logged.
pub fn fields_of(body: &[u8]) -> Value {
    serde_json::from_slice(body).unwrap_or_default()
}

pub async fn json(audit: &Audit, act: Act, work: Work<Value>) -> Result<Value> {
    let begun = audit.begin(act).await;
    let outcome = work.await;
    begun.end(outcome.as_ref()).await;
    outcome
}

/// `prepare` parses the request, and returns its work.
pub async fn stream(
    audit: &Audit,
    act: Act,
    (route, uri, body): (&Route, &Uri, Body),
    prepare: impl FnOnce(Body) -> Result<Work<Body>>,
) -> Result<Body> {
    let (request, body) = if matches!(route.body, Some(Media::Json(_))) {
        read_body(body).await.map(|bytes| (fields_of(&bytes), bytes.into()))?
    } else {
        let query = Query::<BTreeMap<String, String>>::try_from_uri(uri);
        (json!(query.map(|it| it.0).ok()), body)
    };
    let work = prepare(body)?;
    let begun = audit.begin(act.asking(request)).await;
    match work.await {
        Ok(lines) if matches!(route.reply, Media::Lines(_)) => Ok(until_last_line(begun, lines)),
        outcome => {
            let error = outcome.as_ref().err().cloned();
            begun.end(error.as_ref().map_or(Ok(&Value::Null), Err)).await;
            outcome
        }
    }
}

/// Work that reports its progress goes on until it sends a line with `done` or `error`.
fn until_last_line(begun: Begun, lines: Body) -> Body {
    let start = (lines.into_data_stream(), Some(begun));
    Body::from_stream(stream::unfold(start, |(mut lines, mut begun)| async move {
        let next = lines.next().await;
        let line = next.iter().flatten().next().map_or(Value::Null, |bytes| fields_of(bytes));
        let error = serde_json::from_value::<Error>(line["error"].clone()).ok();
        let is_last = next.is_none() || error.is_some() || line["done"].is_object();
        if let Some(begun) = begun.take_if(|_| is_last) {
            begun.end(error.as_ref().map_or(Ok(&line["done"]), Err)).await;
        }
        Some((next?, (lines, begun)))
    }))
}
