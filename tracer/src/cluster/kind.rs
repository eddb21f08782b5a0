//! The kinds of Kubernetes object that viptrace reads.

use std::fmt;

use kube::{
    Resource,
    api::{ApiResource, DynamicObject, GroupVersionKind},
};
use serde_json::Value;
use strum::VariantArray;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, VariantArray)]
pub enum Kind {
    Service,
    EndpointSlice,
    Pod,
    Node,
    NetworkPolicy,
    ServiceCIDR,
    AdminPolicy,
    BaselinePolicy,
    ClusterPolicy,
    AntreaClusterPolicy,
    AntreaPolicy,
    EgressFirewall,
    CiliumPolicy,
    CiliumClusterPolicy,
    CalicoPolicy,
    CalicoClusterPolicy,
}

impl Kind {
    /// The kinds of policy that only some clusters have. Neither a switch's drops nor a peer's silence
    /// show that a policy asked for them.
    pub const OTHER_POLICIES: [Self; 10] = [
        Self::AdminPolicy,
        Self::BaselinePolicy,
        Self::ClusterPolicy,
        Self::AntreaClusterPolicy,
        Self::AntreaPolicy,
        Self::EgressFirewall,
        Self::CiliumPolicy,
        Self::CiliumClusterPolicy,
        Self::CalicoPolicy,
        Self::CalicoClusterPolicy,
    ];

    /// Its `apiVersion` and its `kind`.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Service => ("v1", "Service"),
            Self::EndpointSlice => ("discovery.k8s.io/v1", "EndpointSlice"),
            Self::Pod => ("v1", "Pod"),
            Self::Node => ("v1", "Node"),
            Self::NetworkPolicy => ("networking.k8s.io/v1", "NetworkPolicy"),
            Self::ServiceCIDR => ("networking.k8s.io/v1", "ServiceCIDR"),
            Self::AdminPolicy => ("policy.networking.k8s.io/v1alpha1", "AdminNetworkPolicy"),
            Self::BaselinePolicy => {
                ("policy.networking.k8s.io/v1alpha1", "BaselineAdminNetworkPolicy")
            }
            Self::ClusterPolicy => ("policy.networking.k8s.io/v1alpha2", "ClusterNetworkPolicy"),
            Self::AntreaClusterPolicy => ("crd.antrea.io/v1beta1", "ClusterNetworkPolicy"),
            Self::AntreaPolicy => ("crd.antrea.io/v1beta1", "NetworkPolicy"),
            Self::EgressFirewall => ("k8s.ovn.org/v1", "EgressFirewall"),
            Self::CiliumPolicy => ("cilium.io/v2", "CiliumNetworkPolicy"),
            Self::CiliumClusterPolicy => ("cilium.io/v2", "CiliumClusterwideNetworkPolicy"),
            Self::CalicoPolicy => ("crd.projectcalico.org/v1", "NetworkPolicy"),
            Self::CalicoClusterPolicy => ("crd.projectcalico.org/v1", "GlobalNetworkPolicy"),
        }
    }

    /// The kind with this name in this group. Without a group, it is the first with that name.
    pub fn named(name: &str, group: Option<&str>) -> Option<Self> {
        let mut all = Self::VARIANTS.iter().copied();
        all.find(|kind| kind.name() == name && group.is_none_or(|group| group == kind.group()))
    }

    /// The group in an object's `apiVersion`, if it has one.
    pub fn group_in(api_version: Option<&Value>) -> Option<&str> {
        api_version?.as_str().map(group_of)
    }

    pub fn name(self) -> &'static str {
        self.names().1
    }

    pub fn api_version(self) -> &'static str {
        self.names().0
    }

    pub fn group(self) -> &'static str {
        group_of(self.api_version())
    }

    /// The URL path of all its objects.
    pub fn path(self) -> String {
        let kind = GroupVersionKind::gvk(self.group(), self.version(), self.name());
        DynamicObject::url_path(&ApiResource::from_gvk(&kind), None)
    }

    fn version(self) -> &'static str {
        self.api_version().split_once('/').map_or(self.api_version(), |(_, version)| version)
    }

    pub fn is_policy(self) -> bool {
        self == Self::NetworkPolicy || Self::OTHER_POLICIES.contains(&self)
    }
}

fn group_of(api_version: &str) -> &str {
    api_version.split_once('/').map_or("", |(group, _)| group)
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
