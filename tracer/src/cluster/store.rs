//! Kubernetes objects in their compact form, and the cluster state that they add up to.

use std::{collections::BTreeMap, sync::Arc};

use tracer_core::model::{
    cluster::{ClusterState, Node, Pod, Policy},
    service::{Name, Service},
};

use super::{kind::Kind, objects::Object};

/// Each object by its kind and identity, so that one listed twice counts once. A kind that has no
/// entry is unknown.
#[derive(Default)]
pub struct Store(BTreeMap<Kind, BTreeMap<Box<str>, Object>>);

impl Store {
    /// Marks a kind as known and empty. Objects of it may be added afterwards.
    pub fn know(&mut self, kind: Kind) {
        self.0.entry(kind).or_default();
    }

    pub fn knows(&self, kind: Kind) -> bool {
        self.0.contains_key(&kind)
    }

    pub fn forget(&mut self, kind: Kind) {
        self.0.remove(&kind);
    }

    pub fn holds(&self, object: &Object) -> bool {
        self.0.get(&object.kind()).and_then(|all| all.get(&*object.identity())) == Some(object)
    }

    pub fn extend(&mut self, objects: impl IntoIterator<Item = Object>) {
        for object in objects {
            self.0
                .entry(object.kind())
                .or_default()
                .insert(object.identity().as_str().into(), object);
        }
    }

    /// Replaces all the objects of a kind. That takes half the memory of adding them one by one.
    pub fn replace(&mut self, kind: Kind, objects: impl IntoIterator<Item = Object>) {
        let keyed = objects.into_iter().map(|object| (object.identity().as_str().into(), object));
        self.0.insert(kind, keyed.collect());
    }

    pub fn remove(&mut self, object: &Object) {
        self.0.get_mut(&object.kind()).and_then(|all| all.remove(&*object.identity()));
    }

    fn list<T>(&self, kind: Kind, pick: impl Fn(&Object) -> Option<T>) -> Option<Vec<T>> {
        Some(self.0.get(&kind)?.values().filter_map(pick).collect())
    }

    /// Returns a Service, with the endpoints of its slices.
    pub fn service(&self, name: &Name) -> Option<Arc<Service>> {
        let Object::Service(service) = self.0.get(&Kind::Service)?.get(name.as_str())? else {
            return None;
        };
        let mut details = service.details.clone();
        let endpoints = self.0.get(&Kind::EndpointSlice).map(|slices| {
            // A slice's identity begins with its Service's name.
            let from_here =
                slices.range(Box::<str>::from(format!("{name} "))..).map(|(_, slice)| slice);
            let own = from_here.map_while(|slice| match slice {
                Object::Slice { service, endpoints, changed, .. } if service == name => {
                    details.changed.endpoints = details.changed.endpoints.max(*changed);
                    Some(endpoints)
                }
                _ => None,
            });
            own.map(|endpoints| &endpoints[..]).collect::<Vec<_>>().concat()
        });
        Some(Arc::new(Service { endpoints, details, ..(**service).clone() }))
    }

    pub fn pods(&self) -> Option<Vec<Arc<Pod>>> {
        self.list(Kind::Pod, |object| match object {
            Object::Pod(_, pod) => pod.clone(),
            _ => None,
        })
    }

    pub fn nodes(&self) -> Option<Vec<Node>> {
        self.list(Kind::Node, |object| match object {
            Object::Node(node) => Some((**node).clone()),
            _ => None,
        })
    }

    pub fn policies(&self) -> Option<Vec<Policy>> {
        let policy = |object: &Object| match object {
            Object::Policy(_, policy) => Some((**policy).clone()),
            _ => None,
        };
        let others = Kind::OTHER_POLICIES.into_iter().filter_map(|kind| self.list(kind, policy));
        let others = others.filter(|list| !list.is_empty());
        let lists =
            Vec::from_iter(self.list(Kind::NetworkPolicy, policy).into_iter().chain(others));
        (!lists.is_empty()).then(|| lists.concat())
    }

    pub fn ranges(&self) -> Vec<ipnet::IpNet> {
        let ranges = self.list(Kind::ServiceCIDR, |object| match object {
            Object::Ranges(_, ranges) => Some(ranges.clone()),
            _ => None,
        });
        ranges.unwrap_or_default().concat()
    }

    pub fn state(&self) -> ClusterState {
        ClusterState {
            services: self.list(Kind::Service, |object| self.service(object.service()?)),
            pods: self.pods(),
            nodes: self.nodes(),
            policies: self.policies(),
            service_cidrs: self.ranges(),
            ..ClusterState::default()
        }
    }
}
