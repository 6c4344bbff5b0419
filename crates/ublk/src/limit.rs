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
    raise(refusal, devices, limit, |raised| fs::write(PARAMETER, raised.to_string()))?;
    add()
}

/// Makes room for more devices through `write`, if the limit is what caused the `refusal`.
fn raise(
    refusal: io::Error,
    devices: u32,
    limit: Option<u32>,
    write: impl FnOnce(u32) -> io::Result<()>,
) -> io::Result<()> {
    // The same error also comes from a security module.
    let Some(limit) = limit.filter(|limit| devices >= *limit) else { return Err(refusal) };
    let raised = devices + STEP;
    write(raised).map_err(|cause| {
        io::Error::other(format!(
            "the kernel allows {limit} devices, and {PARAMETER} cannot be raised ({cause}). Boot with ublk_drv.ublks_max={raised} or more"
        ))
    })?;
    tracing::info!("raised {PARAMETER} from {limit} to {raised}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limit_that_is_used_up_is_raised_or_named() {
        let (refusal, mut written) = (|| io::Error::from(Errno::ACCESS), None);
        raise(refusal(), 64, Some(64), |raised| Ok(_ = written.replace(raised))).unwrap();
        assert_eq!(written, Some(128));
        let error = raise(refusal(), 64, Some(64), |_| Err(Errno::ROFS.into())).unwrap_err();
        assert!(error.to_string().contains("ublk_drv.ublks_max=128"), "{error}");
        let error = raise(refusal(), 63, Some(64), |_| Ok(())).unwrap_err();
        assert_eq!(Errno::from_io_error(&error), Some(Errno::ACCESS));
    }
}
