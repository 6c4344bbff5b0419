//! Boot profiles and hot sets: copies of what an image's forks read at first, or of what a disk has
//! read lately, in the order of those reads.

mod hot_set;
mod image;
mod policy;
mod reads;
mod save;
mod stream;

pub use image::{Image, Profiles};
pub use reads::{Reads, ReadsByDisk};
