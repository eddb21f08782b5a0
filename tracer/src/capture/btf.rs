//! Looks up members and enums in BTF, without copying it.
//!
//! The crates for this build every type in memory, which costs most of the start, and cannot read a
//! module's BTF, whose names go on from the kernel's.

use std::ffi::CStr;

use anyhow::{Context, Result, ensure};
use zerocopy::{FromBytes, Immutable, KnownLayout, native_endian::U32};

const MAGIC: u16 = 0xeb9f;
/// The deepest nesting of anonymous members, and of typedefs.
const MAX_DEPTH: usize = 16;

mod kind {
    pub const INT: u32 = 1;
    pub const ARRAY: u32 = 3;
    pub const STRUCT: u32 = 4;
    pub const UNION: u32 = 5;
    pub const ENUM: u32 = 6;
    pub const TYPEDEF: u32 = 8;
    pub const RESTRICT: u32 = 11;
    pub const FUNC_PROTO: u32 = 13;
    pub const VAR: u32 = 14;
    pub const DATASEC: u32 = 15;
    pub const DECL_TAG: u32 = 17;
    pub const ENUM64: u32 = 19;
}

#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    magic: [u8; 2],
    _version_and_flags: [u8; 2],
    len: U32,
    /// Each section's offset and length.
    types: [U32; 2],
    strings: [U32; 2],
}

#[derive(Clone, Copy)]
struct Type<'a> {
    name: u32,
    kind: u32,
    /// For a typedef or a qualifier, the type that it stands for.
    target: u32,
    /// Its members or values.
    rest: &'a [U32],
}

pub struct Btf<'a> {
    types: Vec<Type<'a>>,
    /// The kernel's, then a module's own.
    strings: [&'a [u8]; 2],
}

impl<'a> Btf<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let header = Header::ref_from_prefix(bytes).ok().context("it ends early")?.0;
        ensure!(header.magic == MAGIC.to_ne_bytes(), "it is not BTF for this machine");
        let section = |[offset, len]: [U32; 2]| {
            let start = header.len.get() as usize + offset.get() as usize;
            bytes.get(start..start + len.get() as usize).context("it ends early")
        };
        let mut words =
            <[U32]>::ref_from_bytes(section(header.types)?).ok().context("it is damaged")?;
        let mut types = Vec::new();
        while let [name, info, target, after @ ..] = words {
            let (kind, count) = (info.get() >> 24 & 0x7f, info.get() as usize & 0xff_ffff);
            let len = match kind {
                kind::INT | kind::VAR | kind::DECL_TAG => 1,
                kind::ARRAY => 3,
                kind::ENUM | kind::FUNC_PROTO => 2 * count,
                kind::STRUCT | kind::UNION | kind::DATASEC | kind::ENUM64 => 3 * count,
                ..kind::ENUM64 => 0,
                // A later kernel's kind, whose length is not known.
                _ => break,
            };
            let rest;
            (rest, words) = after.split_at_checked(len).context("it is damaged")?;
            types.push(Type { name: name.get(), kind, target: target.get(), rest });
        }
        Ok(Self { types, strings: [section(header.strings)?, &[]] })
    }

    /// A module's BTF. Only its enums can be read, which refer to no other type.
    pub fn module(&self, bytes: &'a [u8]) -> Result<Self> {
        let module = Self::parse(bytes)?;
        Ok(Self { strings: [self.strings[0], module.strings[0]], ..module })
    }

    fn name(&self, offset: u32) -> &'a str {
        let ([kernel, module], offset) = (self.strings, offset as usize);
        let text = match offset.checked_sub(kernel.len()) {
            Some(offset) => module.get(offset..),
            None => kernel.get(offset..),
        };
        text.and_then(|text| CStr::from_bytes_until_nul(text).ok()?.to_str().ok()).unwrap_or("")
    }

    /// A type, without its typedefs and qualifiers.
    fn resolve(&self, id: u32) -> Option<Type<'a>> {
        let by_id = |id: u32| self.types.get((id as usize).checked_sub(1)?).copied();
        std::iter::successors(by_id(id), |alias| by_id(alias.target))
            .take(MAX_DEPTH)
            .find(|found| !(kind::TYPEDEF..=kind::RESTRICT).contains(&found.kind))
    }

    /// A member's offset in bytes, and its type's id.
    fn member(&self, of: Type<'a>, wanted: &str, depth: usize) -> Option<(u32, u32)> {
        if !matches!(of.kind, kind::STRUCT | kind::UNION) || depth > MAX_DEPTH {
            return None;
        }
        of.rest.as_chunks().0.iter().find_map(|[name, id, bits]| {
            // The top byte is a bit field's width.
            let offset = (bits.get() & 0xff_ffff) / 8;
            match self.name(name.get()) {
                "" => self
                    .member(self.resolve(id.get())?, wanted, depth + 1)
                    .map(|(inner, id)| (offset + inner, id)),
                name => (name == wanted).then_some((offset, id.get())),
            }
        })
    }

    /// `path` is like `nd_net.net`.
    pub fn offset_of(&self, name: &str, path: &str) -> Option<u32> {
        let begins_so = |found: &Type<'a>| {
            self.strings[0]
                .get(found.name as usize..)
                .is_some_and(|s| s.starts_with(name.as_bytes()))
        };
        let mut structs = self.types.iter().filter(|found| found.kind == kind::STRUCT);
        let outer = *structs.find(|found| begins_so(found) && self.name(found.name) == name)?;
        let step = |(total, of): (u32, Option<Type<'a>>), member| {
            let (offset, id) = self.member(of?, member, 0)?;
            Some((total + offset, self.resolve(id)))
        };
        path.split('.').try_fold((0, Some(outer)), step).map(|(offset, _)| offset)
    }

    /// Each value of each enum: the enum's name, the value's name and the value.
    pub fn enum_values(&self) -> impl Iterator<Item = (&'a str, &'a str, u32)> {
        self.types.iter().filter(|found| found.kind == kind::ENUM).flat_map(move |found| {
            let (of, values) = (self.name(found.name), found.rest.as_chunks().0.iter());
            values.map(move |[name, value]| (of, self.name(name.get()), value.get()))
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    /// A few of the kernel's types, written out so that the tests need no kernel with BTF.
    fn kernel() -> Vec<u8> {
        const NAMES: &str = "\0in6_u\0u6_addr8\0sockaddr_in6\0sin6_addr\0sin6_scope_id\0iphdr\0daddr\0xdp_action\0XDP_PASS\0";
        let at = |name: &str| NAMES.find(&format!("\0{name}\0")).unwrap() as u32 + 1;
        let info = |kind: u32, count: u32| kind << 24 | count;
        let types: [&[u32]; 9] = [
            &[0, info(kind::INT, 0), 4, 32],
            &[0, info(kind::UNION, 1), 16, at("u6_addr8"), 1, 0],
            &[0, info(kind::STRUCT, 1), 16, at("in6_u"), 2, 0],
            &[0, info(kind::TYPEDEF, 0), 3],
            &[at("sockaddr_in6"), info(kind::STRUCT, 2), 28],
            &[at("sin6_addr"), 4, 64, at("sin6_scope_id"), 1, 192],
            // As in the kernel, `daddr` is in an anonymous member.
            &[0, info(kind::STRUCT, 1), 8, at("daddr"), 1, 32],
            &[at("iphdr"), info(kind::STRUCT, 1), 20, 0, 6, 96],
            &[at("xdp_action"), info(kind::ENUM, 1), 4, at("XDP_PASS"), 2],
        ];
        let types = types.concat();
        let (types_len, names_len) = (4 * types.len() as u32, NAMES.len() as u32);
        let header = [size_of::<Header>() as u32, 0, types_len, types_len, names_len];
        let words = header.into_iter().chain(types).flat_map(u32::to_ne_bytes);
        MAGIC.to_ne_bytes().into_iter().chain([1, 0]).chain(words).chain(NAMES.bytes()).collect()
    }

    #[test]
    fn offsets_match_a_struct_whose_layout_is_fixed() {
        let bytes = kernel();
        let btf = Btf::parse(&bytes).unwrap();
        assert_eq!(btf.offset_of("sockaddr_in6", "sin6_scope_id"), Some(24));
        assert_eq!(btf.offset_of("sockaddr_in6", "sin6_addr.in6_u.u6_addr8"), Some(8));
        assert_eq!(btf.offset_of("iphdr", "daddr"), Some(16));
        assert_eq!(btf.offset_of("iphdr", "daddr.nothing"), None);
        assert!(btf.enum_values().any(|value| value == ("xdp_action", "XDP_PASS", 2)));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 256, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn damage_never_panics(edits in prop::collection::vec((0..kernel().len(), any::<u8>()), 1..20)) {
            let mut bytes = kernel();
            edits.into_iter().for_each(|(at, byte)| bytes[at] = byte);
            if let Ok(btf) = Btf::parse(&bytes) {
                prop_assert!(btf.offset_of("no such struct", "dev").is_none());
                btf.offset_of("iphdr", "daddr");
            }
        }
    }
}
