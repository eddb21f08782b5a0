//! Finds the destination that `--to` names.

use std::{net::IpAddr, str::FromStr, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use tracer_core::model::{
    cluster::{Cluster, Pod},
    filter::Destination,
    net::Protocol,
    service::{Name, Service},
};

use super::names::{means_pod, suggestion, suggestion_as};

const FORMS: &str = "expected namespace/service, svc/NAME, pod/NAME, a DNS name, an address or a CIDR, each with an optional :port; or :PORT alone";

/// A destination as it was typed.
#[derive(Clone, Debug)]
pub struct Typed {
    spelling: Spelling,
    /// From an ending such as `/tcp`.
    pub proto: Option<Protocol>,
}

#[derive(Clone, Debug)]
enum Spelling {
    /// Its Service's namespace may be a word such as `svc`.
    Plain(Destination),
    /// A DNS name, and a port's number or name.
    Host(String, Option<String>),
}

/// What a typed destination stands for.
pub enum Found {
    Known(Destination),
    Outside(OutsideName),
}

/// A name that only DNS can turn into addresses.
pub struct OutsideName {
    pub name: String,
    pub port: Option<u16>,
    /// The ExternalName Service that points to it.
    pub service: Option<Name>,
    /// The Service that may have been meant, as the end of an error's sentence.
    pub suggestion: String,
}

impl FromStr for Typed {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // A Service may be called `tcp`, so the ending counts only after a port or an address.
        let has_ending = |(rest, _): &(&str, _)| rest.contains([':', '.']);
        let ending = text.rsplit_once('/').filter(has_ending);
        let ending = ending.and_then(|(rest, proto)| Some((rest, Some(proto.parse().ok()?))));
        let (text, proto) = ending.unwrap_or((text, None));
        let (host, port) = text.split_once(':').map_or((text, None), |(h, p)| (h, Some(p)));
        let spelling = match text.parse::<Destination>() {
            Ok(plain) => Spelling::Plain(plain),
            Err(error) if !error.starts_with("expected") => return Err(error),
            Err(_) if is_host_name(host) && port.is_none_or(|port| !port.contains([':', '/'])) => {
                Spelling::Host(host.to_ascii_lowercase(), port.map(Into::into))
            }
            Err(_) => return Err(FORMS.into()),
        };
        Ok(Self { spelling, proto })
    }
}

/// A mistyped address is no host name, since its last label is a number.
fn is_host_name(text: &str) -> bool {
    let last = text.trim_end_matches('.').rsplit('.').next().unwrap_or_default();
    last.contains(|letter: char| letter.is_ascii_alphabetic())
        && simple_dns::Name::new(text).is_ok()
}

pub fn at_addresses(addresses: impl IntoIterator<Item = IpAddr>, port: Option<u16>) -> Destination {
    Destination::Networks(addresses.into_iter().unique().map(Into::into).collect(), port)
}

impl Typed {
    /// Its reading without any cluster state, if it has one.
    pub fn as_it_stands(&self) -> Option<&Destination> {
        if let Spelling::Plain(plain) = &self.spelling { Some(plain) } else { None }
    }

    /// The name in `pod/NAME`.
    pub fn pod_name(&self) -> Option<&str> {
        match self.as_it_stands()? {
            Destination::Service(name, _) if means_pod(name.namespace()) => Some(name.name()),
            _ => None,
        }
    }
}

/// What names are looked for in.
pub struct Directory<'a> {
    pub cluster: &'a Cluster,
    /// Pods that the cluster's state lacks, because they are on other nodes.
    pub more_pods: &'a [Arc<Pod>],
    /// The namespaces of a name that has none, in the order in which they are tried. It is not empty.
    pub namespaces: Vec<&'a str>,
}

impl Directory<'_> {
    pub fn find(&self, typed: &Typed) -> Result<Found> {
        match &typed.spelling {
            Spelling::Plain(Destination::Service(name, port)) => {
                self.by_path(name, port.as_deref())
            }
            Spelling::Plain(other) => Ok(Found::Known(other.clone())),
            Spelling::Host(host, port) => self.by_dns_name(host, port.as_deref()),
        }
    }

    fn candidates<'a>(&'a self, name: &'a str) -> impl Iterator<Item = Name> {
        self.namespaces.iter().map(move |namespace| Name::new(namespace, name))
    }

    fn service_nearby(&self, name: &str) -> Option<&Arc<Service>> {
        self.candidates(name).find_map(|name| self.cluster.service(&name))
    }

    /// A namespace that is called `svc` or `pod` outranks that word's other meaning.
    fn by_path(&self, typed: &Name, port: Option<&str>) -> Result<Found> {
        let (word, cluster) = (typed.namespace(), self.cluster);
        let means_service = matches!(word, "svc" | "service" | "services");
        let nearby = || self.service_nearby(typed.name()).filter(|_| means_service);
        if let Some(service) = cluster.service(typed).or_else(nearby) {
            return to_service(service, port);
        } else if means_pod(word) {
            return self.to_pod(word, typed.name(), port);
        }
        ensure!(
            cluster.state.services.is_some(),
            "naming {typed} needs cluster state that lists Services: pass --kubeconfig or --cluster FILE, or give its address"
        );
        let names = cluster.services().map(|service| &service.name);
        if means_service {
            let name = Name::new(self.namespaces[0], typed.name());
            bail!("no Service is named {name}{}", suggestion_as(word, &name, names));
        }
        let nearby = self.service_nearby(typed.name()).map(|_| format!("svc/{}", typed.name()));
        let known = names.map(Name::to_string).chain(nearby);
        bail!("no Service is named {typed}{}", suggestion(typed.as_str(), known))
    }

    fn to_pod(&self, word: &str, name: &str, port: Option<&str>) -> Result<Found> {
        let pods = || self.cluster.pods().chain(self.more_pods);
        let endpoints = || self.cluster.services().flat_map(|it| it.endpoints.iter().flatten());
        let addresses_of = |name: Name| {
            let own = pods().filter(|pod| pod.name == name).flat_map(|pod| pod.addresses.clone());
            let listed = endpoints().filter(|it| it.pod.as_ref() == Some(&name));
            let all = own.chain(listed.map(|it| it.address.ip())).collect_vec();
            (!all.is_empty() || pods().any(|pod| pod.name == name)).then_some((name, all))
        };
        let Some((name, addresses)) = self.candidates(name).find_map(addresses_of) else {
            let name = Name::new(self.namespaces[0], name);
            let known = pods().map(|pod| &pod.name).chain(endpoints().flat_map(|it| &it.pod));
            bail!("no pod is named {name}{}", suggestion_as(word, &name, known));
        };
        ensure!(!addresses.is_empty(), "the pod {name} has no address yet");
        Ok(Found::Known(at_addresses(addresses, number_of(port)?)))
    }

    /// A Service's name outranks an outside one.
    fn by_dns_name(&self, host: &str, port: Option<&str>) -> Result<Found> {
        let labels = host.trim_end_matches('.').split('.').collect_vec();
        let service = match labels[..] {
            [name] => self.service_nearby(name),
            [name, namespace] | [name, namespace, "svc", ..] => {
                self.cluster.service(&Name::new(namespace, name))
            }
            _ => None,
        };
        if let Some(service) = service {
            return to_service(service, port);
        }
        // A StatefulSet's pod has its own name in front of its Service's.
        if let [pod, name, namespace] | [pod, name, namespace, "svc", ..] = labels[..]
            && let Some(service) = self.cluster.service(&Name::new(namespace, name))
        {
            let listed = service.endpoints.iter().flatten();
            let own = listed.filter(|it| it.pod.as_ref().is_some_and(|it| it.name() == pod));
            let addresses = own.map(|endpoint| endpoint.address.ip()).collect_vec();
            if !addresses.is_empty() {
                return Ok(Found::Known(at_addresses(addresses, number_of(port)?)));
            }
        }
        let ending =
            labels.iter().skip_while(|label| **label != "svc").map(|it| format!(".{it}")).join("");
        let spelled =
            |name: &Name| match labels.len() == 1 && self.namespaces.contains(&name.namespace()) {
                true => name.name().into(),
                false => format!("{}.{}{ending}", name.name(), name.namespace()),
            };
        let distance = |name: &&Name| {
            let typed = labels.iter().zip([name.name(), name.namespace()]);
            typed.map(|(label, part)| strsim::damerau_levenshtein(label, part)).sum::<usize>()
        };
        let nearest = self.cluster.services().map(|service| &service.name).min_by_key(distance);
        let suggestion = suggestion("", nearest.map(spelled));
        let is_a_services = matches!(labels[..], [_, _, "svc"] | [_, _, "svc", "cluster", "local"]);
        ensure!(
            !is_a_services || self.cluster.state.services.is_none(),
            "no Service is named {}/{}{suggestion}",
            labels[1],
            labels[0]
        );
        Ok(Found::Outside(OutsideName {
            name: host.into(),
            port: number_of(port)?,
            service: None,
            suggestion,
        }))
    }
}

fn number_of(port: Option<&str>) -> Result<Option<u16>> {
    let number = |port: &str| {
        port.parse().with_context(|| {
            format!("only a Service's port has a name: give the number of `{port}`")
        })
    };
    port.map(number).transpose()
}

fn to_service(service: &Service, port: Option<&str>) -> Result<Found> {
    let name = &service.name;
    // A number that the Service lacks is allowed: a client may be using it.
    let number = match port.map(|port| (port, port.parse::<u16>())) {
        Some((_, Ok(number))) => Some(number),
        Some((port, Err(_))) => {
            let names = service.ports.iter().map(|port| {
                if port.name.is_empty() { port.port.to_string() } else { port.name.clone() }
            });
            let named = service.ports.iter().find(|it| it.name == port);
            Some(
                named
                    .with_context(|| {
                        format!("{name} has no port named {port}{}", suggestion(port, names))
                    })?
                    .port,
            )
        }
        None => service.ports.iter().exactly_one().ok().map(|only| only.port),
    };
    Ok(match &service.details.external_name {
        Some(target) => Found::Outside(OutsideName {
            name: target.to_string(),
            port: number,
            service: Some(name.clone()),
            suggestion: String::new(),
        }),
        None => Found::Known(Destination::Service(name.clone(), port.map(Into::into))),
    })
}
