//! Updates each flow's Service when cluster state changes.

use std::time::Duration;

use super::{Flow, Flows, Interest, admit::pod_of};
use crate::{
    model::{
        cluster::{FrontendKind, Target},
        net::{Protocol, Time},
        service::{EndpointState, Name, Service},
    },
    world::World,
};

/// The longest time by which viptrace may learn of a Service's change later than the proxy does.
const UPDATE_LAG: Duration = Duration::from_secs(5);

/// The longest usual time between a change to an endpoint and the moment when it is known here.
const WATCH_LAG: Duration = Duration::from_millis(700);

impl Flows {
    /// Updates the flows of the Services that have changed. A flow that has long been silent keeps
    /// the Service as it was when the flow last sent a packet.
    pub fn retarget(&mut self, world: &World, has_changed: impl Fn(&Name) -> bool) {
        self.retargeted = world.now;
        for flow in self.live.values_mut() {
            flow.pod = flow.pod.take().or_else(|| pod_of(flow.client, flow.asked, world).cloned());
            let name = flow.target.service().map(|service| &service.name);
            if name.is_none_or(&has_changed) {
                flow.follow_change(world.now, world);
            }
        }
    }
}

impl Flow {
    /// Takes a change to its Service, or any change if it has none. `changed` is when that came.
    pub(super) fn follow_change(&mut self, changed: Time, world: &World) {
        let name = self.target.service().map(|service| &service.name);
        let now_listed =
            name.and_then(|name| world.cluster.service(name)?.endpoint_at(self.backend()?.ip()));
        if self.has_lost_its_backend(changed, world) {
            self.backend_delisted.get_or_insert(changed);
            // A handshake keeps its backend. A UDP socket's next datagram meets the new Service.
            self.target_is_old = self.proto() == Protocol::Udp;
        } else if changed - self.last_seen < UPDATE_LAG || now_listed.is_some() {
            self.retarget(changed, world);
        } else {
            self.target_is_old = true;
        }
    }

    /// Updates the flow's Service when a packet arrives, if that was put off while it was silent.
    pub(super) fn catch_up(&mut self, time: Time, world: &World) {
        if self.target_is_old {
            self.retarget(world.now, world);
            self.rules_changed = time;
        }
    }

    /// Whether it was sent to a ready endpoint, and that has stopped being one only since.
    fn has_lost_its_backend(&self, changed: Time, world: &World) -> bool {
        let (Some(old), Some(backend)) = (self.target.service(), self.backend()) else {
            return false;
        };
        let is_ready = |service: &Service| {
            service.endpoint_at(backend.ip()).is_some_and(|e| e.state == EndpointState::Ready)
        };
        let chosen = if self.proto().has_handshake() { self.started } else { self.last_seen };
        let new = world.cluster.service(&old.name);
        is_ready(old)
            && new.is_none_or(|new| new.endpoints.is_some() && !is_ready(new))
            && changed - chosen >= WATCH_LAG
            && !self.is_open_connection()
    }

    fn retarget(&mut self, changed: Time, world: &World) {
        self.backend_delisted = None;
        let old = self.target.service();
        self.backend_was_listed |=
            old.and_then(|service| service.endpoint_at(self.backend()?.ip())).is_some();
        let target = world.cluster.target(
            self.proto(),
            self.asked.dst,
            &world.host,
            old.map(|service| &service.name),
        );
        if target.service().is_some_and(|new| world.lag.needed_new_rules(&new.name, changed)) {
            self.rules_changed = changed;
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
