//! Kube-OVN. Its Services are OVN's load balancers, which [`super::ovn`] recognises.

use super::{Cni, Datapath, open_vswitch};

pub const DATAPATH: Datapath = Datapath {
    agent_pods: &["kube-ovn"],
    cni: Some(Cni::with_link("Kube-OVN", "kube-ovn", "ovn0")),
    switch: Some(&open_vswitch::SWITCH),
    ..Datapath::NOTHING
};
