//! A world for the real engine: an SSD that loses and tears writes, a store and a network that fail, and time
//! that passes only when everything waits. All of it follows from one seed.

mod bucket;
mod dice;
mod files;
mod hdd;
mod host;
mod network;
mod node;
mod ring;
mod seeds;

pub use bucket::{Faults, LastToken, MemBucket, Order, Request, Verb};
pub use dice::Dice;
pub use files::Ssd;
pub use hdd::{Hdd, Platters, Traffic};
pub use network::{Net, NetFaults};
pub use node::{Options, SimNode, World, name};
pub use ring::read_on_ring;
pub use seeds::for_each_seed;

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
