//! Builds the fabric, the nodes and the pods.

use std::{cell::RefCell, fs, ops::Deref, path::PathBuf, process::Command};

use serde_json::{Value, json};
use simple_dns::RCODE;

use crate::{
    API, Backend, DNS, LOCAL, Namespace, Proxy, Server, Service, Vip, WEB,
    cgroup::Cgroup,
    cluster::{node_object, pod_object},
    folder::LabFolder,
    nic::Cable,
};

pub(crate) const FORWARDING: &str = "ipv4/ip_forward=1 ipv6/conf/all/forwarding=1";

pub struct Node {
    pub name: &'static str,
    pub number: u8,
    namespace: Namespace,
    proxy: Proxy,
}

/// Serves its name on port 8080, over TCP and UDP. Its veth on the node is `veth` and its number.
pub struct Pod {
    pub backend: Backend,
    pub tcp: Server,
    pub udp: Server,
    namespace: Namespace,
}

impl Deref for Node {
    type Target = Namespace;

    fn deref(&self) -> &Namespace {
        &self.namespace
    }
}

impl Deref for Pod {
    type Target = Namespace;

    fn deref(&self) -> &Namespace {
        &self.namespace
    }
}

pub struct Lab {
    /// 192.168.50.1 and fd50::1
    pub fabric: Namespace,
    /// 192.168.50.10 and fd50::10
    pub outside: Namespace,
    /// 192.168.50.11 and fd50::11, with pods in 10.244.1.0/24 and fd44:1::/64 on the bridge cni0
    pub n1: Node,
    /// 192.168.50.12 and fd50::12, with a route to each pod in 10.244.2.0/24 and fd44:2::/64
    pub n2: Node,
    /// Number 2 on n1
    pub client: Pod,
    /// Number 3 on n1
    pub web1: Pod,
    /// Number 2 on n2
    pub caller: Pod,
    /// Number 3 on n2
    pub web2: Pod,
    pub api_server: Server,
    _resolver: Server,
    services: RefCell<Vec<Service>>,
    objects: RefCell<Vec<Value>>,
    folder: LabFolder,
    pub(crate) cgroup: Cgroup,
}

impl Lab {
    #[expect(clippy::new_without_default, reason = "it starts processes")]
    pub fn new() -> Self {
        Self::with(Proxy::Iptables)
    }

    /// `proxy` is n1's. n2 always has nftables.
    pub fn with(proxy: Proxy) -> Self {
        Self::build(proxy, crate::nic::take())
    }

    /// A lab that does not use a guest's NICs. They serve one lab at a time, cannot be unplugged or
    /// deleted, and may lack native XDP.
    pub fn on_veths() -> Self {
        Self::build(Proxy::Iptables, None)
    }

    fn build(proxy: Proxy, uplink: Option<Cable>) -> Self {
        let fabric = fabric();
        let outside = Namespace::new();
        plug(&outside, &fabric, 10, None);
        let (n1, n2) = (
            Node::new("n1", 1, proxy, &fabric, uplink),
            Node::new("n2", 2, Proxy::Nftables, &fabric, None),
        );
        n1.tunnel_to(&n2);
        let (client, web1) = (n1.pod("shop/client", 2), n1.pod("shop/web1", 3));
        let (caller, web2) = (n2.pod("shop/caller", 2), n2.pod("shop/web2", 3));
        let on_web2 = || vec![web2.backend.clone()];
        let services = vec![
            Service { target_port: 6443, ..Service::new(API, vec![Backend::host(10)]) },
            Service { target_port: 53, protocols: vec!["udp"], ..Service::new(DNS, on_web2()) },
            Service {
                protocols: vec!["tcp", "udp"],
                node_port: Some(30080),
                ..Service::new(WEB, on_web2())
            },
            Service {
                protocols: vec!["tcp", "udp"],
                ..Service::new(LOCAL, vec![web1.backend.clone()])
            },
        ];
        let pods = [&client, &web1, &caller, &web2].map(|pod| pod_object(&pod.backend));
        let lab = Self {
            api_server: Server::tcp(&outside, "[::]:6443", "apiserver"),
            _resolver: Server::dns(&web2, "[::]:53", |_| Some(RCODE::NameError)),
            services: services.into(),
            objects: RefCell::new(
                [node_object(1), node_object(2)].into_iter().chain(pods).collect(),
            ),
            folder: LabFolder::new(),
            cgroup: Cgroup::new(),
            fabric,
            outside,
            n1,
            n2,
            client,
            web1,
            caller,
            web2,
        };
        lab.apply();
        lab
    }

    /// A path in the lab's temporary folder.
    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn cgroup(&self) -> PathBuf {
        self.cgroup.path.clone()
    }

    /// Has viptrace watch a new, empty cgroup inside the lab's, and gives it.
    pub fn watch_a_new_cgroup(&mut self) -> PathBuf {
        self.cgroup.watched = self.cgroup().join("new");
        std::fs::create_dir(&self.cgroup.watched).expect("the lab runs as root");
        self.cgroup.watched.clone()
    }

    /// Has viptrace watch its clients from below a cgroup that it does not attach to, and gives that
    /// cgroup. In a guest it is the real root, and elsewhere the lab's own.
    pub fn watch_below_a_root(&mut self) -> PathBuf {
        let (root, watched) = match crate::machine::is_guest() {
            true => (crate::cgroup::root(), crate::cgroup::root()),
            false => (self.cgroup(), self.cgroup().join("pods")),
        };
        self.cgroup.watched = watched;
        root
    }

    /// Not for scenarios, which share a process.
    pub fn join_cgroup(&self) -> crate::Membership {
        self.cgroup.join()
    }

    /// Changes a Service, in the cluster file and on the nodes. That also resets their iptables.
    pub fn edit(&self, vip: Vip, change: impl FnOnce(&mut Service)) {
        change(
            self.services
                .borrow_mut()
                .iter_mut()
                .find(|service| service.name == vip.0)
                .expect("a Service of the lab"),
        );
        self.apply();
    }

    pub fn add_services(&self, services: impl IntoIterator<Item = Service>) {
        self.services.borrow_mut().extend(services);
        self.apply();
    }

    pub fn add_object(&self, object: Value) {
        self.objects.borrow_mut().push(object);
        self.write_cluster_file();
    }

    /// Changes the cluster file alone, as when the proxies have yet to follow.
    pub fn relist(&self, vip: Vip, endpoints: Vec<Backend>) {
        let mut services = self.services.borrow_mut();
        let service = services.iter_mut().find(|service| service.name == vip.0);
        service.expect("a Service of the lab").endpoints = endpoints;
        drop(services);
        self.write_cluster_file();
    }

    /// Lists a pod in the cluster file, whether or not it runs.
    pub fn list_pod(&self, backend: &Backend) {
        self.add_object(pod_object(backend));
    }

    /// A third node, at 192.168.50.13, with no pod network and no Service rules.
    pub fn bare_node(&self) -> Node {
        let namespace = Namespace::new();
        plug(&namespace, &self.fabric, 13, None);
        self.list_third_node();
        Node { name: "n3", number: 3, namespace, proxy: Proxy::Nftables }
    }

    /// A third node that is like n2 and has a tunnel to n1, but has no Service rules.
    pub fn third_node(&self) -> Node {
        let node = Node::new("n3", 3, Proxy::Nftables, &self.fabric, None);
        node.tunnel_to(&self.n1);
        self.list_third_node();
        node
    }

    /// Lists a third node, which does not run.
    pub fn list_third_node(&self) {
        self.add_object(node_object(3));
    }

    fn apply(&self) {
        for node in [&self.n1, &self.n2] {
            let script = self.file("proxy.sh");
            fs::write(&script, node.proxy.script(node.name, &self.services.borrow()))
                .expect("a writable folder");
            node.sh(&format!(
                "export XTABLES_LOCKFILE={}; . {}",
                self.file("lock").display(),
                script.display()
            ));
        }
        self.write_cluster_file();
    }

    pub fn objects(&self) -> Vec<Value> {
        self.objects
            .borrow()
            .iter()
            .cloned()
            .chain(
                self.services.borrow().iter().filter(|it| it.is_listed).flat_map(Service::objects),
            )
            .collect()
    }

    fn write_cluster_file(&self) {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": self.objects()}).to_string();
        let (draft, file) = (self.file("cluster.draft"), self.file("cluster.json"));
        // Rewriting it unchanged would tell a running trace nothing new.
        if fs::read_to_string(&file).ok().as_ref() != Some(&list) {
            fs::write(&draft, list)
                .and_then(|()| fs::rename(draft, file))
                .expect("a writable folder");
        }
    }
}

pub(crate) fn fabric() -> Namespace {
    let fabric = Namespace::new();
    fabric.set(FORWARDING);
    fabric.set("ipv4/conf/all/send_redirects=0 bridge/bridge-nf-call-iptables=0 bridge/bridge-nf-call-ip6tables=0");
    fabric.ip("link add br0 address 02:00:00:00:00:01 up type bridge mcast_snooping 0
            address add 192.168.50.1/24 dev br0
            address add fd50::1/64 dev br0
            route add blackhole default
            route add blackhole ::/0");
    fabric
}

/// Joins a host to the fabric, with a veth unless there is a `cable`.
pub(crate) fn plug(host: &Namespace, fabric: &Namespace, number: u8, cable: Option<Cable>) {
    let mac = format!("02:00:00:00:00:{number}");
    match cable {
        Some(Cable { near, far }) => {
            // QEMU's vmxnet3 goes on filtering by its first MAC unless it is promiscuous.
            Namespace::run_ip(
                &mut Command::new("ip"),
                &format!(
                    "link set {near} netns {} name eth0 address {mac} promisc on
                    link set {far} netns {} name port{number}",
                    host.pid(),
                    fabric.pid()
                ),
            );
            fabric.ip(&format!("link set port{number} up master br0"));
            fabric.wait_for_link(&format!("port{number}"));
        }
        None => fabric.ip(&format!(
            "link add port{number} up master br0 type veth peer eth0 address {mac} netns {}",
            host.pid()
        )),
    }
    host.ip(&format!(
        "address add 192.168.50.{number}/24 dev eth0
        address add fd50::{number}/64 dev eth0
        link set eth0 up
        route add default via 192.168.50.1
        route add ::/0 via fd50::1"
    ));
}

/// Sends the packets for a peer's pods to it through `flannel.1`.
pub(crate) fn route_by_tunnel(node: &Namespace, peer: u8) {
    node.ip(&format!(
        "neigh add 10.244.{peer}.0 lladdr 02:00:00:00:01:0{peer} dev flannel.1
        neigh add fd44:{peer}:: lladdr 02:00:00:00:01:0{peer} dev flannel.1
        route replace 10.244.{peer}.0/24 via 10.244.{peer}.0 dev flannel.1 onlink
        route replace fd44:{peer}::/64 via fd44:{peer}:: dev flannel.1 onlink"
    ));
    node.sh(&format!("bridge fdb add 02:00:00:00:01:0{peer} dev flannel.1 dst 192.168.50.1{peer}"));
}

impl Node {
    fn new(
        name: &'static str,
        number: u8,
        proxy: Proxy,
        fabric: &Namespace,
        uplink: Option<Cable>,
    ) -> Self {
        let namespace = Namespace::new();
        namespace.set(FORWARDING);
        namespace.set("ipv4/conf/all/rp_filter=0 ipv4/conf/default/rp_filter=0");
        plug(&namespace, fabric, 10 + number, uplink);
        namespace.ip(&format!("link add flannel.1 address 02:00:00:00:01:0{number} mtu 1450 up type vxlan id 1 dstport 8472 local 192.168.50.1{number} nolearning
            address add 10.244.{number}.0/32 dev flannel.1
            address add fd44:{number}::/128 dev flannel.1"));
        if number == 1 {
            namespace.ip(
                "link add cni0 address 02:00:00:00:02:01 mtu 1450 up type bridge mcast_snooping 0
                address add 10.244.1.1/24 dev cni0
                address add fd44:1::1/64 dev cni0",
            );
            namespace.set("bridge/bridge-nf-call-iptables=1 bridge/bridge-nf-call-ip6tables=1");
        }
        Self { name, number, namespace, proxy }
    }

    /// Makes the tunnel between two nodes.
    fn tunnel_to(&self, other: &Self) {
        route_by_tunnel(self, other.number);
        route_by_tunnel(other, self.number);
    }

    /// Starts a pod. It is in the cluster file only once [`Lab::list_pod`] has been told.
    pub fn pod(&self, name: &str, number: u8) -> Pod {
        let (namespace, n, veth) = (Namespace::new(), self.number, format!("veth{number}"));
        let pair = format!("type veth peer eth0 mtu 1450 netns {}", namespace.pid());
        let (v4, v6) = (format!("10.244.{n}.{number}"), format!("fd44:{n}::{number}"));
        self.ip(&match n {
            1 => format!("link add {veth} mtu 1450 up master cni0 {pair}\nlink set {veth} type bridge_slave hairpin on"),
            _ => format!("link add {veth} mtu 1450 up {pair}
                address add 10.244.{n}.1/32 dev {veth}
                address add fd44:{n}::1/128 dev {veth}
                route add {v4} dev {veth}
                route add {v6} dev {veth}"),
        });
        let (len4, len6) = if n == 1 { (24, 64) } else { (32, 128) };
        namespace.ip(&format!(
            "address add {v4}/{len4} dev eth0
            address add {v6}/{len6} dev eth0
            link set eth0 up
            route add default via 10.244.{n}.1 dev eth0 onlink
            route add ::/0 via fd44:{n}::1 dev eth0 onlink"
        ));
        self.wait_for_link(&veth);
        namespace.wait_for_link("eth0");
        let short = name.rsplit('/').next().unwrap_or(name).to_string();
        Pod {
            backend: Backend { pod: Some(name.into()), ..Backend::at(n, number) },
            tcp: Server::tcp(&namespace, "[::]:8080", &short),
            udp: Server::udp(&namespace, "[::]:8080", move |_| Some(short.clone().into())),
            namespace,
        }
    }

    /// Takes a Service's IPv4 packets past conntrack at once, which leaves all other rules alone.
    pub fn skip_translation(&self, vip: Vip) {
        self.sh(&format!(
            "nft 'add table ip broken; add chain ip broken in {{ type filter hook prerouting priority raw; }}
            add rule ip broken in ip daddr {} notrack'",
            vip.v4()[0].ip()
        ));
    }

    /// Undoes [`Self::skip_translation`].
    pub fn translate_again(&self) {
        self.sh("nft delete table ip broken");
    }
}
