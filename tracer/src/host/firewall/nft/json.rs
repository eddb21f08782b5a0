//! The objects and statements of `nft -j`, decoded one at a time.
//!
//! Expressions are the `nftables` crate's. Its types for objects and statements are too strict for
//! a listing: they refuse a set of `ct_state`, the `!` operator, a bare `queue`, and a NAT with one
//! flag. So the types here name only the fields that are used, and leave each part as raw JSON
//! until it is needed. A part that cannot be decoded then costs only itself.

use nftables::{
    expr::Expression,
    stmt::{Counter, JumpTarget},
};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::value::RawValue;

/// An expression that owns its strings.
pub type Expr = Expression<'static>;

pub fn decode<'a, T: Deserialize<'a>>(raw: &'a RawValue) -> Option<T> {
    serde_json::from_str(raw.get()).ok()
}

/// The objects of known kinds in a listing. None if the listing is not complete JSON.
pub fn objects(listing: &str) -> Option<impl Iterator<Item = Object<'_>>> {
    #[derive(Deserialize)]
    struct Listing<'a> {
        #[serde(borrow)]
        nftables: Vec<&'a RawValue>,
    }
    let listing: Listing<'_> = serde_json::from_str(listing).ok()?;
    Some(listing.nftables.into_iter().filter_map(decode))
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Object<'a> {
    Chain(Chain),
    #[serde(borrow)]
    Rule(Rule<'a>),
    #[serde(alias = "map")]
    Set(Set<'a>),
    Counter(NamedCounter),
}

#[derive(Deserialize)]
pub struct Chain {
    pub family: String,
    pub table: String,
    pub name: String,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub hook: Option<String>,
    pub policy: Option<String>,
}

#[derive(Deserialize)]
pub struct Rule<'a> {
    pub chain: String,
    pub handle: u64,
    pub comment: Option<String>,
    #[serde(borrow, default, rename = "expr")]
    pub statements: Vec<&'a RawValue>,
}

/// A named set or map.
#[derive(Deserialize)]
pub struct Set<'a> {
    pub table: String,
    pub name: String,
    /// A list of flags, or in some releases a single one.
    pub flags: Option<Expr>,
    #[serde(borrow, default, rename = "elem")]
    pub elements: Vec<&'a RawValue>,
}

#[derive(Deserialize)]
pub struct NamedCounter {
    pub table: String,
    pub name: String,
    pub packets: u64,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Statement<'a> {
    Match {
        op: String,
        left: &'a RawValue,
        right: &'a RawValue,
    },
    #[serde(borrow)]
    Vmap(Lookup<'a>),
    Counter(Counter<'static>),
    /// `drop`, or another statement after which the kernel may report the packet as dropped.
    #[serde(alias = "reject", alias = "queue")]
    Drop(IgnoredAny),
    /// `accept`, or a NAT statement that accepts the packet and whose target is of no interest.
    #[serde(alias = "snat", alias = "masquerade")]
    Accept(IgnoredAny),
    Redirect(IgnoredAny),
    Return(IgnoredAny),
    Jump(JumpTarget<'static>),
    Goto(JumpTarget<'static>),
    Dnat {
        addr: Option<&'a RawValue>,
        port: Option<&'a RawValue>,
    },
    /// An iptables extension, of which nft gives only the name.
    Xt {
        name: String,
    },
    /// A statement that changes a set or a map as packets pass.
    #[serde(rename = "set", alias = "map")]
    Update {
        #[serde(alias = "map")]
        set: String,
    },
    /// A statement that neither tests the packet nor ends the rule.
    #[serde(rename = "log", alias = "mangle", alias = "notrack", alias = "last")]
    Passive(IgnoredAny),
    /// A statement that this nft has no JSON for, and prints as text.
    #[serde(skip)]
    Text(String),
    #[serde(skip)]
    Unknown,
}

impl<'a> Statement<'a> {
    pub fn decode(raw: &'a RawValue) -> Self {
        decode(raw).or_else(|| decode(raw).map(Self::Text)).unwrap_or(Self::Unknown)
    }
}

/// A lookup of a key in a map.
#[derive(Deserialize)]
pub struct Lookup<'a> {
    #[serde(borrow)]
    pub key: &'a RawValue,
    /// The map: its `@name`, or its elements.
    #[serde(rename = "data")]
    pub map: &'a RawValue,
}

/// The expressions that hold others, which are decoded one by one.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Compound<'a> {
    #[serde(borrow)]
    Set(Vec<&'a RawValue>),
    Concat(Vec<&'a RawValue>),
    Map(Lookup<'a>),
}
