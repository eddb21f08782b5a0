//! The packet parser, on packets that another library built.

use std::net::Ipv6Addr;

use etherparse::{IpHeaders, Ipv4Header, PacketBuilder, VlanId};
use proptest::{prelude::*, test_runner::RngSeed};
use tracer_ebpf::{
    glance::{self, DatagramGlance, SegmentGlance, read_tuple},
    key,
    packet::{Packet, fragment, kind, mapped, tunnel},
    packet::{Tuple, UDP},
    parse::{AnyBitPattern, Bytes, TunnelPorts, parse, skip_ethernet},
    segment::{self, Found, Segment},
};
use zerocopy::FromZeros;

const POD: [u8; 4] = [10, 244, 1, 2];
const VIP: [u8; 4] = [10, 96, 0, 1];

macro_rules! built {
    ($builder:expr, $payload:expr) => {{
        let mut bytes = Vec::new();
        $builder.write(&mut bytes, $payload).unwrap();
        bytes
    }};
}

fn from_ip(bytes: &[u8], offset: usize) -> Option<Packet> {
    let mut packet = Packet::new_zeroed();
    parse(bytes, offset, &TunnelPorts::USUAL, &mut packet).map(|()| packet)
}

fn from_frame(bytes: &[u8]) -> Option<Packet> {
    from_ip(bytes, skip_ethernet(bytes, 0)?)
}

fn ethernet() -> etherparse::PacketBuilderStep<etherparse::Ethernet2Header> {
    PacketBuilder::ethernet2([2; 6], [4; 6])
}

fn bare_syn() -> Vec<u8> {
    built!(PacketBuilder::ipv4(POD, VIP, 64).tcp(40312, 443, 7, 1000).syn(), &[])
}

fn framed_syn() -> Vec<u8> {
    built!(ethernet().ipv4(POD, VIP, 64).tcp(40312, 443, 7, 1000).syn(), &[])
}

#[track_caller]
fn assert_is_the_syn(packet: Option<Packet>) -> Packet {
    let packet = packet.unwrap();
    let tuple = packet.tuple;
    assert_eq!(
        (tuple.src, tuple.dst, tuple.src_port, tuple.dst_port),
        (mapped(POD), mapped(VIP), 40312, 443)
    );
    assert_eq!((packet.kind, packet.key), (kind::SYN, key::segment(7)));
    packet
}

/// An IPv6 UDP packet with these extension headers, each given as its type and its bytes.
fn ipv6_with(extensions: &[(u8, &[u8])]) -> Vec<u8> {
    let plain = built!(PacketBuilder::ipv6([1; 16], [2; 16], 64).udp(5000, 53), b"12345678");
    let (mut bytes, mut next_at) = (plain[..40].to_vec(), 6);
    for (kind, header) in extensions {
        bytes[next_at] = *kind;
        next_at = bytes.len();
        bytes.extend(*header);
    }
    bytes[next_at] = 17;
    [&bytes, &plain[40..]].concat()
}

#[test]
fn vlan_tags_ip_options_and_a_missing_ethernet_header_change_nothing() {
    let vlan = VlanId::try_new(5).unwrap();
    let mut with_options = Ipv4Header::new(0, 64, etherparse::ip_number::TCP, POD, VIP).unwrap();
    with_options.options = [1; 8].into();
    for frame in [
        framed_syn(),
        built!(ethernet().single_vlan(vlan).ipv4(POD, VIP, 64).tcp(40312, 443, 7, 1000).syn(), &[]),
        built!(
            ethernet().double_vlan(vlan, vlan).ipv4(POD, VIP, 64).tcp(40312, 443, 7, 1000).syn(),
            &[]
        ),
        built!(
            ethernet()
                .ip(IpHeaders::Ipv4(with_options, Default::default()))
                .tcp(40312, 443, 7, 1000)
                .syn(),
            &[]
        ),
    ] {
        assert_is_the_syn(from_frame(&frame));
    }
    assert_is_the_syn(from_ip(&bare_syn(), 0));
}

#[test]
fn tunnels_give_their_inner_packet() {
    let outer = |port, header: &[u8]| {
        built!(
            ethernet().ipv6([8; 16], [9; 16], 64).udp(1, port),
            &[header, &framed_syn()].concat()
        )
    };
    let vxlan = assert_is_the_syn(from_frame(&outer(8472, &[8, 0, 0, 0, 0, 0, 1, 0])));
    assert_eq!((vxlan.tunnel, vxlan.outer_port, vxlan.outer_dst), (tunnel::VXLAN, 8472, [9; 16]));
    let geneve_with_an_option = [1, 0, 0x65, 0x58, 0, 0, 1, 0, 1, 2, 3, 0];
    assert_eq!(
        assert_is_the_syn(from_frame(&outer(6081, &geneve_with_an_option))).tunnel,
        tunnel::GENEVE
    );
    let ipip = Ipv4Header::new(40, 64, etherparse::ip_number::IPV4, [1; 4], [2; 4]).unwrap();
    assert_eq!(
        assert_is_the_syn(from_ip(&[&ipip.to_bytes()[..], &bare_syn()].concat(), 0)).tunnel,
        tunnel::IPIP
    );
    let not_vxlan = from_frame(&outer(8472, &[0; 8])).unwrap();
    assert_eq!((not_vxlan.kind, not_vxlan.tunnel), (kind::DATAGRAM, 0));
}

#[test]
fn ipv6_extension_headers_are_skipped() {
    let plain = from_ip(&ipv6_with(&[]), 0).unwrap();
    let long = [0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    let authentication = [0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    let extended =
        from_ip(&ipv6_with(&[(0, &[0; 8]), (43, &long), (51, &authentication), (60, &[0; 8])]), 0)
            .unwrap();
    assert_eq!(
        (extended.tuple, extended.key, &extended.head),
        (plain.tuple, plain.key, b"12345678")
    );
    assert_eq!(Ipv6Addr::from(plain.tuple.dst), Ipv6Addr::from([2; 16]));
}

#[test]
fn a_first_fragment_has_the_whole_datagrams_key_and_later_ones_are_left_out() {
    let key = |bytes: &[u8]| from_ip(bytes, 0).map(|packet| packet.key);
    assert_eq!(key(&ipv6_with(&[(44, &[0, 0, 0, 1, 0, 0, 0, 9])])), key(&ipv6_with(&[])));
    assert_eq!(key(&ipv6_with(&[(44, &[0, 0, 0, 8, 0, 0, 0, 9])])), None);
    let whole = built!(PacketBuilder::ipv4(POD, VIP, 64).udp(5000, 53), &[7; 100]);
    let with_flags = |flags: [u8; 2]| [&whole[..6], &flags, &whole[8..60]].concat();
    assert_eq!(key(&with_flags([0x20, 0])), key(&whole));
    assert_eq!(key(&with_flags([0, 5])), None);
}

#[test]
fn all_fragments_of_a_datagram_share_an_id_and_say_which_they_are() {
    let read = |bytes: &[u8]| {
        let mut packet: Packet = zerocopy::FromZeros::new_zeroed();
        tracer_ebpf::parse::parse(bytes, 0, &TunnelPorts::USUAL, &mut packet);
        (packet.fragment, packet.fragment_id)
    };
    let whole = built!(PacketBuilder::ipv4(POD, VIP, 64).udp(5000, 53), &[7; 100]);
    let v4 = |id, flags: [u8; 2]| [&whole[..5], &[id], &flags, &whole[8..60]].concat();
    let v6 = |id, flags| ipv6_with(&[(44, &[0, 0, 0, flags, 0, 0, 0, id])]);
    for [first, later, other] in
        [[v4(9, [0x20, 0]), v4(9, [0, 5]), v4(8, [0, 5])], [v6(9, 1), v6(9, 8), v6(8, 8)]]
    {
        let (part, id) = read(&first);
        assert_eq!((part, read(&later)), (fragment::FIRST, (fragment::LATER, id)));
        assert_ne!(read(&other).1, id);
    }
    assert_eq!([read(&whole).0, read(&v6(9, 0)).0], [0, 0]);
}

#[test]
fn an_icmp_error_gives_the_tuple_that_it_quotes() {
    let error = |kind, code| {
        built!(
            PacketBuilder::ipv4([9; 4], POD, 64).icmpv4_raw(kind, code, [0, 0, 5, 0]),
            &bare_syn()[..28]
        )
    };
    let packet = from_ip(&error(3, 4), 0).unwrap();
    assert_eq!(
        (packet.kind, packet.icmp_sender, packet.tuple.dst_port),
        (kind::ICMP_ERROR, mapped([9; 4]), 443)
    );
    assert_eq!(packet.head, [3, 4, 0, 0, 0, 0, 5, 0]);
    assert_eq!(from_ip(&error(13, 0), 0), None);
    let v6 =
        built!(PacketBuilder::ipv6([9; 16], [1; 16], 64).icmpv6_raw(1, 4, [0; 4]), &ipv6_with(&[]));
    assert_eq!(from_ip(&v6, 0).unwrap().tuple.dst_port, 53);
}

#[test]
fn a_pings_id_is_its_clients_port_and_no_part_of_its_key() {
    let v4 = || PacketBuilder::ipv4(POD, VIP, 64);
    let [request, translated, next] = [(7, 1), (9, 1), (7, 2)]
        .map(|(id, seq)| built!(v4().icmpv4_echo_request(id, seq), &[0; 56]));
    let reply = built!(PacketBuilder::ipv6([1; 16], [2; 16], 64).icmpv6_echo_reply(7, 1), &[]);
    let error =
        built!(PacketBuilder::ipv4([9; 4], POD, 64).icmpv4_raw(3, 1, [0; 4]), &request[..28]);
    let [request, translated, next, reply, error] =
        [request, translated, next, reply, error].map(|bytes| from_ip(&bytes, 0).unwrap());
    let ports = |it: Packet| (it.kind, it.tuple.protocol, it.tuple.src_port, it.tuple.dst_port);
    assert_eq!(
        [ports(request), ports(reply)],
        [(kind::DATAGRAM, 1, 7, 0), (kind::DATAGRAM, 1, 0, 7)]
    );
    assert_eq!((error.kind, error.tuple), (kind::ICMP_ERROR, request.tuple));
    assert!(request.key == translated.key && request.key != next.key);
}

#[test]
fn the_answers_to_an_sctp_init_lead_back_to_its_key() {
    let sctp = |tag: u32, chunk: u8, body: &[u8]| {
        let header = [chunk, 0, 0, 4 + body.len() as u8];
        let payload = [&[0, 1, 0, 2][..], &tag.to_be_bytes(), &[0; 4], &header, body].concat();
        let ip = Ipv4Header::new(payload.len() as u16, 64, etherparse::IpNumber::SCTP, POD, VIP);
        from_ip(&[&ip.unwrap().to_bytes()[..], &payload].concat(), 0).unwrap()
    };
    let init = sctp(0, 1, &77_u32.to_be_bytes());
    assert_eq!((init.kind, init.tuple.src_port, init.tuple.dst_port), (kind::SYN, 1, 2));
    for (answer, expected) in [(sctp(77, 2, &[5; 4]), kind::SYN_ACK), (sctp(77, 6, &[]), kind::RST)]
    {
        assert_eq!((answer.kind, key::syn_of_reply(answer.key)), (expected, init.key));
    }
    let [cookie_ack, shutdown] = [sctp(77, 11, &[]), sctp(77, 7, &[1; 4])];
    assert_eq!([cookie_ack.kind, shutdown.kind], [kind::SEGMENT, kind::FIN]);
    assert!(cookie_ack.key != init.key && shutdown.key != init.key);
}

/// Reads as the tc programs do first.
struct Direct<'a>(&'a [u8]);

impl Bytes for Direct<'_> {
    const DIRECT: bool = true;

    fn load<T: AnyBitPattern>(&self, offset: usize) -> Option<T> {
        self.0.load(offset)
    }
}

fn directly(bytes: &[u8]) -> Option<Packet> {
    let (bytes, mut packet) = (Direct(bytes), Packet::new_zeroed());
    parse(&bytes, skip_ethernet(&bytes, 0)?, &TunnelPorts::USUAL, &mut packet).map(|()| packet)
}

/// A data segment, a SYN and a datagram; each bare, in VXLAN and in Geneve.
fn usual_frames() -> Vec<Vec<u8>> {
    let segment = built!(ethernet().ipv6([1; 16], [2; 16], 64).tcp(1, 2, 7, 9).ack(1), &[]);
    let datagram = built!(ethernet().ipv4(POD, VIP, 64).udp(5000, 53), b"12345678");
    let wrap = |port, header: &[u8], frame: &[u8]| {
        built!(ethernet().ipv4([8; 4], [9; 4], 64).udp(1, port), &[header, frame].concat())
    };
    let forms = |frame: Vec<u8>| {
        let geneve = wrap(6081, &[1, 0, 0x65, 0x58, 0, 0, 1, 0, 1, 2, 3, 0], &frame);
        [wrap(4789, &[8, 0, 0, 0, 0, 0, 1, 0], &frame), geneve, frame]
    };
    [segment, framed_syn(), datagram].into_iter().flat_map(forms).collect()
}

fn as_segment(frame: &[u8]) -> Option<Segment> {
    let mut segment = Segment::new_zeroed();
    let found = segment::read(frame, (true, frame.len() as u32), &TunnelPorts::USUAL, &mut segment);
    (found == Found::Segment).then_some(segment)
}

#[test]
fn usual_packets_need_no_helper() {
    for (at, frame) in usual_frames().iter().enumerate() {
        assert!(directly(frame).is_some(), "{at}");
        assert_eq!(as_segment(frame).is_some(), at < 6, "{at}");
    }
}

fn glance_at(frame: &[u8]) -> SegmentGlance {
    let at = segment::locate(frame, true, &TunnelPorts::USUAL).unwrap();
    SegmentGlance::read(frame, at.transport).unwrap()
}

#[test]
fn a_glance_tells_tuples_apart_by_every_byte() {
    let id = |frame: &[u8]| {
        let at = segment::locate(frame, true, &TunnelPorts::USUAL).unwrap();
        glance::id(frame, at.ip, at.transport).unwrap()
    };
    let frames = usual_frames();
    for (forms, tuple) in [(&frames[..3], 22..58), (&frames[3..6], 26..38)] {
        let bare = &forms[2];
        assert!(forms.iter().all(|form| id(form) == id(bare)));
        for at in tuple {
            let mut other = bare.clone();
            other[at] ^= 1;
            assert_ne!(id(&other), id(bare), "{at}");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(2000) })]

    #[test]
    fn nat_and_padding_leave_a_datagrams_key_alone(payload: Vec<u8>, to: [u8; 4], port in 1..4000_u16) {
        let before = built!(PacketBuilder::ipv4(POD, VIP, 64).udp(5000, 53), &payload);
        let after = built!(PacketBuilder::ipv4(to, to, 63).udp(port, port), &payload);
        prop_assert_eq!(from_ip(&before, 0).unwrap().key, from_ip(&[after, vec![0xff; 20]].concat(), 0).unwrap().key);
    }

    #[test]
    fn the_short_cuts_agree_with_the_parser(form in 0..9_usize, changes: [(u8, u8); 2], linear in 0..160_usize) {
        let mut frame = usual_frames().swap_remove(form);
        for (at, value) in changes {
            let at = usize::from(at) % frame.len();
            frame[at] = value;
        }
        let (whole, linear) = (from_frame(&frame), &frame[..linear.min(frame.len())]);
        prop_assert!(directly(linear).is_none_or(|packet| Some(packet) == whole));
        if let (Some(segment), Some(packet)) = (as_segment(linear), whole) {
            use segment::flag::{FIN, RST, SYN};
            prop_assert_eq!(segment.tuple, packet.tuple);
            prop_assert_eq!(segment.has(SYN | FIN | RST), packet.kind != kind::SEGMENT);
            let glance = glance_at(linear);
            prop_assert_eq!((glance.seq, glance.ack, glance.flags), (segment.seq, segment.ack, segment.flags));
        }
        if let (Ok(at), Some(packet)) = (segment::locate(linear, true, &TunnelPorts::USUAL), whole)
            && at.protocol == UDP
            && let Some(glance) = DatagramGlance::read(linear, at.ip, at.transport)
        {
            prop_assert_eq!((glance.key, glance.head), (packet.key, packet.head));
            let mut tuple = Tuple { protocol: UDP.into(), ..Tuple::new_zeroed() };
            prop_assert_eq!(read_tuple(linear, (at.ip, at.transport), &mut tuple), Some(packet.ttl));
            prop_assert_eq!(tuple, packet.tuple);
        }
    }

    #[test]
    fn a_damaged_packet_never_panics_and_a_cut_one_is_left_out(changes: Vec<(u8, u8)>, cut in 0..54_usize) {
        prop_assert_eq!(from_frame(&framed_syn()[..cut]), None);
        let mut bytes = [framed_syn(), framed_syn()].concat();
        for (at, value) in changes.into_iter().take(6) {
            let at = usize::from(at) % bytes.len();
            bytes[at] = value;
        }
        prop_assert!(from_frame(&bytes).is_none_or(|packet| (kind::SYN..=kind::ICMP_ERROR).contains(&packet.kind)));
    }
}
