//! A ranged GET whose bytes are passed on as they arrive, and that is sent again if it lags.

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use futures::TryStreamExt;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::pace::Pace;
use super::requests::Client;
use crate::Result;
use crate::bucket::BucketError;

/// A GET lags once it has taken this many times its expected time, plus the margin.
const LAG_FACTOR: u32 = 4;
const LAG_MARGIN: Duration = Duration::from_millis(150);

struct Download<'a> {
    client: &'a Client,
    key: &'a str,
    /// The bytes that `sink` has not received yet.
    remaining: Mutex<Range<u64>>,
    sink: &'a (dyn Fn(Bytes) + Sync),
}

impl Client {
    pub fn pace(&self) -> Pace {
        self.estimator().pace()
    }

    /// Gives `sink` each byte once, in order. It gets fewer if the object ends early.
    pub async fn download(
        &self,
        key: &str,
        range: Range<u64>,
        sink: &(dyn Fn(Bytes) + Sync),
    ) -> Result<()> {
        let bytes = range.end - range.start;
        let download = Download { client: self, key, remaining: Mutex::new(range), sink };
        let get = || self.request(key, self.down(), bytes, || download.attempt());
        let hedge = async {
            self.until_lagging().await;
            let is_allowed = self.estimator().take_hedge();
            if !is_allowed || get().await.is_err() {
                std::future::pending().await
            }
        };
        tokio::select! {
            biased;
            outcome = get() => outcome,
            () = hedge => Ok(()),
        }
    }

    /// Waits until a GET that starts now is late. Other transfers on the link extend its deadline.
    async fn until_lagging(&self) {
        let (began, pace, mut shared_bytes) = (Instant::now(), self.pace(), 0);
        loop {
            shared_bytes = self.down().in_flight_bytes().max(shared_bytes);
            let limit = LAG_MARGIN + LAG_FACTOR * (pace.latency + pace.time_for(shared_bytes));
            match limit.checked_sub(began.elapsed()).filter(|left| !left.is_zero()) {
                Some(left) => sleep(left.min(LAG_MARGIN + limit / 8)).await,
                None => return,
            }
        }
    }
}

impl Download<'_> {
    /// Requests only the bytes that no other attempt has delivered yet.
    async fn attempt(&self) -> Result<(), BucketError> {
        let (asked, sent) = (self.remaining.lock().clone(), Instant::now());
        if asked.is_empty() {
            return Ok(());
        }
        let mut body = self.client.bucket().stream(self.key, asked.clone()).await?;
        let under_way = {
            let mut estimator = self.client.estimator();
            estimator.record_reply(asked.end - asked.start, sent.elapsed());
            Instant::now().min(sent + estimator.pace().latency)
        };
        let mut at = asked.start;
        while let Some(part) = body.try_next().await? {
            let shared_bytes = self.client.down().in_flight_bytes();
            self.client.estimator().record_arrival(part.len() as u64, under_way, shared_bytes);
            let (mut remaining, end) =
                (self.remaining.lock(), asked.end.min(at + part.len() as u64));
            if end > remaining.start {
                (self.sink)(part.slice((remaining.start - at) as usize..(end - at) as usize));
                remaining.start = end;
            }
            at = end;
        }
        Ok(())
    }
}
