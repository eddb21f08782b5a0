//! Probes: real connections from a pod's network namespace or the host's.

mod addresses;
mod peers;
mod plan;
mod schedule;
mod sender;

use std::net::SocketAddr;

pub use plan::{MonitorProbes, Plan, Planner, ProbeOptions};
pub use schedule::Schedule;
pub use sender::Sender;
use tracer_core::model::net::{NetnsId, ProbeId, Protocol};

/// What a probe sends.
#[derive(Clone, Debug, PartialEq)]
pub enum Payload {
    /// A handshake, reset before the server can accept it.
    Handshake,
    /// The same, marked by its TTL as a test of the path to another node.
    PeerHandshake,
    /// An A and an AAAA query for a name, together.
    Lookup(String),
    Datagram,
}

impl Payload {
    pub fn proto(&self) -> Protocol {
        match self {
            Self::Handshake | Self::PeerHandshake => Protocol::Tcp,
            Self::Lookup(_) | Self::Datagram => Protocol::Udp,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Request {
    pub id: ProbeId,
    pub netns: NetnsId,
    pub dst: SocketAddr,
    pub payload: Payload,
    pub control_for: Option<SocketAddr>,
}
