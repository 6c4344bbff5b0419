//! Whether this machine, and this user, can have the front ends that need the kernel.

use std::fs::File;
use std::io;

use mica_api::ErrorKind;
use mica_api::types::Frontend;
use mica_linux::programs;

use crate::failure::Failure;

/// Checks the ublk, loop or file front end. The error is a clause that says what is missing.
pub async fn probe(frontend: Frontend) -> Result<(), String> {
    if !rustix::process::geteuid().is_root() {
        return Err("only root can make block devices and mounts".into());
    }
    let open = async |path: &str, module: &str| {
        if File::open(path).is_err() {
            let _ = programs::run("modprobe", ["-q", module]).await;
        }
        File::open(path).map(drop).map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound => {
                format!("{path} is missing, which the module {module} provides")
            }
            _ => format!("{path} cannot be opened ({cause})"),
        })
    };
    if frontend == Frontend::Ublk {
        open("/dev/ublk-control", "ublk_drv").await?;
        return mica_ublk::probe()
            .map_err(|cause| format!("ublk needs Linux 6.5 and io_uring ({cause})"));
    }
    open("/dev/fuse", "fuse").await?;
    if frontend == Frontend::File { Ok(()) } else { open("/dev/loop-control", "loop").await }
}

/// Makes the error for a front end that this machine cannot provide.
pub fn refused(message: String) -> Failure {
    Failure::worded(ErrorKind::Refused, |to| {
        format!("{message} See {}.", to.operation("doctor", "POST /v1/doctor"))
    })
}
