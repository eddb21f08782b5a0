//! Samples of what a strict check, a baseline and the probes of peers add.

use tracer_core::model::{
    baseline::{Baseline, Tried},
    cause::Cause,
    net::{Family, Protocol},
    observation::Observation,
    report::ClientKind,
};

use super::parsed;

pub fn observations() -> Vec<Observation> {
    let (service, dst) = (parsed("shop/web"), parsed("10.0.0.7:53"));
    let (port, family, client) = (80, Family::V6, ClientKind::Pod);
    let results = [
        (Tried::Service { service, port, proto: Protocol::Tcp, family, client }, None),
        (Tried::Address { dst, proto: Protocol::Udp, client: ClientKind::Host }, None),
        (Tried::Peer { peer: "n2".into() }, Some(Cause::NoReply)),
    ];
    vec![
        Observation::Strict,
        Observation::Baseline(Baseline {
            results: results.into(),
            probed_from: vec!["shop/client".into()],
        }),
        Observation::PodWithoutNetwork("network is not ready".into()),
        Observation::PeerEndpoints([(parsed("10.244.2.3:8080"), "n2".into())].into()),
    ]
}
