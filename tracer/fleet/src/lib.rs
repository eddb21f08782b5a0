//! Puts the verdicts of a cluster's nodes side by side, for `viptrace status` and the kubectl plugin.
//!
//! There is no I/O and no clock here. Internal to viptrace: nothing here is a stable API.
#![forbid(unsafe_code)]

mod condition;
mod mesh;
mod node;
mod page;
mod table;

pub use condition::{CONDITION, VerdictSummary};
pub use node::{NodeObject, NodeResult};
pub use page::{Page, coloured, printable, status_style};
pub use table::Fleet;
pub use tracer_core::model::{
    cluster::{MESH_PROXIES, OwnerKind, PROBE_POD},
    report::Status,
    text::nearest,
};
