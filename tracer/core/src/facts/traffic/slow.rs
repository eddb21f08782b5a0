//! A backend that answers late, or not at all.

use std::{sync::Arc, time::Duration};

use crate::{
    facts::{Command, Explanation, Facts, NamedAddress, Subject},
    model::{cause::Cause, net::Brief},
};

#[derive(Debug)]
pub struct BackendSlow {
    pub subject: Subject,
    pub backend: NamedAddress,
    pub node: Option<Arc<str>>,
    pub slow: u64,
    pub requests: u64,
    /// The median time in the server, of the answers that were slow.
    pub server_time: Option<Duration>,
    /// The number of requests that were given up, and the median time after which.
    pub given_up: Option<(u64, Duration)>,
    pub round_trip: Option<Duration>,
    /// Without them the round trip is only an upper bound.
    pub has_handshakes: bool,
    pub retransmissions: u64,
    /// The number of the Service's other backends, and their median time.
    pub others: usize,
    pub usual: Duration,
}

impl Facts for BackendSlow {
    const CAUSE: Cause = Cause::BackendSlow;

    fn explain(&self) -> Explanation {
        let Self { subject, backend, slow, requests, others, retransmissions, .. } = self;
        let on = self.node.as_ref().map(|node| format!(" on {node}")).unwrap_or_default();
        let given_up = self.given_up.map(|(count, time)| {
            format!(
                "{count} requests got no answer, and their clients gave up after {}",
                Brief(time)
            )
        });
        let (what, in_server) = match (self.server_time, self.given_up) {
            (Some(time), _) => ("answers slowly", Brief(time).to_string()),
            (None, Some((_, time))) => ("does not answer", format!("over {}", Brief(time))),
            (None, None) => ("answers slowly", "long".into()),
        };
        let bound = if self.has_handshakes { "" } else { "at most " };
        let network =
            self.round_trip.map(|time| format!(", and the network {bound}{}", Brief(time)));
        let plural = if *others == 1 { "backend takes" } else { "backends take" };
        Explanation::new(
            format!(
                "the backend {backend} of {subject}{on} {what}: the server takes {in_server}{}",
                network.unwrap_or_default()
            ),
            format!(
                "its kernel acknowledged {slow} of {requests} requests at once, and the answers were late or never came"
            ),
            format!("about {}, as the Service's {others} other {plural}", Brief(self.usual)),
        )
        .evidence(given_up)
        .evidence([match retransmissions {
0 => "no segment to it was sent again".into(),
_ => format!("{retransmissions} segments to it were sent again; an exchange with a lost segment is not counted"),
}])
        .next(backend.pod.as_ref().map(|pod| Command::kubectl(format!("logs {}", pod.as_arguments()))))
        .next(match &backend.pod {
            Some(pod) => Command::kubectl(format!("describe pod {}", pod.as_arguments())),
            None => Command::on(backend.address.ip(), format!("ss -tn 'sport = :{}'", backend.address.port())),
        })
    }
}
