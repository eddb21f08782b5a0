//! Answers the core's queries. A failure or a timeout is an answer too.

use std::{fs, io, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use tokio::sync::mpsc::{self, UnboundedSender};
use tracer_core::model::{
    net::Family,
    observation::Observation,
    query::{Answer, Query},
};

use super::{
    cilium, conntrack, firewall::Firewalls, links, netlink::Netlink, netns::Namespaces, ports,
    programs, routes, sockets, traffic_control,
};
use crate::background;

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Answerer {
    pub namespaces: Namespaces,
    pub firewalls: Firewalls,
    pub cgroup: Option<PathBuf>,
    pub host_root: PathBuf,
}

/// Takes queries to the thread that answers them.
pub struct Queries(UnboundedSender<Query>);

impl Queries {
    pub fn ask(&self, query: Query) {
        // The thread ends only when this is dropped.
        let _ = self.0.send(query);
    }
}

impl Answerer {
    /// Answers on a thread of its own, and sends each answer to `post`.
    pub fn serve(self, post: UnboundedSender<Observation>) -> io::Result<Queries> {
        let (queries, mut inbox) = mpsc::unbounded_channel::<Query>();
        background::spawn(move || async move {
            while let Some(query) = inbox.recv().await {
                let (answering, post) =
                    (tokio::spawn(self.clone().answer(query.clone())), post.clone());
                tokio::spawn(async move {
                    let failed =
                        |error: tokio::task::JoinError| Answer::Unavailable(error.to_string());
                    drop(
                        post.send(Observation::Answer(
                            query,
                            answering.await.unwrap_or_else(failed),
                        )),
                    )
                });
            }
        })?;
        Ok(Queries(queries))
    }

    async fn answer(self, query: Query) -> Answer {
        let answering = async move {
            match query {
                Query::Firewall(question) => {
                    Ok(Answer::Firewall(Arc::new(self.firewalls.read(question.netns).await?)))
                }
                query => tokio::task::spawn_blocking(move || self.read(&query)).await?,
            }
        };
        let answer =
            tokio::time::timeout(TIMEOUT, answering).await.context("no answer in time").flatten();
        answer.unwrap_or_else(|error| Answer::Unavailable(format!("{error:#}")))
    }

    fn read(&self, query: &Query) -> Result<Answer> {
        let route_socket = |netns| self.namespaces.enter(netns, Netlink::route);
        Ok(match query {
            Query::RouteTo(question) => {
                Answer::RouteTo(routes::look_up(&route_socket(question.netns)?, question)?)
            }
            Query::NeighborOf(question) => {
                Answer::NeighborOf(routes::neighbor(&route_socket(question.netns)?, question)?)
            }
            Query::Setting(question) => match setting(&question.path)? {
                Some(text) => Answer::Setting(text.parse()?),
                None => Answer::Absent,
            },
            Query::SettingIn(question) => (self.namespaces)
                .enter(question.netns, || setting(&question.path))?
                .map_or(Answer::Absent, Answer::SettingIn),
            Query::PodLinks(question) => {
                Answer::PodLinks(links::pod_links(&route_socket(question.netns)?)?)
            }
            Query::LocalPorts(question) => Answer::LocalPorts(
                self.namespaces.enter(question.netns, || ports::port_use(question))?,
            ),
            Query::TunnelPeer(question) => {
                Answer::TunnelPeer(routes::tunnel_peer(&Netlink::route()?, question)?)
            }
            Query::Conntrack(question) => Answer::Conntrack(conntrack::entry(question.tuple)?),
            Query::Listeners(question) => Answer::Listeners(
                self.namespaces.enter(question.netns, || sockets::listeners(question.proto))?,
            ),
            Query::Programs(question) => {
                Answer::Programs(programs::at(question.hook, self.cgroup.as_deref())?)
            }
            Query::Qdiscs(question) => Answer::Qdiscs(traffic_control::qdiscs(question.link)?),
            Query::CiliumService(question) => Answer::CiliumService(
                cilium::Services::open(&self.host_root, Family::of(question.address.ip()))?
                    .look_up(question.proto, question.address)?,
            ),
            Query::CiliumEndpoint(question) => Answer::CiliumEndpoint(
                cilium::Endpoints::open(&self.host_root)?.look_up(question.address)?,
            ),
            Query::CiliumIdentity(question) => {
                Answer::CiliumIdentity(cilium::identity(&self.host_root, question.address)?)
            }
            Query::LinkCounters(question) => Answer::LinkCounters(links::counts(question.link)?),
            Query::Firewall(_) => anyhow::bail!("a ruleset is read by other processes"),
        })
    }
}

/// A sysctl of the calling thread's namespace. None if there is no such sysctl.
fn setting(path: &str) -> io::Result<Option<String>> {
    match fs::read_to_string(format!("/proc/sys/{path}")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        text => Ok(Some(text?.trim().replace('\t', " "))),
    }
}
