//! The messages of CSI 1.12 that the driver serves, under the specification's names and numbers.
//!
//! A field that the driver has no use for is left out, and the decoder skips it. That includes all
//! secrets, so none can reach a log. A `oneof` is declared as one optional field for each choice, and
//! an enum as an integer, which are the same on the wire.

/// Declares messages whose fields are all public.
macro_rules! messages {
    ($($(#[$doc:meta])* $name:ident { $($(#[$meta:meta])+ $field:ident: $kind:ty,)* })*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, PartialEq, prost::Message)]
            pub struct $name {
                $($(#[$meta])+ pub $field: $kind,)*
            }
        )*
    };
}

/// Declares the methods of one service.
macro_rules! service {
    ($service:ident { $($method:ident($request:ty) -> $response:ty;)* }) => {
        $(
            impl super::Call for $request {
                const PATH: &'static str =
                    concat!("/csi.v1.", stringify!($service), "/", stringify!($method));
                type Response = $response;
            }
        )*
    };
}

mod common;
mod controller;
mod identity;
mod node;
mod snapshots;

pub use common::*;
pub use controller::*;
pub use identity::*;
pub use node::*;
pub use snapshots::*;

/// The request of one method.
pub trait Call: prost::Message + Default + Send + Sync + 'static {
    const PATH: &'static str;
    /// For a method that streams, this is one message of the stream.
    type Response: prost::Message + Default + Send + Sync + 'static;
}
