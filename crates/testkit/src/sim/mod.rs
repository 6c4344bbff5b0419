//! A world for the real engine: an SSD that loses and tears writes, a store that fails, and time
//! that passes only when everything waits. All of it follows from one seed.

mod bucket;
mod files;
mod hdd;
mod host;
mod node;

use std::sync::Arc;

pub use bucket::{Faults, LastToken, MemBucket, Order, Request, Verb};
pub use files::Ssd;
pub use hdd::{Hdd, Platters, Traffic};
pub use node::{Options, SimNode, World, name};
use parking_lot::Mutex;

/// The one source of chance in a world.
#[derive(Clone)]
pub struct Dice(Arc<Mutex<fastrand::Rng>>);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(fastrand::Rng::with_seed(seed))))
    }

    pub fn below(&self, bound: u64) -> u64 {
        self.0.lock().u64(..bound)
    }

    pub fn percent(&self, chance: u64) -> bool {
        self.below(100) < chance
    }

    pub fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u64) as usize]
    }
}

/// Runs `scenario` on one thread with the clock paused. It fails rather than hangs.
pub fn simulate<T>(seed: u64, scenario: impl AsyncFnOnce(World) -> T) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    let limit = std::time::Duration::from_secs(400 * 24 * 3600);
    runtime.block_on(async {
        tokio::time::timeout(limit, scenario(World::new(seed).await))
            .await
            .expect("the scenario hangs")
    })
}
