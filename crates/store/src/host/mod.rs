//! The clock, randomness and threads, as a parameter. Timers are tokio's, which a simulation pauses.

mod limit;
mod pool;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use mica_format::Id;
use parking_lot::{Condvar, Mutex};
use pool::Pool;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

pub type Job = Box<dyn FnOnce() + Send>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// Waits for the SSD, while a guest may be waiting for it. Each such job takes a thread, so a
    /// source of many starts them through `limited_to`.
    Blocking,
    /// Hashes and compresses, and gives way to guests.
    Background,
}

pub trait Host: Send + Sync + 'static {
    /// Returns the milliseconds since 1970.
    fn wall_ms(&self) -> u64;
    fn random(&self) -> u64;
    /// Starts `job` on another thread.
    fn start(&self, work: Work, job: Job);
    /// How many background jobs can run at once.
    fn cores(&self) -> usize;
}

impl dyn Host {
    /// Starts `job` now. It runs to its end even if the returned future is dropped.
    pub fn run<T, F>(&self, work: Work, job: F) -> impl Future<Output = T> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce() -> T + Send + 'static,
    {
        let (sender, receiver) = oneshot::channel();
        self.start(work, Box::new(move || drop(sender.send(job()))));
        async move {
            match receiver.await {
                Ok(result) => result,
                // Jobs are dropped only by a host that is shutting down, along with this task.
                Err(_) => std::future::pending().await,
            }
        }
    }

    pub fn new_id(&self) -> Id {
        Id((u128::from(self.random()) << 64 | u128::from(self.random())).to_be_bytes())
    }

    /// Returns a random time between half of `pause` and all of it.
    pub fn jitter(&self, pause: Duration) -> Duration {
        pause.mul_f64(0.5 + (self.random() % 1024) as f64 / 2048.0)
    }
}

/// The real machine's clock, randomness and threads.
pub struct SystemHost {
    blocking: Arc<Pool>,
    background: Arc<Backlog>,
    cores: usize,
}

#[derive(Default)]
struct Backlog {
    jobs: Mutex<VecDeque<Job>>,
    filled: Condvar,
}

impl SystemHost {
    const KEEP_ALIVE: Duration = Duration::from_secs(10);

    /// Starts the background threads, which last as long as the process.
    pub fn new(runtime: Handle) -> std::io::Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let background = Arc::new(Backlog::default());
        for _ in 0..cores {
            let backlog = background.clone();
            std::thread::Builder::new().name("mica-encode".into()).spawn(move || backlog.work())?;
        }
        Ok(Self { blocking: Pool::new(runtime, Self::KEEP_ALIVE)?, background, cores })
    }
}

impl Backlog {
    /// Leaves a tenth of a busy core to checkpoints, so that they never starve.
    const NICENESS: i32 = 10;

    fn work(&self) {
        // On Linux this affects only the calling thread. If it fails, guests are merely slower.
        let _ = rustix::process::nice(Self::NICENESS);
        loop {
            let mut jobs = self.jobs.lock();
            self.filled.wait_while(&mut jobs, |jobs| jobs.is_empty());
            let job = jobs.pop_front();
            drop(jobs);
            job.into_iter().for_each(|job| job());
        }
    }
}

#[expect(clippy::disallowed_methods, reason = "this is where the real clock and entropy come in")]
impl Host for SystemHost {
    fn wall_ms(&self) -> u64 {
        SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64
    }

    fn random(&self) -> u64 {
        getrandom::u64().expect("the kernel has randomness")
    }

    fn start(&self, work: Work, job: Job) {
        match work {
            Work::Blocking => self.blocking.start(job),
            Work::Background => {
                self.background.jobs.lock().push_back(job);
                self.background.filled.notify_one();
            }
        }
    }

    fn cores(&self) -> usize {
        self.cores
    }
}
