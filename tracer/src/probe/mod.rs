//! Probes: real connections from a pod's network namespace or the host's.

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
    /// An A and an AAAA query for a name, together.
    Lookup(String),
    Datagram,
}

impl Payload {
    pub fn proto(&self) -> Protocol {
        if *self == Self::Handshake { Protocol::Tcp } else { Protocol::Udp }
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
