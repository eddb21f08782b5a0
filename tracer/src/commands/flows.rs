//! The options that choose flows, and the filter that they make.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use itertools::Itertools;
use strum::VariantNames;
use tracer_core::model::{
    cause::Cause,
    cluster::{Cluster, Pod},
    filter::{Filter, Ignore, Source},
    net::Protocol,
    selector::Selector,
    threshold::Threshold,
};

use super::{
    client,
    destination::{Directory, Found, OutsideName, Typed},
    names,
    thresholds::threshold,
};

#[derive(Args, Default)]
#[command(next_help_heading = "Flows")]
pub struct FilterOptions {
    /// The client: namespace/pod, namespace/*, pod/NAME, deploy/NAME, ds/NAME, sts/NAME, an address, host, external or netns:PATH
    #[arg(long, value_name = "SRC")]
    from: Option<String>,
    /// Only clients in pods with these labels, as for kubectl
    #[arg(short = 'l', long, value_name = "SELECTOR")]
    selector: Option<Selector>,
    /// The destination: namespace/service, svc/NAME, pod/NAME, a DNS name, an address or a CIDR, each with an optional :port; or :PORT alone
    #[arg(long, value_name = "DST")]
    pub to: Option<Typed>,
    /// The namespace of a pod, workload or Service that is named without one
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// tcp, udp, sctp, or icmp for pings [default: tcp and udp]
    #[arg(long, value_name = "P", value_parser = protocol)]
    proto: Option<Protocol>,
    #[command(flatten)]
    verdict: VerdictOptions,
}

#[derive(Args, Default)]
pub struct VerdictOptions {
    /// Leave a cause out of the verdict, everywhere or for one destination
    #[arg(long, value_name = "CAUSE[:DST]", value_parser = ignore)]
    ignore: Vec<(Cause, Option<Typed>)>,
    /// Set when slowness, resets, loss or a queue is a finding, such as slow-time=2s or loss-share=0.5%
    #[arg(long, value_name = "NAME=VALUE", value_delimiter = ',', value_parser = threshold)]
    threshold: Vec<Threshold>,
}

/// The flows that the user chose, with every name checked.
pub struct Chosen {
    pub filter: Filter,
    pub ignore: Vec<Ignore>,
    /// Set if the filter's destination has yet to be looked up.
    pub outside: Option<OutsideName>,
}

impl FilterOptions {
    /// Every flow to a Service.
    pub fn judged_by(verdict: VerdictOptions) -> Self {
        Self { verdict, ..Self::default() }
    }

    pub fn thresholds(&self) -> Vec<Threshold> {
        self.verdict.threshold.clone()
    }

    /// The client as it was typed. A pod's name is not checked.
    pub fn client(&self, namespace: &str) -> Result<Option<Source>> {
        self.from.as_deref().map(|text| client::parse(text, namespace)).transpose()
    }

    /// `context` is the kubeconfig's namespace, and `more_pods` are pods that `cluster` lacks.
    pub fn choose(
        &self,
        cluster: &Cluster,
        context: Option<&str>,
        more_pods: &[Arc<Pod>],
    ) -> Result<Chosen> {
        let namespace = self.namespace.as_deref().or(context).unwrap_or("default");
        self.selector.iter().try_for_each(|_| client::require_pods(cluster))?;
        let from = self.client(namespace)?.map(|it| client::resolve(it, namespace, cluster));
        let from = from.transpose()?;
        let of_client = match from.as_ref().filter(|_| self.namespace.is_none()) {
            Some(Source::Pod(pod)) => Some(pod.namespace()),
            Some(Source::Namespace(namespace)) => Some(&**namespace),
            _ => None,
        };
        let namespaces = of_client.into_iter().chain([namespace]).collect();
        let directory = Directory { cluster, more_pods, namespaces };
        let (to, outside) = match self.to.as_ref().map(|to| directory.find(to)).transpose()? {
            Some(Found::Known(to)) => (Some(to), None),
            Some(Found::Outside(name)) => (None, Some(name)),
            None => (None, None),
        };
        let ignore =
            self.verdict.ignore.iter().map(|(cause, to)| ignored(*cause, to.as_ref(), &directory));
        let ignore = ignore.try_collect()?;
        let filter = Filter { from, selector: self.selector.clone(), to, proto: self.proto()? };
        ensure!(
            filter.proto != Some(Protocol::Icmp)
                || filter.networks().is_none_or(|(_, port)| port.is_none()),
            "a ping has no port: leave it out of --to"
        );
        Ok(Chosen { filter, ignore, outside })
    }

    fn proto(&self) -> Result<Option<Protocol>> {
        match (self.proto, self.to.as_ref().and_then(|to| to.proto)) {
            (Some(flag), Some(ending)) if flag != ending => {
                bail!("--to ends in /{ending}, and --proto says {flag}")
            }
            (flag, ending) => Ok(flag.or(ending)),
        }
    }
}

/// A Service that is to be ignored need not exist yet.
fn ignored(cause: Cause, to: Option<&Typed>, directory: &Directory<'_>) -> Result<Ignore> {
    let find = |to: &Typed| match directory.find(to) {
        Ok(Found::Known(found)) => Ok(found),
        _ => to
            .as_it_stands()
            .cloned()
            .context("--ignore names no Service: give it as namespace/service, or give an address"),
    };
    Ok(Ignore { cause, to: to.map(find).transpose()? })
}

fn protocol(text: &str) -> Result<Protocol, &'static str> {
    text.parse().map_err(|_| "expected tcp, udp, sctp or icmp")
}

/// A cause's code, in any letter case.
pub fn cause(code: &str) -> Result<Cause, String> {
    let hint = || names::suggestion(&code.to_lowercase(), Cause::VARIANTS);
    code.parse().map_err(|_| format!("no cause is named {code}{}", hint()))
}

fn ignore(text: &str) -> Result<(Cause, Option<Typed>), String> {
    let (code, to) = text.split_once(':').map_or((text, None), |(code, to)| (code, Some(to)));
    Ok((cause(code)?, to.map(str::parse).transpose()?))
}
