//! Open vSwitch, the switch that OVN, Antrea and Kube-OVN program.
//!
//! Its drops raise an event only from Linux 6.6. Even there a flow's first packet raises none, since
//! ovs-vswitchd decides on that one.

use super::Switch;
use crate::model::{
    net::{Protocol, Tuple},
    packet::Sighting,
    text::quoted,
};

pub const SWITCH: Switch = Switch {
    name: "Open vSwitch",
    module: "openvswitch",
    link_kind: "openvswitch",
    drop_reasons: "OVS_",
    functions: &["ovs_", "do_execute_actions", "clone_execute"],
    trace,
};

fn trace(port: &str, seen: &Sighting) -> String {
    let (Tuple { proto, src, dst }, ttl) = (seen.packet.tuple, seen.packet.ttl);
    let (version, field) = if dst.is_ipv4() { ("", "nw") } else { ("6", "ipv6") };
    let port = quoted(port);
    let macs = seen.frame.map(|frame| format!("dl_src={},dl_dst={},", frame.src, frame.dst));
    let dst_port = if proto == Protocol::Icmp {
        String::new()
    } else {
        format!(",{proto}_dst={}", dst.port())
    };
    let packet = format!(
        "in_port={port},{}{proto}{version},{field}_src={},{field}_dst={},nw_ttl={ttl}{dst_port}",
        macs.unwrap_or_default(),
        src.ip(),
        dst.ip(),
    );
    format!("ovs-appctl ofproto/trace $(ovs-vsctl iface-to-br {port}) {packet}")
}
