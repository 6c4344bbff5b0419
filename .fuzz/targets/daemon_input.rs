//! The config file, a store's URL, and the body of an import.
#![no_main]

use std::convert::Infallible;

use mica_node::access::Location;
use mica_node::api::image::Reader;
use mica_node::config::Config;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = Config::decode(bytes, "/".as_ref());
    for scheme in ["", "s3://", "file:///"] {
        let _ = format!("{scheme}{}", String::from_utf8_lossy(bytes)).parse::<Location>();
    }
    let mut reader =
        Reader::new(futures::stream::iter([Ok::<_, Infallible>(bytes.to_vec().into())]));
    futures::executor::block_on(async { while reader.next().await.is_ok() {} });
});
