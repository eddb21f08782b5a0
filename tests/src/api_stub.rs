//! As much of an API server as lists and watches need, for what a real one cannot be made to do on
//! cue, and for guests, where a real one takes minutes to start.

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader, Result, Write},
    net::TcpStream,
    sync::{Arc, Mutex},
};

use serde_json::{Value, json};

use crate::{Lab, Server};

const URL: &str = "http://192.168.50.10:8001";
/// Each resource, its kind and its API version.
const RESOURCES: [(&str, &str, &str); 6] = [
    ("services", "Service", "v1"),
    ("pods", "Pod", "v1"),
    ("nodes", "Node", "v1"),
    ("endpointslices", "EndpointSlice", "discovery.k8s.io/v1"),
    ("networkpolicies", "NetworkPolicy", "networking.k8s.io/v1"),
    ("servicecidrs", "ServiceCIDR", "networking.k8s.io/v1"),
];

#[derive(Default)]
struct State {
    objects: Vec<Value>,
    forbidden: Vec<&'static str>,
    /// The resource whose requests get a 429, and the seconds of its `Retry-After`.
    busy: Option<(&'static str, u32)>,
    requests: Vec<String>,
    watches: Vec<TcpStream>,
}

pub struct ApiStub {
    state: Arc<Mutex<State>>,
    _server: Server,
}

impl ApiStub {
    /// Serves the lab's objects as they are now, but for the resources that are `forbidden`.
    pub fn start(lab: &Lab, forbidden: &[&'static str]) -> Self {
        let state = Arc::new(Mutex::new(State {
            objects: lab.objects(),
            forbidden: forbidden.into(),
            ..State::default()
        }));
        let shared = state.clone();
        let server =
            Server::accepting(&lab.outside, "[::]:8001", move |stream| serve(stream, &shared));
        let config = json!({"apiVersion": "v1", "kind": "Config", "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": {"server": URL}}],
            "users": [{"name": "lab", "user": {}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}]});
        std::fs::write(lab.file("kubeconfig"), config.to_string()).expect("a writable folder");
        Self { state, _server: server }
    }

    /// Takes the lab's objects anew, and tells each watch only that it has missed too much.
    pub fn expire_watches(&self, lab: &Lab) {
        let mut state = self.state.lock().expect("the stub runs");
        state.objects = lab.objects();
        for mut watch in state.watches.drain(..) {
            let _ =
                writeln!(watch, "{}", json!({"type": "ERROR", "object": failure(410, "Expired")}));
        }
    }

    /// Ends each watch as its timeout would. From then on it turns `busy` away with a `Retry-After`.
    pub fn set_busy(&self, busy: Option<(&'static str, u32)>) {
        let mut state = self.state.lock().expect("the stub runs");
        state.busy = busy;
        state.watches.clear();
    }

    /// The path and query of each request so far.
    pub fn requests(&self) -> Vec<String> {
        self.state.lock().expect("the stub runs").requests.clone()
    }
}

fn failure(code: u16, reason: &str) -> Value {
    json!({"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code, "reason": reason, "message": reason})
}

fn serve(mut stream: TcpStream, state: &Mutex<State>) -> Result<()> {
    let head: Vec<String> = BufReader::new(&stream)
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    let target =
        head.first().and_then(|line| line.split(' ').nth(1)).unwrap_or("").replace("%3D", "=");
    let (path, query) = target.split_once('?').unwrap_or((&target, ""));
    let query: BTreeMap<&str, &str> =
        query.split('&').filter_map(|pair| pair.split_once('=')).collect();
    let mut state = state.lock().expect("the stub runs");
    state.requests.push(target.clone());
    if let Some((_, seconds)) = state.busy.filter(|(resource, _)| path.ends_with(resource)) {
        let head = format!("HTTP/1.1 429 -\r\nRetry-After: {seconds}\r\nConnection: close");
        return write!(stream, "{head}\r\n\r\nToo many requests, please try again later.\n");
    }
    let (code, body) = match RESOURCES.iter().find(|(resource, ..)| path.ends_with(resource)) {
        None if path == "/version" => (200, json!({"major": "1", "minor": "34"})),
        None => (404, failure(404, "NotFound")),
        Some((resource, ..)) if state.forbidden.contains(resource) => {
            (403, failure(403, "Forbidden"))
        }
        Some(_) if query.contains_key("watch") => {
            state.watches.push(stream.try_clone()?);
            (200, Value::Null)
        }
        Some((_, kind, version)) => (200, list(&state.objects, kind, version, &query)),
    };
    let body = if body.is_null() { String::new() } else { body.to_string() };
    write!(
        stream,
        "HTTP/1.1 {code} -\r\nContent-Type: application/json\r\nConnection: close\r\n\r\n{body}"
    )
}

fn list(objects: &[Value], kind: &str, version: &str, query: &BTreeMap<&str, &str>) -> Value {
    let field = query.get("fieldSelector").and_then(|selector| selector.split_once('='));
    let selected = |object: &&Value| {
        field.is_none_or(|(path, wanted)| {
            object
                .pointer(&format!("/{}", path.replace('.', "/")))
                .is_none_or(|value| value == wanted)
        })
    };
    let all: Vec<&Value> =
        objects.iter().filter(|object| object["kind"] == kind).filter(selected).collect();
    json!({"kind": format!("{kind}List"), "apiVersion": version, "items": all,
        "metadata": {"resourceVersion": "1"}})
}
