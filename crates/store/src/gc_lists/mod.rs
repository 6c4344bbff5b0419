//! The objects through which writers and the collector coordinate. Both sides use them, so they lie
//! below both.

mod damage;
mod lists;

pub use damage::obsolete_damage_marks;
pub use lists::*;
