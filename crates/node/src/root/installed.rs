//! Which root and which program the system service was installed with.
//!
//! `service setup` writes them into comments of the unit, so that they can be read back without
//! parsing systemd's quoting.

use std::path::PathBuf;

const UNIT: &str = "/etc/systemd/system/mica.service";
const ROOT_PREFIX: &str = "# root: ";
const PROGRAM_PREFIX: &str = "# program: ";

pub fn comments(root: &str, program: &str) -> String {
    format!("{ROOT_PREFIX}\"{root}\"\n{PROGRAM_PREFIX}\"{program}\"\n")
}

pub fn installed_root() -> Option<PathBuf> {
    read_comment(ROOT_PREFIX)
}

pub fn installed_program() -> Option<PathBuf> {
    read_comment(PROGRAM_PREFIX)
}

fn read_comment(prefix: &str) -> Option<PathBuf> {
    let unit = std::fs::read_to_string(UNIT).ok()?;
    let quoted = unit.lines().find_map(|line| line.strip_prefix(prefix))?;
    Some(quoted.strip_prefix('"')?.strip_suffix('"')?.into())
}
