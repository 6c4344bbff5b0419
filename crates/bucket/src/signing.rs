//! Signing an upload hashes all of it. That is a checkpoint's work, which has to give way to guests.

use std::sync::Arc;

use bytes::Bytes;
use futures::FutureExt;
use mica_store::bucket::{Bucket, BucketError};
use mica_store::host::{Host, Work};
use tokio::runtime::Handle;

/// A smaller upload is hashed in less time than it takes to wake another thread.
const MIN_BYTES: usize = 256 << 10;

/// Polls the upload once on a background thread. A client that has its credentials signs during
/// that first poll.
pub async fn put(
    host: &(dyn Host + 'static),
    client: Arc<dyn Bucket>,
    key: String,
    bytes: Bytes,
) -> Result<(), BucketError> {
    if bytes.len() < MIN_BYTES {
        return client.put(&key, bytes).await;
    }
    let (mut put, runtime) =
        (async move { client.put(&key, bytes).await }.boxed(), Handle::current());
    let begin = move || {
        let _entered = runtime.enter();
        (&mut put).now_or_never().ok_or(put)
    };
    match host.run(Work::Background, begin).await {
        Ok(outcome) => outcome,
        Err(unfinished) => unfinished.await,
    }
}
