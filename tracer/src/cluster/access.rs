//! Finds a way to the API server, although its usual address may be the very VIP that is broken.

use std::{
    env,
    net::SocketAddr,
    path::Path,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use futures_util::future::select_ok;
use hyper::Uri;
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};
use tracer_core::model::{cluster::ClusterState, service::EndpointState};

use super::{
    own_certificate,
    request::{self, Refusal},
};

const CONNECT: Duration = Duration::from_secs(2);
pub const ANSWER: Duration = Duration::from_secs(10);
const ENDPOINTS_TRIED: usize = 8;

/// The credentials, and each address that they may be used at.
#[derive(Clone)]
pub struct Access {
    /// The addresses to try, with `--api-server` first.
    routes: Vec<Config>,
    /// The API Service's endpoints, as last known.
    endpoints: Arc<Mutex<Vec<SocketAddr>>>,
}

pub struct Connection {
    pub client: Client,
    /// Such as "the API server at https://10.96.0.1".
    pub from: String,
}

impl Access {
    /// None if nothing says that there is an API. Only what the user named must be usable.
    pub async fn find(kubeconfig: Option<&Path>, server: Option<Uri>) -> Result<Option<Self>> {
        let usual = match kubeconfig {
            Some(path) => {
                Some(async { from_kubeconfig(Kubeconfig::read_from(path)?).await }.await.map_err(
                    |error| {
                        anyhow!("cannot use --kubeconfig {}: {}", path.display(), reason(&error))
                    },
                )?)
            }
            None => implied().await.unwrap_or_else(|error| {
                tracing::warn!("doing without the cluster's credentials: {}", reason(&error));
                None
            }),
        };
        let named = server.map(|url| {
            let mut config = usual.clone().unwrap_or_else(|| Config::new(url.clone()));
            config.cluster_url = url;
            config
        });
        let routes: Vec<Config> = named.into_iter().chain(usual).collect();
        Ok((!routes.is_empty()).then(|| Self { routes, endpoints: Arc::default() }))
    }

    /// The namespace of the kubeconfig's context, or of the pod's ServiceAccount.
    pub fn namespace(&self) -> Option<String> {
        self.routes.last().map(|config| config.default_namespace.clone())
    }

    pub fn learn_endpoints(&self, state: &ClusterState) {
        let api = state.services.iter().flatten().find(|service| service.name.is_api_service());
        let listed = api.into_iter().flat_map(|api| api.endpoints.iter().flatten());
        let ready = listed.filter(|endpoint| endpoint.state == EndpointState::Ready);
        self.set_endpoints(ready.map(|endpoint| endpoint.address).collect());
    }

    pub fn set_endpoints(&self, addresses: Vec<SocketAddr>) {
        // An API server takes itself off the list as it stops, and comes back at the same address.
        if !addresses.is_empty() {
            *self.endpoints.lock().expect("no holder of this lock panics") = addresses;
        }
    }

    pub fn endpoints(&self) -> Vec<SocketAddr> {
        self.endpoints.lock().expect("no holder of this lock panics").clone()
    }

    /// Connects to the API server. Each call reads the token again.
    pub async fn connect(&self) -> Result<Connection> {
        let mut failures = Vec::new();
        let mut found = None;
        for config in &self.routes {
            match attempt(config.clone()).await {
                Ok((client, url)) => {
                    found = Some((client, format!("the API server at {url}")));
                    break;
                }
                Err(error) => failures.push(error.to_string()),
            }
        }
        let by_endpoint: Vec<_> =
            self.by_endpoint().map(|config| Box::pin(attempt(config))).collect();
        if found.is_none() && !by_endpoint.is_empty() {
            match select_ok(by_endpoint).await {
                Ok(((client, url), _)) => {
                    found = Some((client, format!("the API server's saved endpoint {url}")))
                }
                Err(error) => failures.push(error.to_string()),
            }
        }
        let failures = failures.join("; ");
        let (client, from) = found.with_context(|| failures.clone())?;
        let from = if failures.is_empty() { from } else { format!("{from}, since {failures}") };
        Ok(Connection { client, from })
    }

    /// An endpoint must have the certificate of the usual address, or it gets no credentials.
    fn by_endpoint(&self) -> impl Iterator<Item = Config> {
        let is_verified = |usual: &&Config| {
            usual.cluster_url.scheme_str() == Some("https") && !usual.accept_invalid_certs
        };
        let usual = self.routes.last().filter(is_verified);
        let mut endpoints = self.endpoints();
        fastrand::shuffle(&mut endpoints);
        endpoints.into_iter().take(ENDPOINTS_TRIED).filter_map(move |endpoint| {
            let mut config = usual?.clone();
            let host = config.cluster_url.host()?.trim_matches(['[', ']']).to_string();
            config.tls_server_name.get_or_insert(host);
            config.cluster_url = format!("https://{endpoint}").parse().ok()?;
            Some(config)
        })
    }
}

async fn from_kubeconfig(kubeconfig: Kubeconfig) -> Result<Config> {
    Ok(Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?)
}

/// As for kubectl: `$KUBECONFIG`, else `~/.kube/config`, else the pod's ServiceAccount.
async fn implied() -> Result<Option<Config>> {
    let is_set = |name| env::var_os(name).is_some_and(|value| !value.is_empty());
    if is_set("KUBECONFIG")
        || env::home_dir().is_some_and(|home| home.join(".kube/config").exists())
    {
        return from_kubeconfig(Kubeconfig::read()?).await.map(Some);
    }
    Ok(is_set("KUBERNETES_SERVICE_HOST").then(Config::incluster).transpose()?)
}

async fn attempt(mut config: Config) -> Result<(Client, String)> {
    let url = config.cluster_url.to_string().trim_end_matches('/').to_string();
    let answered = async {
        (config.connect_timeout, config.default_retry) = (Some(CONNECT), false);
        let client = Client::try_from(config.clone())?;
        match ping(&client).await {
            Err(error) if own_certificate::is_needed_after(&error) => {
                let client = own_certificate::client(&config)?;
                ping(&client).await.map(|()| client)
            }
            result => result.map(|()| client),
        }
    };
    match answered.await {
        Ok(client) => Ok((client, url)),
        Err(error) => Err(anyhow!("{url} failed ({})", reason(&error))),
    }
}

pub async fn ping(client: &Client) -> Result<()> {
    let asked = request::fetch(client, hyper::Request::get("/version").body(Vec::new())?);
    match tokio::time::timeout(ANSWER, asked).await.context("no answer")? {
        // A server that is busy, or that keeps its version to itself, has answered all the same.
        Err(error) if error.is::<Refusal>() => Ok(()),
        result => result.map(drop),
    }
}

/// The client wraps a cause in many layers, each of which repeats it.
pub fn reason(error: &anyhow::Error) -> String {
    let cause = error.root_cause();
    match cause.downcast_ref::<std::io::Error>().map(std::io::Error::kind) {
        Some(std::io::ErrorKind::TimedOut) => "no answer".into(),
        _ => cause.to_string().lines().next().unwrap_or_default().into(),
    }
}
