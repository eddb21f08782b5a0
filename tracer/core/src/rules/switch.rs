//! Packets that end inside a software switch.
//!
//! The kernel does not report all of a switch's drops. But whatever a switch passes on must come out
//! by an interface.

use std::net::SocketAddr;

use super::{
    Case, RuleResult,
    case::{Loss, OrSkip, require},
};
use crate::{
    datapath::{Switch, switch_owner},
    facts::{
        Diagnosis,
        switch::{PacketEnd, SwitchDrop},
    },
    flows::{DropKind, Failure, Hop},
    model::{cause::Scope, cluster::ClusterState},
};

/// A packet that went into a switch, and did not come out.
pub struct EndedInSwitch<'a> {
    switch: &'static Switch,
    /// Where it was last seen.
    pub port: &'a Hop,
    /// Set if the kernel reported the drop.
    loss: Option<Loss<'a>>,
}

impl EndedInSwitch<'_> {
    pub fn facts(&self, case: &Case<'_>) -> PacketEnd {
        let (switch, port, tuple) = (self.switch, self.port.interface().into(), self.port.tuple());
        match self.loss {
            Some(loss) => PacketEnd::Dropped(case.drop_site(loss)),
            None => PacketEnd::InSwitch { switch, port, tuple },
        }
    }
}

pub fn ended_in_switch<'a>(case: &Case<'a>) -> Option<EndedInSwitch<'a>> {
    let (path, host) = (case.furthest()?, &case.world.host);
    let port = path.hops().next_back()?;
    if let Some(loss) = case.loss() {
        let switch = Switch::of_drop(loss.drop).filter(|_| loss.kind == DropKind::Switch)?;
        return Some(EndedInSwitch { switch, port, loss: Some(loss) });
    }
    // On the switch's own interfaces the directions are reversed: what they send enters the switch.
    let link = port.link.as_ref()?;
    let switch = if port.is_egress() { Switch::owning(link) } else { host.switch_of_port(link) }?;
    let mut ways_out = (host.links.values()).filter(|link| {
        link.up && (link.is_switch_internal() || host.switch_of_port(link).is_some())
    });
    let is_silent = matches!(case.failure, Failure::Silent | Failure::Lookup)
        && path.no_socket_drop().is_none();
    (is_silent && ways_out.all(|link| case.world.was_hooked(link.index, port.time())))
        .then_some(EndedInSwitch { switch, port, loss: None })
}

/// The backends on this node that a flow may have been meant for. There are several if a switch
/// dropped it, since the backend that the switch chose is not seen.
pub fn possible_backends(case: &Case<'_>) -> Vec<SocketAddr> {
    let is_hidden = case.flow.backend().is_none() && ended_in_switch(case).is_some();
    match case.usable_endpoints().filter(|_| is_hidden) {
        Some(usable) => usable
            .iter()
            .filter(|endpoint| endpoint.node.as_deref() == Some(case.node()))
            .map(|endpoint| endpoint.address)
            .collect(),
        None => vec![case.flow.destination()],
    }
}

pub fn switch_drop(case: &Case<'_>) -> RuleResult {
    let ended = ended_in_switch(case).or_skip()?;
    // A switch's load balancer may drop the flows of a Service that has no endpoints.
    require(
        !case.flow.target.is_virtual()
            || case.flow.backend().is_some()
            || case.usable_endpoints().is_some(),
    )?;
    let (world, owner) = (case.world, switch_owner(&case.world.host));
    let may_be_policy = owner.is_some()
        && !knows_all_policies(&world.cluster.state)
        && !world.history.host_dropped.contains(&case.flow.asked.dst);
    let facts = SwitchDrop {
        flow: case.facts(),
        switch: ended.switch,
        end: ended.facts(case),
        port: ended.port.interface().into(),
        packet: ended.port.seen.clone(),
        tools: owner.and_then(|datapath| datapath.switch_tools),
        may_be_policy,
    };
    let scope = if may_be_policy { Scope::Unknown } else { Scope::Node };
    Ok(Diagnosis::of(facts).scope(scope).certain(ended.loss.is_some() && !may_be_policy))
}

/// Whether cluster state would have had the policies of kinds other than NetworkPolicy.
fn knows_all_policies(state: &ClusterState) -> bool {
    let has_such = state.policies.iter().flatten().any(|it| it.kind.is_some() && !it.is_opaque());
    has_such || state.origin.as_ref().is_some_and(|origin| origin.gaps.is_empty())
}
