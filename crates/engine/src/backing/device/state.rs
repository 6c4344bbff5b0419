//! The part of a disk's state that describes its device.

use crate::Result;
use crate::local::LocalDisk;
use crate::state::DeviceState;

pub fn read_state<T: Default>(local: &LocalDisk, read: impl FnOnce(&DeviceState) -> T) -> T {
    local.state.get().device.as_ref().map(read).unwrap_or_default()
}

pub async fn update_state(
    local: &LocalDisk,
    change: impl FnOnce(&mut DeviceState) + Send + 'static,
) -> Result<()> {
    local.state.update(|state| state.device.as_mut().map_or((), change)).await
}
