//! A limit on the threads that one source of blocking jobs takes.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Host, Job, Work};

impl dyn Host {
    /// Returns a host that runs at most `threads` blocking jobs at once, and queues the others in
    /// order. So none of its jobs may wait for a later one. Other users of `self` are not held up.
    pub fn limited_to(self: Arc<Self>, threads: usize) -> Arc<dyn Host> {
        let queue = Queue { free_threads: threads, jobs: VecDeque::new() };
        Arc::new(Limited { host: self, queue: Arc::new(Mutex::new(queue)) })
    }
}

struct Limited {
    host: Arc<dyn Host>,
    queue: Arc<Mutex<Queue>>,
}

struct Queue {
    free_threads: usize,
    jobs: VecDeque<Job>,
}

impl Queue {
    /// Returns the job if it may start now.
    fn admit(&mut self, job: Job) -> Option<Job> {
        if self.free_threads == 0 {
            self.jobs.push_back(job);
            return None;
        }
        self.free_threads -= 1;
        Some(job)
    }

    /// Returns the next job for a thread that has finished one.
    fn next_job(&mut self) -> Option<Job> {
        let job = self.jobs.pop_front();
        self.free_threads += usize::from(job.is_none());
        job
    }
}

impl Host for Limited {
    fn wall_ms(&self) -> u64 {
        self.host.wall_ms()
    }

    fn random(&self) -> u64 {
        self.host.random()
    }

    fn start(&self, work: Work, job: Job) {
        if work != Work::Blocking {
            return self.host.start(work, job);
        }
        let Some(first) = self.queue.lock().admit(job) else { return };
        let queue = self.queue.clone();
        let run_all = move || {
            first();
            std::iter::from_fn(|| queue.lock().next_job()).for_each(|job| job());
        };
        self.host.start(work, Box::new(run_all));
    }

    fn cores(&self) -> usize {
        self.host.cores()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::SeqCst;

    use futures::future::join_all;
    use tokio::sync::RwLock;

    use super::*;
    use crate::host::SystemHost;

    #[tokio::test]
    async fn stuck_jobs_hold_only_their_own_threads() {
        let host: Arc<dyn Host> =
            Arc::new(SystemHost::new(tokio::runtime::Handle::current()).unwrap());
        let (stuck, other) = (host.clone().limited_to(3), host.limited_to(1));
        let (device, started) = (Arc::new(RwLock::new(())), Arc::new(AtomicUsize::new(0)));
        let hang = device.try_write().unwrap();
        let request = |_| {
            let (device, started) = (device.clone(), started.clone());
            stuck.run(Work::Blocking, move || {
                started.fetch_add(1, SeqCst);
                drop(device.blocking_read());
            })
        };
        let requests: Vec<_> = (0..1000).map(request).collect();
        while started.load(SeqCst) < 3 {
            other.run(Work::Blocking, || ()).await;
        }
        join_all((0..100).map(|_| other.run(Work::Blocking, || ()))).await;
        assert_eq!(started.load(SeqCst), 3);

        drop(hang);
        join_all(requests).await;
        stuck.run(Work::Blocking, || ()).await;
    }
}
