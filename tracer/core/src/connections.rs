//! Open connections of which only the addresses are kept, in little room.

use std::{
    hash::BuildHasher,
    net::{IpAddr, Ipv6Addr, SocketAddr},
};

use foldhash::{HashMap, quality::FixedState};
use slab::Slab;

use crate::model::{
    net::{Protocol, Tuple},
    query::Connection,
};

/// A [`Connection`] in half the bytes.
struct Packed {
    ends: [(Ipv6Addr, u16); 4],
    proto: Protocol,
    replied: bool,
}

impl From<Connection> for Packed {
    fn from(Connection { original, reply, replied }: Connection) -> Self {
        let pack = |end: SocketAddr| match end.ip() {
            IpAddr::V4(ip) => (ip.to_ipv6_mapped(), end.port()),
            IpAddr::V6(ip) => (ip, end.port()),
        };
        let ends = [original.src, original.dst, reply.src, reply.dst].map(pack);
        Self { ends, proto: original.proto, replied }
    }
}

impl From<&Packed> for Connection {
    fn from(&Packed { ends, proto, replied }: &Packed) -> Self {
        let [client, frontend, backend, source] =
            ends.map(|(ip, port)| SocketAddr::new(ip.to_canonical(), port));
        let original = Tuple { proto, src: client, dst: frontend };
        Self { original, reply: Tuple { proto, src: backend, dst: source }, replied }
    }
}

impl Connection {
    /// Its requests' tuples: as they were sent, between the two translations, and after both.
    pub fn aliases(&self) -> [Tuple; 3] {
        [self.original, Tuple { dst: self.reply.src, ..self.original }, self.reply.reversed()]
    }
}

/// Up to `CAPACITY` connections, by each of their aliases. Further ones take the others' places in turn.
#[derive(Default)]
pub struct Connections<const CAPACITY: usize> {
    all: Slab<Packed>,
    /// The place in `all` for a hash of each alias.
    places: HashMap<u32, u32>,
    next_to_go: usize,
}

fn hash(tuple: Tuple) -> u32 {
    FixedState::default().hash_one((tuple, tuple.proto)) as u32
}

impl<const CAPACITY: usize> Connections<CAPACITY> {
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    fn find(&self, alias: Tuple) -> Option<(usize, Connection)> {
        let place = *self.places.get(&hash(alias))? as usize;
        let connection = Connection::from(self.all.get(place)?);
        connection.aliases().contains(&alias).then_some((place, connection))
    }

    pub fn get(&self, alias: Tuple) -> Option<Connection> {
        self.find(alias).map(|(_, connection)| connection)
    }

    pub fn remove(&mut self, alias: Tuple) -> Option<Connection> {
        self.find(alias).map(|(place, _)| self.remove_at(place))
    }

    fn remove_at(&mut self, place: usize) -> Connection {
        let connection = Connection::from(&self.all.remove(place));
        for hash in connection.aliases().map(hash) {
            // A newer connection may have one of its aliases by now.
            if self.places.get(&hash) == Some(&(place as u32)) {
                self.places.remove(&hash);
            }
        }
        connection
    }

    pub fn insert(&mut self, connection: Connection) {
        self.remove(connection.original);
        if self.all.len() >= CAPACITY {
            self.remove_at(self.next_to_go);
            self.next_to_go = (self.next_to_go + 1) % CAPACITY;
        }
        let place = self.all.insert(connection.into()) as u32;
        self.places.extend(connection.aliases().map(|alias| (hash(alias), place)));
    }

    /// Keeps only some, and frees the room that is no longer needed.
    pub fn retain(&mut self, keep: impl Fn(&Connection) -> bool) {
        let all = std::mem::take(self).all;
        all.iter().map(|(_, packed)| packed.into()).filter(keep).for_each(|it| self.insert(it));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn masqueraded(port: u16) -> Connection {
        let tuple = |src: &str, dst: &str| Tuple {
            proto: Protocol::Tcp,
            src: src.parse().unwrap(),
            dst: dst.parse().unwrap(),
        };
        let original = tuple(&format!("10.0.0.2:{port}"), "10.96.0.1:443");
        Connection {
            original,
            reply: tuple("192.0.2.9:6443", &format!("192.0.2.1:{port}")),
            replied: true,
        }
    }

    #[test]
    fn a_connection_is_found_by_each_alias_until_it_is_removed_or_displaced() {
        let mut table = Connections::<3>::default();
        (1..=5).for_each(|port| table.insert(masqueraded(port)));
        assert_eq!(table.remove(masqueraded(4).aliases()[1]), Some(masqueraded(4)));
        for (port, is_kept) in [(1, false), (2, false), (3, true), (4, false), (5, true)] {
            let connection = masqueraded(port);
            let found = connection.aliases().map(|alias| table.get(alias));
            assert_eq!(found, [is_kept.then_some(connection); 3], "{port}");
        }
    }
}
