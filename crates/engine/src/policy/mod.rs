//! The policies that decide what the cache takes, and when a device is cleaned.

pub(crate) mod admission;
mod caching;
mod class_csv;
mod classes;

pub use caching::{Caching, Cleaning, Cutoff, Mode};
pub use classes::{Class, Classes, MAX_CLASSES};
