//! What Cilium says in its maps, and in a packet that it drops.

use std::{fmt, net::IpAddr};

use super::net::IfIndex;

/// The number that Cilium gives to all pods with the same labels, or to a class of other hosts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Identity(pub u32);

impl Identity {
    /// Whether it stands for addresses outside the cluster: all of them, or a policy's CIDR.
    pub fn is_outside(self) -> bool {
        const CIDR_SCOPE: u32 = 1;
        matches!(self.0, 2 | 9 | 10) || self.0 >> 24 == CIDR_SCOPE
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.0 {
            0 => " (unknown)",
            1 => " (host)",
            2 | 9 | 10 => " (world)",
            3 => " (unmanaged)",
            4 => " (health)",
            5 => " (init)",
            6 => " (remote-node)",
            7 => " (kube-apiserver)",
            8 => " (ingress)",
            _ => "",
        };
        write!(f, "{}{name}", self.0)
    }
}

/// An entry of the endpoint map, which says where a local pod's packets are delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PodEntry {
    pub address: IpAddr,
    pub link: IfIndex,
    /// Cilium's number for the pod.
    pub endpoint: u16,
}

/// What Cilium leaves in the control block of a packet that it drops.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DropNotice {
    pub source: Identity,
    pub destination: Identity,
    pub reason: DropReason,
    /// An error number that some reasons come with.
    pub detail: i8,
    /// The endpoint that the packet was to enter, or zero.
    pub endpoint: u16,
}

impl DropNotice {
    /// Reads the five words that a tc program can write. None unless they have a notice's form.
    pub fn from_words([source, destination, reason, endpoint, place]: [u32; 5]) -> Option<Self> {
        const FIRST_REASON: u8 = 130;
        const TC_ACT_SHOT: u8 = 2;
        let ([reason, detail, 0, 0], [TC_ACT_SHOT, 1..=u8::MAX, ..]) =
            (reason.to_le_bytes(), place.to_le_bytes())
        else {
            return None;
        };
        let endpoint = endpoint.try_into().ok().filter(|_| reason >= FIRST_REASON)?;
        Some(Self {
            source: Identity(source),
            destination: Identity(destination),
            reason: DropReason(reason),
            detail: detail.cast_signed(),
            endpoint,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DropReason(pub u8);

impl DropReason {
    pub const CT_FULL: Self = Self(155);
    pub const NO_BACKEND: Self = Self(158);

    pub fn is_policy(self) -> bool {
        matches!(self.0, 133 | 181 | 189)
    }

    /// Whether Cilium is configured to turn such a packet away, although no policy says so.
    pub fn is_intended(self) -> bool {
        matches!(self.0, 132 | 174 | 177 | 182 | 195)
    }

    /// Whether the packets for a pod that has just ended get this reason.
    pub fn follows_ended_pod(self) -> bool {
        matches!(self.0, 140 | 151 | 203)
    }
}

impl fmt::Display for DropReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let meaning = match self.0 {
            132 => "the source address is not the pod's",
            133 => "policy denied",
            134 => "invalid packet",
            135 => "truncated header",
            136 => "fragmentation needed",
            140 => "missed tail call",
            141 => "the packet could not be rewritten",
            147 => "no tunnel key",
            151 => "stale or unroutable address",
            153 | 154 => "the checksum could not be updated",
            155 => "no entry could be made in the CT map",
            157 | 175 => "a fragment that cannot be handled",
            158 => "the Service has no such backend",
            160 => "no tunnel endpoint",
            162 => "past the bandwidth manager's horizon",
            164 => "the host is unreachable",
            165 => "the datapath has no configuration",
            167 => "no mapping for source NAT",
            169 => "the route lookup failed",
            171 => "invalid identity",
            172 => "unknown sender",
            174 => "a ClusterIP was called from outside",
            177 => "outside loadBalancerSourceRanges",
            178 | 179 => "the proxy's socket was not found",
            181 => "policy denied, by a deny rule",
            182 => "the VLAN is filtered",
            189 => "policy requires authentication",
            190 | 191 => "a CT or NAT map is missing",
            194 | 204 => "no egress gateway",
            195 => "not encrypted",
            196 => "TTL exceeded",
            197 => "the peer node has no id",
            202 => "the host's programs are not ready",
            203 => "the pod's policy program is not ready",
            number => return write!(f, "reason {number}"),
        };
        write!(f, "{meaning} (reason {})", self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_words_in_the_form_of_a_notice_are_read_as_one() {
        let notice = DropNotice::from_words([5, 6, 0xfe8c, 77, 0x0123_0202]).unwrap();
        assert_eq!((notice.reason, notice.detail, notice.endpoint), (DropReason(140), -2, 77));
        for words in [
            [0; 5],
            [5, 6, 0x1_0085, 0, 0x0123_0202],
            [5, 6, 7, 0, 0x0123_0202],
            [5, 6, 133, 1 << 16, 0x0123_0202],
            [5, 6, 133, 0, 0x0123_0200],
        ] {
            assert_eq!(DropNotice::from_words(words), None, "{words:x?}");
        }
    }
}
