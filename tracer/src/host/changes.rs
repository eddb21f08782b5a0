//! What the kernel's notifications say has changed on the node.

use std::io;

use netlink_packet_core::{NLM_F_REPLACE, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message, link::LinkFlags};
use nix::libc;
use tokio::io::{Interest, unix::AsyncFd};
use tracer_core::model::{host::Route, net::IfIndex};

use super::{notifications::Notifications, routes};

/// Past this many changes to routes at once, it is quicker to read them all.
const MOST_ROUTE_CHANGES: usize = 8192;

/// One change to the routes. A route that has several next hops is one [`Route`] for each.
pub enum RouteChange {
    Added(Vec<Route>),
    /// They take the place of those with the same table, prefix and metric.
    Replaced(Vec<Route>),
    Removed(Vec<Route>),
    /// A link has gone, or is down. The kernel does not tell of the IPv4 routes that go with it.
    LinkLost(IfIndex),
    /// A link has no carrier. The kernel does not tell of the routes that go with its next-hop objects.
    CarrierLost(IfIndex),
}

/// All that the kernel has told since the node was last read.
#[derive(Default)]
pub struct News {
    pub routes: Vec<RouteChange>,
    /// Whether the routes may have changed in other ways too.
    pub hides_routes: bool,
    /// Whether links, addresses or rules may have changed.
    pub is_beyond_routes: bool,
}

impl News {
    /// The news after which everything is read again.
    pub const ANYTHING: Self =
        Self { routes: Vec::new(), hides_routes: true, is_beyond_routes: true };

    fn add(&mut self, bytes: &[u8]) -> Option<()> {
        let (header, payload) = NetlinkMessage::<Message>::deserialize(bytes).ok()?.into_parts();
        let NetlinkPayload::InnerMessage(message) = payload else { return None };
        (header.length as usize == bytes.len() && self.routes.len() < MOST_ROUTE_CHANGES)
            .then_some(())?;
        self.is_beyond_routes |= !matches!(message, Message::NewRoute(_) | Message::DelRoute(_));
        self.routes.extend(match message {
            Message::NewRoute(route) if header.flags & NLM_F_REPLACE != 0 => {
                Some(RouteChange::Replaced(routes::kept(route)))
            }
            Message::NewRoute(route) => Some(RouteChange::Added(routes::kept(route))),
            Message::DelRoute(route) => Some(RouteChange::Removed(routes::kept(route))),
            Message::NewLink(link) if link.header.flags.contains(LinkFlags::Up) => {
                let has_carrier = link.header.flags.contains(LinkFlags::LowerUp);
                (!has_carrier).then_some(RouteChange::CarrierLost(IfIndex(link.header.index)))
            }
            // A bridge says the same of a port that only leaves it.
            Message::DelLink(link) if link.header.interface_family == AddressFamily::Bridge => None,
            Message::NewLink(link) | Message::DelLink(link) => {
                Some(RouteChange::LinkLost(IfIndex(link.header.index)))
            }
            // The IPv4 routes that need an address go with it, on whichever link they are.
            Message::DelAddress(address) if address.header.family == AddressFamily::Inet => {
                return None;
            }
            _ => None,
        });
        Some(())
    }
}

/// The kernel's notifications that the node has changed. Reading them never blocks.
pub struct NodeChanges(AsyncFd<Notifications>);

impl NodeChanges {
    pub fn new() -> io::Result<Self> {
        let socket = Notifications::of(&[
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_IPV4_IFADDR,
            libc::RTNLGRP_IPV6_IFADDR,
            libc::RTNLGRP_IPV4_ROUTE,
            libc::RTNLGRP_IPV6_ROUTE,
            libc::RTNLGRP_IPV4_RULE,
            libc::RTNLGRP_IPV6_RULE,
        ])?;
        // SAFETY: the socket owns its descriptor, and keeps it open until it is dropped.
        Ok(Self(unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE) }?))
    }

    /// Waits until something may have changed.
    pub async fn readable(&self) -> io::Result<()> {
        self.0.readable().await?.clear_ready();
        Ok(())
    }

    /// Adds what the kernel has told since the last call, if anything.
    pub fn take(&self, news: &mut Option<News>) {
        self.0.get_ref().take_each(|bytes| {
            let news = news.get_or_insert_default();
            if news.hides_routes || bytes.and_then(|bytes| news.add(bytes)).is_none() {
                *news = News::ANYTHING;
            }
        });
    }
}
