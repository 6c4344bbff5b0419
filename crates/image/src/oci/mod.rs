//! OCI and Docker images: finding the right manifest, and applying its layers.

mod archive;
mod registry;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::Path;

use archive::Archive;
use aws_lc_rs::digest::{Context, SHA256, SHA512};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::layer::{self, Spool};
use crate::tree::Tree;
use crate::{Error, ErrorKind, Options, Result};

const MAX_DOCUMENT_BYTES: u64 = 4 << 20;
const MAX_NESTED_INDEXES: usize = 8;
const INDEX: &str = "index.json";
const NAME_KEYS: [&str; 2] = ["org.opencontainers.image.ref.name", "io.containerd.image.name"];

/// An index or a manifest.
#[derive(Deserialize)]
struct Document {
    manifests: Option<Vec<Descriptor>>,
    layers: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    os: String,
    architecture: String,
    rootfs: Rootfs,
}

#[derive(Default, Deserialize)]
struct Rootfs {
    /// The digests of the layers, uncompressed.
    diff_ids: Vec<String>,
}

impl Config {
    fn check_platform(&self, asked: Option<&str>) -> Result<()> {
        let own = format!("{}/{}", self.os, self.architecture);
        match asked
            .filter(|asked| !format!("{}/", asked.to_lowercase()).starts_with(&format!("{own}/")))
        {
            Some(asked) => Err(no_such_platform(asked, &own)),
            None => Ok(()),
        }
    }
}

fn no_such_platform(wanted: &str, there: &str) -> Error {
    ErrorKind::NotFound
        .error(format!("the image is not made for {wanted}. Choose with --platform: {there}."))
}

#[derive(Deserialize)]
struct Descriptor {
    digest: String,
    platform: Option<Platform>,
    annotations: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

/// Where an image's blobs are. A digest that it gets is well formed.
trait Blobs {
    fn layer(&self, digest: &str) -> Result<Box<dyn Read + '_>>;

    fn manifest(&self, digest: &str) -> Result<Box<dyn Read + '_>> {
        self.layer(digest)
    }
}

fn blob_path(digest: &str) -> String {
    format!("blobs/{}", digest.replace(':', "/"))
}

impl Blobs for &Path {
    fn layer(&self, digest: &str) -> Result<Box<dyn Read + '_>> {
        let path = self.join(blob_path(digest));
        Ok(Box::new(File::open(&path).map_err(|cause| Error::damaged(path.display(), cause))?))
    }
}

pub fn is_layout(folder: &Path) -> bool {
    ["oci-layout", INDEX].iter().all(|name| folder.join(name).is_file())
}

pub fn read_layout(
    folder: &Path,
    tag: Option<&str>,
    options: &Options,
    tree: &mut Tree,
) -> Result<()> {
    let path = folder.join(INDEX);
    let index = parse(File::open(&path).map_err(Error::reading(&path))?, INDEX)?;
    read_image(&folder, index, tag, options, tree)
}

pub fn pull(reference: &str, options: &Options, tree: &mut Tree) -> Result<()> {
    (options.report)(format!("Asking for {reference}"));
    let (registry, top) = registry::Registry::open(reference)?;
    read_image(&registry, parse(&top[..], reference)?, None, options, tree)
}

/// A tar file that is no image's archive is taken for a single layer.
pub fn read_archive(
    mut file: File,
    path: &Path,
    tag: Option<&str>,
    options: &Options,
    tree: &mut Tree,
) -> Result<()> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Saved {
        repo_tags: Option<Vec<String>>,
        config: String,
        layers: Vec<String>,
    }
    // If it is damaged, reading it as a layer says so.
    let (archive, name) = (
        Archive::index(&file).unwrap_or_else(|_| Archive::empty(&file)),
        path.display().to_string(),
    );
    if archive.has("oci-layout") {
        return read_image(&archive, parse(archive.open(INDEX)?, INDEX)?, tag, options, tree);
    }
    let mut spool = Spool::new()?;
    let saved = archive.open("manifest.json").and_then(|it| parse::<Vec<Saved>>(it, &name));
    let images = match saved {
        Ok(images) if !images.is_empty() => images,
        Err(error) if archive.has_layers() => return Err(error),
        _ if tag.is_some() => {
            return Err(Error::usage(path, "is no OCI image, so it has no tags."));
        }
        _ => {
            file.rewind().map_err(Error::reading(path))?;
            let is_whole = layer::apply(file, &name, &mut spool, tree)?;
            return if is_whole {
                Ok(())
            } else {
                Err(Error::damaged(name, "it does not end as a tar file does"))
            };
        }
    };
    let names = |image: &Saved| image.repo_tags.clone().unwrap_or_default();
    let Saved { config, layers, .. } = choose_named(images, tag, names)?.swap_remove(0);
    let config: Config = parse(archive.open(&config)?, &config)?;
    config.check_platform(options.platform)?;
    for (number, path) in layers.iter().enumerate() {
        let digest = config.rootfs.diff_ids.get(number).map_or("", String::as_str);
        let plain =
            || layer::decompress(archive.open(path)?).map_err(|cause| Error::damaged(path, cause));
        layer::apply(Checked::new(digest, plain)?, path, &mut spool, tree)?;
    }
    Ok(())
}

fn read_image(
    blobs: &dyn Blobs,
    mut document: Document,
    mut tag: Option<&str>,
    options: &Options,
    tree: &mut Tree,
) -> Result<()> {
    for depth in 0..MAX_NESTED_INDEXES {
        let Some(mut manifests) = document.manifests.take() else { break };
        if depth == 0 {
            manifests = choose_named(manifests, tag.take(), Descriptor::names)?;
        }
        let digest = choose_platform(manifests, options.platform)?.digest;
        document = parse(Checked::new(&digest, || blobs.manifest(&digest))?, &digest)?;
    }
    if let Some(Descriptor { digest, .. }) = document.config.filter(|_| options.platform.is_some())
    {
        parse::<Config>(Checked::new(&digest, || blobs.layer(&digest))?, &digest)?
            .check_platform(options.platform)?;
    }
    let layers =
        document.layers.ok_or_else(|| Error::damaged("the image", "it lists no layers"))?;
    let mut spool = Spool::new()?;
    for (number, Descriptor { digest, .. }) in layers.iter().enumerate() {
        (options.report)(format!("Reading layer {} of {}", number + 1, layers.len()));
        let stream = Checked::new(digest, || blobs.layer(digest))?;
        layer::apply(stream, &format!("layer {digest}"), &mut spool, tree)?;
    }
    Ok(())
}

fn parse<T: DeserializeOwned>(stream: impl Read, name: &str) -> Result<T> {
    let mut bytes = Vec::new();
    stream
        .take(MAX_DOCUMENT_BYTES + 1)
        .read_to_end(&mut bytes)
        .map_err(|cause| Error::damaged(name, cause))?;
    if bytes.len() as u64 > MAX_DOCUMENT_BYTES {
        return Err(Error::damaged(name, "a manifest has at most 4 MiB"));
    }
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    serde_json::from_slice(text).map_err(|cause| Error::damaged(name, cause))
}

impl Descriptor {
    fn names(&self) -> Vec<String> {
        NAME_KEYS.iter().filter_map(|key| self.annotations.as_ref()?.get(*key).cloned()).collect()
    }
}

/// Those with the tag, or all if they have the same names. There is at least one.
fn choose_named<T>(
    mut images: Vec<T>,
    tag: Option<&str>,
    names: impl Fn(&T) -> Vec<String>,
) -> Result<Vec<T>> {
    let all = images.iter().flat_map(&names).collect::<Vec<_>>().join(", ");
    if let Some(tag) = tag {
        let matches = |name: &String| {
            name.strip_suffix(tag).is_some_and(|rest| rest.is_empty() || rest.ends_with([':', '/']))
        };
        images.retain(|image| names(image).iter().any(matches));
    }
    match images.first().map(&names) {
        None => {
            Err(ErrorKind::NotFound.error(format!("the source has no such image. It has: {all}.")))
        }
        Some(first) if images.iter().all(|image| names(image) == first) => Ok(images),
        Some(_) => Err(ErrorKind::Usage
            .error(format!("the source has several images: {all}. Choose one, as SOURCE:TAG."))),
    }
}

/// The only image is taken whatever it is for, unless a platform is asked for.
fn choose_platform(mut manifests: Vec<Descriptor>, asked: Option<&str>) -> Result<Descriptor> {
    let own = match std::env::consts::ARCH {
        "x86_64" => "linux/amd64".into(),
        "aarch64" => "linux/arm64".into(),
        other => format!("linux/{other}"),
    };
    let wanted = asked.map_or(own, str::to_lowercase);
    let text = |Platform { os, architecture, variant }: &Platform| {
        [os, architecture].into_iter().chain(variant).cloned().collect::<Vec<_>>().join("/")
    };
    let platforms: Vec<_> = manifests.iter().map(|it| it.platform.as_ref().map(text)).collect();
    let fits = |it: &String| format!("{it}/").starts_with(&format!("{wanted}/"));
    let chosen = (platforms.iter().position(|it| it.as_ref().is_some_and(fits)))
        .or(platforms.iter().position(Option::is_none))
        .or((platforms.len() == 1 && asked.is_none()).then_some(0));
    chosen.map(|index| manifests.swap_remove(index)).ok_or_else(|| {
        no_such_platform(&wanted, &platforms.into_iter().flatten().collect::<Vec<_>>().join(", "))
    })
}

/// A blob that ends with an error unless it is the one that its digest names.
struct Checked<'a> {
    stream: Box<dyn Read + 'a>,
    hash: Context,
    hex: String,
}

impl<'a> Checked<'a> {
    fn new(digest: &str, open: impl FnOnce() -> Result<Box<dyn Read + 'a>>) -> Result<Self> {
        let is_hex = |text: &str| text.bytes().all(|byte| byte.is_ascii_hexdigit());
        let (algorithm, hex) = match digest.split_once(':') {
            Some(("sha256", hex)) if hex.len() == 64 && is_hex(hex) => (&SHA256, hex),
            Some(("sha512", hex)) if hex.len() == 128 && is_hex(hex) => (&SHA512, hex),
            _ => return Err(Error::damaged("the image", format!("{digest:?} is no digest"))),
        };
        Ok(Self { stream: open()?, hash: Context::new(algorithm), hex: hex.into() })
    }
}

impl Read for Checked<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let len = self.stream.read(into)?;
        self.hash.update(&into[..len]);
        if len == 0 && !into.is_empty() {
            let found = self.hash.clone().finish();
            if found.as_ref().iter().map(|byte| format!("{byte:02x}")).collect::<String>()
                != self.hex
            {
                return Err(io::Error::other("it does not match its digest"));
            }
        }
        Ok(len)
    }
}
