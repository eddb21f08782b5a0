//! Antrea, which translates Services in its switch.

use super::{
    Cni, Datapath, Proxy, Purpose,
    open_vswitch::SWITCH,
    proxy::{Inspection, Sign},
};

const GATEWAY: &str = "antrea-gw0";

pub const DATAPATH: Datapath = Datapath {
    agent_pods: &["antrea"],
    cni: Some(Cni::with_link("Antrea", "antrea", GATEWAY)),
    proxy: |node| {
        let flows = || Inspection::Listing("ovs-ofctl dump-flows br-int".into());
        node.has_link(GATEWAY).then(|| Proxy::new(SWITCH.name, Sign::OwnLink, flows()))
    },
    switch: Some(&SWITCH),
    rule_purpose: |rule| Purpose::policy_in(rule, &["ANTREA-POL"]),
    ..Datapath::NOTHING
};
