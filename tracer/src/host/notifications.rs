//! Netlink's notifications.

use std::{io, os::fd::AsRawFd};

use netlink_sys::{Socket, SocketAddr, protocols::NETLINK_ROUTE};

/// A longer notification is cut off.
const LONGEST: usize = 16 << 10;

pub struct Notifications(Socket);

impl Notifications {
    pub fn of(groups: &[u32]) -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind(&SocketAddr::new(0, 0))?;
        groups.iter().try_for_each(|group| socket.add_membership(*group))?;
        socket.set_non_blocking(true)?;
        Ok(Self(socket))
    }

    /// Whether any has come since the last call.
    pub fn take(&self) -> bool {
        let mut has_come = false;
        self.take_each(|_| has_come = true);
        has_come
    }

    /// Gives each that has come since the last call, and None where some were lost.
    pub fn take_each(&self, mut each: impl FnMut(Option<&[u8]>)) {
        let mut buffer = Vec::with_capacity(LONGEST);
        loop {
            buffer.clear();
            match self.0.recv(&mut buffer, 0) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                result => each(result.ok().map(|_| &buffer[..])),
            }
        }
    }
}

impl AsRawFd for Notifications {
    fn as_raw_fd(&self) -> i32 {
        self.0.as_raw_fd()
    }
}
