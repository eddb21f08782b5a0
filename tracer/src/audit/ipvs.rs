//! Reads IPVS's virtual servers.

use std::{
    collections::{BTreeSet, HashMap},
    fs,
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use tracer_core::model::{
    audit::{Balancer, BalancerKind, Entry},
    net::Protocol,
    report::ClientKind,
};

use super::{ALL_CLIENTS, Destination, Request, balancer};

#[derive(Debug, Default, PartialEq)]
struct Servers {
    /// The real servers that get new connections.
    by_address: HashMap<(Protocol, SocketAddr), Vec<SocketAddr>>,
    /// Whether some server is chosen by a packet's mark, which may stand for any address.
    has_marks: bool,
}

/// None if the node has no virtual server.
pub fn read(request: &Request) -> Option<Balancer> {
    let servers = parse(&fs::read_to_string("/proc/thread-self/net/ip_vs").ok()?);
    let own = BTreeSet::from_iter(request.host.addresses.iter().map(|own| own.net.addr()));
    let is_proxy =
        request.frontends.iter().any(|it| servers.by_address.contains_key(&(it.proto, it.address)));
    let look_up = |client, Destination { proto, address, .. }| {
        let is_external = client == ClientKind::External;
        Ok(match servers.by_address.get(&(proto, address)) {
            // The proxy may have been told to serve no NodePorts at this node's addresses.
            None if address.ip().is_unspecified() => is_proxy.then_some(Entry::Unknown),
            None => (servers.has_marks && is_external).then_some(Entry::Unknown),
            Some(_) if !own.contains(&address.ip()) && !is_external => {
                Some(Entry::Bypassed(format!(
                    "IPVS has {address}, but gets no packet for it, since {} is on no interface",
                    address.ip()
                )))
            }
            Some(real) => Some(Entry::of(real.clone())),
        })
    };
    (!servers.by_address.is_empty())
        .then(|| balancer(BalancerKind::Ipvs, &ALL_CLIENTS, request.views(&ALL_CLIENTS, look_up)))
}

fn parse(text: &str) -> Servers {
    let (mut servers, mut current) = (Servers::default(), None);
    for line in text.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            // A server that is being drained has weight zero.
            ["->", real, _, weight, ..] if weight != "0" => {
                let list = current.and_then(|key| servers.by_address.get_mut(&key));
                list.into_iter().for_each(|list| list.extend(address(real)));
            }
            ["->", ..] => {}
            [proto, virtual_server, ..] => {
                servers.has_marks |= proto == "FWM";
                current = proto.parse().ok().zip(address(virtual_server));
                servers.by_address.extend(current.map(|key| (key, Vec::new())));
            }
            _ => {}
        }
    }
    servers
}

/// Reads `0A600001:01BB` or `[fd96:0000:...:0001]:01BB`.
fn address(text: &str) -> Option<SocketAddr> {
    let (ip, port) = text.rsplit_once(':')?;
    let ip: IpAddr = match ip.strip_prefix('[') {
        Some(ip) => ip.strip_suffix(']')?.parse().ok()?,
        None => Ipv4Addr::from_bits(u32::from_str_radix(ip, 16).ok()?).into(),
    };
    Some(SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_real_server_with_no_weight_is_no_backend() {
        let servers = parse(
            "IP Virtual Server version 1.2.1 (size=4096)
            Prot LocalAddress:Port Scheduler Flags
              -> RemoteAddress:Port Forward Weight ActiveConn InActConn
            TCP  0A600001:01BB rr
              -> C0A8320A:192B      Masq    1      0          0
              -> C0A8320B:192B      Masq    0      3          0
            SCTP  [fd96:0000:0000:0000:0000:0000:0000:0001]:0050 rr
            FWM  00000001 rr
              -> C0A8320C:192B      Route   1      0          0",
        );
        let by_address = [
            (
                (Protocol::Tcp, "10.96.0.1:443".parse().unwrap()),
                vec!["192.168.50.10:6443".parse().unwrap()],
            ),
            ((Protocol::Sctp, "[fd96::1]:80".parse().unwrap()), vec![]),
        ];
        assert_eq!(servers, Servers { by_address: by_address.into(), has_marks: true });
    }
}
