//! DNS failures: the query reached the resolver, and got an error or no answer.

use std::{sync::Arc, time::Duration};

use super::{Command, Explanation, Facts, NamedAddress, some_of};
use crate::model::{
    cause::Cause, net::Brief, packet::ResponseCode, report::FlowReport, service::Name,
};

#[derive(Debug)]
pub struct DnsFailure {
    pub node: String,
    pub resolver: NamedAddress,
    /// The resolver's pod, if cluster state lists it.
    pub pod: Option<Name>,
    pub symptom: LookupFailure,
    pub upstream: Upstream,
}

#[derive(Debug)]
pub enum LookupFailure {
    Error { code: ResponseCode, delay: Duration },
    Unanswered { ids: Vec<u16>, of_queries: usize },
}

/// What is known of the resolver's own queries.
#[derive(Debug)]
pub enum Upstream {
    Failed(Arc<FlowReport>),
    NoFailureSeen,
    /// The resolver is on another node, which has this name if that is known.
    Elsewhere(Option<String>),
}

impl Facts for DnsFailure {
    const CAUSE: Cause = Cause::DnsFailure;

    fn explain(&self) -> Explanation {
        const UPSTREAMS: &str = "cat /etc/resolv.conf";
        let Self { node, resolver, pod, symptom, upstream } = self;
        let (what, seen) = match symptom {
            LookupFailure::Error { code, delay } => (
                format!("answers {code}"),
                format!("a query was answered with {code} after {}", Brief(*delay)),
            ),
            LookupFailure::Unanswered { ids, of_queries } => (
                format!("left {} of {of_queries} queries unanswered", ids.len()),
                format!(
                    "no reply came to the query with id {}",
                    some_of(ids.iter().map(|id| format!("{id:#06x}")))
                ),
            ),
        };
        Explanation::new(
            format!("the resolver {resolver} {what}"),
            seen,
            "an answer, or NXDOMAIN, to every query",
        )
        .evidence([match upstream {
            Upstream::Failed(flow) => describe(flow),
            Upstream::NoFailureSeen => {
                "none of the resolver's upstream flows was seen to fail".into()
            }
            Upstream::Elsewhere(_) => {
                "not seen: the resolver's upstream flows, on its own node".into()
            }
        }])
        .next(pod.as_ref().map(|pod| Command::kubectl(format!("logs {}", pod.as_arguments()))))
        .next(match upstream {
            Upstream::Elsewhere(Some(node)) => {
                Command::on(node, "viptrace trace --proto udp --duration 10s")
            }
            Upstream::Elsewhere(None) => {
                Command::on(resolver.address.ip(), UPSTREAMS).note("or on its node")
            }
            Upstream::Failed(_) | Upstream::NoFailureSeen => {
                Command::on(node, UPSTREAMS).note("a resolver usually asks these servers")
            }
        })
    }
}

fn describe(FlowReport { src, dst, outcome, cause, dns, .. }: &FlowReport) -> String {
    let cause = cause.map(|cause| format!(" ({cause})")).unwrap_or_default();
    let code = dns.iter().find_map(|lookup| lookup.rcode.as_deref());
    let code = code.map(|code| format!(", answered {code}")).unwrap_or_default();
    format!("the resolver's own upstream flow {src} -> {dst} is {outcome}{code}{cause}")
}
