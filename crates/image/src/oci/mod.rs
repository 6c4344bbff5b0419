//! OCI and Docker images: applying the layers of one from a folder, a tar file or a registry.

mod archive;
mod checked;
mod login;
mod manifest;
mod platform;
mod registry;
mod source;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use archive::Archive;
use checked::Checked;
use manifest::{Config, Descriptor, Document, Saved, choose_named, parse};
use platform::WantedPlatform;
use source::{Blobs, Files, Layout, MANIFEST, SkopeoDir};

use crate::stream;
use crate::tar::Unpacker;
use crate::tree::Tree;
use crate::{Error, ErrorKind, Options, Result};

const MAX_NESTED_INDEXES: usize = 8;
const MAX_ENCLOSING_FOLDERS: usize = 16;
const INDEX: &str = "index.json";
const SKOPEO_VERSION: &[u8] = b"Directory Transport Version:";

/// The ways to keep images in a folder or a tar file.
enum Form {
    Layout,
    /// What `skopeo copy` writes to `dir:`.
    SkopeoDir,
    DockerSave(Vec<Saved>),
}

impl Form {
    /// Returns `None` if the files are not an image.
    fn of(files: &dyn Files) -> Option<Self> {
        if files.has("oci-layout") {
            return Some(Self::Layout);
        }
        if !files.has(MANIFEST) {
            return None;
        }
        let mut version = [0; SKOPEO_VERSION.len()];
        if files.has("version")
            && files.open("version").is_ok_and(|mut it| it.read_exact(&mut version).is_ok())
            && version == SKOPEO_VERSION
        {
            return Some(Self::SkopeoDir);
        }
        let images: Vec<Saved> = parse(files.open(MANIFEST).ok()?, MANIFEST).ok()?;
        (!images.is_empty()).then_some(Self::DockerSave(images))
    }
}

pub fn is_image(folder: &Path) -> bool {
    Form::of(&folder).is_some()
}

/// Returns `None` if the folder holds no image.
pub fn read_folder(
    folder: &Path,
    tag: Option<&str>,
    options: &Options,
    warnings: &mut Vec<String>,
) -> Result<Option<Tree>> {
    let read = |form| ImageReader::new(options, warnings)?.read_files(&folder, form, folder, tag);
    Form::of(&folder).map(read).transpose()
}

/// Returns `None` if the tar file is not an image archive.
pub fn read_archive(
    file: &File,
    path: &Path,
    tag: Option<&str>,
    options: &Options,
    warnings: &mut Vec<String>,
) -> Result<Option<Tree>> {
    let mut archive = Archive::index(file).map_err(Error::reading(path))?;
    let (mut form, has_only_blobs) = (Form::of(&archive), archive.has_only_blobs());
    // `tar cf image.tar path/to/image` puts the image below its folders.
    for _ in 0..MAX_ENCLOSING_FOLDERS {
        if form.is_some() || !archive.descend() {
            break;
        }
        form = Form::of(&archive);
    }
    match form {
        Some(form) => {
            ImageReader::new(options, warnings)?.read_files(&archive, form, path, tag).map(Some)
        }
        None if has_only_blobs => {
            Err(Error::damaged(path.display(), "it has an image's layers, but no valid manifest"))
        }
        None if tag.is_some() => Err(Error::has_no_tags(path)),
        None => Ok(None),
    }
}

pub fn pull(reference: &str, options: &Options, warnings: &mut Vec<String>) -> Result<Tree> {
    let mut reading = ImageReader::new(options, warnings)?;
    (options.report)(format!("Asking for {reference}"));
    let (registry, top) = registry::Registry::open(reference)?;
    reading.read_image(&registry, parse(&top[..], reference)?, None)?;
    reading.finish()
}

/// Reads one image into a tree.
struct ImageReader<'a> {
    wanted: WantedPlatform,
    report: &'a dyn Fn(String),
    warnings: &'a mut Vec<String>,
    unpacker: Unpacker,
}

impl<'a> ImageReader<'a> {
    fn new(options: &Options<'a>, warnings: &'a mut Vec<String>) -> Result<Self> {
        let wanted = WantedPlatform::new(options.platform)?;
        Ok(Self { wanted, report: options.report, warnings, unpacker: Unpacker::new()? })
    }

    fn read_files(
        mut self,
        files: &dyn Files,
        form: Form,
        path: &Path,
        tag: Option<&str>,
    ) -> Result<Tree> {
        let document = |name| parse(files.open(name)?, name);
        match form {
            Form::Layout => self.read_image(&Layout(files), document(INDEX)?, tag),
            Form::SkopeoDir if tag.is_some() => {
                Err(Error::usage(path, "holds one image, which has no tag. Leave the tag out."))
            }
            Form::SkopeoDir => self.read_image(&SkopeoDir(files), document(MANIFEST)?, None),
            Form::DockerSave(images) => self.read_saved(files, images, tag),
        }?;
        self.finish()
    }

    fn read_saved(
        &mut self,
        files: &dyn Files,
        images: Vec<Saved>,
        tag: Option<&str>,
    ) -> Result<()> {
        let names = |image: &Saved| image.repo_tags.clone().unwrap_or_default();
        let Saved { config, layers, .. } = choose_named(images, tag, names)?.swap_remove(0);
        let config: Config = parse(files.open(&config)?, &config)?;
        self.warnings.extend(self.wanted.check(&config.platform)?);
        for (number, path) in layers.iter().enumerate() {
            (self.report)(format!("Reading layer {} of {}", number + 1, layers.len()));
            let digest = config.rootfs.diff_ids.get(number).map_or("", String::as_str);
            let plain = || {
                stream::decompress(files.open(path)?).map_err(|cause| Error::damaged(path, cause))
            };
            self.unpacker.add_layer(Checked::new(digest, plain)?, path)?;
        }
        Ok(())
    }

    fn read_image(
        &mut self,
        blobs: &dyn Blobs,
        mut document: Document,
        tag: Option<&str>,
    ) -> Result<()> {
        for depth in 0..MAX_NESTED_INDEXES {
            let Some(mut manifests) = document.manifests.take() else { break };
            if depth == 0 {
                manifests = choose_named(manifests, tag, Descriptor::names)?;
            }
            let platforms: Vec<_> = manifests.iter().map(|it| it.platform.as_ref()).collect();
            let chosen = &manifests[self.wanted.choose(&platforms)?];
            document =
                parse(Checked::new(&chosen.digest, || blobs.manifest(chosen))?, &chosen.digest)?;
        }
        let open = |blob: &Descriptor| Checked::new(&blob.digest, || blobs.blob(blob));
        if let Some(config) = document.config.filter(Descriptor::is_image_config) {
            let config: Config = parse(open(&config)?, &config.digest)?;
            self.warnings.extend(self.wanted.check(&config.platform)?);
        }
        let layers =
            document.layers.ok_or_else(|| Error::damaged("the image", "it lists no layers"))?;
        for (number, layer) in layers.iter().enumerate() {
            (self.report)(format!("Reading layer {} of {}", number + 1, layers.len()));
            self.unpacker.add_layer(open(layer)?, &format!("layer {}", layer.digest))?;
        }
        Ok(())
    }

    fn finish(self) -> Result<Tree> {
        let tree = self.unpacker.tree;
        if tree.entries(Tree::TOP).next().is_none() {
            return Err(ErrorKind::Usage.error("the image holds no files. Give a container image."));
        }
        Ok(tree)
    }
}
