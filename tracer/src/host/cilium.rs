//! Reads Cilium's pinned maps.
//!
//! They have no type information. Cilium gives a map a new name when its layout changes, so a layout
//! is trusted only if the map's name, kind and sizes are all the known ones.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use aya::maps::MapType;
use tracer_core::model::{
    audit::Entry,
    cilium::{Identity, PodEntry},
    net::{Family, IfIndex, Protocol},
};

use super::bpf::ReadOnlyMap;

/// Where the maps are pinned. The second is for a node that has something else at the first.
const FOLDERS: [&str; 2] = ["sys/fs/bpf/tc/globals", "run/cilium/bpffs/tc/globals"];

/// Opens the map of this name, if it has this kind and these sizes of key and value.
fn open(root: &Path, name: &str, kind: MapType, sizes: (usize, usize)) -> Result<ReadOnlyMap> {
    let roots = [root, Path::new("/")];
    let mut paths =
        roots.iter().flat_map(|root| FOLDERS.map(|folder| root.join(folder).join(name)));
    let path = paths.find(|path| path.exists());
    let path = path
        .with_context(|| format!("{name} is not pinned in {}", root.join(FOLDERS[0]).display()))?;
    let map = ReadOnlyMap::open(&path).with_context(|| format!("{name} cannot be opened"))?;
    let is_known = map.kind == kind && (map.key_size, map.value_size) == sizes;
    ensure!(is_known, "the layout of {name} is not a known one");
    Ok(map)
}

/// The `N` bytes at an offset. The map's sizes have been checked, so they are there.
fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    bytes.get(at..).and_then(<[u8]>::first_chunk).copied().unwrap_or([0; N])
}

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

/// An address in sixteen bytes, and Cilium's number for its family.
fn padded(ip: IpAddr) -> ([u8; 16], u8) {
    (field(&[octets(ip), vec![0; 12]].concat(), 0), if ip.is_ipv4() { 1 } else { 2 })
}

/// The Service map and the backend map of one family.
pub struct Services {
    name: &'static str,
    slots: ReadOnlyMap,
    backends: ReadOnlyMap,
}

impl Services {
    pub fn open(root: &Path, family: Family) -> Result<Self> {
        let (name, backends, size) = match family {
            Family::V4 => ("cilium_lb4_services_v2", "cilium_lb4_backends_v3", 12),
            Family::V6 => ("cilium_lb6_services_v2", "cilium_lb6_backends_v3", 24),
        };
        Ok(Self {
            name,
            slots: open(root, name, MapType::Hash, (size, 12))?,
            backends: open(root, backends, MapType::Hash, (4, size))?,
        })
    }

    /// Follows a frontend's slots to their backends, as Cilium's programs do.
    pub fn look_up(&self, proto: Protocol, address: SocketAddr) -> Result<Option<Entry>> {
        let number = proto.number();
        // Before 1.17, one entry has protocol zero and serves them all.
        for proto in [number, 0] {
            let in_scope = |scope: u8| {
                self.entry(address, |slot| {
                    let (ip, port) = (octets(address.ip()), address.port().to_be_bytes());
                    self.slots
                        .get(&[&ip[..], &port, &slot.to_ne_bytes(), &[proto, scope, 0, 0]].concat())
                })
            };
            if let Some(outer) = in_scope(0)? {
                // Under a `Local` traffic policy, clients in the cluster have an entry of their own.
                let inner = in_scope(1)?.filter(|inner| !inner.defects().is_empty());
                return Ok(Some(inner.filter(|_| outer.defects().is_empty()).unwrap_or(outer)));
            }
        }
        Ok(None)
    }

    fn entry(
        &self,
        address: SocketAddr,
        slot: impl Fn(u16) -> std::io::Result<Option<Vec<u8>>>,
    ) -> Result<Option<Entry>> {
        /// A pod's host port, a local redirect policy, NAT between families, an L7 proxy, or a proxy
        /// on the node.
        const TAKEN_OVER: u16 = 0x0f08;
        let Some(head) = slot(0)? else { return Ok(None) };
        let (count, flags) =
            (u16::from_ne_bytes(field(&head, 4)), u16::from_le_bytes(field(&head, 8)));
        if flags & TAKEN_OVER != 0 {
            return Ok(Some(Entry::Unknown));
        }
        let (name, mut addresses, mut defects) = (self.name, Vec::new(), Vec::new());
        for number in 1..=count {
            let place = || format!("slot {number} of {count} for {address}");
            let Some(id) = slot(number)?.map(|value| field::<4>(&value, 0)) else {
                defects.push(format!("{name} lacks {}", place()));
                continue;
            };
            let Some(backend) = self.backends.get(&id)? else {
                let id = u32::from_ne_bytes(id);
                defects.push(format!(
                    "in {name}, {} has backend {id}, which the backend map lacks",
                    place()
                ));
                continue;
            };
            let (ip, port): (IpAddr, _) = match address {
                SocketAddr::V4(_) => {
                    (Ipv4Addr::from(field::<4>(&backend, 0)).into(), field(&backend, 4))
                }
                SocketAddr::V6(_) => {
                    (Ipv6Addr::from(field::<16>(&backend, 0)).into(), field(&backend, 16))
                }
            };
            addresses.push(SocketAddr::new(ip, u16::from_be_bytes(port)));
        }
        Ok(Some(Entry::Backends { addresses, defects }))
    }
}

/// The endpoint map, which has the node's own pods.
pub struct Endpoints(ReadOnlyMap);

impl Endpoints {
    pub fn open(root: &Path) -> Result<Self> {
        open(root, "cilium_lxc", MapType::Hash, (20, 48)).map(Self)
    }

    pub fn look_up(&self, address: IpAddr) -> Result<Option<PodEntry>> {
        let (bytes, family) = padded(address);
        let value = self.0.get(&[&bytes[..], &[family, 0, 0, 0]].concat())?;
        Ok(value.map(|value| PodEntry {
            address,
            link: IfIndex(u32::from_ne_bytes(field(&value, 0))),
            endpoint: u16::from_ne_bytes(field(&value, 6)),
        }))
    }
}

/// The identity of the longest prefix in the ipcache that covers an address.
pub fn identity(root: &Path, address: IpAddr) -> Result<Option<Identity>> {
    const BITS_BEFORE_ADDRESS: u32 = 32;
    let ipcache = open(root, "cilium_ipcache_v2", MapType::LpmTrie, (24, 24))
        .or_else(|_| open(root, "cilium_ipcache", MapType::LpmTrie, (24, 12)))?;
    let (bytes, family) = padded(address);
    let bits = BITS_BEFORE_ADDRESS + u32::from(ipnet::IpNet::from(address).prefix_len());
    let value = ipcache.get(&[&bits.to_ne_bytes()[..], &[0, 0, 0, family], &bytes].concat())?;
    Ok(value.map(|value| Identity(u32::from_ne_bytes(field(&value, 0)))))
}
