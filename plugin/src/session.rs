//! One run, from starting its pods to the joined verdict.

use std::{
    collections::BTreeSet,
    convert::identity,
    io::{BufRead, BufReader},
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use duct::Expression;
use tracer_fleet::{Status, VerdictSummary};

use crate::{
    cli::{CheckOptions, Format, Options},
    cluster::{self, ClientPod, Place},
    destination::Destination,
    kubectl::Kubectl,
    name::Name,
    pod::OwnPod,
    probe_pod::{self, Start},
    recordings,
    remote::{self, Exit, Tracer, compact},
    state::{NodeState, StateReader},
    terminal::{self, say},
    tracer_pod::TracerPod,
};

/// A pod's time beyond its run's, for probes and copies. Then it ends, even if the caller has gone.
pub const SPARE: Duration = Duration::from_secs(15 * 60);
/// The shortest rest between two readings of cluster state, while `--wait` runs.
const RENEW_EVERY: Duration = Duration::from_secs(5);
const MOST_PEERS: usize = 8;
const STATE: &str = "cluster.json";
const BASELINE: &str = "baseline";

pub enum Job {
    Check(CheckOptions),
    Trace { duration: Duration },
}

pub struct Session<'a> {
    kubectl: &'a Kubectl,
    state: StateReader<'a>,
    job: &'a Job,
    options: &'a Options,
    to: Option<Destination<'a>>,
}

/// The pods on the client's node, once they run.
struct Client<'a> {
    tracer: TracerPod<'a>,
    _probe: Option<OwnPod<'a>>,
    /// The kubelet's words, if the pod to probe from got no network.
    without_network: Option<String>,
    /// What is left of `--wait`.
    wait: Option<Duration>,
}

impl<'a> Session<'a> {
    /// A destination without a namespace is in that of `-n`, of the `client`, or of the user's context.
    pub fn new(
        kubectl: &'a Kubectl,
        job: &'a Job,
        options: &'a Options,
        client: Option<&ClientPod>,
    ) -> Result<Self> {
        let of_client = client
            .filter(|_| kubectl.namespace.is_none())
            .and_then(|pod| pod.name.split('/').next());
        let namespace = || of_client.map_or_else(|| kubectl.usual_namespace(), Into::into);
        let to = options.to.as_deref().map(|typed| Destination { typed, namespace: namespace() });
        let named_pod = to.as_ref().map(|to| to.pod(kubectl)).transpose()?.flatten();
        Ok(Self { kubectl, state: StateReader::new(kubectl, named_pod), job, options, to })
    }

    /// Shows the verdict of one pod or node.
    pub fn run(&self, Place { node, pod: client_pod }: Place) -> Result<Exit> {
        let options = self.options;
        let peers = self.peer_nodes(&node)?;
        let tracer = self.create(&node)?;
        let peers: Vec<TracerPod> =
            peers.iter().map(|it| self.create(it)).collect::<Result<_>>()?;
        let client = self.start_client(tracer, client_pod.is_none())?;
        peers.iter().try_for_each(TracerPod::wait_until_running)?;

        let began = Instant::now();
        let state = self.send_state(&client.tracer, began)?;
        peers.iter().try_for_each(|peer| self.send_state(peer, began).map(drop))?;
        let watch = |peer| {
            let trace = ["trace".into(), format!("--duration={}", compact(self.lifetime()))];
            Tracer::start_watching(peer, &[&trace[..], &self.flags(peer, Format::Json)].concat())
        };
        let watching: Vec<Tracer> = peers.iter().map(watch).collect::<Result<_>>()?;
        let from = client_pod.map(|pod| format!("--from={}", source(pod, state.knows_pods)));
        // With peers, the joined result takes the place of the client's own.
        let sink = |run: Expression| if peers.is_empty() { run } else { run.stdout_null() };
        let exit = self.run_client(&client, &state, (options.output, from), sink);
        if matches!(exit, Ok(Exit::COULD_NOT_RUN)) {
            return exit;
        }

        // Whatever has been recorded is worth having, even if a tracer was lost.
        let stopped: Vec<Result<Exit>> = watching.into_iter().map(Tracer::stop).collect();
        let pods = std::iter::once(&client.tracer).chain(&peers);
        let saved: Vec<_> = pods.map(|pod| recordings::save(pod, &options.record_dir)).collect();
        let exit = exit?;
        stopped.into_iter().try_for_each(|stopped| stopped.map(drop))?;
        let saved: Vec<PathBuf> = saved.into_iter().collect::<Result<_>>()?;
        if peers.is_empty() {
            return Ok(exit);
        }
        // A peer that was idle says nothing against the client's verdict.
        Ok(match join(&client.tracer, peers.iter().zip(&saved[1..]), options.output)? {
            joined @ (Exit::COULD_NOT_RUN | Exit::FAULT) => joined,
            _ => exit,
        })
    }

    /// Checks one node of many. Its recording is saved unless it is healthy.
    pub fn summarise(&self, node: &Name) -> Result<(VerdictSummary, Option<PathBuf>)> {
        let client = self.start_client(self.create(node)?, true)?;
        let age = self.state.rest().max(RENEW_EVERY);
        let recent = Instant::now().checked_sub(age).unwrap_or_else(Instant::now);
        let state = self.send_state(&client.tracer, recent)?;
        let result = tempfile::NamedTempFile::new()?;
        let sink = |run: Expression| run.stdout_path(result.path());
        self.run_client(&client, &state, (Format::Text, Some("--summary".into())), sink)?;
        let last = BufReader::new(&result).lines().last().context("viptrace gave no verdict")??;
        let summary: VerdictSummary =
            serde_json::from_str(&last).context("viptrace gave no verdict")?;
        let is_wanted = summary.status != Status::Healthy && !terminal::was_interrupted();
        let saved = is_wanted.then(|| recordings::save(&client.tracer, &self.options.record_dir));
        // The verdict stands without its recording.
        Ok((summary, saved.and_then(|it| it.inspect_err(|error| say(&format!("{error:#}"))).ok())))
    }

    fn check(&self) -> Option<&'a CheckOptions> {
        if let Job::Check(check) = self.job { Some(check) } else { None }
    }

    fn lifetime(&self) -> Duration {
        let length = match self.job {
            Job::Check(check) => check.wait.map(Into::into).unwrap_or_default(),
            Job::Trace { duration } => *duration,
        };
        length.saturating_add(SPARE).saturating_add(*self.options.pod.start_timeout)
    }

    fn create(&self, node: &Name) -> Result<TracerPod<'a>> {
        TracerPod::create(self.kubectl, &self.options.pod, node, self.lifetime())
    }

    /// Waits for the tracer's pod. A check of a whole node also gets a pod to probe from, if it has none.
    fn start_client(&self, tracer: TracerPod<'a>, is_whole_node: bool) -> Result<Client<'a>> {
        let (node, options) = (tracer.node(), self.options);
        let names_client = options
            .more
            .iter()
            .any(|it| ["--from", "--selector", "-l"].iter().any(|flag| it.starts_with(flag)));
        let needs_pod = self.check().is_some()
            && is_whole_node
            && !names_client
            && !probe_pod::is_among(self.kubectl, &self.state.pods_on(node)?.unwrap_or_default())?;
        let without = |why: &str| say(&format!("{node} has no pod to probe from: {why}"));
        let probe = match needs_pod
            .then(|| probe_pod::create(self.kubectl, &options.pod, node, self.lifetime()))
        {
            Some(Err(error)) if terminal::was_interrupted() => return Err(error),
            created => {
                created.and_then(|it| it.inspect_err(|error| without(&format!("{error:#}"))).ok())
            }
        };
        tracer.wait_until_running()?;
        let (began, wait) =
            (Instant::now(), self.check().and_then(|check| check.wait).map(Duration::from));
        let deadline = began + wait.unwrap_or_default().min(Duration::from_secs(u32::MAX.into()));
        let without_network =
            match probe.as_ref().map(|pod| probe_pod::wait(pod, deadline)).transpose()? {
                Some(Start::NoNetwork(words)) => Some(words),
                Some(Start::Failed(why)) => {
                    without(&format!("the one that was started did not run ({why})"));
                    None
                }
                Some(Start::Running) | None => None,
            };
        let wait =
            wait.map(|wait| wait.saturating_sub(Duration::from_secs(began.elapsed().as_secs())));
        Ok(Client {
            wait: wait.filter(|_| without_network.is_none()),
            without_network,
            tracer,
            _probe: probe,
        })
    }

    fn send_state(&self, pod: &TracerPod, since: Instant) -> Result<NodeState> {
        let mut state = self.state.for_node(pod.node(), since)?;
        remote::put(pod, STATE, |put| put.stdin_bytes(std::mem::take(&mut state.text)))?;
        Ok(state)
    }

    /// The flags that every tracer gets.
    fn flags(&self, pod: &TracerPod, output: Format) -> Vec<String> {
        let always = [
            format!("--cluster={STATE}"),
            format!("--write={}", recordings::name_in(pod)),
            format!("--output={output}"),
        ];
        let to = self
            .to
            .iter()
            .flat_map(|to| [format!("--to={}", to.typed), format!("--namespace={}", to.namespace)]);
        always.into_iter().chain(to).collect()
    }

    /// Runs the job with one `more` flag, if there is one. `sink` may take its result elsewhere than stdout.
    fn run_client(
        &self,
        client: &Client<'_>,
        state: &NodeState,
        (output, more): (Format, Option<String>),
        sink: impl FnOnce(Expression) -> Expression,
    ) -> Result<Exit> {
        let pod = &client.tracer;
        let job = match self.job {
            Job::Trace { duration } => {
                vec!["trace".into(), format!("--duration={}", compact(*duration))]
            }
            Job::Check(check) => prepare_check(check, client, state)?,
        };
        let arguments =
            [job, self.flags(pod, output), Vec::from_iter(more), self.options.more.clone()];
        let renew_state =
            || remote::replace(pod, STATE, self.state.for_node(pod.node(), Instant::now())?.text);
        let every = client.wait.map(|_| RENEW_EVERY);
        Tracer::start(pod, &arguments.concat(), sink)?.wait(every, renew_state)
    }

    fn peer_nodes(&self, client: &Name) -> Result<BTreeSet<Name>> {
        let Self { kubectl, options, .. } = *self;
        let mut nodes = match self.to.as_ref().filter(|_| options.backends) {
            Some(to) => to.backend_nodes(kubectl)?,
            None => BTreeSet::new(),
        };
        for target in &options.also {
            nodes.insert(cluster::locate(kubectl, target)?.node);
        }
        nodes.remove(client);
        ensure!(
            nodes.len() <= MOST_PEERS,
            "that is {} other nodes: choose up to {MOST_PEERS} with --also",
            nodes.len()
        );
        if options.backends && nodes.is_empty() {
            say(&format!("no other node has a ready backend, so only {client} records"));
        }
        Ok(nodes)
    }
}

/// Sends the baseline, and gives the command with the flags that only it has.
fn prepare_check(
    check: &CheckOptions,
    client: &Client<'_>,
    state: &NodeState,
) -> Result<Vec<String>> {
    // In a cluster file, a kind that could not be read looks like one of which there are none.
    ensure!(
        !check.peers || state.knows_policies,
        "--peers needs the right to list network policies, whose silence looks like a broken path"
    );
    if let Some(file) = &check.baseline {
        remote::put(&client.tracer, BASELINE, |put| put.stdin_path(file))?;
    }
    let words = [
        Some("check".into()),
        client.wait.map(|wait| format!("--wait={}", compact(wait))),
        check.strict.then(|| "--strict".into()),
        check.peers.then(|| "--peers".into()),
        check.baseline.as_ref().map(|_| format!("--baseline={BASELINE}")),
        client.without_network.as_ref().map(|words| format!("--pod-without-network={words}")),
    ];
    Ok(words.into_iter().flatten().collect())
}

/// The tracer knows a pod's name only from the list of pods.
fn source(pod: ClientPod, knows_pods: bool) -> String {
    match pod.address {
        Some(_) if knows_pods => pod.name,
        Some(address) => address.to_string(),
        None => "host".into(),
    }
}

/// `viptrace report` runs in the client's pod, so that the caller needs no viptrace.
fn join<'a>(
    client: &TracerPod,
    peers: impl Iterator<Item = (&'a TracerPod<'a>, &'a PathBuf)>,
    output: Format,
) -> Result<Exit> {
    let mut arguments =
        vec!["report".into(), format!("--output={output}"), recordings::name_in(client)];
    for (peer, saved) in peers {
        remote::put(client, &recordings::name_in(peer), |put| put.stdin_path(saved))?;
        arguments.push(recordings::name_in(peer));
    }
    Tracer::start(client, &arguments, identity)?.wait(None, || Ok(()))
}
