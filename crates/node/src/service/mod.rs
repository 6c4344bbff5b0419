//! The daemon as a process: how one is started, replaced, and installed as a system service.

#[doc(hidden)]
pub mod copy_timer;
mod invocation;
pub mod setup;
pub mod succession;
#[doc(hidden)]
pub mod supervisor;
pub mod systemd;

pub use invocation::Invocation;
