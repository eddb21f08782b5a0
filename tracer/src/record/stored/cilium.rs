//! What Cilium said in its maps and in its drops.

use std::net::IpAddr;

use tracer_core::model::cilium;

use super::{Stored, net::IfIndex};

pub type Identity = u32;
type DropReason = u8;

impl Stored<cilium::Identity> for Identity {
    fn store(identity: &cilium::Identity) -> Self {
        identity.0
    }

    fn load(self) -> cilium::Identity {
        cilium::Identity(self)
    }
}

impl Stored<cilium::DropReason> for DropReason {
    fn store(reason: &cilium::DropReason) -> Self {
        reason.0
    }

    fn load(self) -> cilium::DropReason {
        cilium::DropReason(self)
    }
}

stored! { cilium:
    struct PodEntry {
        address: IpAddr,
        link: IfIndex,
        endpoint: u16,
    }

    struct DropNotice {
        source: Identity,
        destination: Identity,
        reason: DropReason,
        detail: i8,
        endpoint: u16,
    }
}
