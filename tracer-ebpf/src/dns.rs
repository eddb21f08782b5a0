//! The start of a DNS message's header, which is all that is read of it.

/// A standard query, or a response to one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Message {
    pub id: u16,
    pub is_response: bool,
    /// A response's code.
    pub code: u8,
}

impl Message {
    /// Reads a datagram's first bytes. Returns `None` if they are not those of such a message.
    #[inline(always)]
    pub fn read(head: [u8; 8]) -> Option<Self> {
        const RESPONSE: u16 = 0x8000;
        const OPCODE: u16 = 0x7800;
        const RESPONSE_CODE: u16 = 0x000f;
        let head = u64::from_be_bytes(head);
        let (id, flags, questions) =
            ((head >> 48) as u16, (head >> 32) as u16, (head >> 16) as u16);
        matches!((flags & (RESPONSE | OPCODE), questions), (0, 1) | (RESPONSE, 0 | 1)).then_some(
            Self { id, is_response: flags & RESPONSE != 0, code: (flags & RESPONSE_CODE) as u8 },
        )
    }

    /// Returns whether it gives the name's records, or says that there is no such name.
    #[inline(always)]
    pub fn is_usual_answer(self) -> bool {
        const NO_ERROR: u8 = 0;
        const NO_SUCH_NAME: u8 = 3;
        matches!(self.code, NO_ERROR | NO_SUCH_NAME)
    }
}
