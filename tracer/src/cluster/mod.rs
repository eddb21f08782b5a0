//! Cluster state: Services, endpoints, pods, nodes and policies.

pub mod access;
mod fields;
mod file;
mod folder;
mod follow;
mod kind;
mod list;
mod live;
mod objects;
mod own_certificate;
mod peer_nodes;
mod policies;
pub mod request;
mod saved;
mod store;
#[cfg(test)]
mod tests;
mod watch;

use std::{
    env,
    fs::{self, File},
    io::{self, BufRead, BufReader, Read},
    path::{Path, PathBuf},
    sync::{Arc, mpsc::Receiver},
    time::SystemTime,
};

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use tracer_core::model::{
    cluster::{ClusterChange, ClusterState, Origin, Pod},
    net::Protocol,
    service::{API_PORT, Name, Service, ServicePort},
};

use self::{
    access::Access,
    objects::Object,
    saved::{StateDir, unix_seconds},
};
pub use self::{kind::Kind, list::list, peer_nodes::PeerNodes};
use crate::{gzip, host::memory};

const MAX_FILE_BYTES: u64 = 1 << 30;
/// Reading a file takes up to this many times its size.
const MEMORY_PER_BYTE: u64 = 4;
const HOW_TO_MAKE: &str =
    "kubectl get nodes,pods,services,endpointslices,networkpolicies -A -o json";

/// Decodes UTF-8, or what a byte-order mark names.
pub fn read_text(source: impl Read, limit: u64) -> Result<String> {
    let mut bytes = Vec::new();
    source.take(limit + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= limit, "it is larger than {} MiB", limit >> 20);
    bytes.shrink_to_fit();
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

fn read_cluster_text(source: impl Read, path: &Path) -> Result<String> {
    let mut source = BufReader::new(source);
    gzip::refuse(source.fill_buf()?, path)?;
    read_text(source, MAX_FILE_BYTES)
}

pub enum Update {
    Whole(ClusterState),
    Change(ClusterChange),
}

/// Where cluster state comes from: a file if there is one, else the API, else what was saved.
pub struct Source {
    pub file: Option<PathBuf>,
    pub access: Option<Access>,
    /// Set for a monitor, which does not list all Nodes.
    pub peer_nodes: Option<PeerNodes>,
    service_cidrs: Vec<IpNet>,
    state_dir: Option<StateDir>,
    /// The file's time and size when it was last read.
    version: Option<(SystemTime, u64)>,
    updates: Option<Receiver<Update>>,
}

impl Source {
    pub fn new(
        file: Option<PathBuf>,
        access: Option<Access>,
        service_cidrs: Vec<IpNet>,
        state_dir: Option<PathBuf>,
    ) -> Result<Self> {
        let state_dir = state_dir.map(StateDir::create).transpose()?;
        Ok(Self {
            file,
            access,
            peer_nodes: None,
            service_cidrs,
            state_dir,
            version: None,
            updates: None,
        })
    }

    /// Waits for the API, for as long as it takes to load its state or to give up.
    pub fn load(&mut self, node: &str) -> Result<ClusterState> {
        let state = match (self.file.clone(), self.access.clone()) {
            (Some(path), _) => {
                memory::blame(&format!(
                    "out of memory: the cluster file {} is too large for this process's memory limit. \
                     Raise that limit, or list only this node's pods, with --field-selector spec.nodeName={node}",
                    path.display()
                ));
                memory::within_cgroup_limit(|| self.load_file(&path))?
            }
            (None, Some(access)) => {
                let updates = live::follow(
                    access,
                    node.into(),
                    self.state_dir.clone(),
                    self.peer_nodes.clone(),
                )?;
                let first = self.updates.insert(updates).recv().ok();
                let whole = first.and_then(|first| {
                    if let Update::Whole(state) = first { Some(state) } else { None }
                });
                whole.context("the API client stopped")?
            }
            (None, None) => old_state(self.state_dir.as_ref().and_then(StateDir::load), None),
        };
        Ok(self.with_ranges(state))
    }

    fn with_ranges(&self, mut state: ClusterState) -> ClusterState {
        state.service_cidrs.extend(self.service_cidrs.iter().map(IpNet::trunc));
        state
    }

    /// What the API has said since the last call.
    pub fn updates(&self) -> Vec<Update> {
        let complete = |update| match update {
            Update::Whole(state) => Update::Whole(self.with_ranges(state)),
            change => change,
        };
        self.updates.iter().flat_map(Receiver::try_iter).map(complete).collect()
    }

    /// The new state, if the file has been rewritten. One that is half written is tried again.
    pub fn reread_file(&mut self) -> Option<Update> {
        let path = self.file.clone()?;
        let (_, new @ (_, bytes)) =
            self.version.zip(version(&path)).filter(|(old, new)| old != new)?;
        if memory::room().is_some_and(|room| room < bytes.saturating_mul(MEMORY_PER_BYTE)) {
            tracing::warn!(
                "keeping the earlier cluster state: the new file is too large for the memory limit"
            );
            self.version = Some(new);
            return None;
        }
        let state = self.load_file(&path);
        let state =
            state.inspect_err(|error| tracing::warn!("keeping the earlier cluster state: {error}"));
        Some(Update::Whole(self.with_ranges(state.ok()?)))
    }

    fn load_file(&mut self, path: &Path) -> Result<ClusterState> {
        let state = self.read_and_save(path).map_err(|error| {
            let path = path.display();
            anyhow::anyhow!(
                "cannot read the cluster file {path}: {error:#}. Make it with `{HOW_TO_MAKE}`"
            )
        })?;
        self.access.iter().for_each(|access| access.learn_endpoints(&state));
        Ok(state)
    }

    fn read_and_save(&mut self, path: &Path) -> Result<ClusterState> {
        if path.is_dir() {
            let state = folder::read(path)?;
            self.state_dir.iter().for_each(|saved| _ = saved.save_state(&state));
            return Ok(state);
        }
        let text = self.file_text(path)?;
        let state = file::parse(&text)?;
        self.state_dir.iter().for_each(|saved| saved.save_text(&text));
        Ok(state)
    }

    /// Asks the API for the pods with this name, in any namespace and on any node. There are none if
    /// state comes from a file, or if the API cannot say.
    pub async fn pods_named(&self, name: &str) -> Vec<Arc<Pod>> {
        let ask = async |access: &Access| {
            let wanted = kube::api::ListParams::default().fields(&format!("metadata.name={name}"));
            let keep = |value| match Object::of_kind(Kind::Pod, &value) {
                Ok(Object::Pod(_, pod)) => pod,
                _ => None,
            };
            list(&access.connect().await?.client, Kind::Pod, wanted, keep).await
        };
        match self.access.as_ref().filter(|_| self.file.is_none()) {
            Some(access) => ask(access).await.map(|pods| pods.items).unwrap_or_default(),
            None => Vec::new(),
        }
    }

    fn file_text(&mut self, path: &Path) -> Result<String> {
        if path == Path::new("-") {
            return read_cluster_text(io::stdin(), path);
        }
        self.version = version(path);
        let too_large = self.version.is_some_and(|(_, len)| len > MAX_FILE_BYTES);
        ensure!(!too_large, "it is larger than {} MiB", MAX_FILE_BYTES >> 20);
        read_cluster_text(File::open(path)?, path)
    }
}

/// None for a pipe or a folder, which is read only once.
fn version(path: &Path) -> Option<(SystemTime, u64)> {
    let meta = fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
    Some((meta.modified().ok()?, meta.len()))
}

/// Returns the best state there is while the API is away: the last one read, or else what the
/// environment says.
fn old_state(last: Option<(ClusterState, SystemTime)>, why: Option<&str>) -> ClusterState {
    let mut state = match last {
        Some((state, time)) => state.aged(unix_seconds(time), unix_seconds(SystemTime::now())),
        None => ClusterState::default(),
    };
    let mut from = state.origin.take().map(|origin| origin.from);
    if state.services.is_none() {
        state.api_service = assumed_api_service().map(Arc::new);
        from = from.or(state.api_service.as_ref().map(|_| "KUBERNETES_SERVICE_HOST only".into()));
    }
    let gaps = Vec::from_iter(why.map(|why| format!("current cluster state, since {why}")));
    let from = from.or(why.map(|_| "nowhere".into()));
    ClusterState { origin: from.map(|from| Origin { from, gaps }), ..state }
}

/// Some clusters point these variables past the VIP, at a name or at the API server's own port.
fn assumed_api_service() -> Option<Service> {
    let address = env::var("KUBERNETES_SERVICE_HOST").ok()?.parse().ok()?;
    let port = env::var("KUBERNETES_SERVICE_PORT").map_or(Ok(API_PORT), |port| port.parse());
    let port = ServicePort {
        name: "https".into(),
        proto: Protocol::Tcp,
        port: port.ok()?,
        node_port: None,
    };
    (port.port == API_PORT).then(|| Service {
        name: Name::api_service(),
        cluster_ips: vec![address],
        ports: vec![port],
        ..Service::default()
    })
}
