//! Looks a host name up as a pod, or the node, would.

use std::{
    fs::{self, File},
    io,
    net::{IpAddr, SocketAddr, UdpSocket},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, RCODE, TYPE, rdata::RData};
use socket2::{Domain, Socket, Type};
use tracer_core::model::net::{DNS_PORT, NetnsId};

use super::netns::Namespaces;
use crate::cluster::read_text;

const PATIENCE: Duration = Duration::from_secs(2);
/// glibc uses no more than this many.
const MOST_SERVERS: usize = 3;
const MOST_FILE_BYTES: u64 = 1 << 20;
const RESOLV_CONF: &str = "etc/resolv.conf";

/// What a client goes by when it looks a name up.
pub struct Resolver {
    servers: Vec<IpAddr>,
    search: Vec<String>,
    /// A name with fewer dots is tried in the search domains first.
    ndots: usize,
    /// The text of its `/etc/hosts`.
    hosts: String,
}

impl Resolver {
    /// The settings in the files under a root folder.
    pub fn of_root(root: &Path) -> Result<Self> {
        let read = |file: &str| read_text(File::open(root.join(file))?, MOST_FILE_BYTES);
        let text = read(RESOLV_CONF).context("cannot read /etc/resolv.conf")?;
        let (config, _) = resolv_conf::Config::parse_with_errors(text.as_bytes());
        Ok(Self {
            servers: config.nameservers.iter().map(Into::into).collect(),
            search: config.get_last_search_or_domain().cloned().collect(),
            ndots: config.ndots as usize,
            hosts: read("etc/hosts").unwrap_or_default(),
        })
    }

    /// The settings of one of a pod's containers. None if none has a `resolv.conf` of its own.
    pub fn of_containers(roots: Vec<PathBuf>, host_root: &Path) -> Option<Self> {
        let identity = |root: &Path| {
            let file = fs::symlink_metadata(root.join(RESOLV_CONF)).ok();
            file.filter(fs::Metadata::is_file).map(|meta| (meta.dev(), meta.ino()))
        };
        let others = [None, identity(host_root), identity(Path::new("/"))];
        let own = roots.iter().filter(|root| !others.contains(&identity(root)));
        // The sandbox's own container has no hosts file.
        own.flat_map(|root| Self::of_root(root)).max_by_key(|it| it.hosts.len())
    }

    /// The settings that the kubelet gives a pod by default.
    pub fn of_cluster(servers: Vec<IpAddr>, namespace: &str, domain: &str) -> Self {
        let search =
            vec![format!("{namespace}.svc.{domain}"), format!("svc.{domain}"), domain.into()];
        Self { servers, search, ndots: 5, hosts: String::new() }
    }

    /// Gives at least one address. The queries are sent from this network namespace.
    pub fn look_up(
        &self,
        name: &str,
        namespaces: &Namespaces,
        netns: NetnsId,
    ) -> Result<Vec<IpAddr>> {
        let listed = self.listed(name);
        if !listed.is_empty() {
            return Ok(listed);
        }
        let mut failure = anyhow::anyhow!("no name server is set");
        for server in self.servers.iter().take(MOST_SERVERS) {
            let server = SocketAddr::new(*server, DNS_PORT);
            let open = || Socket::new(Domain::for_address(server), Type::DGRAM, None);
            let socket = UdpSocket::from(namespaces.enter(netns, open)?);
            match self.search_at(&socket, server, name) {
                Ok(found) if found.is_empty() => bail!("{server} knows no address for it"),
                Ok(found) => return Ok(found),
                Err(error) => failure = error.context(format!("asking {server} failed")),
            }
        }
        Err(failure)
    }

    fn listed(&self, name: &str) -> Vec<IpAddr> {
        let entry = |line: &str| {
            let mut words = line.split('#').next()?.split_whitespace();
            let ip = words.next()?.parse().ok()?;
            words.any(|word| word.eq_ignore_ascii_case(name)).then_some(ip)
        };
        self.hosts.lines().filter_map(entry).collect()
    }

    /// The full names to try, in order.
    fn candidates(&self, name: &str) -> Vec<String> {
        if let Some(absolute) = name.strip_suffix('.') {
            return vec![absolute.into()];
        }
        let in_domain = |domain: &String| format!("{name}.{}", domain.trim_end_matches('.'));
        let mut all = self.search.iter().map(in_domain).collect_vec();
        all.insert(if name.matches('.').count() < self.ndots { all.len() } else { 0 }, name.into());
        all
    }

    fn search_at(&self, socket: &UdpSocket, server: SocketAddr, name: &str) -> Result<Vec<IpAddr>> {
        socket.connect(server)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        for candidate in self.candidates(name) {
            let found = [ask(socket, &candidate, TYPE::A)?, ask(socket, &candidate, TYPE::AAAA)?];
            if found.iter().any(|addresses| !addresses.is_empty()) {
                return Ok(found.into_iter().flatten().sorted().dedup().collect());
            }
        }
        Ok(Vec::new())
    }
}

/// Makes a DNS query's bytes.
pub fn query(name: &str, kind: TYPE, id: u16) -> io::Result<Vec<u8>> {
    let mut packet = Packet::new_query(id);
    packet.set_flags(PacketFlag::RECURSION_DESIRED);
    let name = Name::new(name).map_err(io::Error::other)?;
    packet.questions.push(Question::new(name, kind.into(), CLASS::IN.into(), false));
    packet.build_bytes_vec().map_err(io::Error::other)
}

fn ask(socket: &UdpSocket, name: &str, kind: TYPE) -> Result<Vec<IpAddr>> {
    let (id, mut buffer) = (fastrand::u16(..), [0; 4096]);
    socket.send(&query(name, kind, id)?)?;
    let len = match socket.recv(&mut buffer) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => bail!("no answer came"),
        received => received?,
    };
    let reply = Packet::parse(&buffer[..len])?;
    ensure!(reply.id() == id, "the answer is to another query");
    let code = reply.rcode();
    ensure!(matches!(code, RCODE::NoError | RCODE::NameError), "it answered {code:?}");
    let addresses = reply.answers.iter().filter_map(|record| match &record.rdata {
        RData::A(a) => Some(IpAddr::from(a.address.to_be_bytes())),
        RData::AAAA(aaaa) => Some(IpAddr::from(aaaa.address.to_be_bytes())),
        _ => None,
    });
    Ok(addresses.collect())
}
