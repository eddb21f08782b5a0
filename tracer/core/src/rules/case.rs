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
    world::World,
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
            paths.max_by_key(|path| (path.is_settled(), path.started()))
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
        let path = self.furthest()?;
        let hop = path.fatal_drop()?;
        let drop = hop.drop()?;
        Some(Loss { path, hop, drop, kind: hop.dropped?, netns: drop.netns })
    }

    pub fn loss_of(&self, wanted: impl Fn(DropKind) -> bool) -> RuleResult<Loss<'a>> {
        self.loss().filter(|loss| wanted(loss.kind)).or_skip()
    }

    pub fn is_in_handshake(&self) -> bool {
        !matches!(self.failure, Failure::Stalled(_) | Failure::Reset)
    }

    /// The route for a packet as the node forwarded it, or as it sent it.
    pub fn route_of(&self, path: &Path) -> RuleResult<Option<&'a Result<Route, RouteError>>> {
        let last = path.fatal_drop().unwrap_or(path.last());
        let netns = last.dropped_in().unwrap_or(self.node_netns());
        let forwarded = path.arrival().filter(|_| netns == self.node_netns()).and_then(|hop| {
            Some((hop.tuple().src.ip(), self.world.host.routing_link(hop.link.as_ref()?)))
        });
        self.ask(RouteTo { netns, dst: last.tuple().dst.ip(), forwarded, mark: last.seen.mark })
    }

    pub fn route_from(
        &self,
        netns: NetnsId,
        dst: IpAddr,
    ) -> RuleResult<Option<&'a Result<Route, RouteError>>> {
        self.ask(RouteTo { netns, dst, forwarded: None, mark: 0 })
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

    /// The node that an address is on.
    pub fn node_of(&self, ip: IpAddr) -> Option<&'a str> {
        let listed = self.flow.target.service().and_then(|service| service.endpoint_at(ip));
        listed
            .and_then(|endpoint| endpoint.node.as_deref())
            .or_else(|| self.world.cluster.node_of(ip))
    }
}
