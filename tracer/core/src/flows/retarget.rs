//! Updates each flow's Service when cluster state changes.

use std::time::Duration;

use super::{Flow, Flows, Interest};
use crate::{
    model::{
        cluster::{FrontendKind, Target},
        net::Time,
        service::Name,
    },
    world::World,
};

/// The longest time by which viptrace may learn of a Service's change later than the proxy does.
const UPDATE_LAG: Duration = Duration::from_secs(5);

impl Flows {
    /// Updates the flows of the Services that have changed. A flow that has long been silent keeps
    /// the Service as it was when the flow last sent a packet.
    pub fn retarget(&mut self, world: &World, has_changed: impl Fn(&Name) -> bool) {
        for flow in self.live.values_mut() {
            flow.pod =
                flow.pod.take().or_else(|| world.cluster.pod_with(flow.asked.src.ip()).cloned());
            let name = flow.target.service().map(|service| &service.name);
            if name.is_some_and(|name| !has_changed(name)) {
                continue;
            }
            let now_listed = name
                .and_then(|name| world.cluster.service(name)?.endpoint_at(flow.backend()?.ip()));
            if world.now - flow.last_seen < UPDATE_LAG || now_listed.is_some() {
                flow.retarget(world);
            } else {
                flow.target_is_old = true;
            }
        }
    }
}

impl Flow {
    /// Updates the flow's Service when a packet arrives, if that was put off while it was silent.
    pub(super) fn catch_up(&mut self, time: Time, world: &World) {
        if self.target_is_old {
            self.retarget(world);
            self.rules_changed = time;
        }
    }

    fn retarget(&mut self, world: &World) {
        let old = self.target.service();
        self.backend_was_listed |=
            old.and_then(|service| service.endpoint_at(self.backend()?.ip())).is_some();
        let target = world.cluster.target(
            self.proto(),
            self.asked.dst,
            &world.host,
            old.map(|service| &service.name),
        );
        if target.service().is_some_and(|new| world.lag.needed_new_rules(&new.name, world.now)) {
            self.rules_changed = world.now;
        }
        match self.target.frontend_kind() {
            _ if target.service().is_some() => self.target = target,
            // An open connection keeps a Service that was deleted, and so does a flow straight to
            // an endpoint.
            _ if self.is_open_connection() => {}
            None | Some(FrontendKind::Endpoint) => {}
            Some(FrontendKind::ClusterIp) if old.is_some() => {
                self.target = Target::Vip { certain: true }
            }
            Some(FrontendKind::ClusterIp) => {}
            Some(_) if self.probe.is_none() => {
                (self.target, self.interest) = (target, Interest::Shown)
            }
            Some(_) => {}
        }
        self.target_is_old = false;
    }
}
