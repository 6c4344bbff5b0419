//! Creating a volume: an empty one, the restore of a snapshot, or a clone.

use mica_api::Name;
use mica_api::types::{Committed, CreateDisk, Filesystem, Info};
use tonic::Status;

use crate::access::{Access, Sharing};
use crate::capacity::Capacity;
use crate::daemon::{Daemon, Space, status_of};
use crate::parameters::{Parameters, filesystem_of, label};
use crate::spec::*;
use crate::{Result, names};

pub async fn volume(daemon: Daemon, request: CreateVolumeRequest) -> Result<CreateVolumeResponse> {
    let name = names::mapped(names::required("name", &request.name)?);
    let plan = Plan::parse(&request)?;
    // A repeat has to succeed even if the source has been deleted since.
    let disk = match daemon.find(Space::Disks, &name).await? {
        Some(disk) => disk,
        None => daemon.create(Space::Disks, &name, &plan.to_request(&daemon).await?).await?,
    };
    // A disk that someone else has made must not become a volume, which the orchestrator may delete.
    if disk.labels.get(label::REQUEST) != Some(&plan.digest) || !plan.capacity.allows(disk.size) {
        return Err(Status::already_exists(format!(
            "disk \"{name}\" exists, and was not made with this size, this source and these parameters. Choose another name."
        )));
    }
    let content_source = request.volume_content_source;
    Ok(CreateVolumeResponse { volume: Some(Volume { content_source, ..describe(&disk) }) })
}

pub fn describe(disk: &Info) -> Volume {
    Volume { capacity_bytes: disk.size as i64, volume_id: disk.name.clone(), ..Volume::default() }
}

struct Plan {
    capacity: Capacity,
    parameters: Parameters,
    is_mounted: bool,
    migrates: bool,
    source: Option<(Space, Name)>,
    digest: String,
}

impl Plan {
    fn parse(request: &CreateVolumeRequest) -> Result<Self> {
        let accesses = Access::parse_all(&request.volume_capabilities)?;
        if accesses.is_empty() {
            return Err(Status::invalid_argument("volume_capabilities is missing."));
        }
        let pairs = request.parameters.iter().chain(&request.mutable_parameters);
        let mut parameters = Parameters::parse(pairs)?;
        for wanted in accesses.iter().filter_map(Access::filesystem) {
            check_same_filesystem(*parameters.filesystem.get_or_insert(wanted), wanted)?;
        }
        let source = request.volume_content_source.as_ref().map(parse_source).transpose()?;
        let origin = source.as_ref().map(|(space, name)| format!("{space}/{name}"));
        let settings = parameters.to_settings();
        let pairs = settings.iter().flat_map(|(key, value)| [key.as_str(), value]);
        let first = [request.name.as_str(), origin.as_deref().unwrap_or_default()];
        Ok(Self {
            capacity: Capacity::parse(request.capacity_range.as_ref())?,
            is_mounted: accesses.iter().any(|it| it.mount.is_some()),
            migrates: accesses.iter().any(|it| it.sharing == Sharing::Migration),
            digest: names::digest(first.into_iter().chain(pairs)),
            parameters,
            source,
        })
    }

    async fn to_request(&self, daemon: &Daemon) -> Result<CreateDisk> {
        let mut request = CreateDisk {
            settings: self.parameters.to_settings(),
            labels: [(label::REQUEST.into(), self.digest.clone())].into(),
            ..CreateDisk::default()
        };
        request.labels.extend(self.migrates.then(|| (label::MIGRATES.into(), "true".into())));
        let Some((space, name)) = &self.source else {
            let filesystem =
                self.is_mounted.then(|| self.parameters.filesystem.unwrap_or_default());
            return Ok(CreateDisk { size: Some(self.capacity.for_new(filesystem)?), ..request });
        };
        let source = daemon.show(*space, name).await?;
        request.size = Some(self.capacity.at_least(source.size)?);
        if let Some((wanted, found)) = self.parameters.filesystem.zip(filesystem_of(&source)) {
            check_same_filesystem(found, wanted)?;
        }
        if let Space::Snapshots = space {
            return Ok(CreateDisk { from_snapshot: Some(source.name), ..request });
        }
        if source.owner.is_some() {
            // A fork settles for the last commit if the owner cannot be asked. A sync fails instead.
            daemon.on_disk::<Committed>(name, "sync", &()).await.map_err(status_of)?;
        }
        Ok(CreateDisk { from_disk: Some(source.name), ..request })
    }
}

fn parse_source(source: &VolumeContentSource) -> Result<(Space, Name)> {
    match (&source.snapshot, &source.volume) {
        (Some(it), None) => {
            Ok((Space::Snapshots, names::existing("snapshot_id", &it.snapshot_id)?))
        }
        (None, Some(it)) => Ok((Space::Disks, names::existing("volume_id", &it.volume_id)?)),
        _ => Err(Status::invalid_argument("a source needs exactly one of snapshot and volume.")),
    }
}

pub fn check_same_filesystem(chosen: Filesystem, wanted: Filesystem) -> Result<()> {
    if chosen != wanted {
        return Err(Status::invalid_argument(format!(
            "the volume cannot have both {chosen} and {wanted}. Its fs, its filesystem type and its source have to agree."
        )));
    }
    Ok(())
}
