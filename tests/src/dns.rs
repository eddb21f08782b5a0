//! The DNS messages that the lab's clients send.

use simple_dns::{CLASS, Name, Packet, Question, TYPE};

pub fn query(name: &str, kind: TYPE, id: u16) -> Vec<u8> {
    let mut packet = Packet::new_query(id);
    packet.set_flags(simple_dns::PacketFlag::RECURSION_DESIRED);
    packet.questions.push(Question::new(
        Name::new_unchecked(name),
        kind.into(),
        CLASS::IN.into(),
        false,
    ));
    packet.build_bytes_vec().expect("a short name")
}
