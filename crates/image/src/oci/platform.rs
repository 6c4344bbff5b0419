//! Choosing an image for a platform, by containerd's rules.

use std::fmt;

use serde::Deserialize;

use crate::{Error, ErrorKind, Result};

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

/// The platform that the user has asked for, or else this machine's.
pub struct WantedPlatform {
    platform: Platform,
    is_asked: bool,
}

/// An architecture under its usual name, and the version of its instruction set.
#[derive(PartialEq)]
struct Cpu {
    architecture: String,
    /// The major and minor version, as in `v8.2`, or `Err` with a variant that is not a version.
    version: Result<(u32, u32), String>,
}

impl Platform {
    /// Parses `OS/ARCH[/VARIANT]`, or only the OS or the architecture.
    fn parse(text: &str) -> Option<Self> {
        let text = text.trim().to_lowercase();
        let (os, architecture, variant) = match text.split('/').collect::<Vec<_>>()[..] {
            ref parts if parts.contains(&"") => return None,
            [os @ ("linux" | "windows" | "freebsd" | "darwin")] => (os, own_architecture(), None),
            [architecture] => ("linux", architecture, None),
            [os, architecture] => (os, architecture, None),
            [os, architecture, variant] => (os, architecture, Some(variant.into())),
            _ => return None,
        };
        Some(Self { os: os.into(), architecture: architecture.into(), variant })
    }

    fn cpu(&self) -> Cpu {
        let name = self.architecture.to_lowercase();
        let (architecture, default) = match name.as_str() {
            "amd64" | "x86_64" | "x86-64" => ("amd64", 1),
            "arm64" | "aarch64" => ("arm64", 8),
            "arm" | "armhf" => ("arm", 7),
            "armel" => ("arm", 6),
            "i386" => ("386", 0),
            other => (other, 0),
        };
        let variant = self.variant.as_deref().unwrap_or_default().to_lowercase();
        let number = variant.trim_start_matches('v');
        let (major, minor) = number.split_once('.').unwrap_or((number, "0"));
        let version = match variant.is_empty() {
            true => Ok((default, 0)),
            false => major.parse().ok().zip(minor.parse().ok()).ok_or(variant),
        };
        Cpu { architecture: architecture.into(), version }
    }

    /// How well an image suits this platform, where more is better. `None` if it does not run here.
    /// A CPU runs the older versions of its instruction set, and at worst its 32-bit forerunner.
    fn suitability(&self, image: &Self) -> Option<(bool, (u32, u32))> {
        let (own, other) = (self.cpu(), image.cpu());
        let is_native = own.architecture == other.architecture;
        let runs = match (&own.version, &other.version) {
            (Ok(own), Ok(other)) if is_native => other <= own,
            _ if is_native => own == other,
            _ => matches!(
                (own.architecture.as_str(), other.architecture.as_str()),
                ("amd64", "386") | ("arm64", "arm")
            ),
        };
        let is_same_os = image.os.is_empty() || image.os.eq_ignore_ascii_case(&self.os);
        (runs && is_same_os).then(|| (is_native, other.version.unwrap_or_default()))
    }
}

fn own_architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "x86" => "386",
        "aarch64" => "arm64",
        "powerpc64" => "ppc64le",
        "loongarch64" => "loong64",
        other => other,
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.os, self.architecture)?;
        self.variant.iter().filter(|it| !it.is_empty()).try_for_each(|it| write!(f, "/{it}"))
    }
}

impl WantedPlatform {
    pub fn new(asked: Option<&str>) -> Result<Self> {
        let text = asked.unwrap_or("linux");
        let platform = Platform::parse(text).ok_or_else(|| {
            ErrorKind::Usage.error(format!(
                "{text:?} is not a platform. Write OS/ARCH or OS/ARCH/VARIANT, such as linux/arm64."
            ))
        })?;
        Ok(Self { platform, is_asked: asked.is_some() })
    }

    /// Returns the position of the best image of an index. One that names no platform comes after
    /// all that suit. The only image is taken whatever it is for, unless a platform is asked for.
    pub fn choose(&self, platforms: &[Option<&Platform>]) -> Result<usize> {
        let named = platforms.iter().enumerate().filter_map(|(at, it)| Some((at, (*it)?)));
        // BuildKit lists attestations as images for this platform.
        let images: Vec<_> = named.filter(|(_, it)| it.os != "unknown").collect();
        let suitable =
            images.iter().filter_map(|(at, it)| Some((*at, self.platform.suitability(it)?)));
        let best = suitable.min_by_key(|(_, suitability)| std::cmp::Reverse(*suitability));
        match (best, platforms.iter().position(Option::is_none), &images[..]) {
            (Some((at, _)), ..) | (_, Some(at), _) => Ok(at),
            (.., [(at, _)]) if !self.is_asked => Ok(*at),
            _ => {
                let there: Vec<_> = images.iter().map(|(_, it)| it.to_string()).collect();
                Err(self.not_among(&there.join(", ")))
            }
        }
    }

    /// Checks what an image's config says that it is for. Returns a warning if there is one.
    pub fn check(&self, image: &Platform) -> Result<Option<String>> {
        // Many configs leave out the variant that their index has.
        let is_same_architecture = image.cpu().architecture == self.platform.cpu().architecture;
        let assumed = self.platform.variant.clone().filter(|_| is_same_architecture);
        let completed = Platform { variant: image.variant.clone().or(assumed), ..image.clone() };
        match self.platform.suitability(&completed) {
            _ if image.architecture.is_empty() => Ok(None),
            Some((true, _)) => Ok(None),
            None if self.is_asked => Err(self.not_among(&image.to_string())),
            _ => Ok(Some(format!(
                "the image is made for {image}, and not for {}. If that is what you want, say so with --platform.",
                self.platform
            ))),
        }
    }

    fn not_among(&self, there: &str) -> Error {
        let wanted = &self.platform;
        ErrorKind::NotFound
            .error(format!("the image is not made for {wanted}. Choose with --platform: {there}."))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn best_image_that_runs_is_chosen() {
        let cases = [
            ("linux/amd64", "linux/amd64/v3 linux/386 linux/amd64 linux/amd64/v1", Some(2)),
            ("linux/amd64/v3", "linux/amd64 linux/amd64/v4 linux/amd64/v2", Some(2)),
            ("Linux/x86_64", "windows/amd64 linux/amd64/v2 linux/386", Some(2)),
            ("linux/arm64/v8", "linux/arm/v7 linux/arm64", Some(1)),
            ("aarch64", "linux/arm64/v9 linux/arm64/v8", Some(1)),
            ("linux/arm", "linux/arm/v5 linux/arm/v6 linux/arm/v7 linux/arm64", Some(2)),
            ("linux/arm/v6", "linux/arm/v7 linux/arm64 unknown/unknown", None),
        ];
        for (asked, index, expected) in cases {
            let index: Vec<_> = index.split(' ').map(Platform::parse).collect();
            let index: Vec<_> = index.iter().map(Option::as_ref).collect();
            assert_eq!(
                WantedPlatform::new(Some(asked)).unwrap().choose(&index).ok(),
                expected,
                "{asked}"
            );
        }
    }
}
