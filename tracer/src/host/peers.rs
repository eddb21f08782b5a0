//! What is behind the node's veths, found without a container runtime.

use std::{
    collections::BTreeMap,
    fs::File,
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    nsid::{NsidAttribute, NsidMessage},
};
use tracer_core::model::{
    host::{Address, Link, Route},
    net::{IfIndex, NetnsId},
};

use super::{
    links::{self, Nsid},
    netlink::{Netlink, attribute},
    netns::{self, Namespaces},
    routes,
};

/// The time for which a new pod's namespace is read again often. A CNI gives a pod its addresses
/// after its veth, and the node gets no notification.
const SETTING_UP: Duration = Duration::from_secs(5);
/// Settled namespaces are read again in turn, one in this time, and none more than once a second.
const REREAD_EACH: Duration = Duration::from_millis(300);
/// The most settled namespaces that are read in one call.
const REREAD_AT_ONCE: usize = 8;

/// The namespace at the other end of a link.
#[derive(PartialEq)]
pub struct Peer {
    pub netns: NetnsId,
    pub path: PathBuf,
    pub links: Vec<Link>,
    pub addresses: Vec<Address>,
    pub default_routes: Vec<Route>,
}

struct Entry {
    nsid: Nsid,
    peer: Option<Peer>,
    young_until: Instant,
    read: Option<Instant>,
}

#[derive(Default)]
pub struct Peers(BTreeMap<IfIndex, Entry>);

impl Peers {
    pub fn behind(&self, link: IfIndex) -> Option<&Peer> {
        self.0.get(&link)?.peer.as_ref()
    }

    /// `paired` are the node's links that end in another namespace.
    pub fn update(
        &mut self,
        paired: &BTreeMap<IfIndex, Nsid>,
        at_start: bool,
        netlink: &Netlink,
        namespaces: &Namespaces,
    ) {
        self.0.retain(|link, entry| paired.get(link) == Some(&entry.nsid));
        let young_until = Instant::now() + if at_start { Duration::ZERO } else { SETTING_UP };
        for (link, nsid) in paired {
            self.0.entry(*link).or_insert(Entry {
                nsid: *nsid,
                peer: None,
                young_until,
                read: None,
            });
        }
        self.read_due(netlink, namespaces);
        let peers = self.0.values().filter_map(|entry| entry.peer.as_ref());
        namespaces.set(peers.map(|peer| (peer.netns, peer.path.clone())).collect());
    }

    /// Says whether any has changed.
    pub fn read_due(&mut self, netlink: &Netlink, namespaces: &Namespaces) -> bool {
        let (now, mut changed) = (Instant::now(), false);
        let round = (REREAD_EACH * self.0.len() as u32).max(Duration::from_secs(1));
        let (young, settled): (Vec<_>, Vec<_>) = (self.0.values_mut())
            .partition(|entry| entry.read.is_none_or(|read| read < entry.young_until));
        let is_old = |entry: &&mut Entry| entry.read.is_some_and(|read| now - read > round);
        let by_nsid = std::cell::LazyCell::new(|| -> BTreeMap<Nsid, PathBuf> {
            namespaces.search().filter_map(|path| Some((nsid_of(&path, netlink)?, path))).collect()
        });
        for entry in
            young.into_iter().chain(settled.into_iter().filter(is_old).take(REREAD_AT_ONCE))
        {
            let old = entry.peer.as_ref();
            let same =
                old.and_then(|old| read(&old.path).ok().filter(|new| new.netns == old.netns));
            let new = same.or_else(|| read(by_nsid.get(&entry.nsid)?).ok());
            changed |= new != entry.peer;
            (entry.peer, entry.read) = (new, Some(now));
        }
        changed
    }
}

fn nsid_of(path: &Path, netlink: &Netlink) -> Option<Nsid> {
    let file = File::open(path).ok()?;
    let mut request = NsidMessage::default();
    request.attributes.push(NsidAttribute::Fd(file.as_raw_fd() as u32));
    let Message::NewNsId(reply) = netlink.get(Message::GetNsId(request)).ok()? else { return None };
    attribute!(reply.attributes, NsidAttribute::Id(id @ 0..) => Nsid(*id))
}

fn read(path: &Path) -> io::Result<Peer> {
    let (netns, netlink) =
        netns::within(&File::open(path)?, || Ok((netns::current()?, Netlink::route()?)))?;
    Ok(Peer {
        netns,
        path: path.into(),
        links: links::links(&netlink)?.into_iter().map(|raw| raw.link).collect(),
        addresses: links::addresses(&netlink, true)?,
        default_routes: routes::routes(&netlink)?.into_iter().filter(Route::is_default).collect(),
    })
}
