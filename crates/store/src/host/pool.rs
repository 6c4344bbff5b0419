//! The threads for jobs that block.
//!
//! Every job gets a thread at once, so no job waits behind one that is stuck, and jobs that wait
//! for each other cannot run out of threads. Whoever may start many jobs limits its own.
//!
//! A job goes to the thread that has been idle for the shortest time, so that the threads of a burst
//! end soon after it. tokio's pool takes its threads in turn, and so a light load keeps them all.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, mpsc};
use std::thread::Builder;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::runtime::Handle;

type Job = Box<dyn FnOnce() + Send>;

pub struct Pool {
    /// Jobs may start tasks on it.
    runtime: Handle,
    /// A thread ends once it has been idle for this long.
    keep_alive: Duration,
    /// One thread starts all others, because a thread inherits the capabilities and the priority of
    /// its parent. Jobs also come from threads that have given some up, such as ublk's.
    ask_for_thread: mpsc::Sender<()>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    /// What each idle thread waits on. The one that became idle last is at the end.
    idle: Vec<Arc<Condvar>>,
    threads: usize,
}

impl Pool {
    /// Starts with one thread, and always keeps one. So jobs run even if the kernel refuses more.
    pub fn new(runtime: Handle, keep_alive: Duration) -> io::Result<Arc<Self>> {
        let (ask_for_thread, requests) = mpsc::channel();
        let pool = Arc::new(Self { runtime, keep_alive, ask_for_thread, state: Mutex::default() });
        pool.add_thread()?;
        let growing = pool.clone();
        let grow = move || {
            // If the kernel refuses, the next thread that finishes its job takes the waiting one.
            let needed = requests.iter().filter(|()| !growing.state.lock().jobs.is_empty());
            needed.for_each(|()| _ = growing.add_thread());
        };
        Builder::new().name("mica-spawner".into()).spawn(grow)?;
        Ok(pool)
    }

    pub fn start(&self, job: Job) {
        let mut state = self.state.lock();
        state.jobs.push_back(job);
        let idle = state.idle.pop();
        drop(state);
        match idle {
            Some(wake) => _ = wake.notify_one(),
            None => _ = self.ask_for_thread.send(()),
        }
    }

    fn add_thread(self: &Arc<Self>) -> io::Result<()> {
        let pool = self.clone();
        Builder::new().name("mica-blocking".into()).spawn(move || pool.work()).map(drop)
    }

    fn work(&self) {
        let (_context, wake) = (self.runtime.enter(), Arc::new(Condvar::new()));
        let mut state = self.state.lock();
        state.threads += 1;
        loop {
            while let Some(job) = state.jobs.pop_front() {
                MutexGuard::unlocked(&mut state, job);
            }
            state.idle.push(wake.clone());
            wake.wait_for(&mut state, self.keep_alive);
            // A thread that is no longer listed has been given a job, even if its time is up too.
            if let Some(at) = state.idle.iter().rposition(|other| Arc::ptr_eq(other, &wake)) {
                state.idle.remove(at);
                if state.threads > 1 {
                    state.threads -= 1;
                    return;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    const PATIENCE: Duration = Duration::from_secs(30);

    #[tokio::test]
    async fn jobs_may_wait_for_each_other_and_their_threads_end_under_a_light_load() {
        let pool = Pool::new(Handle::current(), Duration::from_millis(500)).unwrap();
        let (all_run, (done, finished)) = (Arc::new(Barrier::new(40)), mpsc::channel());
        for _ in 0..40 {
            let (all_run, done) = (all_run.clone(), done.clone());
            pool.start(Box::new(move || done.send(_ = all_run.wait()).unwrap()));
        }
        (0..40).for_each(|_| finished.recv_timeout(PATIENCE).unwrap());

        // At this rate, threads that were taken in turn would each get a job in time.
        let is_small_again = (0..5000).any(|_| {
            let done = done.clone();
            pool.start(Box::new(move || done.send(()).unwrap()));
            finished.recv_timeout(PATIENCE).unwrap();
            std::thread::sleep(Duration::from_millis(1));
            pool.state.lock().threads <= 2
        });
        assert!(is_small_again);
    }

    #[tokio::test]
    async fn threads_inherit_nothing_from_whoever_starts_a_job() {
        let niceness = || rustix::process::getpriority_process(None).unwrap();
        let pool = Pool::new(Handle::current(), PATIENCE).unwrap();
        let (all_run, (done, finished)) = (Arc::new(Barrier::new(4)), mpsc::channel());
        std::thread::spawn(move || {
            rustix::process::nice(1).unwrap();
            for _ in 0..4 {
                let (all_run, done) = (all_run.clone(), done.clone());
                pool.start(Box::new(move || {
                    all_run.wait();
                    done.send(niceness()).unwrap();
                }));
            }
        });
        (0..4).for_each(|_| assert_eq!(finished.recv_timeout(PATIENCE), Ok(niceness())));
    }
}
