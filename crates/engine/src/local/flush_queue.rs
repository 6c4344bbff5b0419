//! The flushes that wait for the backing. Those that wait together share one commit.

use mica_block::{FlushDone, IoError};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

pub struct FlushQueue {
    /// This is `None` once the disk is detached.
    waiting: Mutex<Option<Vec<FlushDone>>>,
    pushed: Notify,
}

impl FlushQueue {
    pub fn new() -> Self {
        Self { waiting: Mutex::new(Some(Vec::new())), pushed: Notify::new() }
    }

    pub fn push(&self, done: FlushDone) {
        let mut waiting = self.waiting.lock();
        let Some(queue) = &mut *waiting else {
            drop(waiting);
            return done(Err(IoError::Failed));
        };
        queue.push(done);
        self.pushed.notify_one();
    }

    pub async fn push_and_wait(&self) -> Result<(), IoError> {
        let (done, outcome) = oneshot::channel();
        self.push(Box::new(move |outcome| _ = done.send(outcome)));
        outcome.await.unwrap_or(Err(IoError::Failed))
    }

    /// Waits until there are flushes, runs `flush`, and answers those that had come before it.
    pub async fn serve(&self, flush: impl Future<Output = Result<(), IoError>>) {
        let mut count = 0;
        while count == 0 {
            self.pushed.notified().await;
            count = self.waiting.lock().as_ref().map_or(0, Vec::len);
        }
        let outcome = flush.await;
        let served: Vec<_> =
            self.waiting.lock().iter_mut().flat_map(|waiting| waiting.drain(..count)).collect();
        served.into_iter().for_each(|done| done(outcome));
    }

    /// Fails the flushes that wait, and all later ones.
    pub fn close(&self) {
        let waiting = self.waiting.lock().take();
        waiting.into_iter().flatten().for_each(|done| done(Err(IoError::Failed)));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use futures::FutureExt;

    use super::*;

    #[test]
    fn flush_that_arrives_during_a_commit_is_not_answered_by_it() {
        let (queue, (sender, answers)) = (FlushQueue::new(), mpsc::channel());
        let push = |name: &'static str| {
            let sender = sender.clone();
            queue.push(Box::new(move |outcome| _ = sender.send((name, outcome.is_ok()))));
        };
        push("early");
        let commit = async {
            push("late");
            Ok(())
        };
        assert!(queue.serve(commit).now_or_never().is_some());
        queue.close();
        push("closed");
        let answers: Vec<_> = answers.try_iter().collect();
        assert_eq!(answers, [("early", true), ("late", false), ("closed", false)]);
    }
}
