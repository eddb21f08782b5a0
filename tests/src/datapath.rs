//! Attaches the lab's own BPF programs. They detach when dropped.

use std::{fs::File, net::IpAddr, path::Path};

use anyhow::{Context, Result};
use aya::{
    Ebpf, EbpfLoader,
    maps::Array,
    programs::{
        CgroupAttachMode, CgroupSkb, CgroupSkbAttachType, CgroupSockAddr, LinkOrder,
        SchedClassifier, TcAttachType, Xdp, XdpMode,
        tc::{NlOptions, TcAttachOptions, qdisc_add_clsact},
    },
};

use crate::{Namespace, Vip};

pub struct Program(Ebpf);

fn octets([v4, v6]: [IpAddr; 2]) -> ([u8; 4], [u8; 16]) {
    match (v4, v6) {
        (IpAddr::V4(v4), IpAddr::V6(v6)) => (v4.octets(), v6.octets()),
        _ => panic!("expected an IPv4 address, then an IPv6 one"),
    }
}

impl Program {
    pub(crate) fn load(
        matched: [IpAddr; 2],
        backend: [IpAddr; 2],
        port: u16,
        ifindex: u32,
    ) -> Result<Self> {
        let ((match4, match6), (backend4, backend6), port) =
            (octets(matched), octets(backend), u32::from(port));
        let mut loader = EbpfLoader::new();
        loader
            .btf(None)
            .override_global("MATCH4", &match4, true)
            .override_global("MATCH6", &match6, true);
        loader
            .override_global("BACKEND4", &backend4, true)
            .override_global("BACKEND6", &backend6, true);
        loader
            .override_global("BACKEND_PORT", &port, true)
            .override_global("IFINDEX", &ifindex, true);
        Ok(Self(loader.load(aya::include_bytes_aligned!("../ebpf/lab.o"))?))
    }

    pub(crate) fn program(&mut self, name: &str) -> Result<&mut aya::programs::Program> {
        self.0.program_mut(name).with_context(|| format!("no program {name}"))
    }

    pub fn classifier(&mut self, name: &str) -> &mut SchedClassifier {
        self.program(name).ok().and_then(|program| program.try_into().ok()).expect("a tc program")
    }

    /// A program that does nothing, on both sides of every interface.
    pub fn empty_everywhere(node: &Namespace) -> Self {
        let attach = || -> Result<Self> {
            let mut this = Self::load(crate::API.ips(), crate::API.ips(), 0, 0)?;
            let program = this.classifier("lab_empty");
            program.load()?;
            for link in &nix::net::if_::if_nameindex()? {
                for side in [TcAttachType::Ingress, TcAttachType::Egress] {
                    let first = TcAttachOptions::TcxOrder(LinkOrder::first());
                    program.attach_with_options(link.name().to_str()?, side, first)?;
                }
            }
            Ok(this)
        };
        node.enter(attach).expect("the kernel has tcx")
    }

    /// `place` is an interface, then `in` or `out`, then optionally `clsact` or `to` and an interface.
    pub fn tc(node: &Namespace, name: &str, place: &str, matched: [IpAddr; 2]) -> Self {
        let words: Vec<&str> = place.split(' ').collect();
        let attach = || -> Result<Self> {
            let to = words.get(3).map(|name| nix::net::if_::if_nametoindex(*name)).transpose()?;
            let mut this = Self::load(matched, matched, 0, to.unwrap_or(0))?;
            let program = this.classifier(name);
            program.load()?;
            let by_clsact = words.get(2) == Some(&"clsact") || !crate::machine::has_tcx();
            let options = match by_clsact {
                true => {
                    let _ = qdisc_add_clsact(words[0]);
                    TcAttachOptions::Netlink(NlOptions {
                        priority: 1,
                        handle: 0.into(),
                        classid: None,
                    })
                }
                false => TcAttachOptions::TcxOrder(LinkOrder::first()),
            };
            let side = if words[1] == "in" { TcAttachType::Ingress } else { TcAttachType::Egress };
            let link = program.attach_with_options(words[0], side, options)?;
            if by_clsact {
                // Detaching it would happen in the test's own namespace. It ends with the node's.
                std::mem::forget(program.take_link(link)?);
            }
            Ok(this)
        };
        node.enter(attach).expect("the tc program attaches")
    }

    pub fn xdp_drop(node: &Namespace, interface: &str, native: bool, matched: [IpAddr; 2]) -> Self {
        let attach = || -> Result<Self> {
            let mut this = Self::load(matched, matched, 0, 0)?;
            let program: &mut Xdp = this.program("lab_xdp_drop")?.try_into()?;
            program.load()?;
            program.attach(interface, if native { XdpMode::Driver } else { XdpMode::Skb })?;
            Ok(this)
        };
        node.enter(attach).expect("the XDP program attaches")
    }

    pub fn cgroup_drop(cgroup: &Path, matched: [IpAddr; 2]) -> Self {
        let attach = || -> Result<Self> {
            let mut this = Self::load(matched, matched, 0, 0)?;
            let program: &mut CgroupSkb = this.program("lab_skb_drop")?.try_into()?;
            program.load()?;
            program.attach(
                File::open(cgroup)?,
                CgroupSkbAttachType::Egress,
                CgroupAttachMode::Single,
            )?;
            Ok(this)
        };
        attach().expect("the cgroup program attaches")
    }

    /// A socket load balancer. With port zero it refuses the call.
    pub fn balancer(cgroup: &Path, vip: Vip, backend: [IpAddr; 2], port: u16) -> Self {
        let attach = || -> Result<Self> {
            let mut this = Self::load(vip.ips(), backend, port, 0)?;
            for name in ["lab_connect4", "lab_connect6"] {
                let program: &mut CgroupSockAddr = this.program(name)?.try_into()?;
                program.load()?;
                program.attach(File::open(cgroup)?, CgroupAttachMode::Single)?;
            }
            Ok(this)
        };
        attach().expect("the balancer attaches")
    }

    /// How many packets it has matched.
    pub fn matched(&self) -> u64 {
        let counts: Array<_, u64> =
            self.0.map("MATCHED").and_then(|map| map.try_into().ok()).expect("the map");
        counts.get(&0, 0).expect("the count")
    }
}
