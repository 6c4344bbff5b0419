//! This version beside release 1 itself, which `scripts/build-release-1` builds.
