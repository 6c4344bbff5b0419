//! Errors in what a VMM or its guest sends.

/// An error that stops a queue, or ends the session with a VMM.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("{0}")]
    Invalid(&'static str),
    #[error("an address lies outside of the shared memory")]
    Address(#[from] vm_memory::VolatileMemoryError),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

pub fn require(holds: bool, otherwise: &'static str) -> Result<(), Fault> {
    if holds { Ok(()) } else { Err(Fault::Invalid(otherwise)) }
}
