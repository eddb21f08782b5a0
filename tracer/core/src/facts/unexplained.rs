//! A failure that no rule explains.

use super::{DropSite, Explanation, Facts, FlowFacts, silence::filter_for};
use crate::{
    flows::{Direction, Failure},
    model::{cause::Cause, net::Tuple},
};

#[derive(Debug)]
pub struct Unexplained {
    pub flow: FlowFacts,
    pub failure: Failure,
    pub last_hop: Option<LastHop>,
    pub drop: Option<DropSite>,
    /// The error that a probe's socket gave.
    pub error: Option<String>,
    /// It went to a Service whose endpoints are unknown.
    pub lacks_endpoints: bool,
}

/// Where the packet that got furthest was last seen.
#[derive(Debug)]
pub struct LastHop {
    pub direction: Direction,
    pub link: String,
    pub is_egress: bool,
    pub tuple: Tuple,
    pub is_fragment: bool,
}

impl Facts for Unexplained {
    const CAUSE: Cause = Cause::Unexplained;

    fn explain(&self) -> Explanation {
        const NO_ENDPOINTS: &str = "not seen: the Service's endpoints; it may have none";
        let Self { flow, failure, last_hop, drop, error, lacks_endpoints } = self;
        let how = match failure {
            Failure::NeverSent => "send no packet",
            Failure::Refused => "are refused",
            Failure::Silent | Failure::Lookup => "get no answer",
            Failure::Untranslated => "get an answer that the client cannot match",
            Failure::Stalled(_) => "stall",
            Failure::Reset => "are reset",
        };
        let last =
            last_hop.as_ref().map(|LastHop { direction, link, is_egress, tuple, is_fragment }| {
                let what = if *direction == Direction::Reply { "the reply" } else { "the packet" };
                let part = if *is_fragment { "the first fragment of " } else { "" };
                let way = if *is_egress { "going out by" } else { "coming in by" };
                format!("{part}{what} {tuple} was last seen {way} {link}")
            });
        Explanation::new(
            format!("flows to {} {how}, and viptrace cannot say why", flow.subject),
            last.unwrap_or_else(|| "no packet of it passed a hook on this node".into()),
            "an answer",
        )
        .evidence(drop)
        .evidence(error.iter().map(|error| format!("its socket gave the error: {error}")))
        .evidence(lacks_endpoints.then_some(NO_ENDPOINTS))
        .next(flow.on_node(format!(
            "viptrace trace {} --duration 10s -w trace.vtr",
            filter_for(flow.asked.dst, flow.asked.proto)
        )))
        .next(flow.on_node("viptrace doctor"))
    }
}
