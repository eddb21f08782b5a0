//! Reads which pods a policy may shut in or out. Its rules are not evaluated.

use anyhow::Result;
use itertools::Itertools;
use tracer_core::model::{
    cluster::{Policy, PolicyKind},
    selector::Selector,
    service::Name,
};

use super::{fields::Fields, kind::Kind};

pub fn read(kind: Kind, name: Name, object: Fields<'_>) -> Result<Policy> {
    let (pods, namespaces) = match kind {
        Kind::NetworkPolicy => return network_policy(name, object),
        Kind::CiliumPolicy | Kind::CalicoPolicy => return Ok(opaque(kind, name, None)),
        Kind::CiliumClusterPolicy | Kind::CalicoClusterPolicy => {
            return Ok(opaque(kind, name, Some(Selector::default())));
        }
        Kind::EgressFirewall => (Selector::default(), None),
        Kind::AntreaPolicy => (antrea_subject(object, "/podSelector")?, None),
        Kind::AntreaClusterPolicy => (
            antrea_subject(object, "/podSelector")?,
            Some(antrea_subject(object, "/namespaceSelector")?),
        ),
        _ if object.at("/spec/subject/pods").is_some() => (
            object.selector("/spec/subject/pods/podSelector")?,
            Some(object.selector("/spec/subject/pods/namespaceSelector")?),
        ),
        _ => (Selector::default(), Some(object.selector("/spec/subject/namespaces")?)),
    };
    // Unlike a NetworkPolicy, these drop only what a rule of theirs denies.
    let denies = |rules| {
        let mut actions =
            object.each(rules).filter_map(|rule| rule.text("/action").or(rule.text("/type")));
        actions.any(|action| matches!(&*action, "Deny" | "Drop" | "Reject"))
    };
    Ok(Policy {
        name,
        pods,
        ingress: denies("/spec/ingress"),
        egress: denies("/spec/egress"),
        kind: Some(PolicyKind { resource: resource(kind), namespaces }),
    })
}

fn resource(kind: Kind) -> String {
    format!("{}.{}", kind.name().to_lowercase(), kind.group())
}

/// A policy of which only the namespaces are read. See [`Policy::is_opaque`].
fn opaque(kind: Kind, name: Name, namespaces: Option<Selector>) -> Policy {
    let kind = Some(PolicyKind { resource: resource(kind), namespaces });
    Policy { name, pods: Selector::default(), ingress: false, egress: false, kind }
}

/// One selector of an Antrea policy's only subject. One that has several is taken to select all.
fn antrea_subject(object: Fields<'_>, selector: &str) -> Result<Selector> {
    let only = object.each("/spec/appliedTo").exactly_one().ok();
    only.map_or(Ok(Selector::default()), |subject| subject.selector(selector))
}

fn network_policy(name: Name, object: Fields<'_>) -> Result<Policy> {
    let types: Vec<String> = object.get("/spec/policyTypes")?.unwrap_or_default();
    let has = |wanted: &str| types.iter().any(|kind| kind == wanted);
    Ok(Policy {
        name,
        pods: object.selector("/spec/podSelector")?,
        ingress: has("Ingress") || types.is_empty(),
        egress: has("Egress") || (types.is_empty() && object.each("/spec/egress").next().is_some()),
        kind: None,
    })
}
