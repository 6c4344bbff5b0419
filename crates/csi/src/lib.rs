//! The Container Storage Interface (CSI), served by a client of the daemon's API.
