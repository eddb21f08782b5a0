//! What worked in an earlier run, and how this run differs from it.

use std::{collections::BTreeMap, fmt, net::SocketAddr};

use serde::Serialize;

use super::{
    cause::Cause,
    net::{Family, Protocol},
    report::ClientKind,
    service::Name,
};

/// Something that a run has tried. A Service goes by its name, since its address may change.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(untagged)]
pub enum Tried {
    Service { service: Name, port: u16, proto: Protocol, family: Family, client: ClientKind },
    Address { dst: SocketAddr, proto: Protocol, client: ClientKind },
    Peer { peer: String },
}

impl Tried {
    /// Its Service, address or node, without the client.
    pub fn subject(&self) -> String {
        match self {
            Self::Service { service, port, proto, .. } => format!("{service}:{port}/{proto}"),
            Self::Address { dst, proto, .. } => format!("{dst}/{proto}"),
            Self::Peer { peer } => format!("peer {peer}"),
        }
    }

    pub fn client(&self) -> Option<ClientKind> {
        match self {
            Self::Service { client, .. } | Self::Address { client, .. } => Some(*client),
            Self::Peer { .. } => None,
        }
    }
}

/// What one run tried, each with the cause of its failure, or with None if it worked.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Baseline {
    pub results: BTreeMap<Tried, Option<Cause>>,
    /// The clients that its probes were sent from.
    pub probed_from: Vec<String>,
}

/// One line of a comparison.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Compared {
    #[serde(flatten)]
    pub tried: Tried,
    /// Why it fails now, or else why it failed then.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
}

/// How a run differs from its baseline.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct BaselineReport {
    /// What worked then, and fails now.
    pub regressed: Vec<Compared>,
    pub mended: Vec<Compared>,
    pub still_failing: Vec<Compared>,
    /// What fails now and was not tried then, or only from a pod that a policy may treat otherwise.
    pub new_failures: Vec<Compared>,
    /// What worked then, and has no result now although it still exists.
    pub not_tried: Vec<Compared>,
    /// What was tried then, of Services that no longer exist.
    pub deleted: Vec<Compared>,
}

impl fmt::Display for Compared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.tried.subject())?;
        self.cause.iter().try_for_each(|cause| write!(f, " ({cause})"))
    }
}
