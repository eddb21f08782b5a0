//! A quick check that runs before the parser. Most packets are TCP data or ACKs, which are never
//! reported, so they need not be parsed.

use network_types::{
    eth::EthHdr,
    ip::{Ipv4Hdr, Ipv6Hdr},
    udp::UdpHdr,
};

use crate::{
    packet::{TCP, UDP},
    parse::{
        Bytes, ETHER_IPV4, ETHER_IPV6, IP_IN_IP, IPV6_IN_IP, TunnelPorts, after_geneve, after_vxlan,
    },
};

/// Returns whether the packet is a TCP segment without SYN, FIN or RST, bare or in one tunnel.
///
/// If it returns true, [`crate::parse`] would find such a segment or nothing. It returns false for
/// any packet that it cannot read quickly.
#[inline(always)]
pub fn is_data_or_ack<B: Bytes + ?Sized>(bytes: &B, ethernet: bool, ports: &TunnelPorts) -> bool {
    let ip = if ethernet { after_ethernet(bytes, 0) } else { Some(0) };
    ip.and_then(|ip| check_ip(bytes, ip, ports)) == Some(true)
}

/// Does the check of [`is_data_or_ack`] on the IP packet at offset `ip`.
#[inline(always)]
fn check_ip<B: Bytes + ?Sized>(bytes: &B, ip: usize, ports: &TunnelPorts) -> Option<bool> {
    let inner = match after_ip(bytes, ip)? {
        (TCP, tcp) => return lacks_syn_fin_rst(bytes, tcp),
        (UDP, udp) => after_ethernet(bytes, after_tunnel(bytes, udp, ports)?)?,
        (IP_IN_IP | IPV6_IN_IP, inner) => inner,
        _ => return None,
    };
    let (protocol, tcp) = after_ip(bytes, inner)?;
    Some(protocol == TCP && lacks_syn_fin_rst(bytes, tcp)?)
}

#[inline(always)]
fn after_ethernet<B: Bytes + ?Sized>(bytes: &B, offset: usize) -> Option<usize> {
    let ether_type = u16::from_be(bytes.load(offset + core::mem::offset_of!(EthHdr, ether_type))?);
    matches!(ether_type, ETHER_IPV4 | ETHER_IPV6).then_some(offset + EthHdr::LEN)
}

/// Returns the protocol and offset of an IP packet's payload.
///
/// A fragment after the first may be mistaken for a TCP segment. That is harmless, since the tc
/// hooks report neither.
#[inline(always)]
fn after_ip<B: Bytes + ?Sized>(bytes: &B, offset: usize) -> Option<(u8, usize)> {
    const IPV4_WITHOUT_OPTIONS: u8 = 0x45;
    const IPV4_PROTOCOL: usize = 9;
    const IPV6_NEXT_HEADER: usize = 6;
    match bytes.load(offset)? {
        IPV4_WITHOUT_OPTIONS => Some((bytes.load(offset + IPV4_PROTOCOL)?, offset + Ipv4Hdr::LEN)),
        0x60..0x70 => Some((bytes.load(offset + IPV6_NEXT_HEADER)?, offset + Ipv6Hdr::LEN)),
        _ => None,
    }
}

#[inline(always)]
fn after_tunnel<B: Bytes + ?Sized>(bytes: &B, udp: usize, ports: &TunnelPorts) -> Option<usize> {
    let port = u16::from_be(bytes.load(udp + core::mem::offset_of!(UdpHdr, dst))?);
    let offset = udp + UdpHdr::LEN;
    if ports.is_vxlan(port) {
        after_vxlan(bytes, offset)
    } else if port == ports.geneve {
        after_geneve(bytes, offset)
    } else {
        None
    }
}

#[inline(always)]
fn lacks_syn_fin_rst<B: Bytes + ?Sized>(bytes: &B, tcp: usize) -> Option<bool> {
    const FLAGS: usize = 13;
    const FIN_SYN_RST: u8 = 0b111;
    Some(bytes.load::<u8>(tcp + FLAGS)? & FIN_SYN_RST == 0)
}
