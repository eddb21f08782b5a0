//! Service NAT in the manner of kube-proxy, and the masquerade that a CNI adds.

use std::{fmt::Write, net::SocketAddr};

use crate::Service;

const POD_RANGES: [&str; 2] = ["10.244.0.0/16", "fd44::/16"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Proxy {
    Iptables,
    IptablesLegacy,
    Nftables,
}

/// One protocol of one Service, in one family.
struct Entry<'a> {
    chain: String,
    proto: &'a str,
    service: &'a Service,
    /// The ClusterIP first.
    addresses: Vec<SocketAddr>,
    backends: Vec<SocketAddr>,
}

impl Proxy {
    /// A script that replaces the node's Service rules.
    pub(crate) fn script(self, node: &str, services: &[Service]) -> String {
        let family = |family: usize| {
            let entries = entries(node, services, family);
            let tool = ["iptables", "ip6tables"][family];
            match self {
                Self::Iptables => {
                    format!("{tool}-nft-restore <<E\n{}E\n", iptables(&entries, family))
                }
                Self::IptablesLegacy => {
                    format!("{tool}-legacy-restore -w <<E\n{}E\n", iptables(&entries, family))
                }
                Self::Nftables => format!("nft -f - <<E\n{}E\n", nftables(&entries, family)),
            }
        };
        if crate::machine::has_ipv6() { family(0) + &family(1) } else { family(0) }
    }
}

fn entries<'a>(node: &str, services: &'a [Service], family: usize) -> Vec<Entry<'a>> {
    let present = services.iter().filter(|service| !service.missing_on.contains(&node));
    let per_protocol =
        present.flat_map(|service| service.protocols.iter().map(move |proto| (service, *proto)));
    per_protocol
        .map(|(service, proto)| {
            let vip = service.vip.both()[family];
            let ingress = service
                .ingress
                .iter()
                .filter(|ip| ip.is_ipv4() == vip.is_ipv4())
                .map(|ip| SocketAddr::new(*ip, vip.port()));
            let backends = service.rules.as_ref().unwrap_or(&service.endpoints).iter();
            Entry {
                chain: format!("KUBE-SVC-{}-{proto}", service.vip.1),
                proto,
                service,
                addresses: std::iter::once(vip).chain(ingress).collect(),
                backends: backends
                    .map(|backend| backend.port(service.target_port)[family])
                    .collect(),
            }
        })
        .collect()
}

fn iptables(entries: &[Entry<'_>], family: usize) -> String {
    let pods = POD_RANGES[family];
    let (mut chains, mut nat, mut filter) = (String::new(), String::new(), String::new());
    for Entry { chain, proto, service, addresses, backends } in entries {
        let to = |address: &SocketAddr| {
            format!("-A KUBE-SERVICES -d {} -p {proto} --dport {}", address.ip(), address.port())
        };
        if backends.is_empty() {
            let _ = writeln!(
                filter,
                "{} -m comment --comment \"{} has no endpoints\" -j REJECT",
                to(&addresses[0]),
                service.vip.0
            );
            continue;
        }
        let _ = writeln!(chains, ":{chain} -");
        for address in addresses {
            let _ = writeln!(nat, "{} -j {chain}", to(address));
        }
        if let Some(port) = service.node_port {
            let _ = writeln!(
                nat,
                "-A KUBE-SERVICES -m addrtype --dst-type LOCAL -p {proto} --dport {port} -j {chain}"
            );
        }
        let _ = writeln!(nat, "-A {chain} ! -s {pods} -j MARK --or-mark 0x4000");
        for (at, backend) in backends.iter().enumerate() {
            let share = 1.0 / (backends.len() - at) as f64;
            let _ = writeln!(nat, "-A {chain} -s {} -j MARK --or-mark 0x4000", backend.ip());
            let _ = writeln!(
                nat,
                "-A {chain} -p {proto} -m statistic --mode random --probability {share} -j DNAT --to-destination {backend}"
            );
        }
    }
    format!(
        "*nat\n:KUBE-SERVICES -\n{chains}-A PREROUTING -j KUBE-SERVICES\n-A OUTPUT -j KUBE-SERVICES\n{nat}\
         -A POSTROUTING -m mark ! --mark 0x4000/0x4000 ! -s {pods} -j RETURN\n\
         -A POSTROUTING -m mark ! --mark 0x4000/0x4000 -d {pods} -j RETURN\n\
         -A POSTROUTING -j MARK --and-mark 0xffffbfff\n-A POSTROUTING -j MASQUERADE --random-fully\nCOMMIT\n\
         *filter\n:KUBE-SERVICES -\n-A FORWARD -j KUBE-SERVICES\n-A OUTPUT -j KUBE-SERVICES\n{filter}COMMIT\n"
    )
}

fn nftables(entries: &[Entry<'_>], family: usize) -> String {
    let (ip, pods) = (["ip", "ip6"][family], POD_RANGES[family]);
    let (mut chains, mut services, mut empty) = (String::new(), String::new(), String::new());
    for Entry { chain, proto, service, addresses, backends } in entries {
        let key = |address: &SocketAddr| format!("{} . {proto} . {}", address.ip(), address.port());
        if backends.is_empty() {
            let _ = writeln!(
                empty,
                "add element {ip} kube-proxy no-endpoint-services {{ {} : goto reject-chain }}",
                key(&addresses[0])
            );
            continue;
        }
        for address in addresses {
            let _ = writeln!(
                empty,
                "add element {ip} kube-proxy service-ips {{ {} : goto {chain} }}",
                key(address)
            );
        }
        if let Some(port) = service.node_port {
            let _ = writeln!(services, "fib daddr type local {proto} dport {port} goto {chain}");
        }
        let _ =
            writeln!(chains, "chain {chain} {{\n{ip} saddr != {pods} meta mark set mark | 0x4000");
        for (at, backend) in backends.iter().enumerate() {
            let _ = writeln!(chains, "{ip} saddr {} meta mark set mark | 0x4000", backend.ip());
            let _ = writeln!(
                chains,
                "meta l4proto {proto} numgen random mod {} 0 dnat to {backend}",
                backends.len() - at
            );
        }
        chains += "}\n";
    }
    let key = format!("{ip} daddr . meta l4proto . th dport");
    let map = format!("type ipv{}_addr . inet_proto . inet_service : verdict", ["4", "6"][family]);
    format!(
        "add table {ip} kube-proxy\ndelete table {ip} kube-proxy\ntable {ip} kube-proxy {{
         map service-ips {{ {map}; }}\nmap no-endpoint-services {{ {map}; }}
         {chains}chain reject-chain {{ reject; }}
         chain services {{\n{key} vmap @service-ips\n{services}}}
         chain nat-prerouting {{ type nat hook prerouting priority -100; jump services; }}
         chain nat-output {{ type nat hook output priority -100; jump services; }}
         chain filter-forward {{ type filter hook forward priority -110; ct state new {key} vmap @no-endpoint-services; }}
         chain filter-output {{ type filter hook output priority -110; ct state new {key} vmap @no-endpoint-services; }}
         chain nat-postrouting {{
           type nat hook postrouting priority 100
           mark & 0x4000 != 0 meta mark set mark ^ 0x4000 masquerade fully-random
           {ip} saddr {pods} {ip} daddr != {pods} masquerade fully-random
         }}\n}}\n{empty}"
    )
}
