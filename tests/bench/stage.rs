//! The lab, with two pods on one node and a Service between them.

use std::net::SocketAddr;

use lab::{Backend, Lab, Membership, Node, Pod, Service, Vip};
use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    unistd::Pid,
};

pub const VIP: Vip = Vip("bench/echo", 90, 90);
pub const SERVER_PORT: u16 = 9000;
pub const RESOLVER: Vip = Vip("bench/dns", 91, 53);
pub const RESOLVER_PORT: u16 = 9053;

pub struct Stage {
    /// Dropped first, so that the lab can remove its cgroup.
    member: Option<Membership>,
    pub lab: Lab,
    bridged: bool,
}

impl Stage {
    pub fn new(bridged: bool) -> Self {
        let lab = Lab::new();
        let stage = Self { member: Some(lab.join_cgroup()), lab, bridged };
        let ports = [(VIP, SERVER_PORT), (RESOLVER, RESOLVER_PORT)];
        stage.lab.add_services(ports.map(|(vip, target_port)| Service {
            target_port,
            protocols: vec!["tcp", "udp"],
            ..Service::new(vip, vec![stage.server().backend.clone()])
        }));
        // Closed connections would use up the client's ports.
        for pod in [stage.client(), stage.server()] {
            pod.set("ipv4/tcp_max_tw_buckets=0");
        }
        stage
    }

    /// Another like it. New sockets stay in this one's cgroup.
    pub fn twin(&self) -> Self {
        let mut twin = Self::new(self.bridged);
        twin.member = None;
        twin
    }

    pub fn node(&self) -> &Node {
        if self.bridged { &self.lab.n1 } else { &self.lab.n2 }
    }

    pub fn client(&self) -> &Pod {
        if self.bridged { &self.lab.client } else { &self.lab.caller }
    }

    pub fn server(&self) -> &Pod {
        if self.bridged { &self.lab.web1 } else { &self.lab.web2 }
    }

    pub fn vip(&self) -> SocketAddr {
        VIP.v4()[0]
    }

    /// Lists Services that no node has rules for. Each has an endpoint of its own, in both families.
    pub fn list_services(&self, numbers: std::ops::Range<u32>) {
        self.lab.add_services(numbers.map(|number| {
            let [_, block, high, low] = number.to_be_bytes();
            let ips = |v4: u8, v6: &str| {
                [
                    format!("10.{}.{high}.{low}", v4 + block),
                    format!("{v6}::{:x}:{high:x}{low:02x}", 1 + block),
                ]
            };
            let (vips, pods) = (ips(97, "fd96"), ips(200, "fd45"));
            let backend = Backend {
                ips: pods.map(|ip| ip.parse().expect("an address")),
                ..Backend::at(3, 2)
            };
            Service {
                name: format!("many/s{number}"),
                missing_on: vec!["n1", "n2"],
                spec: serde_json::json!({"clusterIP": vips[0], "clusterIPs": vips, "selector": {"app": format!("s{number}")}}),
                ..Service::new(Vip("", 0, 80), vec![backend])
            }
        }));
    }
}

/// Runs `work` on the last core.
pub fn pinned<T>(work: impl FnOnce() -> T) -> T {
    on_core(0, work)
}

/// Runs `work` on one core. They are numbered from the last that is allowed.
pub fn on_core<T>(number: usize, work: impl FnOnce() -> T) -> T {
    let this = Pid::from_raw(0);
    let (all, mut one) = (sched_getaffinity(this).expect("this thread exists"), CpuSet::new());
    let mut allowed = (0..CpuSet::count()).filter(|cpu| all.is_set(*cpu) == Ok(true));
    let core = allowed.nth_back(number).expect("a core");
    one.set(core).and_then(|()| sched_setaffinity(this, &one)).expect("that core is allowed");
    let result = work();
    sched_setaffinity(this, &all).expect("those cores were allowed");
    result
}
