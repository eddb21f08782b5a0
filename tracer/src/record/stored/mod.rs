//! The types that are written to disk, in recordings and in `api.json`.
//!
//! They are the file format, and they are frozen. A struct is stored as its fields in this order, and
//! an enum's variant by its name or, in Postcard, by its place. The core's own types are never
//! serialised, so they can change freely: the conversions here name every field and variant, and stop
//! compiling when one is added. The golden bytes in `tests/fixtures/golden` catch any other change.

#[macro_use]
mod convert;

mod audit;
mod baseline;
mod cilium;
mod cluster;
mod firewall;
mod host;
mod net;
mod packet;
mod query;
mod record;
mod run;
mod traffic;

pub use cilium::DropNotice;
pub use cluster::ClusterState;
pub use convert::Stored;
pub use packet::{Call, Fragment, Point, Sighting, SocketEvent};
pub use record::Record;
