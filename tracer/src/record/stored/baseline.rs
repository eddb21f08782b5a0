//! The earlier run that a check is compared with.

use std::net::SocketAddr;

use tracer_core::model::baseline;

use super::{
    audit::ClientKind,
    cluster::Name,
    net::{Family, Protocol},
    run::Cause,
};

stored! { baseline:
    struct Baseline {
        results: Vec<(Tried, Option<Cause>)>,
        probed_from: Vec<String>,
    }

    enum Tried {
        Service { service: Name, port: u16, proto: Protocol, family: Family, client: ClientKind },
        Address { dst: SocketAddr, proto: Protocol, client: ClientKind },
        Peer { peer: String },
    }
}
