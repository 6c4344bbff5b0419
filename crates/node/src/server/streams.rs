//! The bodies that stream: images, and lines of JSON.

use std::convert::Infallible;

use axum::body::Body;
use futures::{StreamExt, stream};
use mica_api::image::{self, Piece};
use mica_api::types::{ExportOptions, ImportOptions, Warm, Warmed, Warming};
use mica_engine::{WarmOptions, Warmth};
use mica_store::Subject;
use serde::Serialize;
use tokio::sync::mpsc;

use super::call::Call;
use crate::catalog::changes;
use crate::failure::{Failure, Result};

pub fn lines<T: Serialize + Send + 'static>(mut values: mpsc::Receiver<T>) -> Body {
    let encode =
        |value: T| Ok::<_, Infallible>(serde_json::to_string(&value).unwrap_or_default() + "\n");
    Body::from_stream(stream::poll_fn(move |task| values.poll_recv(task).map(|it| it.map(encode))))
}

pub async fn import(call: Call, options: ImportOptions, body: Body) -> Result<Body> {
    let mut reader = image::Reader::new(body.into_data_stream());
    let imported = call.catalog.import(&call.name()?, options, &mut reader).await;
    tokio::spawn(reader.drain());
    Ok(serde_json::to_vec(&call.describe(imported).await?).unwrap_or_default().into())
}

pub async fn export(call: Call, options: ExportOptions, _: Body) -> Result<Body> {
    let export = changes::export(&*call.storage.engine().await, &call.name()?, options).await?;
    let to = call.audience;
    let data = export.data.map(move |data| match data {
        Ok((offset, bytes)) => Ok(Piece::Data { offset, bytes }),
        Err(error) => Err(Failure::from(error).to_error(to)),
    });
    let pieces = data.chain(stream::iter([Ok(Piece::End { size: export.size_bytes })]));
    // The stream ends at an error, so that the piece which marks a whole image never follows one.
    let until_error = pieces.scan(false, |failed, piece| {
        std::future::ready((!std::mem::replace(failed, piece.is_err())).then_some(piece))
    });
    Ok(Body::from_stream(
        until_error.flat_map(|piece| stream::iter(image::encode(piece).map(Ok::<_, Infallible>))),
    ))
}

/// Unlike other requests, a warm-up stops when its caller goes away.
pub fn warm(subject: Subject, call: Call, Warm { profile, pin }: Warm) -> Body {
    let (sender, receiver) = mpsc::channel(16);
    tokio::spawn(async move {
        let describe = |Warmth { total_bytes, cached_bytes }| Warmed {
            name: subject.name.to_string(),
            total_bytes,
            cached_bytes,
            pinned: pin,
        };
        let report = |warmth| drop(sender.try_send(Warming::Progress(describe(warmth))));
        let engine = call.storage.engine().await;
        let outcome = tokio::select! {
            outcome = engine.warm(&subject, WarmOptions { profile, pin }, &report) => outcome,
            () = sender.closed() => return,
        };
        let last = match outcome {
            Ok(warmth) => Warming::Done(describe(warmth)),
            Err(error) => Warming::Error(Failure::from(error).to_error(call.audience)),
        };
        let _ = sender.send(last).await;
    });
    lines(receiver)
}
