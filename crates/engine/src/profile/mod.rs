//! Boot profiles: copies of what an image's forks read at first, in the order in which they do.

mod image;
mod policy;
mod save;
mod stream;

pub use image::{Image, Profiles};
