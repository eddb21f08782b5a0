//! Which flows the user asked for, and which findings they do not want.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
    time::Duration,
};

use ipnet::IpNet;

use super::{
    baseline::Baseline,
    cause::Cause,
    cluster::{Owner, Pod, Target},
    net::{NetnsId, Protocol},
    report::ClientKind,
    selector::Selector,
    service::{Name, Service, ServicePort},
    threshold::Threshold,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Filter {
    pub from: Option<Source>,
    pub selector: Option<Selector>,
    pub to: Option<Destination>,
    pub proto: Option<Protocol>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Pod(Name),
    Namespace(String),
    Address(IpAddr),
    Host,
    External,
    Netns(NetnsId),
    /// The pods of one Deployment, DaemonSet or StatefulSet.
    Workload(Owner),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Destination {
    /// The port is a number or a name.
    Service(Name, Option<String>),
    Network(IpNet, Option<u16>),
    /// A pod's or a host name's addresses, or all addresses of both families.
    Networks(Vec<IpNet>, Option<u16>),
}

/// What a filter asks about a flow's client.
#[derive(Clone, Copy)]
pub struct Caller<'a> {
    pub kind: ClientKind,
    pub netns: Option<NetnsId>,
    pub addresses: &'a [IpAddr],
    pub pod: Option<&'a Pod>,
}

impl Filter {
    pub fn admits_caller(&self, caller: Caller<'_>) -> bool {
        let pod = |test: &dyn Fn(&Pod) -> bool| caller.pod.is_some_and(test);
        let from = self.from.as_ref().is_none_or(|from| match from {
            Source::Pod(name) => pod(&|pod| pod.name == *name),
            Source::Namespace(namespace) => pod(&|pod| pod.name.namespace() == namespace),
            Source::Address(ip) => caller.addresses.contains(ip),
            Source::Host => caller.kind == ClientKind::Host,
            Source::External => caller.kind == ClientKind::External,
            Source::Netns(netns) => caller.netns == Some(*netns),
            Source::Workload(owner) => pod(&|pod| pod.owner.as_deref() == Some(owner)),
        });
        from && self.selector.as_ref().is_none_or(|wanted| pod(&|pod| wanted.selects(&pod.labels)))
    }

    pub fn admits_proto(&self, proto: Protocol) -> bool {
        self.proto.is_none_or(|only| only == proto)
    }

    /// Whether the destination leaves room for this address of a Service that it concerns.
    pub fn admits_address(&self, ip: IpAddr) -> bool {
        self.networks().is_none_or(|(nets, _)| nets.iter().any(|net| net.contains(&ip)))
    }

    /// The destination's networks and port, if it is not given as a Service.
    pub fn networks(&self) -> Option<(&[IpNet], Option<u16>)> {
        self.to.as_ref()?.networks()
    }

    /// Whether the destination is more than a port.
    pub fn names_a_server(&self) -> bool {
        self.to.as_ref().is_some_and(|to| !to.is_only_a_port())
    }

    /// Whether the destination is, or covers, one of the Service's addresses.
    pub fn concerns(&self, service: &Service) -> bool {
        match &self.to {
            None => true,
            Some(Destination::Service(name, _)) => service.name == *name,
            Some(to) if to.is_only_a_port() => true,
            Some(_) => service.addresses().any(|ip| self.admits_address(ip)),
        }
    }

    /// Whether the node's proxy answers for a Service, or the user has asked about it anyway.
    pub fn holds_node_to(&self, service: &Service) -> bool {
        self.concerns(service) && (self.names_a_server() || !service.details.has_other_proxy)
    }

    pub fn names_a_client(&self) -> bool {
        self.from.is_some() || self.selector.is_some()
    }

    pub fn service(&self) -> Option<&Name> {
        match &self.to {
            Some(Destination::Service(name, _)) => Some(name),
            _ => None,
        }
    }
}

impl Destination {
    /// One port, at any address.
    pub fn port(port: u16) -> Self {
        let everything = [IpNet::V4(Default::default()), IpNet::V6(Default::default())];
        Self::Networks(everything.into(), Some(port))
    }

    fn is_only_a_port(&self) -> bool {
        matches!(self, Self::Networks(nets, _) if nets.iter().all(|net| net.prefix_len() == 0))
    }

    fn networks(&self) -> Option<(&[IpNet], Option<u16>)> {
        match self {
            Self::Service(..) => None,
            Self::Network(net, port) => Some((std::slice::from_ref(net), *port)),
            Self::Networks(nets, port) => Some((nets, *port)),
        }
    }

    pub fn covers(&self, dst: SocketAddr, target: &Target) -> bool {
        match (self, target) {
            (Self::Network(..) | Self::Networks(..), _) => {
                self.networks().is_some_and(|(nets, port)| {
                    nets.iter().any(|net| net.contains(&dst.ip()))
                        && port.is_none_or(|port| port == dst.port())
                })
            }
            (Self::Service(name, wanted), Target::Service { service, port, .. }) => {
                service.name == *name
                    && match port {
                        Some(port) => self.covers_port(port),
                        None => wanted.as_ref().is_none_or(|port| *port == dst.port().to_string()),
                    }
            }
            (Self::Service(..), _) => false,
        }
    }

    pub fn covers_port(&self, port: &ServicePort) -> bool {
        match self {
            Self::Service(_, Some(wanted)) => {
                *wanted == port.name || *wanted == port.port.to_string()
            }
            Self::Network(_, Some(wanted)) | Self::Networks(_, Some(wanted)) => {
                *wanted == port.port
            }
            Self::Service(_, None) | Self::Network(_, None) | Self::Networks(_, None) => true,
        }
    }
}

impl FromStr for Source {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Ok(ip) = text.parse::<IpAddr>() {
            return Ok(Self::Address(ip.to_canonical()));
        }
        match (text, text.parse::<Name>()) {
            ("host", _) => Ok(Self::Host),
            ("external", _) => Ok(Self::External),
            (_, Ok(name)) if name.name() == "*" => Ok(Self::Namespace(name.namespace().into())),
            (_, Ok(name)) if text.parse::<IpNet>().is_err() => Ok(Self::Pod(name)),
            _ => {
                Err("expected namespace/pod, namespace/*, an address, host, external or netns:PATH"
                    .into())
            }
        }
    }
}

impl FromStr for Destination {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let network = |text: &str| {
            let text = text.replace(['[', ']'], "");
            let address = text.parse::<IpAddr>().map(|ip| IpNet::from(ip.to_canonical()));
            address.ok().or_else(|| text.parse::<IpNet>().ok().map(|net| net.trunc()))
        };
        if let Some(net) = network(text).filter(|_| !text.contains("]:")) {
            return Ok(Self::Network(net, None));
        }
        let (host, port) = text.rsplit_once(':').map_or((text, None), |(h, p)| (h, Some(p)));
        let number = |port: &str| {
            let number = port.parse::<u16>().ok().filter(|number| *number != 0);
            number.ok_or_else(|| format!("`{port}` is not a port from 1 to 65535"))
        };
        if let Some(net) = network(host) {
            return Ok(Self::Network(net, port.map(number).transpose()?));
        }
        if let Some(port) = port.filter(|port| port.bytes().all(|byte| byte.is_ascii_digit())) {
            number(port)?;
        }
        if let Some(port) = port.filter(|_| host.is_empty()) {
            return number(port).map(Self::port);
        }
        match host.parse::<Name>() {
            Ok(name) if !name.namespace().contains('.') => {
                Ok(Self::Service(name, port.map(Into::into)))
            }
            _ => Err(
                "expected namespace/service[:port], or an address or CIDR with an optional port"
                    .into(),
            ),
        }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Service(name, None) => write!(f, "{name}"),
            Self::Service(name, Some(port)) => write!(f, "{name}:{port}"),
            Self::Network(net, None) => write!(f, "{net}"),
            Self::Network(net, Some(port)) => write!(f, "{net} port {port}"),
            Self::Networks(_, Some(port)) if self.is_only_a_port() => write!(f, "port {port}"),
            Self::Networks(nets, port) => {
                write!(f, "{}", itertools::join(nets.iter().map(IpNet::addr), ", "))?;
                port.map_or(Ok(()), |port| write!(f, " port {port}"))
            }
        }
    }
}

/// `CAUSE[:DST]`: a finding that the user knows of and does not want.
#[derive(Clone, Debug, PartialEq)]
pub struct Ignore {
    pub cause: Cause,
    pub to: Option<Destination>,
}

/// What a replay shows of a recording. The flows are judged as they were live, whatever it hides.
#[derive(Clone, Debug, Default)]
pub struct View {
    pub filter: Filter,
    pub ignore: Vec<Ignore>,
    pub thresholds: Vec<Threshold>,
    pub since: Option<Moment>,
    pub until: Option<Moment>,
    /// It takes the place of any baseline that the run had.
    pub baseline: Option<Baseline>,
}

#[derive(Clone, Copy, Debug)]
pub enum Moment {
    IntoRun(Duration),
    SinceEpoch(Duration),
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_destination_parses() {
        for (text, expected) in [
            ("shop/web", "shop/web"),
            ("shop/web:80", "shop/web:80"),
            ("shop/web:http", "shop/web:http"),
            ("10.96.0.1", "10.96.0.1/32"),
            ("10.96.0.1:443", "10.96.0.1/32 port 443"),
            ("10.96.0.0/12:53", "10.96.0.0/12 port 53"),
            (":443", "port 443"),
            ("::443", "::443/128"),
            ("fd96::1", "fd96::1/128"),
            ("[fd96::1]", "fd96::1/128"),
            ("[fd96::1]:443", "fd96::1/128 port 443"),
            ("fd96::/112", "fd96::/112"),
            ("fd96::/112:53", "fd96::/112 port 53"),
            ("[fd96::/112]:53", "fd96::/112 port 53"),
        ] {
            assert_eq!(text.parse::<Destination>().unwrap().to_string(), expected);
        }
    }

    #[test]
    fn a_malformed_destination_is_refused() {
        for text in [
            "",
            ":",
            ":0",
            "web",
            "shop/web:",
            "shop/web:0",
            "10.96.0.1:70000",
            "10.96.0.0/40",
            "a/b/c",
        ] {
            assert!(text.parse::<Destination>().is_err(), "{text}");
        }
    }
}
