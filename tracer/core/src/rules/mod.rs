//! The causes. Each is one small rule, and the first in [`ORDER`] that matches wins.

mod backend;
mod case;
mod cilium;
mod conntrack;
mod contrast;
mod departure;
mod dns;
mod drops;
mod duplicate;
mod filtering;
mod isolation;
mod kernel_drop;
mod link_layer;
mod mtu;
mod naming;
pub mod node_state;
mod pod;
mod policy;
mod routing;
mod service;
mod silence;
mod switch;
mod translation;
mod unexplained;
mod wrong_route;

pub use case::Case;
use case::{NoDiagnosis, RuleResult};
pub use duplicate::misdelivered;
pub use switch::ended_in_switch;
pub use translation::has_foreign_backend;
pub use unexplained::unexplained;

use crate::{facts::Diagnosis, model::query::Query};

/// The rules, in the order in which they are tried. Rules about the cluster's state come before
/// rules about the node, and a drop that is explained comes before a bare one.
const ORDER: &[fn(&Case<'_>) -> RuleResult] = &[
    service::proxy_refused,
    service::no_such_port,
    service::no_endpoints,
    pod::pod_bypasses_node,
    pod::ports_exhausted,
    cilium::broken_service,
    conntrack::stale_conntrack,
    translation::stale_endpoint,
    duplicate::duplicate_address,
    backend::backend_unreachable,
    cilium::misdirected_pod,
    translation::reply_not_translated,
    conntrack::conntrack_invalid,
    conntrack::conntrack_full,
    conntrack::nat_clash,
    cilium::denied,
    policy::policy_drop,
    routing::routing_loop,
    mtu::mtu_black_hole,
    translation::vip_not_translated,
    translation::frontend_not_translated,
    filtering::firewall_drop,
    cilium::dropped,
    filtering::bpf_drop,
    switch::switch_drop,
    drops::bad_checksum,
    link_layer::hairpin_blocked,
    link_layer::wrong_mac,
    routing::rp_filter,
    routing::forwarding_disabled,
    link_layer::neighbor_failed,
    drops::queue_drop,
    isolation::fdb_entry_missing,
    routing::no_route,
    wrong_route::wrong_route,
    // Beside `neighbor_failed`, its question would go unanswered in older recordings of a wrong route.
    link_layer::neighbor_failed_behind_tunnel,
    departure::source_not_translated,
    backend::backend_refused,
    backend::backend_overloaded,
    backend::backend_departed,
    isolation::node_isolated,
    dns::lost_lookup,
    dns::dns_failure,
    silence::rejected_remotely,
    kernel_drop::kernel_drop,
    silence::no_reply,
];

/// Gives the cause, or the query that must be answered first. Lower rules wait for that.
pub fn diagnose(case: &Case<'_>) -> Result<Option<Diagnosis>, Query> {
    for rule in ORDER {
        match rule(case) {
            Ok(diagnosis) => return Ok(Some(node_state::absorb(case, case.annotate(diagnosis)))),
            Err(NoDiagnosis::OtherRule) => {}
            Err(NoDiagnosis::Unexplainable) => return Ok(None),
            Err(NoDiagnosis::NeedsAnswer(query)) => return Err(query),
        }
    }
    Ok(node_state::explain(case))
}
