//! What a rule is given, and what it gives back.

use std::{net::IpAddr, sync::Arc};

use crate::{
    evidence::{Answers, Reply},
    facts::Diagnosis,
    flows::{Client, Direction, DropKind, Failure, Flow, Hop, Path},
    model::{
        cluster::{FrontendKind, Target},
        firewall::Ruleset,
        host::Route,
        net::NetnsId,
        packet::{Dns, Drop, Kind},
        query::{Answer, Firewall, Query, Question, RouteError, RouteTo},
        service::{Endpoint, EndpointState, Service, ServicePort},
    },
    world::{Peer, PeerAddress, World},
};

/// Why a rule gives no diagnosis.
pub enum NoDiagnosis {
    /// The rule does not apply, so the next one is tried.
    OtherRule,
    /// The host must answer this first.
    NeedsAnswer(Query),
    /// Any cause would be a guess, so lower rules must not run.
    Unexplainable,
}

pub type RuleResult<T = Diagnosis> = Result<T, NoDiagnosis>;

pub fn require(condition: bool) -> RuleResult<()> {
    condition.then_some(()).or_skip()
}

pub trait OrSkip<T> {
    /// Without a value, the rule does not apply.
    fn or_skip(self) -> RuleResult<T>;
}

impl<T> OrSkip<T> for Option<T> {
    fn or_skip(self) -> RuleResult<T> {
        self.ok_or(NoDiagnosis::OtherRule)
    }
}

/// A packet that was dropped, and where.
#[derive(Clone, Copy)]
pub struct Loss<'a> {
    pub path: &'a Path,
    pub hop: &'a Hop,
    pub drop: &'a Arc<Drop>,
    pub kind: DropKind,
    pub netns: NetnsId,
}

impl<'a> Loss<'a> {
    pub fn of(path: &'a Path) -> Option<Self> {
        let hop = path.fatal_drop()?;
        let drop = hop.drop()?;
        Some(Self { path, hop, drop, kind: hop.dropped?, netns: drop.netns })
    }
}

/// A failed flow, with the request and the reply that best show its failure.
pub struct Case<'a> {
    pub flow: &'a Flow,
    pub failure: Failure,
    pub request: Option<&'a Path>,
    pub reply: Option<&'a Path>,
    pub world: &'a World,
    answers: &'a Answers,
}

impl<'a> Case<'a> {
    pub fn new(flow: &'a Flow, failure: Failure, world: &'a World, answers: &'a Answers) -> Self {
        let answered = flow.last_answer().map(Path::started);
        let later = |path: &&Path| Some(path.started()) > answered;
        // The newest packet may still be on its way.
        let newest = |paths: &mut dyn Iterator<Item = &'a Path>| {
            paths
                .max_by_key(|path| (path.is_settled(), path.is_complete(world.now), path.started()))
        };
        let segments =
            |direction| flow.paths(direction).filter(|path| path.kind() == Kind::Segment);
        let lost_query =
            flow.lookups.iter().find(|lookup| lookup.answer.is_none()).map(|lookup| lookup.id);
        let about_lost_query = |path: &&Path| {
            matches!(path.kind(), Kind::Datagram(Some(Dns::Query { id } | Dns::Response { id, .. }))
                if lost_query.is_none_or(|lost| lost == id))
        };
        let request =
            newest(&mut flow.requests().filter(later)).or_else(|| flow.requests().next_back());
        let (request, reply) = match failure {
            Failure::Stalled(Direction::Request) => {
                (newest(&mut segments(Direction::Request)).or(request), None)
            }
            Failure::Stalled(Direction::Reply) => {
                (request, newest(&mut segments(Direction::Reply)))
            }
            Failure::Reset => (request, flow.paths(Direction::Reply).next_back()),
            Failure::Refused => {
                // Of the requests, the one that the refusal answers.
                let refusal = flow.refusal(answered);
                let answers = |path: &&Path| {
                    refusal.is_some_and(|refusal| path.started() <= refusal.started())
                };
                (newest(&mut flow.requests().filter(answers)).or(request), refusal)
            }
            Failure::Untranslated => {
                (request, flow.replies().rfind(|reply| flow.untranslated(reply).is_some()))
            }
            Failure::Lookup => (
                newest(&mut flow.requests().filter(about_lost_query)).or(request),
                newest(&mut flow.replies().filter(about_lost_query)),
            ),
            Failure::Silent if flow.client == Client::External => (
                request,
                newest(&mut flow.replies().filter(|path| Some(path.started()) >= answered)),
            ),
            Failure::Silent | Failure::NeverSent => {
                (request, newest(&mut flow.replies().filter(later)))
            }
        };
        Self { flow, failure, request, reply, world, answers }
    }

    /// The host's reply. The rule stops here until there is one.
    pub fn reply_to<Q: Question>(&self, question: Q) -> RuleResult<Reply<&'a Q::Reply>> {
        let query = question.into();
        let Some(answer) = self.answers.get(&query) else {
            return Err(NoDiagnosis::NeedsAnswer(query));
        };
        Ok(match (Q::reply(answer), &**answer) {
            (Some(reply), _) => Reply::Known(reply),
            (None, Answer::Absent) => Reply::Absent,
            (None, Answer::Unavailable(why)) => Reply::Unavailable(why.clone()),
            (None, _) => Reply::Unavailable("the answer is to another question".into()),
        })
    }

    /// Like [`Self::reply_to`], for a rule that draws no conclusion from a missing answer.
    pub fn ask<Q: Question>(&self, question: Q) -> RuleResult<Option<&'a Q::Reply>> {
        self.reply_to(question).map(Reply::known)
    }

    pub fn ruleset(&self, netns: NetnsId) -> RuleResult<Option<&'a Ruleset>> {
        Ok(self.ask(Firewall { netns })?.map(|ruleset| &**ruleset))
    }

    /// The packet that got furthest: the reply if there was one, else the request. For a refused
    /// flow it is the request.
    pub fn furthest(&self) -> Option<&'a Path> {
        self.reply.filter(|_| self.failure != Failure::Refused).or(self.request)
    }

    pub fn loss(&self) -> Option<Loss<'a>> {
        Loss::of(self.furthest()?)
    }

    pub fn loss_of(&self, wanted: impl Fn(DropKind) -> bool) -> RuleResult<Loss<'a>> {
        self.loss().filter(|loss| wanted(loss.kind)).or_skip()
    }

    pub fn is_in_handshake(&self) -> bool {
        !matches!(self.failure, Failure::Stalled(_) | Failure::Reset)
    }

    /// The route for a packet as the node forwarded it, or as it sent it.
    pub fn route_of(&self, path: &Path) -> RuleResult<Option<&'a Result<Route, RouteError>>> {
        self.ask(self.route_question(path))
    }

    pub fn route_question(&self, path: &Path) -> RouteTo {
        let (host, last) = (&self.world.host, path.fatal_drop().unwrap_or(path.last()));
        let netns = last.dropped_in().unwrap_or(self.node_netns());
        let (dst, on_node) = (last.tuple().dst.ip(), netns == self.node_netns());
        let forwarded = path
            .arrival()
            .filter(|_| on_node)
            .and_then(|hop| Some((hop.tuple().src.ip(), host.routing_link(hop.link.as_ref()?))));
        let source = Some(path.first().tuple().src.ip()).filter(|src| {
            on_node && forwarded.is_none() && host.owns(*src) && host.routes_by_source(*src, dst)
        });
        RouteTo { netns, dst, forwarded, mark: last.seen.mark, source }
    }

    pub fn route_from(
        &self,
        netns: NetnsId,
        dst: IpAddr,
    ) -> RuleResult<Option<&'a Result<Route, RouteError>>> {
        self.ask(RouteTo::plain(netns, dst))
    }

    /// The Service, its port and the address used, for a flow to one of its virtual addresses.
    pub fn frontend(&self) -> Option<(&'a Service, &'a ServicePort, FrontendKind)> {
        match &self.flow.target {
            Target::Service { service, port: Some(port), by } if *by != FrontendKind::Endpoint => {
                Some((service, port, *by))
            }
            _ => None,
        }
    }

    /// The endpoints that a proxy may use, wherever they are. None if they are unknown.
    pub fn usable_endpoints(&self) -> Option<Vec<&'a Endpoint>> {
        let (service, port, _) =
            self.frontend().filter(|(service, ..)| service.endpoints.is_some())?;
        let listed = service.endpoints_of(port, self.flow.family());
        Some(listed.filter(|endpoint| endpoint.state != EndpointState::NotReady).collect())
    }

    pub fn node(&self) -> &'a str {
        &self.world.run.node
    }

    pub fn node_netns(&self) -> NetnsId {
        self.world.run.netns
    }

    /// The other node that the flow's packets left for, unless they were only passed on.
    pub fn peer(&self) -> Option<Peer> {
        let (flow, to) = (self.flow, self.flow.destination().ip());
        let left = flow.requests().any(|path| path.exit().is_some())
            || (flow.predates_run && flow.paths.is_empty());
        let node = (left && flow.client != Client::External).then(|| self.node_of(to))??;
        let is_own = self.world.cluster.node(node).is_some_and(|node| node.addresses.contains(&to));
        let kind = if is_own { PeerAddress::Node } else { PeerAddress::Pod };
        (node != self.node()).then(|| Peer { node: node.into(), path: (flow.family(), kind) })
    }

    /// Whether nothing came back, and nothing was dropped on this node.
    pub fn is_silence(&self) -> bool {
        let waits = matches!(self.failure, Failure::Silent | Failure::Stalled(Direction::Request));
        waits && self.reply.is_none() && self.loss().is_none()
    }

    /// The node that an address is on.
    pub fn node_of(&self, ip: IpAddr) -> Option<&'a str> {
        let listed = self.flow.target.service().and_then(|service| service.endpoint_at(ip));
        listed
            .and_then(|endpoint| endpoint.node.as_deref())
            .or_else(|| self.world.cluster.node_of(ip))
    }

    /// The first address of the node that has `ip`, which is where its tunnel ends.
    pub fn address_of_node_with(&self, ip: IpAddr) -> Option<IpAddr> {
        self.world.cluster.node(self.node_of(ip)?)?.addresses.first().copied()
    }
}
