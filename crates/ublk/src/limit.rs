//! The driver's limit on the number of devices. Before Linux 6.15 it applies to root too, and is
//! 64.

use std::{fs, io};

use parking_lot::Mutex;
use rustix::io::Errno;

const PARAMETER: &str = "/sys/module/ublk_drv/parameters/ublks_max";
const STEP: u32 = 64;

/// Runs `add`. If the driver refuses it for the limit, this raises the limit and runs it again.
pub fn add_raising_limit(mut add: impl FnMut() -> io::Result<()>) -> io::Result<()> {
    // Otherwise other threads could use up the room that this one has made.
    static ADDING: Mutex<()> = Mutex::new(());
    let _adding = ADDING.lock();
    let refusal = match add() {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::ACCESS) => error,
        outcome => return outcome,
    };
    let devices = fs::read_dir("/sys/class/ublk-char").map_or(0, Iterator::count) as u32;
    let limit = fs::read_to_string(PARAMETER).ok().and_then(|text| text.trim().parse::<u32>().ok());
    // The same error also comes from a security module.
    let Some(limit) = limit.filter(|limit| devices >= *limit) else { return Err(refusal) };
    let raised = devices + STEP;
    fs::write(PARAMETER, raised.to_string()).map_err(|cause| {
        io::Error::other(format!(
            "the kernel allows {limit} devices, and {PARAMETER} cannot be raised ({cause}). Boot with ublk_drv.ublks_max={raised} or more"
        ))
    })?;
    tracing::info!("raised {PARAMETER} from {limit} to {raised}");
    add()
}
